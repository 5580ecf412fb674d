"""recipemgr inside other frameworks. Each adapter needs its extra."""

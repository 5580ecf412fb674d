"""From a graph with marks to standard operators that runtimes compute in integers."""

"""The version of recipemgr."""

__version__ = "0.1.0"

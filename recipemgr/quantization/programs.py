"""Kept only because models that the first release pickled name this module."""


class Programs:
    """Receives the state of their trace cache when they are unpickled. Nothing reads it."""

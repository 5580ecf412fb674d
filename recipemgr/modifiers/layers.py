"""Pickled models of earlier releases look for ``RemovedLayer`` here."""

from recipemgr.structure.removed import RemovedLayer

__all__ = ["RemovedLayer"]

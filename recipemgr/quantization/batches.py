"""Moved to ``recipemgr.model.calling``."""

from recipemgr.model.calling import to_device

on_device = to_device

"""Modifiers that prune."""

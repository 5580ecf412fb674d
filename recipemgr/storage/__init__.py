"""Files that load back. ``reading.read`` opens any of them as a ``SavedModel``."""

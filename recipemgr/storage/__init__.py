"""Files that load back: checkpoints and compact files."""

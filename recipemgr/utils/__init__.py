"""Text and files. Nothing here needs torch."""

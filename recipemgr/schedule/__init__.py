"""The clock and the curves. Nothing here needs torch."""

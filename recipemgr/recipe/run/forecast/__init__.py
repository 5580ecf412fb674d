"""What a recipe will do, worked out before its run: the timeline, and the likely mistakes."""

"""What a recipe will do, before any run."""

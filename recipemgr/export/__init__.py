"""The files and models that users deploy."""

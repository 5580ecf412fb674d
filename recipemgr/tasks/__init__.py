"""What a command works on: how to load a kind of model and its data, score it and use it."""

"""The training run behind ``train``."""

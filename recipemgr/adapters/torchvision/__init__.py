"""Image classification with torchvision."""

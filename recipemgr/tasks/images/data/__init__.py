"""Datasets, folders of images, and their batches."""

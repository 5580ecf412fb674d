"""Compressing a trained model layer by layer, from calibration data."""

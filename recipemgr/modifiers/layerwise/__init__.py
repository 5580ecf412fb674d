"""Modifiers that compress from calibration data, without training."""

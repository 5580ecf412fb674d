"""Modifiers that quantize."""

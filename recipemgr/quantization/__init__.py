"""Fake quantization of a model in place. It knows nothing of recipes."""

from recipemgr.quantization.control import adapt, is_quantized, suspended
from recipemgr.quantization.description import describe, rebuild
from recipemgr.quantization.install import is_quantizer_key, remove_quantizers

__all__ = [
    "adapt",
    "describe",
    "is_quantized",
    "is_quantizer_key",
    "rebuild",
    "remove_quantizers",
    "suspended",
]

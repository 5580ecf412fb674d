"""A sparse inference engine for CPUs: it runs an ONNX file and skips the zeros of its weights.

It needs the ``engine`` extra, and neither torch nor a compiler.
"""

from recipemgr.errors import require

for _module in ("llvmlite", "onnx"):
    require(_module, "engine")

from recipemgr.engine.session import Engine  # noqa: E402

__all__ = ["Engine"]

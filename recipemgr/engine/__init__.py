"""A sparse inference engine for CPUs: it runs an ONNX file and skips the zeros of its weights.

It needs the ``engine`` extra, and neither torch nor a compiler. The rest of recipemgr uses the
engine only through this module, which therefore offers more names than the public ``__all__``.
"""

from recipemgr.errors import require

for _module in ("llvmlite", "onnx"):
    require(_module, "engine")

from recipemgr.engine.benchmark import compare as compare  # noqa: E402
from recipemgr.engine.benchmark import made_up_inputs as made_up_inputs  # noqa: E402
from recipemgr.engine.costs import runs_dense_int8 as runs_dense_int8  # noqa: E402
from recipemgr.engine.costs import share_among_int8 as share_among_int8  # noqa: E402
from recipemgr.engine.graph.reading import Unsupported as Unsupported  # noqa: E402
from recipemgr.engine.session import Engine  # noqa: E402
from recipemgr.engine.what_if import WhatIf as WhatIf  # noqa: E402
from recipemgr.engine.what_if import Zeros as Zeros  # noqa: E402

__all__ = ["Engine"]

"""Why an attempt to export failed, in words that name the cause and the way out."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType

from recipemgr.errors import UserError
from recipemgr.utils.text import few

_LIBRARIES = ("torch", "recipemgr", "onnxscript", "onnx_ir", "sympy", "contextlib", "runpy")


class ExportError(UserError):
    """One exporter cannot write the model, though another may."""


class UnexplainedError(ExportError):
    """All that is known is the exporter's own message."""


class MismatchError(ExportError):
    """The graph is wrong on the very inputs that it was traced on."""


class AxisError(ExportError):
    """The graph holds for only some sizes of the axis called ``label``, if that is known."""

    def __init__(self, cause: str, label: str | None = None) -> None:
        super().__init__(
            f"nothing was written: {cause}. Leave that axis out of dynamic_axes, or pass "
            "dynamic_batch=False if it is the batch"
        )
        self.cause, self.label = cause, label


def left_empty(names: Sequence[str]) -> ExportError:
    return ExportError(
        f"nothing was written: example_input leaves {few(names)} empty, and a trace of that may "
        "leave it empty for every input. Give an example on which the model finds something"
    )


def reads_values(place: str) -> ExportError:
    return ExportError(
        f"torch.onnx cannot export this model, because its code is data-dependent{place}. A graph "
        "cannot branch on the values in a tensor, or turn them into Python's numbers: use "
        "torch.where or torch.cond, or export the part of the model that comes before"
    )


def explained(error: BaseException, opset: int) -> UserError:
    """What an exporter's exception means."""
    place = ""
    while True:
        place = place_in(traceback.walk_tb(error.__traceback__)) or place
        if isinstance(error, UserError):
            return error
        if error.__cause__ is None:
            break
        error = error.__cause__
    text = str(error).strip()
    if "data-dependent" in text.lower():
        return reads_values(place)
    if re.search("static shape|specialized it to be a constant|Constraints violated", text):
        return AxisError("the model's code fixes the size of a dynamic axis")
    if found := re.search(r"(?:No ONNX function found for .*?|the operator )'([\w.:]+)'", text):
        return ExportError(
            f"torch.onnx has no operator for {re.split('[.:]+', found[1])[-1]} in opset {opset}: "
            "compute it in another way or outside the model, or try a newer opset"
        )
    reason = " ".join(text.splitlines()[:1])[:300]
    return UnexplainedError(
        f"torch.onnx cannot export this model{place}: {type(error).__name__}: {reason}. Rewrite "
        "that step with plain tensor operations, or export the model without it"
    )


def place_in(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The last line of the model's own code among ``frames``, as `` (file:line: code)``."""
    own = [
        (frame, line)
        for frame, line in frames
        if frame.f_globals.get("__name__", "torch").partition(".")[0] not in _LIBRARIES
    ]
    for last in traceback.StackSummary.extract(iter(own[-1:])):
        return f" ({Path(last.filename).name}:{last.lineno}: {last.line})"
    return ""

"""Comparing an exported graph with the model that it came from."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recipemgr.export.dynamic_axes_check import Probe
from recipemgr.export.failures import AxisError, ExportError, MismatchError
from recipemgr.export.markers import Markers
from recipemgr.export.signature import FlatModel
from recipemgr.quantization import suspended
from recipemgr.utils.onnx_runtime import open_session

if TYPE_CHECKING:
    from recipemgr.export.graph import Reference

TOLERANCE = 1e-3

_TRIALS = 12
_LEAST_SLICE = 8  # values; fewer may all be near zero by chance
_SLICE_FLOOR = 0.01  # of the whole output's size, added to that of a slice


class Checker(NamedTuple):
    """Compares exported files with a model, whose outputs have these ``names``."""

    flat: FlatModel
    marks: Markers
    names: Sequence[str]

    def arithmetic(self, path: Path, reference: Reference | None, probes: Iterable[Probe]) -> float:
        """The largest error of any output, or an ``ExportError`` if that is too large.

        A quantized graph's ``reference`` runs operator by operator, with no fused kernel.
        """
        file = _Runner(path)
        exact = None if reference is None else _Runner(reference.path, optimized=False)
        worst = 0.0
        for probe in probes:
            got = file.run(probe)
            rounded = defaultdict(list)
            if exact and reference:
                got = exact.run(probe)
                for sites, values in zip(reference.sites, got[len(self.names) :], strict=True):
                    for site in sites:
                        rounded[site].append(values)
            self.marks.graph_values = rounded
            with _OnnxTies():
                wanted = self.flat.run(probe.inputs)
            self.marks.graph_values = {}
            for name, ours, theirs in zip(self.names, wanted, got, strict=False):
                if (error := largest_error(ours, theirs)) > TOLERANCE:
                    raise _mismatch(probe, name, ours, theirs, error)
                worst = max(worst, error)
        return worst

    def kernels(self, path: Path) -> None:
        """Refuse a file in which this CPU's integer kernels stray further than rounding explains.

        Once ties are broken differently, two right results differ by about 1.4 times the error of
        quantization itself. An output near zero may do so by more, but not on every input.
        """
        file, straying = _Runner(path), dict.fromkeys(self.names, 0.0)
        for trial in range(_TRIALS):
            inputs = {name: _varied(tensor, trial) for name, tensor in self.flat.example.items()}
            wanted, got = self.flat.run(inputs), file.run(Probe(inputs))
            with suspended(self.flat):
                unrounded = self.flat.run(inputs)
            for name, ours, theirs, plain in zip(self.names, wanted, got, unrounded, strict=False):
                error, own = relative_error(ours, theirs), relative_error(ours, plain)
                if not (ours.is_floating_point() and 3 * own + 0.05 < error < math.inf):
                    straying.pop(name, None)
                elif name in straying:
                    straying[name] = error
            if not straying:
                return
        name, error = straying.popitem()
        raise ExportError(
            "nothing was written: the file's arithmetic is right, but ONNX Runtime's kernels for "
            f"this CPU change {name!r} by a relative error of {error:.2g}. Try portable=True, or "
            "another version of ONNX Runtime"
        )


def _varied(tensor: Tensor, trial: int) -> Tensor:
    """Change an input a little: scale its floats, or rotate its tokens along with their mask."""
    if not tensor.any() and (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return tensor + trial  # on zeros the model rounds nothing, but kernels round its biases
    if tensor.is_floating_point():
        return tensor * (1 - trial / 100)
    return tensor.roll(trial, 1) if tensor.dim() > 1 else tensor


class _OnnxTies(TorchFunctionMode):
    """Makes ``topk`` take the first of equal values, as ONNX does. Rounded scores often tie."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_stable_topk if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})


def _stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


class _Runner:
    """A session whose failures are ``ExportError``s. Its own have no base but ``Exception``."""

    def __init__(self, path: Path, optimized: bool = True) -> None:
        try:
            self._session: Any = open_session(path, optimized=optimized)
        except Exception as error:
            raise _cannot_run(error) from error

    def run(self, probe: Probe) -> list[Tensor]:
        names = (value.name for value in self._session.get_inputs())
        feed = dict(zip(names, (t.numpy() for t in probe.inputs.values()), strict=False))
        try:
            return [torch.from_numpy(output) for output in self._session.run(None, feed)]
        except Exception as error:
            if probe.label is None:
                raise _cannot_run(error) from error
            raise _size_fixed(probe, "fails") from error


def _cannot_run(error: Exception) -> ExportError:
    reason = str(error).rpartition(" : ")[2].strip()[:300]
    return ExportError(
        f"nothing was written: ONNX Runtime cannot run the export ({reason}). Use another "
        "operation or dtype there, or another opset"
    )


def _size_fixed(probe: Probe, symptom: str) -> AxisError:
    cause = f"with {probe.label} = {probe.size} the export {symptom}, as the model's code"
    return AxisError(f"{cause} takes that size for a constant", probe.label)


def _mismatch(probe: Probe, name: str, ours: Tensor, theirs: Tensor, error: float) -> ExportError:
    how = f"by a relative error of {error:.3g}, where {TOLERANCE} is allowed"
    if ours.shape != theirs.shape:
        how = f"by its shape, {list(theirs.shape)} against {list(ours.shape)}"
    if probe.label is not None:
        return _size_fixed(probe, f"differs from PyTorch in {name!r} {how}")
    return MismatchError(
        f"nothing was written: ONNX Runtime and PyTorch differ in {name!r} {how}. In eval mode, "
        "the model must give the same result on every call, and while it is traced"
    )


def _squares(wanted: Tensor, got: Tensor) -> tuple[Tensor, Tensor]:
    """The squared differences, and the squared values. Equal infinities do not differ."""
    wanted, got = wanted.double(), got.double()
    gaps = (got - wanted).masked_fill_(got == wanted, 0).square_().nan_to_num_(math.inf, math.inf)
    return gaps, wanted.nan_to_num(0, 0, 0).square_()


def relative_error(wanted: Tensor, got: Tensor) -> float:
    if wanted.shape != got.shape:
        return math.inf
    gaps, sizes = _squares(wanted, got)
    return float((gaps.sum() / sizes.sum()).sqrt()) if gaps.any() else 0.0


def largest_error(wanted: Tensor, got: Tensor) -> float:
    """The relative error of an output or of any slice, as boxes in pixels would hide scores."""
    worst = relative_error(wanted, got)
    if worst in (0, math.inf) or wanted.dim() < 2:
        return worst
    gaps, sizes = _squares(wanted, got)
    floor = _SLICE_FLOOR**2 * sizes.mean()
    for axis, length in enumerate(wanted.shape):
        if wanted.numel() >= _LEAST_SLICE * length:
            others = [other for other in range(wanted.dim()) if other != axis]
            ratios = gaps.mean(others) / (sizes.mean(others) + floor)
            worst = max(worst, float(ratios.max().sqrt()))
    return worst

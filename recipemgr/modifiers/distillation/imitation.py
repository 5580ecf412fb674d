"""The loss of recovery: how far a student's outputs and blocks are from those of its teacher."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calibration import Calibration, without_padding
from recipemgr.model.calling import map_tensors, tensors_in
from recipemgr.model.names import named_modules
from recipemgr.model.outputs import Metric, Rows, rows_of
from recipemgr.structure.blocks import all_blocks
from recipemgr.structure.removed import RemovedLayer

_TEMPERATURE = 2.0
_MEMORY = 0.95  # of the moving averages that put the terms on one scale
# Before a gradual recipe prunes, the terms are rounding noise. Scaled up, their gradients would
# fill Adam's second moment, and stall it for hundreds of steps.
_LEAST_SIZE = 1e-3
_OUTPUT_WEIGHT = 0.03  # the outputs give a far noisier gradient than the blocks
# The share of a gradient that passes from a block of feature maps to the one before. Among tokens
# none does, as the few texts that a late block nearly turns would drown out all others.
_PASSED = 0.6

Watch = Callable[[str, Tensor], Tensor]  # gets a block's output, and gives what is to replace it


class Imitation:
    """Runs the student and the teacher on a batch, and gives the loss.

    Each block learns to give the teacher's output from the input that it really gets, and what
    follows the last block learns from the model's outputs. Each term is divided by its recent size,
    so that the weights suit any model and kind of output.
    """

    def __init__(
        self, calibration: Calibration, teacher: nn.Module, metrics: Mapping[str, Metric]
    ) -> None:
        self._student, self._teacher, self._metrics = calibration, calibration.on(teacher), metrics
        self._blocks = _matched_blocks(calibration.model, teacher)
        self._channels: dict[str, Tensor] = {}
        self._variances: dict[str, float] = {}
        self._sizes: Tensor | None = None

    def loss(self, batch: Any) -> Tensor:
        expected, found, errors = self._run_both(batch)
        outputs = [
            metric.distances(expected[name].values, found[name].values, _TEMPERATURE).mean()
            for name, metric in self._metrics.items()
            if name in found and name in expected and len(found[name].values)
            if found[name].values.shape == expected[name].values.shape
        ]
        if not errors and not outputs:
            raise UserError("recovery finds no output of the model to compare with the dense one's")
        terms = torch.stack([*errors, *outputs])
        if not terms.requires_grad:
            raise UserError("recovery cannot train this model: its outputs have no gradient")
        sizes = terms.detach()
        if self._sizes is not None and self._sizes.shape == sizes.shape:
            sizes = sizes.lerp(self._sizes, _MEMORY)
        self._sizes = sizes
        weights = terms.new_tensor([1.0] * len(errors) + [_OUTPUT_WEIGHT] * len(outputs))
        return (terms / (sizes + _LEAST_SIZE) * weights).sum()

    @torch.no_grad()
    def relative_error(self, batches: Iterable[Any]) -> float | None:
        """Average the blocks' errors, if there are any blocks."""
        errors = [float(error) for batch in batches for error in self._run_both(batch)[2]]
        return fmean(errors) if errors else None

    def _run_both(self, batch: Any) -> tuple[dict[str, Rows], dict[str, Rows], list[Tensor]]:
        """Give both models' outputs, and each block's squared error over its variance."""
        masks, errors = self._student.token_masks(batch), list[Tensor]()
        wanted: dict[str, list[Tensor]] = defaultdict(list)  # a block may run several times

        def remember(name: str, theirs: Tensor) -> Tensor:
            wanted[name].append(theirs.clone())  # it may be changed in place
            return theirs

        def compare(name: str, ours: Tensor) -> Tensor:
            if not wanted[name] or not (pair := self._rows(name, ours, wanted[name].pop(0), masks)):
                return ours
            if not self._variances.get(name):
                self._variances[name] = float(pair[1].float().var(0, correction=0).mean())
            errors.append(torch.sub(*pair).float().square().mean() / (self._variances[name] or 1))
            return ours.detach().lerp(ours, _PASSED) if ours.dim() > 3 else ours.detach()

        with torch.no_grad():
            expected = self._run(self._teacher, batch, remember)
        return expected, self._run(self._student, batch, compare), errors

    def _run(self, calibration: Calibration, batch: Any, watch: Watch) -> dict[str, Rows]:
        modules = dict(named_modules(calibration.model))

        def hook(name: str, module: nn.Module, args: Any, output: Any) -> Any:
            first = next(tensors_in(output), None)
            if first is None or not first.is_floating_point() or first.dim() < 2:
                return None
            new = watch(name, first)
            return None if new is first else map_tensors(output, lambda t: new if t is first else t)

        with ExitStack() as hooks:
            for name in self._blocks:
                if name in modules:
                    hooks.enter_context(modules[name].register_forward_hook(partial(hook, name)))
            return rows_of(calibration, batch, calibration.output(batch))

    def _rows(
        self, name: str, ours: Tensor, theirs: Tensor, masks: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor] | None:
        """Turn a block's two outputs into rows that correspond, if their shapes allow that."""
        if ours.dim() == theirs.dim() == 4 and ours.shape[2:] != theirs.shape[2:]:  # smaller images
            theirs = F.interpolate(theirs, ours.shape[2:], mode="bilinear")
        if ours.dim() > 3:
            ours, theirs = ours.movedim(1, -1), theirs.movedim(1, -1)
        if ours.shape[:-1] != theirs.shape[:-1] or not ours.numel():
            return None
        ours, theirs = (without_padding(tensor, masks) for tensor in (ours, theirs))
        if ours.shape != theirs.shape:  # channels were cut, and each that is left finds its own
            if name not in self._channels:
                a, b = (F.normalize(t.float() - t.mean(0), dim=0) for t in (ours.detach(), theirs))
                self._channels[name] = (a.mT @ b).argmax(1)
            theirs = theirs.index_select(1, self._channels[name])
        return ours, theirs


def _matched_blocks(student: nn.Module, teacher: nn.Module) -> list[str]:
    """Name the blocks to compare. One before a gap has to give what the gap's last block gave."""
    modules, blocks = dict(named_modules(student)), all_blocks(teacher)
    return [
        name
        for name, following in zip(blocks, [*blocks[1:], ""], strict=False)
        if not isinstance(modules.get(following), RemovedLayer)
    ]

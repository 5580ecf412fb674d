"""The loss of recovery: how far a student's outputs and blocks are from those of its teacher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calibration import Calibration, without_padding
from recipemgr.model.calling import tensors_in
from recipemgr.model.names import named_modules
from recipemgr.model.outputs import Metric, rows_of
from recipemgr.structure.blocks import all_blocks
from recipemgr.structure.removed import RemovedLayer

_TEMPERATURE = 2.0
_MEMORY = 0.9  # of the moving averages that put the two terms on one scale
_OUTPUT_WEIGHT = 0.2  # the outputs give a far noisier gradient than the blocks


class Imitation:
    """Runs the student and the teacher on a batch, and gives the loss.

    The loss has a term for the models' outputs and one for those of their blocks. Each is divided
    by its recent size, so that their weights suit any model and kind of output.
    """

    def __init__(
        self, calibration: Calibration, teacher: nn.Module, metrics: Mapping[str, Metric]
    ) -> None:
        self._student, self._teacher, self._metrics = calibration, calibration.on(teacher), metrics
        self._blocks = _matched_blocks(calibration.model, teacher)
        self._channels: dict[str, Tensor] = {}
        self._sizes: Tensor | None = None

    def loss(self, batch: Any) -> Tensor:
        with torch.no_grad():
            expected, expected_blocks = self._run(self._teacher, batch)
        found, found_blocks = self._run(self._student, batch)
        masks = self._student.token_masks(batch)
        outputs = [
            metric.distances(expected[name].values, found[name].values, _TEMPERATURE).mean()
            for name, metric in self._metrics.items()
            if name in found and name in expected and len(found[name].values)
            if found[name].values.shape == expected[name].values.shape
        ]
        blocks = [
            error
            for name, ours in found_blocks.items()
            if name in expected_blocks
            if (error := self._error(name, ours, expected_blocks[name], masks)) is not None
        ]
        if not (kinds := [(w, t) for w, t in ((_OUTPUT_WEIGHT, outputs), (1.0, blocks)) if t]):
            raise UserError("recovery finds no output of the model to compare with the dense one's")
        terms = torch.stack([torch.stack(own).mean() for _, own in kinds])
        if not terms.requires_grad:
            raise UserError("recovery cannot train this model: its outputs have no gradient")
        sizes = terms.detach()
        if self._sizes is not None and self._sizes.shape == sizes.shape:
            sizes = sizes.lerp(self._sizes, _MEMORY)
        self._sizes = sizes
        return (terms / (sizes + 1e-12) * terms.new_tensor([weight for weight, _ in kinds])).sum()

    def _run(self, calibration: Calibration, batch: Any) -> tuple[Any, dict[str, Tensor]]:
        modules, blocks = dict(named_modules(calibration.model)), {}

        def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
            first = next(tensors_in(output), None)
            if first is not None and first.is_floating_point() and first.dim() > 1:
                blocks[name] = first.to(torch.float32, copy=True)  # it may be changed in place

        with ExitStack() as hooks:
            for name in self._blocks:
                if name in modules:
                    hooks.enter_context(modules[name].register_forward_hook(partial(note, name)))
            return rows_of(calibration, batch, calibration.output(batch)), blocks

    def _error(
        self, name: str, ours: Tensor, theirs: Tensor, masks: Sequence[Tensor]
    ) -> Tensor | None:
        """Compute a block's squared error over its variance, or None if the shapes do not match."""
        if ours.dim() == theirs.dim() == 4 and ours.shape[2:] != theirs.shape[2:]:  # smaller images
            theirs = F.interpolate(theirs, ours.shape[2:], mode="bilinear")
        if ours.dim() > 3:
            ours, theirs = ours.movedim(1, -1), theirs.movedim(1, -1)
        if ours.shape[:-1] != theirs.shape[:-1] or not ours.numel():
            return None
        ours, theirs = (without_padding(tensor, masks) for tensor in (ours, theirs))
        if ours.shape != theirs.shape:  # channels were cut, and each that is left finds its own
            if name not in self._channels:
                a, b = (F.normalize(t - t.mean(0), dim=0) for t in (ours.detach(), theirs))
                self._channels[name] = (a.mT @ b).argmax(1)
            theirs = theirs[:, self._channels[name]]
        variance = theirs.square().mean() - theirs.mean(0).square().mean()
        return F.mse_loss(ours, theirs) / variance.clamp_min(1e-12)


def _matched_blocks(student: nn.Module, teacher: nn.Module) -> list[str]:
    """Name the blocks to compare. One before a gap has to give what the gap's last block gave."""
    modules, blocks = dict(named_modules(student)), all_blocks(teacher)
    return [
        name
        for name, following in zip(blocks, [*blocks[1:], ""], strict=False)
        if not isinstance(modules.get(following), RemovedLayer)
    ]

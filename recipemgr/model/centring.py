"""Training layers as if their inputs had a mean of zero.

Inputs that come from a ReLU are all positive, so a step that moves a row of weights the same way
shifts the layer's mean output by far more than anything else it does. That alone limits the
learning rate. A batch norm in training mode would take the shift out, but needs large batches of
unaltered data. Here the shift is subtracted instead, and in the end goes into the bias.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.model.calibration import Calibration, without_padding
from recipemgr.model.layers import BatchNorm, Conv, channel_axis


@contextmanager
def centred(calibration: Calibration, batches: Sequence[Any]) -> Iterator[None]:
    """Within the block, no change of a weight moves its layer's mean output on ``batches``."""
    shifts = _shifts(calibration, batches)
    with ExitStack() as hooks:
        for shift in shifts:
            hooks.enter_context(shift.layer.register_forward_hook(shift.subtract))
        yield
    for shift in shifts:
        shift.make_permanent()


class _Shift:
    """How far a layer's mean output has moved, and the bias or batch norm that can undo that."""

    def __init__(self, layer: Any, mean_input: Tensor, norm: Any) -> None:
        self.layer, self._mean, self._norm = layer, mean_input, norm
        self._start = self._mean_output().detach()

    def _mean_output(self) -> Tensor:
        weight, groups = self.layer.weight, getattr(self.layer, "groups", 1)
        taps = weight.sum(tuple(range(2, weight.dim()))) if weight.dim() > 2 else weight
        with torch.autocast(weight.device.type, enabled=False):
            products: Tensor = taps.unflatten(0, (groups, -1)) @ self._mean.view(groups, -1, 1)
        return products.flatten()

    def subtract(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        shift = (self._mean_output() - self._start).to(output.dtype)
        return output - shift.view(-1, *[1] * (-1 - channel_axis(layer)))

    @torch.no_grad()
    def make_permanent(self) -> None:
        shift = self._mean_output() - self._start
        if self.layer.bias is not None:
            self.layer.bias -= shift
        else:
            self._norm.running_mean += shift


def _shifts(calibration: Calibration, batches: Sequence[Any]) -> list[_Shift]:
    """Measure the mean input of each layer that trains and has a bias or a batch norm after it."""
    means: dict[Any, list[Tensor]] = {}
    norms: dict[nn.Module, nn.Module] = {}
    latest: list[Any] = [None, None]  # the last of those layers to run, and its output

    def note_layer(layer: nn.Module, args: Any, output: Any) -> None:
        if args and args[0].numel():
            rows = without_padding(args[0].movedim(channel_axis(layer), -1), masks)
            means.setdefault(layer, []).append(rows.mean(0, dtype=torch.float32))
            latest[:] = layer, output

    def note_norm(norm: Any, args: Any) -> None:
        if args and args[0] is latest[1] and norm.running_mean is not None:
            norms[latest[0]] = norm

    with ExitStack() as hooks, torch.no_grad():
        for module in calibration.model.modules():
            if isinstance(module, BatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(note_norm))
            elif _is_plain(module) and module.weight.requires_grad:
                hooks.enter_context(module.register_forward_hook(note_layer))
        for batch in batches:
            masks = calibration.token_masks(batch)
            calibration.run(batch)
    return [
        _Shift(layer, torch.stack(own).mean(0).to(layer.weight), norms.get(layer))
        for layer, own in means.items()
        if (layer in norms if layer.bias is None else layer.bias.requires_grad)
    ]


def _is_plain(module: nn.Module) -> bool:
    """Tell whether it is one of torch's own layers, whose output is a product plus a bias."""
    is_own = type(module).forward.__module__.startswith("torch.nn.modules")
    return is_own and isinstance(module, (nn.Linear, Conv)) and not getattr(module, "transposed", 0)

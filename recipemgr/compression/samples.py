"""The user's batches: which calibrate, which are held out, and how outputs on those compare."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calibration import DEFAULT_BATCHES, Calibration
from recipemgr.model.calling import (
    LABELS,
    arguments_for,
    batches_from,
    map_tensors,
    split_batch,
    tensors_in,
)

MOST_SAMPLES = 512  # the one-shot pass keeps the activations of all of them at once
_HELD_OUT = 0.25

Outputs = list[Tensor]  # the floating-point outputs for one batch


@dataclass(frozen=True)
class Samples:
    """The first batches of a loader. The last quarter is held out, unless there is only one."""

    model: nn.Module
    batches: Sequence[Any]

    @classmethod
    def draw(cls, model: nn.Module, loader: Iterable[Any]) -> Samples:
        if isinstance(loader, (Tensor, Mapping, str)):
            raise UserError(
                f"calibration_dataloader must give batches, but is a {type(loader).__name__}: "
                "for one batch, pass [batch]"
            )
        batches, count = list[Any](), 0
        with torch.random.fork_rng(devices=[]):
            drawn = batches_from(lambda: loader, "calibration_dataloader", endless=False)
            for batch in itertools.islice(drawn, DEFAULT_BATCHES):
                batches.append(batch)
                count += _size(model, _inputs(model, batch))
                if count >= MOST_SAMPLES and len(batches) > 1:
                    break
        return cls(model, batches)

    @property
    def fitting(self) -> Sequence[Any]:
        return self.batches[: -len(self.held_out)] or self.batches

    @property
    def held_out(self) -> Sequence[Any]:
        return self.batches[-math.ceil(len(self.batches) * _HELD_OUT) :]

    def first_input(self) -> Any:
        """The first sample, as a batch of one."""
        return _sliced(self.model, _inputs(self.model, self.batches[0]), slice(1))

    def held_out_inputs(self, size: int | None = None) -> Iterator[Any]:
        """Without their labels, and in batches of at most ``size``."""
        for batch in self.held_out:
            inputs = _inputs(self.model, batch)
            count = _size(self.model, inputs)
            for start in range(0, count, size or count):
                yield _sliced(self.model, inputs, slice(start, start + (size or count)))

    def outputs(self, model: nn.Module) -> list[Outputs]:
        """What ``model``, which is in eval mode, makes of the held-out batches."""
        with torch.no_grad():
            return [float_outputs(model, inputs) for inputs in self.held_out_inputs()]


def _inputs(model: nn.Module, batch: Any) -> Any:
    inputs, _ = split_batch(model, batch)
    if isinstance(inputs, Mapping):  # given labels, a model would return its loss too
        return {key: value for key, value in inputs.items() if key not in LABELS}
    return inputs


def _is_list_of_samples(model: nn.Module, inputs: Any) -> bool:
    args, _ = arguments_for(model, inputs)
    return isinstance(inputs, list) and len(args) == 1 and args[0] is inputs


def _size(model: nn.Module, inputs: Any) -> int:
    if _is_list_of_samples(model, inputs):
        return len(inputs)
    if not (size := next((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), 0)):
        raise UserError("each batch of calibration_dataloader must hold a tensor of samples")
    return size


def _sliced(model: nn.Module, inputs: Any, part: slice) -> Any:
    if _is_list_of_samples(model, inputs):
        return inputs[part]
    size = _size(model, inputs)
    return map_tensors(inputs, lambda t: (t[part] if t.shape[:1] == (size,) else t).clone())


def float_outputs(model: nn.Module, inputs: Any) -> Outputs:
    """Infinite values, as masked logits have, count as zero."""
    outputs = tensors_in(Calibration(model, []).run((inputs, None)))
    return [t.float().nan_to_num(0, 0, 0) for t in outputs if t.is_floating_point() and t.dim()]


def variances(dense: Sequence[Outputs]) -> list[float]:
    """Of each output, over all its values in all batches."""
    joined = (torch.cat([t.flatten() for t in output]) for output in zip(*dense, strict=False))
    return [float(values.var()) if len(values) > 1 else 0.0 for values in joined]


def squared_error(dense: Sequence[Outputs], outputs: Sequence[Outputs]) -> float:
    """Relative to the variance, as the mean over the outputs that vary."""
    spreads = variances(dense)
    errors = [
        float((ours - theirs).square().mean()) / spread if ours.shape == theirs.shape else 1.0
        for batch in zip(dense, outputs, strict=True)
        for theirs, ours, spread in zip(*batch, spreads, strict=False)
        if spread and theirs.numel()
    ]
    return sum(errors) / len(errors)


def agreement(dense: Sequence[Outputs], outputs: Sequence[Outputs]) -> float:
    """In percent, how often the first output has the dense model's top class.

    Classes are on the last axis, or in an image on the second. An output that has only one gets
    100 less its error in percent of its deviation.
    """
    pairs = [(theirs[0], ours[0]) for theirs, ours in zip(dense, outputs, strict=True)]
    first = pairs[0][0]
    axis = 1 if first.dim() > 3 else -1
    if first.dim() == 1 or first.shape[axis] == 1 or any(a.shape != b.shape for a, b in pairs):
        return 100 * max(1 - math.sqrt(squared_error(dense, outputs)), 0)
    hits = torch.cat([(a.argmax(axis) == b.argmax(axis)).flatten() for a, b in pairs])
    return 100 * float(hits.double().mean())

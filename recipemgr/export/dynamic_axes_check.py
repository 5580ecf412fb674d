"""The example at other sizes of its dynamic axes, to check an export on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from recipemgr.export.signature import BATCH, Axes, FlatModel, usual_label
from recipemgr.quantization import suspended

Inputs = Mapping[str, Tensor]
Limits = Mapping[str, tuple[float, float]]  # by an axis's name: the sizes that a trace holds for
Verdicts = dict[tuple[torch.Size, ...], str | None]  # by the inputs' shapes: why the model fails

_LARGEST_PROBE = 2**22  # values, in the inputs that go beyond a trace's limits


class Probe(NamedTuple):
    """Inputs in which the axis called ``label`` has this ``size``."""

    inputs: Inputs
    label: str | None = None
    size: int = 0


class Sizes:
    """Finds other sizes that the model takes. ``refusals`` has its last error for each axis."""

    def __init__(self, flat: FlatModel, axes: Mapping[str, Axes], verdicts: Verdicts) -> None:
        self._flat, self._verdicts = flat, verdicts
        self._places = [(n, a, label) for n in flat.example for a, label in axes[n].items()]
        self.example = {label: flat.example[n].shape[a] for n, a, label in self._places}
        self.refusals: dict[str, str] = {}

    def usual(self, label: str) -> list[Probe]:
        """A little larger, much larger and smaller. Many models take only multiples of 32."""
        size = self.example[label]
        choices = [(size + 1, size + 8, size + 32), (2 * size,), (size // 2, size - 1, size - 32)]
        if label == BATCH:
            choices = [(size + 1,), (2 * size + 1,), (1,)]
        firsts = (next(self._accepted(label, sizes), None) for sizes in choices)
        return list({probe.size: probe for probe in firsts if probe}.values())

    def beyond(self, limits: Limits) -> list[Probe]:
        """Just outside the sizes for which the exporter saw the model's code take one path."""
        values = sum(tensor.numel() for tensor in self._flat.example.values())
        probes: list[Probe] = []
        for label, (least, most) in limits.items():
            size = self.example[label]
            below = [int(least) - 1] if least > 2 else []  # it never traces fewer than 2
            is_near = math.isfinite(most) and values * most <= _LARGEST_PROBE * size
            probes += self._accepted(label, [*below, int(most) + 1] if is_near else below)
        return probes

    def for_tracing(self, probes: Iterable[Probe]) -> Inputs:
        """The example with no dynamic axis of size 1, which a trace would take for fixed."""
        inputs: Inputs = self._flat.example
        for label, size in self.example.items():
            if size == 1 and (probe := next((p for p in probes if p.label == label), None)):
                inputs = self._resized(inputs, {label}, probe.size)
        return inputs

    def in_order(self, traced: Inputs, probes: Iterable[Probe]) -> list[Probe]:
        """All inputs to check, each once. The traced ones go first: no axis is to blame there."""
        single = next((label for label, size in self.example.items() if size == 1), None)
        distinct: dict[object, Probe] = {}
        for probe in (Probe(traced), Probe(self._flat.example, single, 1), *probes):
            distinct.setdefault(tuple(tensor.shape for tensor in probe.inputs.values()), probe)
        return list(distinct.values())

    def _accepted(self, label: str, sizes: Iterable[int]) -> Iterator[Probe]:
        # Axes of one length may be one axis by two names.
        alike = {other for other, size in self.example.items() if size == self.example[label]}
        twins = self._twins(label)
        groups = dict.fromkeys([twins, twins | alike - {BATCH}])
        for size in sizes:
            for labels in groups if 0 < size != self.example[label] else ():
                if self._takes(inputs := self._resized(self._flat.example, labels, size), label):
                    yield Probe(inputs, label, size)
                    break

    def _twins(self, label: str) -> frozenset[str]:
        """An unnamed axis goes with the same one of inputs of its shape: tokens and their mask."""
        unnamed = {
            own: (axis, self._flat.example[name].shape)
            for name, axis, own in self._places
            if own == usual_label(name, axis)
        }
        return frozenset({label, *(own for own in unnamed if unnamed[own] == unnamed.get(label))})

    def _resized(self, inputs: Inputs, labels: Iterable[str], size: int) -> Inputs:
        """Cut short or repeated, which keeps tokens and masks valid."""
        resized = dict(inputs)
        for name, axis, label in self._places:
            if label in labels:
                chosen = torch.arange(size) % max(inputs[name].shape[axis], 1)
                resized[name] = resized[name].index_select(axis, chosen)
        return resized

    def _takes(self, inputs: Inputs, label: str) -> bool:
        shapes = tuple(tensor.shape for tensor in inputs.values())
        if shapes not in self._verdicts:
            self._verdicts[shapes] = self._refusal(inputs)
        if (refusal := self._verdicts[shapes]) is not None:
            self.refusals[label] = refusal
        return refusal is None

    def _refusal(self, inputs: Inputs) -> str | None:
        try:
            with suspended(self._flat):
                outputs = self._flat.run(inputs)
        except Exception as error:  # whatever the model makes of a shape that it does not expect
            return str(error)
        if len(outputs) != self._flat.output_count:
            return "it then returns another number of tensors"
        return "it then returns NaN" if any(output.isnan().any() for output in outputs) else None

"""How sparse a model is and what is quantized, by layer and in total."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from recipemgr.model.layers import is_weight
from recipemgr.model.multiplications import count_multiplications
from recipemgr.model.names import Targets
from recipemgr.model.ranks import count_zeros
from recipemgr.quantization.coverage import float_operations, weight_states
from recipemgr.utils.table import Table, paragraph
from recipemgr.utils.text import one_line

__all__ = ["LayerReport", "SparsityReport", "sparsity_report"]

_COUNTS = ("values", "zeros", "sparsity", "multiplications")
_HEADINGS = ("weight", "shape", *_COUNTS, "stored as", "note")


@dataclass(frozen=True)
class LayerReport:
    """One weight's row in a ``SparsityReport``.

    Attributes:
        name: The parameter's name.
        shape: Its shape.
        total: The number of its values.
        zeros: How many of them are zero.
        bits: The width that it is quantized to, or None if it is in float.
        note: In a quantized model, why it is in float or only partly quantized.
        multiplications: How many it takes part in on the example input, those by zero included.
            None without an example input.

    Example:
        >>> LayerReport("fc.weight", (2, 4), total=8, zeros=6).sparsity
        0.75
    """

    name: str
    shape: tuple[int, ...]
    total: int
    zeros: int
    bits: int | None = None
    note: str = ""
    multiplications: int | None = None

    @property
    def sparsity(self) -> float:
        """The fraction of the values that are zero."""
        return self.zeros / self.total if self.total else 0.0

    @property
    def quantized(self) -> bool:
        """Whether the weight is quantized."""
        return self.bits is not None


@dataclass(frozen=True, repr=False)
class SparsityReport:
    """A model's sparsity and quantization. It prints as a table, in a notebook too.

    The totals are over the weights listed, so biases and normalization layers do not count.

    Attributes:
        layers: A ``LayerReport`` for each weight, in the model's order. A tied one counts once.
        notes: Operations of a quantized model that stay in float, and why.

    Example:
        >>> SparsityReport([LayerReport("fc.weight", (2, 4), total=8, zeros=6)]).sparsity
        0.75
    """

    layers: Sequence[LayerReport]
    notes: Sequence[str] = ()

    @property
    def total(self) -> int:
        """The number of values in all weights."""
        return sum(layer.total for layer in self.layers)

    @property
    def zeros(self) -> int:
        """The number of zeros in all weights."""
        return sum(layer.zeros for layer in self.layers)

    @property
    def sparsity(self) -> float:
        """The fraction of the values that are zero."""
        return self.zeros / self.total if self.total else 0.0

    @property
    def multiplications(self) -> int | None:
        """The multiplications by all weights on the example input, or None without one."""
        counts = [n for layer in self.layers if (n := layer.multiplications) is not None]
        return sum(counts) if counts else None

    @property
    def weighted_sparsity(self) -> float | None:
        """The fraction of those that are by zero, which predicts speed. None without an input."""
        if (total := self.multiplications) is None:
            return None
        by_zero = sum(layer.sparsity * (layer.multiplications or 0) for layer in self.layers)
        return by_zero / total if total else 0.0

    @property
    def quantized(self) -> bool:
        """Whether any weight is quantized."""
        return any(layer.quantized for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain data, ready for JSON.

        Returns:
            ``total``, ``zeros``, ``sparsity``, ``quantized``, ``notes``, and ``layers`` with a
            dict for each weight. With an example input, also ``multiplications`` and
            ``weighted_sparsity``.
        """

        def figures(of: LayerReport | SparsityReport) -> dict[str, Any]:
            return {key: getattr(of, key) for key in ("total", "zeros", "sparsity", "quantized")}

        layers = [
            {**dataclasses.asdict(layer), "shape": list(layer.shape), **figures(layer)}
            for layer in self.layers
        ]
        plain = {**figures(self), "layers": layers, "notes": list(self.notes)}
        if self.multiplications is None:
            for row in layers:
                del row["multiplications"]
            return plain
        return plain | {key: getattr(self, key) for key in ("multiplications", "weighted_sparsity")}

    def _table(self) -> Table:
        def counts(of: LayerReport | SparsityReport) -> tuple[str, ...]:
            work = "" if of.multiplications is None else f"{of.multiplications:,}"
            return f"{of.total:,}", f"{of.zeros:,}", f"{of.sparsity:.2%}", work

        rows = []
        for layer in self.layers:
            shape = "x".join(map(str, layer.shape))
            stored = f"INT{layer.bits}" if layer.quantized else "float"
            rows.append((layer.name, shape, *counts(layer), stored, layer.note))
        quantized = sum(layer.quantized for layer in self.layers)
        stored = f"{quantized} of {len(self.layers)} quantized" if quantized else "float"
        return Table(_HEADINGS, [*rows, ("total", "", *counts(self), stored, "")], _COUNTS)

    def _footnotes(self) -> list[str]:
        if self.weighted_sparsity is None:
            return list(self.notes)
        return [f"Sparsity weighted by multiplications: {self.weighted_sparsity:.2%}", *self.notes]

    def __str__(self) -> str:
        return "\n".join([str(self._table()), *map(one_line, self._footnotes())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return "".join([self._table().html(), *map(paragraph, self._footnotes())])


def sparsity_report(model: nn.Module, example_input: Any = None) -> SparsityReport:
    """Count the zeros of each weight, and say which are quantized and why any is not.

    Args:
        model: Any model. If it is sharded, every rank must make the call.
        example_input: A tensor, or a tuple or dict of arguments. With it, the model runs once in
            eval mode, and the report also counts each weight's multiplications. Products of
            two activations, such as attention scores, have no weight and are not counted.

    Returns:
        A row for each weight of a linear, convolutional, embedding, attention or recurrent
        layer and for each set of fused experts, and the totals over them.

    Raises:
        UserError: The model does not run on ``example_input``, or is sharded and has one.

    Example:
        >>> layer = nn.Linear(4, 4)
        >>> _ = nn.init.eye_(layer.weight)
        >>> sparsity_report(layer).sparsity
        0.75
        >>> import torch
        >>> sparsity_report(layer, torch.ones(2, 4)).multiplications
        32
    """
    states, weights = weight_states(model), reported_weights(model)
    layers = [
        LayerReport(name, tuple(w.shape), w.numel(), count_zeros(w), *states.get(name, (None, "")))
        for name, w in weights.items()
    ]
    if example_input is not None:
        counts = count_multiplications(model, example_input, weights)
        layers = [dataclasses.replace(row, multiplications=counts[row.name]) for row in layers]
    return SparsityReport(tuple(layers), tuple(float_operations(model)))


def reported_weights(model: nn.Module) -> dict[str, Tensor]:
    """The prunable weights, and the other matrices that layers hold, as an LSTM does."""
    targets = Targets(model)
    prunable = targets.prunable  # a tied weight may be prunable only under its second name
    return {
        name: param
        for name, param in targets.parameters.items()
        for path, _, attribute in [name.rpartition(".")]
        if name in prunable or is_weight(targets.modules[path], attribute, param)
    }

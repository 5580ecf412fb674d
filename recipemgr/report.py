"""How sparse a model is and what is quantized, by layer and in total."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from recipemgr.model.names import Targets
from recipemgr.model.ranks import count_zeros
from recipemgr.quantization.coverage import float_operations, weight_states
from recipemgr.utils.table import Table, one_line, paragraph

__all__ = ["LayerReport", "SparsityReport", "sparsity_report"]

_COUNTS = ("values", "zeros", "sparsity")
_HEADINGS = ("weight", "shape", *_COUNTS, "stored as", "note")


@dataclass(frozen=True)
class LayerReport:
    """One weight. ``bits`` is None if it is in float, and ``note`` then says why."""

    name: str
    shape: tuple[int, ...]
    total: int
    zeros: int
    bits: int | None = None
    note: str = ""

    @property
    def sparsity(self) -> float:
        return self.zeros / self.total if self.total else 0.0

    @property
    def quantized(self) -> bool:
        return self.bits is not None


@dataclass(frozen=True, repr=False)
class SparsityReport:
    """Totals are over the weights listed: those of Linear, Conv, Embedding and attention."""

    layers: Sequence[LayerReport]
    notes: Sequence[str] = ()

    @property
    def total(self) -> int:
        return sum(layer.total for layer in self.layers)

    @property
    def zeros(self) -> int:
        return sum(layer.zeros for layer in self.layers)

    @property
    def sparsity(self) -> float:
        return self.zeros / self.total if self.total else 0.0

    @property
    def quantized(self) -> bool:
        """Whether any weight is."""
        return any(layer.quantized for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON."""

        def figures(of: LayerReport | SparsityReport) -> dict[str, Any]:
            return {key: getattr(of, key) for key in ("total", "zeros", "sparsity", "quantized")}

        layers = [
            {**dataclasses.asdict(layer), "shape": list(layer.shape), **figures(layer)}
            for layer in self.layers
        ]
        return {**figures(self), "layers": layers, "notes": list(self.notes)}

    def _table(self) -> Table:
        def counts(of: LayerReport | SparsityReport) -> tuple[str, ...]:
            return f"{of.total:,}", f"{of.zeros:,}", f"{of.sparsity:.2%}"

        rows = []
        for layer in self.layers:
            shape = "x".join(map(str, layer.shape))
            stored = f"INT{layer.bits}" if layer.quantized else "float"
            rows.append((layer.name, shape, *counts(layer), stored, layer.note))
        quantized = sum(layer.quantized for layer in self.layers)
        stored = f"{quantized} of {len(self.layers)} quantized" if quantized else "float"
        return Table(_HEADINGS, [*rows, ("total", "", *counts(self), stored, "")], _COUNTS)

    def __str__(self) -> str:
        return "\n".join([str(self._table()), *map(one_line, self.notes)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return "".join([self._table().html(), *map(paragraph, self.notes)])


def sparsity_report(model: nn.Module) -> SparsityReport:
    """Count the zeros of each weight, and say which are quantized and why any is not.

    If the model is sharded, every rank must call.
    """
    states = weight_states(model)
    layers = [
        LayerReport(name, tuple(w.shape), w.numel(), count_zeros(w), *states.get(name, (None, "")))
        for name, w in _weights(model)
    ]
    return SparsityReport(tuple(layers), tuple(float_operations(model)))


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The prunable weights, and the other matrices that layers hold, as an LSTM does."""
    targets = Targets(model)
    prunable = targets.prunable
    for name, param in targets.parameters.items():
        holder = targets.modules[name.rpartition(".")[0]]
        computed = ".parametrizations." in f".{name}" or name.endswith(("weight_orig", "weight_v"))
        own = isinstance(holder, (nn.RNNBase, nn.RNNCellBase, nn.Bilinear))
        if name in prunable or ((own or computed) and param.dim() > 1):
            yield name, param

"""How sparse a model is and what is quantized, by layer and in total."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.distributed import Shards, local
from recipemgr.errors import printable
from recipemgr.quantization.coverage import float_operations, weight_states
from recipemgr.targets import Targets

__all__ = ["LayerReport", "SparsityReport", "sparsity_report"]

_HEADINGS = ("weight", "shape", "values", "zeros", "sparsity", "stored as", "note")
_RIGHT_ALIGNED = (2, 3, 4)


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

    def _rows(self) -> list[Sequence[str]]:
        def counts(of: LayerReport | SparsityReport) -> tuple[str, ...]:
            return f"{of.total:,}", f"{of.zeros:,}", f"{of.sparsity:.2%}"

        rows: list[Sequence[str]] = [_HEADINGS]
        for layer in self.layers:
            stored = f"INT{layer.bits}" if layer.quantized else "float"
            rows.append(
                (layer.name, "x".join(map(str, layer.shape)), *counts(layer), stored, layer.note)
            )
        quantized = (
            f"{sum(layer.quantized for layer in self.layers)} of {len(self.layers)} quantized"
        )
        rows.append(("total", "", *counts(self), quantized if self.quantized else "float", ""))
        columns = len(_HEADINGS) - (not any(layer.note for layer in self.layers))
        return [[_one_line(cell) for cell in row[:columns]] for row in rows]

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.rjust(widths[i]) if i in _RIGHT_ALIGNED else cell.ljust(widths[i])
                for i, cell in enumerate(row)
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, *map(_one_line, self.notes)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            sides = ["right" if i in _RIGHT_ALIGNED else "left" for i in range(len(row))]
            cells = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head, *body, total = self._rows()
        return (
            f"<table><thead>{line(head, 'th')}</thead>"
            f"<tbody>{''.join(line(row, 'td') for row in body)}</tbody>"
            f"<tfoot>{line(total, 'th')}</tfoot></table>"
        ) + "".join(f"<p>{html.escape(_one_line(note))}</p>" for note in self.notes)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def sparsity_report(model: nn.Module) -> SparsityReport:
    """Count the zeros of each weight, and say which are quantized and why any is not.

    If the model is sharded, every rank must call.
    """
    states = weight_states(model)
    layers = [
        LayerReport(name, tuple(w.shape), w.numel(), _count_zeros(w), *states.get(name, (None, "")))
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


def _count_zeros(weight: Tensor) -> int:
    own = local(weight)
    return Shards(weight).total(own.numel() - int(torch.count_nonzero(own)))

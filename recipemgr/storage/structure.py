"""What must be rebuilt in a freshly built model before saved weights fit it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from recipemgr import quantization
from recipemgr.structure.saving import guard_methods
from recipemgr.structure.shapes import restore_layout, shrunk_layout


class Structure(NamedTuple):
    """A model's shrunk or removed layers and its quantizers, as plain data. None if it has none."""

    layout: dict[str, Any] | None
    quantization: dict[str, Any] | None

    @classmethod
    def of(cls, model: nn.Module) -> Structure:
        return cls(shrunk_layout(model), quantization.describe(model))

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Structure:
        return cls(saved.get("layout"), saved.get("quantization"))

    def to_dict(self) -> dict[str, Any]:
        return self._asdict()

    def apply(self, model: nn.Module) -> None:
        """Resize the model's layers and install its quantizers. Weights are loaded afterwards."""
        restore_layout(model, self.layout)
        quantization.rebuild(model, self.quantization)
        guard_methods(model, has_structure=any(self))

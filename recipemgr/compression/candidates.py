"""Building the model that a plan describes, and exporting it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from recipemgr.compression.levers.channels import Channels
from recipemgr.compression.plan import DENSE, CompressionPlan
from recipemgr.compression.recipe_text import describe, recipe_of
from recipemgr.compression.samples import Samples
from recipemgr.errors import UserError
from recipemgr.export.onnx import export_onnx
from recipemgr.model.calling import copy_model, device_of, to_device
from recipemgr.model.names import Targets, unwrap
from recipemgr.quantization import is_quantized
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.structure.shrink import shrink


class Built(NamedTuple):
    """A compressed model, and the warnings that are due if it becomes the result."""

    plan: CompressionPlan
    model: nn.Module
    warnings: list[str]


class CandidateBuilder:
    """Applies plans to copies of a model. It keeps only the latest result."""

    def __init__(self, model: nn.Module, loader: Iterable[Any], example: Any = None) -> None:
        if is_quantized(model):
            raise UserError("the model is quantized already: the search starts from a float one")
        self.model = copy_model(unwrap(model), "compressing").eval()
        self.model.zero_grad()
        self.targets, self.samples = Targets(self.model), Samples.draw(self.model, loader)
        example = self.samples.first_input() if example is None else example
        self.example = to_device(example, device_of(self.model))
        self._latest = self._dense = Built(DENSE, self.model, [])

    def name(self, plan: CompressionPlan) -> str:
        return describe(plan, self.targets)

    def recipe(self, plan: CompressionPlan, heading: str = "") -> str:
        return recipe_of(plan, self.targets, len(self.samples.fitting.batches), heading)

    def build(self, plan: CompressionPlan) -> Built:
        """Apply the plan's recipe, just as a user would."""
        if plan == DENSE:
            return self._dense
        if plan != self._latest.plan:
            self._latest = self._dense  # frees it
            model = copy_model(self.model, "compressing")
            inputs = {"example_input": self.example} if plan.of(Channels.name) else {}
            with _held_warnings() as messages:
                ScheduledModifierManager.from_yaml(self.recipe(plan)).apply(
                    model, calibration_dataloader=self.samples.fitting.batches, quiet=True, **inputs
                )
                model = shrink(model, self.example) if inputs else model
            self._latest = Built(plan, model, messages)
        return self._latest

    def export(self, model: nn.Module, path: Path) -> Path:
        with _held_warnings():  # they are for the user's own export
            return export_onnx(model, self.example, path).path


@contextmanager
def _held_warnings() -> Iterator[list[str]]:
    """Hold back the warnings of a candidate that the user may never see."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is UserWarning]

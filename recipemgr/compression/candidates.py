"""Building the model that a plan describes, and exporting it."""

from __future__ import annotations

import gc
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from recipemgr.compression.levers.resolution import side_of
from recipemgr.compression.plan import DENSE, CompressionPlan
from recipemgr.compression.recipe_text import describe, recipe_of
from recipemgr.compression.samples import Samples
from recipemgr.errors import UserError
from recipemgr.export.onnx import export_onnx
from recipemgr.model.calling import copy_model, device_of, to_device
from recipemgr.model.names import Targets, unwrap
from recipemgr.model.outputs import Kind, Reference
from recipemgr.model.resolution import Shrinking
from recipemgr.quantization import is_quantized
from recipemgr.recipe.manager import ScheduledModifierManager


class Built(NamedTuple):
    """A compressed model, and the warnings that are due if it becomes the result."""

    plan: CompressionPlan
    model: nn.Module
    warnings: list[str]
    training_seconds: float = 0.0


class CandidateBuilder:
    """Applies plans to copies of a model. It keeps only the latest result.

    Attributes:
        model: A copy of the user's model, in eval mode.
        reference: Its outputs on the choosing samples.
        seconds_a_sample: How long those took.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        example: Any = None,
        *,
        validation: Iterable[Any] | None = None,
        trains: bool = False,
        kind: Kind | None = None,
    ) -> None:
        if is_quantized(model):
            raise UserError("the model is quantized already: the search starts from a float one")
        self.model = copy_model(unwrap(model), "compressing").eval()
        self.model.zero_grad()
        self.targets = Targets(self.model)
        self.samples = Samples.draw(self.model, loader, validation, trains, kind)
        example = self.samples.first_input() if example is None else example
        self.example = to_device(example, device_of(self.model))
        start = time.monotonic()
        self.reference = Reference.of(self.samples.choosing, kind)
        self.seconds_a_sample = (time.monotonic() - start) / sum(self.samples.choosing.sizes)
        if not self.reference.metrics:
            raise UserError("nothing to measure: the model's outputs are not finite floats")
        if validation is None:
            self.samples = self.samples.like_new(self.reference)
        if self.samples.variations:
            self.reference = self.reference.over(self.samples.choosing)
        self._latest = self._dense = Built(DENSE, self.model, [])

    def name(self, plan: CompressionPlan) -> str:
        return describe(plan, self.targets)

    def recipe(self, plan: CompressionPlan, heading: str = "") -> str:
        return recipe_of(plan, self.targets, self.samples, self.reference.kind, heading)

    def shrunk(self, plan: CompressionPlan, inputs: Any) -> Any:
        """Return inputs at the resolution that a plan's model takes."""
        side = side_of(plan)
        return Shrinking.to(side, self.example)(inputs) if side else inputs

    def on_whole_images(self, built: Built) -> nn.Module:
        """Return a model that takes the same inputs as the dense one."""
        if not (side := side_of(built.plan)):
            return built.model
        twin = copy_model(built.model, "compressing")
        Shrinking.to(side, self.example).before(twin)
        return twin

    def build(self, plan: CompressionPlan, check: Callable[[], None] = lambda: None) -> Built:
        """Apply the plan's recipe as a user would. ``check`` may stop that at any forward pass."""
        if plan == DENSE:
            return self._dense
        if plan != self._latest.plan:
            self._latest = self._dense
            gc.collect()  # a quantized model has cycles, and would linger
            model = copy_model(self.model, "compressing")
            if plan.steps:  # recovery shrinks them itself, but not for its teacher
                batches = self.samples.training.batches
            else:
                batches = [self.shrunk(plan, batch) for batch in self.samples.fitting.batches]
            manager = ScheduledModifierManager.from_yaml(self.recipe(plan))
            starts: list[float] = []  # of the passes with gradients, of which the last are steps

            def note(*_: object) -> None:
                check()
                if torch.is_grad_enabled():
                    starts.append(time.monotonic())

            with _held_warnings() as messages, model.register_forward_pre_hook(note):
                manager.apply(model, calibration_dataloader=batches, quiet=True)
            steps = starts[max(len(starts) - plan.steps, 0) :]
            self._latest = Built(plan, model, messages, steps[-1] - steps[0] if steps else 0.0)
        return self._latest

    def export(self, built: Built, path: Path) -> None:
        with _held_warnings():  # they are for the user's own export
            export_onnx(built.model, self.shrunk(built.plan, self.example), path)


@contextmanager
def _held_warnings() -> Iterator[list[str]]:
    """Hold back the warnings of a candidate that the user may never see."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is UserWarning]

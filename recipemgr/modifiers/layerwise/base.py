"""What the modifiers that work from calibration data share: their fields, and their one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any, ClassVar, Self, TypeVar

import torch
from pydantic import model_validator
from torch import Tensor, nn

from recipemgr.errors import RecipeError, UserError, raise_together, warn
from recipemgr.layerwise.importance import Importance, importance_of
from recipemgr.layerwise.layers import Layer, layers_of
from recipemgr.layerwise.pipeline import walk
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.calibration import DEFAULT_BATCHES, Calibration, draw_batches
from recipemgr.model.devices import refuse_offloaded
from recipemgr.model.names import Targets
from recipemgr.model.ranks import broadcast_, is_sharded
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.fields import Epoch, Index, Params
from recipemgr.modifiers.quantization.modifier import QuantizationModifier
from recipemgr.quantization.calibration import calibrate
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.grid import has_seen_data
from recipemgr.quantization.install import quantizers
from recipemgr.utils.clock import UNSET, Window, reached
from recipemgr.utils.progress import Reporter
from recipemgr.utils.text import few

_NEEDS_DATA = "it works from data: pass calibration_dataloader="


class LayerwiseModifier(Modifier):
    """The fields of every modifier that acts once, from calibration data."""

    end_epoch: Epoch = UNSET
    """Must be -1 or `start_epoch`: it acts once, and its result stays."""
    ignore: Params | None = None
    """Module names, class names or `re:PATTERN`, to leave as they are."""
    num_calibration_steps: Index | None = DEFAULT_BATCHES
    """The most batches of `calibration_dataloader` to use; null is 128. With 0, none is needed."""

    @model_validator(mode="after")
    def _acts_once(self) -> Self:
        if self.end_epoch not in (UNSET, self.window.start):
            raise RecipeError("must be -1: it acts once, and its result stays", field="end_epoch")
        return self

    @property
    def window(self) -> Window:
        start = max(self.start_epoch, 0.0)
        return Window(start, start)

    @property
    def most_batches(self) -> int:
        """How many calibration batches it reads at the most.

        :meta private:
        """
        steps = self.num_calibration_steps
        return DEFAULT_BATCHES if steps is None else steps


L = TypeVar("L", bound=LayerwiseModifier)


class Step(Action[L]):
    """One modifier's part in the pass. All that start together share that pass."""

    # Within a layer, steps act in this order: smoothing, pruning, quantizing.
    order: ClassVar[int]
    needs_gram: ClassVar[bool] = False
    # Steps that take channels out have a pass of their own, before that of the others.
    reshapes: ClassVar[bool] = False

    layers: dict[str, Layer]
    needs_data: bool
    importance: Mapping[str, Importance] = MappingProxyType({})  # if `prepare` has measured it
    measure_importance: Callable[[], Mapping[str, Importance]]  # once for all steps of the pass
    _has_acted = False

    @property
    def takes_rough_statistics(self) -> bool:
        """Whether three digits will do, as they do where the damping is strong."""
        return self.needs_gram

    def enrol(self, layers: dict[str, Layer]) -> None:
        """Check that ``layers`` can be compressed, and join the run's other steps."""
        self.layers, self.needs_data = layers, self._cannot_act_without_data()
        if self.context.purpose != "structure":
            refuse_offloaded({name: layer.weight for name, layer in layers.items()}, "compress")
        raise_together(self._obstacles())
        computing_device(self.context.options)
        self.context.layerwise.append(self)

    def _cannot_act_without_data(self) -> bool:
        return self.spec.most_batches > 0

    def _obstacles(self) -> Iterator[RecipeError]:
        context = self.context
        for name, layer in self.layers.items():
            if is_sharded(layer.weight):
                yield RecipeError(
                    f"{self.spec.tag} cannot compress a sharded model: apply it before sharding"
                )
            elif not layer.weight.is_floating_point():
                yield RecipeError(f"cannot compress {name}: its type is {layer.weight.dtype}")
            elif context.purpose == "one_shot" and not layer.weight.isfinite().all():
                yield RecipeError(f"cannot compress {name}: it has NaN or infinite weights")
        # A run that starts later is probably being resumed, and then needs no data.
        epoch, start = context.clock.epoch, self.window.start
        acts = reached(epoch, start) if context.purpose == "one_shot" else reached(start, epoch)
        lacks_data = context.options.get("calibration_dataloader") is None
        if acts and lacks_data and self.needs_data and context.purpose != "structure":
            yield RecipeError(_NEEDS_DATA, field=self.spec.tag)

    def prepare(self, calibration: Calibration) -> list[Layer]:
        """Do what must precede the pass, and say which layers are left for ``compress``."""
        raise NotImplementedError

    def bystanders(self) -> list[Layer]:
        """Say which further layers ``compress`` is to get, if no step has work in them."""
        return []

    def compress(
        self, layer: Layer, statistics: Statistics, dense: Tensor, weight: Tensor
    ) -> Tensor:
        """The layer's new weight, from the ``dense`` one and the one that earlier steps left."""
        raise NotImplementedError

    def conclude(self) -> None:
        """Do what must follow the pass."""

    def next_update(self) -> int | None:
        return self.at([self.window.start])

    def update(self, epoch: float) -> None:
        self.one_shot()

    def one_shot(self) -> None:
        together = [s for s in self.context.layerwise if s.window == self.window]
        for reshapes in (True,) if self.reshapes else (True, False):
            if steps := [s for s in together if s.reshapes == reshapes and not s._has_acted]:
                _act_together(sorted(steps, key=lambda step: step.order), self.context)
                for step in steps:
                    step._has_acted = True

    def complete(self) -> None:
        if reached(self.context.clock.epoch, self.window.start):
            self.one_shot()
            self.last_update = self.window.start

    def finalize(self) -> None:
        if self.context.optimizer is not None and not self._has_acted:
            warn(
                f"{self.spec.tag} was to act at epoch {self.window.start:g}, but the run stopped "
                f"at epoch {self.context.clock.epoch:g}"
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._has_acted = self.last_update is not None


def computing_device(options: Mapping[str, Any]) -> torch.device | None:
    """Check the keyword ``device``, and return it if it was given."""
    if (given := options.get("device")) is None:
        return None
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UserError(f"cannot compute on {given!r}: {error}", setting="device") from None


def _quantizers_on(model: nn.Module) -> list[Quantizer]:
    return [quantizer for _, quantizer in quantizers(model) if quantizer.active]


def _act_together(steps: Sequence[Step[Any]], context: Context) -> None:
    model, options = context.model, context.options
    loader, function = options.get("calibration_dataloader"), options.get("calibration_function")
    for step in steps if loader is None else ():
        if step.needs_data:
            raise RecipeError(_NEEDS_DATA, field=step.spec.tag)
    count = max(step.spec.most_batches for step in steps)
    batches = draw_batches(model, loader, count) if count and loader is not None else []
    reporter = Reporter(bool(options.get("quiet")))
    calibration = Calibration(model, batches, function, computing_device(options), reporter)

    # Ranges that were observed will be out of date, and a step's own quantizers have none yet.
    ranges = (observed for q in _quantizers_on(model) for observed in q.ranges().values())
    calibrates = any(map(has_seen_data, ranges)) or any(s.structural for s in steps)

    layers: dict[str, Layer] = {}
    steps_of: dict[str, list[Step[Any]]] = {}
    present = set(model.parameters())  # a layer may have been removed since the attach
    importance = cache(lambda: importance_of(calibration, [*layers_of(Targets(model)).values()]))
    for step in steps:
        step.measure_importance = importance
        step.layers = {name: own for name, own in step.layers.items() if own.weight in present}
        for layer in step.prepare(calibration):
            layers[layer.name] = layer
            steps_of.setdefault(layer.name, []).append(step)
    needed = set(layers)
    for step in steps:
        for layer in step.bystanders():
            layers.setdefault(layer.name, layer)
            steps_of.setdefault(layer.name, [step])

    def visit(layer: Layer, statistics: Statistics) -> None:
        weight = dense = layer.read(statistics.mean.device)
        for step in steps_of[layer.name]:
            weight = step.compress(layer, statistics, dense, weight)
        if weight is dense:
            return
        layer.write(weight)
        if layer.bias is not None and any(step.needs_gram for step in steps_of[layer.name]):
            layer.bias.detach().add_(statistics.bias_change(dense, weight).to(layer.bias))

    with_gram = any(step.needs_gram for step in steps)
    rough = all(step.takes_rough_statistics for step in steps)
    unreached = walk(
        calibration,
        list(layers.values()),
        visit,
        with_gram=with_gram,
        rough=rough,
        importance={name: own for step in steps for name, own in step.importance.items()},
    )
    if names := [layer.name for layer in unreached if layer.name in needed]:
        warn(f"no calibration batch is multiplied by {few(names)}: these are left as they were")
    if context.purpose == "training":  # each rank has seen other data
        broadcast_([*model.parameters(), *model.buffers()])
    if batches and calibrates and any(q.setup.plan.range_keys() for q in _quantizers_on(model)):
        specs = [m for m in context.modifiers if isinstance(m, QuantizationModifier)]
        spec = specs[-1] if specs else QuantizationModifier.model_validate({})
        some = batches[: spec.num_calibration_steps or None]
        calibrate(model, some, None, function, spec.calibration_method, spec.balance_channels)
    for step in steps:
        step.conclude()

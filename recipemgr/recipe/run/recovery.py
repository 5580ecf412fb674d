"""Recovery: running a recipe's schedule in one short loop, with the dense model as the teacher."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from recipemgr.errors import RecipeError, UserError
from recipemgr.model.augmentation import training_batches
from recipemgr.model.calibration import DEFAULT_BATCHES, Calibration, draw_batches, slice_batch
from recipemgr.model.calling import copy_model, device_of
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.layers import EMBEDDINGS, Conv, is_box_decoder, is_linear
from recipemgr.model.names import Targets, unwrap
from recipemgr.model.outputs import SCORE_NAMES, Reference
from recipemgr.model.precision import has_fast_bfloat16
from recipemgr.model.relative_adam import RelativeAdamW
from recipemgr.model.snapshot import Snapshot
from recipemgr.modifiers import (
    ConstantPruningModifier,
    EpochRangeModifier,
    LayerPruningModifier,
    Modifier,
    RecoveryModifier,
)
from recipemgr.modifiers.distillation.imitation import Imitation
from recipemgr.modifiers.layerwise.base import LayerwiseModifier
from recipemgr.modifiers.layerwise.shapes import ShapeModifier
from recipemgr.quantization import is_quantized, suspended
from recipemgr.quantization.calibration import calibrate
from recipemgr.recipe import Recipe
from recipemgr.recipe.run.one_shot import apply_modifiers
from recipemgr.utils.clock import UNSET, reached
from recipemgr.utils.progress import Reporter

_LEAST_SAMPLES = 16
_HELD_OUT_SHARE, _MOST_HELD_OUT = 1 / 8, 192
_WARM_UP, _DECAY = 0.05, 0.6  # the shares of the steps in which the rate rises, and falls
# Fake quantization slows a step, so it is left off unless it causes this share of the distance.
_ROUNDING_MATTERS = 0.25

NewManager = Callable[[Sequence[Modifier]], Any]


class Recovery:
    """Applies a recipe that has a ``RecoveryModifier``. Building it checks and draws the data."""

    def __init__(
        self, spec: RecoveryModifier, model: nn.Module, options: Mapping[str, Any]
    ) -> None:
        if (loader := options.get("calibration_dataloader")) is None:
            raise RecipeError("it trains on data: pass calibration_dataloader=", field=spec.tag)
        needed = max(spec.steps * spec.batch_size, 512) + _MOST_HELD_OUT
        batches = draw_batches(model, loader, spec.num_calibration_steps, needed)
        self._reporter = Reporter(bool(options.get("quiet")))
        every = Calibration(model, batches, options.get("calibration_function"))
        if (count := sum(every.sizes)) < _LEAST_SAMPLES:
            raise UserError(
                f"{spec.tag} needs at least {_LEAST_SAMPLES} samples, and some hundreds to do "
                f"well, but calibration_dataloader has {count}"
            )
        self._spec, self._model = spec, model
        self._fitting, self._held_out = _split(every)
        self._options = {
            **options,
            "calibration_dataloader": self._fitting.batches[:DEFAULT_BATCHES],
        }

    def apply(self, recipe: Recipe, epoch: float, new_manager: NewManager) -> None:
        """Compress the model both in one shot and by training, and leave it as the better one."""
        model, given = self._model, self._options.get("distillation_teacher")
        teacher = copy_model(unwrap(given) if isinstance(given, nn.Module) else model, "recovery")
        teacher.to(device_of(model)).requires_grad_(False)
        reference = Reference.of(self._held_out.on(teacher), self._spec.output_kind)
        span = min(epoch, max(recipe.max_epochs, 0))
        first, during, last = _phases(recipe, epoch, span)
        with ExitStack() as stack:
            apply_modifiers(first, model, epoch, self._options)
            start = one_shot = stack.enter_context(Snapshot(model))
            if any({"pruning", "quantization"} & set(m.kinds) for m in (*during, *last)):
                apply_modifiers([*during, *last], model, epoch, self._options)
                one_shot = stack.enter_context(Snapshot(model))
            before = reference.compare(model)
            if before.distance == 0:
                return
            start.restore()
            with self._without_harmless_rounding(reference, during):
                self._train(reference, during, span or 1, new_manager)
            apply_modifiers(last, model, epoch, self._options)
            after = reference.compare(model)
            if not (helped := after.distance < before.distance):
                one_shot.restore()
        self._reporter.say(
            f"Recovery took the {SCORE_NAMES[reference.kind]} on held-out samples from "
            f"{before.score:.2f} to {after.score:.2f}, and the distance from {before.distance:.3g} "
            f"to {after.distance:.3g}{'' if helped else ', so the one-shot model is kept'}"
        )

    @contextmanager
    def _without_harmless_rounding(
        self, reference: Reference, during: Sequence[Modifier]
    ) -> Iterator[None]:
        model = self._model
        if is_quantized(model) and not any("quantization" in m.kinds for m in during):
            rounded = reference.compare(model).distance
            with suspended(model):
                if (
                    is_harmless := reference.compare(model).distance
                    > (1 - _ROUNDING_MATTERS) * rounded
                ):
                    yield
            if is_harmless:
                batches = self._fitting.batches[: max(256 // self._fitting.sizes[0], 1)]
                calibrate(model, batches, None, self._fitting.function)
                return
        yield

    def _train(
        self, reference: Reference, during: Sequence[Modifier], epochs: float, new: NewManager
    ) -> None:
        model, spec, teacher = self._model, self._spec, reference.calibration.model
        device = device_of(model) or torch.device("cpu")
        in_bfloat16 = has_fast_bfloat16(device)
        rates = _rates([m for m in during if "learning_rate" in m.kinds], spec.steps, epochs, new)
        modifiers = [m for m in during if "learning_rate" not in m.kinds]
        batches = training_batches(self._fitting, spec.batch_size, torch.Generator().manual_seed(0))
        with ExitStack() as stack:
            for each in (model, teacher):
                stack.enter_context(self._fitting.on(each).inference())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True))
            torch.default_generator.manual_seed(0)  # inference() restores the user's state
            params = stack.enter_context(_trainable(model, self._fitting))
            _speed_up(teacher, self._fitting, in_bfloat16)
            imitation = Imitation(self._fitting, teacher, reference.metrics)
            manager = new([*modifiers, *_keeping_zeros(model), EpochRangeModifier(**_span(epochs))])
            optimizer = manager.modify(
                model,
                RelativeAdamW(params, betas=(0.9, 0.98)),
                spec.steps / epochs,
                **self._options,
            )
            stack.callback(manager.run.withdraw)  # if it fails
            advance = stack.enter_context(self._reporter.bar("Recovering", spec.steps))
            for rate, batch in zip(rates, batches, strict=False):
                optimizer.param_groups[0]["lr"] = rate * spec.learning_rate
                with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                    loss = imitation.loss(batch)
                if not loss.requires_grad:
                    raise UserError(f"{spec.tag} cannot train: the outputs have no gradient")
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                advance()
            manager.finalize()


def _span(epochs: float) -> dict[str, Any]:
    return {"start_epoch": 0, "end_epoch": epochs}


def _split(every: Calibration) -> tuple[Calibration, Calibration]:
    """Hold out samples from all over the data, which may be sorted by class."""
    total = sum(every.sizes)
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / total)
    fitting, held_out, owed = [], [], 0.5
    for batch, size in zip(every.batches, every.sizes, strict=True):
        owed += share * size
        count = min(int(owed), size)
        if every.function or 0 < count < min(4, size):  # tiny pieces would be slow to run
            count = size if owed >= size and (every.function or size < 4) else 0
        owed -= count
        if count in (0, size):
            (held_out if count else fitting).append(batch)
        else:
            fitting.append(slice_batch(every.model, batch, slice(size - count)))
            held_out.append(slice_batch(every.model, batch, slice(size - count, size)))
    if not held_out:
        return every.hold_out(math.ceil(share * total))
    return replace(every, batches=fitting), replace(every, batches=held_out)


def _phases(recipe: Recipe, epoch: float, span: float) -> tuple[list[Modifier], ...]:
    """Sort the modifiers into those that act before the training, during it, and after it."""
    first, during, last = list[Modifier](), list[Modifier](), list[Modifier]()
    for modifier in recipe.ordered:
        start, kinds = modifier.window.start, modifier.kinds
        if isinstance(modifier, RecoveryModifier) or {"distillation", "epoch"} & set(kinds):
            continue
        acts_once = (
            isinstance(modifier, LayerwiseModifier)
            or "quantization" in kinds
            or (isinstance(modifier, LayerPruningModifier) and modifier.end_epoch == UNSET)
        )
        if not reached(epoch, start):
            continue
        if isinstance(modifier, ShapeModifier) or (start <= 0 and (acts_once or not span)):
            (first if "learning_rate" not in kinds else during).append(modifier)
        else:
            (last if reached(start, span) else during).append(modifier)
    return first, during, last


def _keeping_zeros(model: nn.Module) -> list[Modifier]:
    """Hold the zeros of every weight that has more than chance explains."""
    weights = Targets(model).parameters.items()
    names = [name for name, w in weights if w.requires_grad and w.dim() > 1 and _is_sparse(w)]
    return [ConstantPruningModifier(params=names)] if names else []


def _is_sparse(weight: torch.Tensor) -> bool:
    return int(weight.count_nonzero()) < 0.99 * weight.numel()


def _rates(own: Sequence[Modifier], steps: int, epochs: float, new: NewManager) -> list[float]:
    """Give each step its share of the highest rate, following the recipe's rates if it has any."""
    shape = [min(1, (1 - step / steps) / _DECAY) for step in range(steps)]
    if own:
        stand_in = nn.ParameterList([torch.zeros(1)])
        optimizer = new(own).modify(
            stand_in, torch.optim.SGD(stand_in.parameters(), 0), steps / epochs
        )
        for step in range(steps):
            optimizer.step()
            shape[step] = optimizer.param_groups[0]["lr"]
    peak = max(shape) or 1
    return [
        rate / peak * min(1, (step + 1) / (_WARM_UP * steps)) for step, rate in enumerate(shape)
    ]


@contextmanager
def _trainable(model: nn.Module, data: Calibration) -> Iterator[list[nn.Parameter]]:
    """Yield the parameters to train, in at least float32. Afterwards they are stored as before.

    Lookup tables are left alone, as few of their rows would be seen. So is what the user has
    frozen, unless that is everything.
    """
    fixed = (m for m in model.modules() if isinstance(m, EMBEDDINGS) or is_box_decoder(m))
    left_alone = {param for module in fixed for param in module.parameters()}
    before = {
        p: (p.data, p.requires_grad, p.grad) for p in model.parameters() if p.is_floating_point()
    }
    params = [p for p in before if p not in left_alone]
    params = [p for p in params if p.requires_grad] or params
    try:
        for param in before:
            param.grad, param.data = None, param.data.to(accumulation_dtype(param.dtype))
            param.requires_grad_(False)
        for param in params:
            param.requires_grad_()
        _to_channels_last(model, data)
        yield params
    finally:
        for param, (data_before, requires_grad, grad) in before.items():
            param.grad, param.data = None, data_before.copy_(param.data)
            param.requires_grad_(requires_grad).grad = grad


def _speed_up(teacher: nn.Module, data: Calibration, in_bfloat16: bool) -> None:
    """Store the teacher's weights as they are computed with, to save converting them."""
    tables = {m.weight for m in teacher.modules() if isinstance(m, EMBEDDINGS)}
    _to_channels_last(teacher, data)
    for layer in teacher.modules() if in_bfloat16 else ():
        if (isinstance(layer, Conv) or is_linear(layer)) and layer.weight not in tables:
            layer.weight.data = layer.weight.data.bfloat16()


def _to_channels_last(model: nn.Module, data: Calibration) -> None:
    """Convolutions are fastest so, but a model that calls ``view`` may not run."""
    kernels = {m.weight: m.weight.data for m in model.modules() if isinstance(m, nn.Conv2d)}
    for weight, values in kernels.items():
        weight.data = values.contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad():
            data.on(model).run(data.batches[0]) if kernels else None
    except RuntimeError:
        for weight, values in kernels.items():
            weight.data = values

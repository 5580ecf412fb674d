"""Recovery: running a recipe's schedule in one short loop, with the dense model as the teacher."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from recipemgr.errors import RecipeError, UserError
from recipemgr.model.augmentation import is_known_by_heart, training_batches, variation
from recipemgr.model.calibration import (
    DEFAULT_BATCHES,
    Calibration,
    draw_batches,
    inputs_of,
    slice_batch,
)
from recipemgr.model.calling import copy_model, device_of
from recipemgr.model.centring import centred
from recipemgr.model.history import unrecorded
from recipemgr.model.names import Targets, unwrap
from recipemgr.model.outputs import SCORE_NAMES, Reference
from recipemgr.model.precision import has_fast_bfloat16
from recipemgr.model.relative_adam import RelativeAdamW
from recipemgr.model.repeats import fingerprints, without_repeats
from recipemgr.model.resolution import Shrinking
from recipemgr.model.roles import roles_of
from recipemgr.model.snapshot import Snapshot
from recipemgr.model.training_mode import store_for_speed, trainable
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
# Adam's steps add noise of their own, so the rate follows the blocks' relative error, in bounds.
_RATE_BY_ERROR, _RATES, _RATE_WITHOUT_BLOCKS = 0.045, (0.001, 0.02), 0.003
_BETAS, _OUTSIDE_BODY = (0.9, 0.98), 0.3
# Rounding is left off, and bfloat16 is used, if the distance is mostly due to something else.
_MOST = 0.75
_PROBE_BATCHES, _RANGE_SAMPLES, _RATE_SAMPLES = 8, 128, 32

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
        if every.function is None:
            unseen = without_repeats(self._held_out, fingerprints(self._fitting))
            self._held_out = unseen if unseen.batches else self._held_out
        self._options = {
            **options,
            "calibration_dataloader": self._fitting.batches[:DEFAULT_BATCHES],
        }

    @torch.inference_mode(False)
    def apply(self, recipe: Recipe, epoch: float, new_manager: NewManager) -> None:
        """Compress the model both in one shot and by training, and leave it as the better one."""
        model, given = self._model, self._options.get("distillation_teacher")
        teacher = copy_model(unwrap(given) if isinstance(given, nn.Module) else model, "recovery")
        if device_of(teacher) != device_of(model):
            teacher.to(device_of(model))
        teacher.requires_grad_(False)
        reference = Reference.of(self._held_out.on(teacher), self._spec.output_kind)
        if is_known_by_heart(reference):
            self._held_out = variation(self._held_out, torch.Generator().manual_seed(0))
            reference = reference.over(self._held_out.on(teacher))
        span = min(epoch, max(recipe.max_epochs, 0))
        first, during, last = _phases(recipe, epoch, span)
        rounding: list[Modifier] = []
        if not _has_kind(last, "pruning") and not _has_kind(during, "quantization"):
            last, rounding = [], last  # it costs both models alike, so it is done only once
        with ExitStack() as stack:
            if side := self._spec.resolution:
                example = inputs_of(model, self._fitting.batches[0])
                stack.enter_context(Shrinking.to(side, example).before(model))
            self._train_if_it_helps(reference, (first, during, last), epoch, span, new_manager)
            if rounding:
                apply_modifiers(rounding, model, epoch, self._options)

    def _train_if_it_helps(
        self,
        reference: Reference,
        phases: Sequence[list[Modifier]],
        epoch: float,
        span: float,
        new_manager: NewManager,
    ) -> None:
        model, (first, during, last) = self._model, phases
        with ExitStack() as stack:
            apply_modifiers(first, model, epoch, self._options)
            start = one_shot = stack.enter_context(Snapshot(model))
            if _has_kind([*during, *last], "pruning", "quantization"):
                apply_modifiers([*during, *last], model, epoch, self._options)
                one_shot = stack.enter_context(Snapshot(model))
            before = reference.compare(model)
            if before.distance == 0:
                return
            peak = self._spec.learning_rate or self._suitable_rate(reference)
            start.restore()
            with self._cheapest_arithmetic(reference, during) as in_bfloat16, unrecorded(model):
                self._train(reference, during, span or 1, new_manager, peak, in_bfloat16)
            apply_modifiers(last, model, epoch, self._options)
            after = reference.compare(model)
            # The distance alone is at the mercy of a few close calls, which the error is not.
            if not (helped := after.distance * after.error**2 < before.distance * before.error**2):
                one_shot.restore()
        self._reporter.say(
            f"Recovery took the {SCORE_NAMES[reference.kind]} on held-out samples from "
            f"{before.score:.2f} to {after.score:.2f}, and the distance from {before.distance:.3g} "
            f"to {after.distance:.3g}{'' if helped else ', so the one-shot model is kept'}"
        )

    def _suitable_rate(self, reference: Reference) -> float:
        imitation = Imitation(self._held_out, reference.calibration.model, reference.metrics)
        with self._held_out.inference(), reference.calibration.inference():
            error = imitation.relative_error(self._held_out.first(_RATE_SAMPLES).batches)
        if error is None:
            return _RATE_WITHOUT_BLOCKS
        return min(max(_RATES[0], _RATE_BY_ERROR * error), _RATES[1])

    @contextmanager
    def _cheapest_arithmetic(
        self, reference: Reference, during: Sequence[Modifier]
    ) -> Iterator[bool]:
        """Leave rounding off if that hides little of the distance, and say if bfloat16 does."""
        model, device = self._model, device_of(self._model) or torch.device("cpu")
        probe = replace(reference, expected=reference.expected[:_PROBE_BATCHES])
        probe = replace(
            probe,
            calibration=replace(self._held_out, batches=self._held_out.batches[:_PROBE_BATCHES]),
        )
        distance = probe.compare(model).distance
        prunes_later = _has_kind(during, "pruning")
        with suspended(model):
            in_float = is_quantized(model) and probe.compare(model).distance > _MOST * distance
        in_float &= not _has_kind(during, "quantization")
        dtypes = {param.dtype for param in model.parameters()}
        in_bfloat16 = bool(dtypes & {torch.float16, torch.bfloat16})
        if has_fast_bfloat16(device) and torch.float64 not in dtypes:
            with suppress(RuntimeError, TypeError), torch.autocast(device.type, torch.bfloat16):
                rough = probe.compare(model).distance
                in_bfloat16 |= distance > _MOST * rough or prunes_later
        with suspended(model) if in_float else nullcontext():
            yield in_bfloat16
        if in_float:
            calibrate(
                model, self._fitting.first(_RANGE_SAMPLES).batches, None, self._fitting.function
            )

    def _train(
        self,
        reference: Reference,
        during: Sequence[Modifier],
        epochs: float,
        new: NewManager,
        peak: float,
        in_bfloat16: bool,
    ) -> None:
        model, spec, teacher = self._model, self._spec, reference.calibration.model
        device = device_of(model) or torch.device("cpu")
        rates = _rates([m for m in during if "learning_rate" in m.kinds], spec.steps, epochs, new)
        modifiers = [m for m in during if "learning_rate" not in m.kinds]
        modifiers.append(EpochRangeModifier(start_epoch=0, end_epoch=epochs))
        batches = training_batches(self._fitting, spec.batch_size, torch.Generator().manual_seed(0))
        store_for_speed(self._fitting.on(teacher), in_bfloat16)
        imitation = Imitation(self._fitting, teacher, reference.metrics)
        # cuDNN differentiates recurrent layers only in training mode.
        uses_cudnn = not any(isinstance(module, nn.RNNBase) for module in model.modules())
        with (
            self._fitting.inference(),
            self._fitting.on(teacher).inference(),
            torch.enable_grad(),
            torch.backends.cudnn.flags(enabled=uses_cudnn, deterministic=True),
            trainable(self._fitting) as params,
            ExitStack() as stack,
            self._reporter.bar("Recovering", spec.steps) as advance,
        ):
            torch.default_generator.manual_seed(0)  # inference() restores the user's state
            with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                stack.enter_context(centred(self._fitting, list(islice(batches, _PROBE_BATCHES))))
            manager = new([*modifiers, *_keeping_zeros(model)])
            optimizer = RelativeAdamW(_parameter_groups(model, params), betas=_BETAS)
            manager.modify(model, optimizer, spec.steps / epochs, **self._options)
            stack.callback(manager.run.withdraw)  # if it fails
            for rate, batch in zip(rates, batches, strict=False):
                for group in optimizer.param_groups:
                    group["lr"] = rate * group["share"] * peak
                with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                    loss = imitation.loss(batch)
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
                advance()
            manager.finalize()


def _has_kind(modifiers: Sequence[Modifier], *kinds: str) -> bool:
    return any(kind in modifier.kinds for modifier in modifiers for kind in kinds)


def _split(every: Calibration) -> tuple[Calibration, Calibration]:
    """Hold out samples from all over the data, which may be sorted by class."""
    total = sum(every.sizes)
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / total)
    fitting, held_out, owed = list[Any](), list[Any](), 0.5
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


def _parameter_groups(model: nn.Module, params: Sequence[nn.Parameter]) -> list[dict[str, Any]]:
    """Give the body the whole rate. Norms, biases and small layers are too sensitive for it."""
    targets = Targets(model)
    body = {targets.parameters[name] for name in roles_of(targets).body}
    return [
        {"params": [param for param in params if param in body], "share": 1.0},
        {"params": [param for param in params if param not in body], "share": _OUTSIDE_BODY},
    ]


def _keeping_zeros(model: nn.Module) -> list[Modifier]:
    """Hold the zeros of every weight that has more than chance explains."""
    weights = Targets(model).parameters.items()
    names = [name for name, w in weights if w.requires_grad and w.dim() > 1 and _is_sparse(w)]
    return [ConstantPruningModifier(params=tuple(names))] if names else []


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

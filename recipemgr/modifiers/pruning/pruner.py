"""A pruner is composed of a score, a pattern, a distribution and a schedule.

``PruningModifier`` picks the four parts from a recipe's fields, and ``Pruner`` runs them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self, TypeVar

import torch
from pydantic import BeforeValidator, model_validator
from torch import Tensor, nn

from recipemgr.errors import RecipeError, nearest, raise_together, warn
from recipemgr.model.layers import output_axis
from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.model.ranks import Shards, count_zeros, is_sharded, is_split_by_rows, local
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, Modifier
from recipemgr.modifiers.fields import Epoch, Frequency, Params
from recipemgr.modifiers.forecast import SPARSITY, Effect, Planned
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.modifiers.pruning.scorer import Magnitude, Scorer, Sparsities
from recipemgr.pruning import patterns
from recipemgr.pruning.distributions import Distribution, Strategy
from recipemgr.pruning.masks import keep_all
from recipemgr.pruning.scores import Saliency
from recipemgr.utils.clock import Clock


def _mask_type(value: Any) -> Any:
    if isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    if not isinstance(value, (str, list, tuple)) or patterns.parse(value) is None:
        forms = f"{', '.join(patterns.NAMES)}, [rows, columns] or N:M"
        guess = nearest(value, patterns.NAMES)
        raise RecipeError(f"must be {forms}, not {value!r:.80}", suggestion=guess)
    return value


MaskType = Annotated[str | tuple[int, int], BeforeValidator(_mask_type)]


class PruningModifier(Modifier):
    """The fields of every pruner that chooses its masks."""

    kinds: ClassVar[tuple[Kind, ...]] = ("pruning",)
    scorer: ClassVar[type[Scorer]] = Magnitude

    start_epoch: Epoch
    """The first mask update. -1 is from the beginning."""
    end_epoch: Epoch
    """The last mask update. -1 is never."""
    update_frequency: Frequency
    """Epochs between mask updates. -1 is every step."""
    params: Params
    """Names, `re:PATTERN`, `__ALL__` or `__ALL_PRUNABLE__`. `[]` is every prunable weight."""
    leave_enabled: bool = True
    """Whether the last mask is held after `end_epoch`. If not, weights grow back."""
    mask_type: MaskType = "unstructured"
    """The pattern: `unstructured`, `block4`, `filter`, `channel`, `N:M` or `[rows, columns]`."""
    sparsity_strategy: Strategy = "uniform"
    """How sparsity is distributed over tensors. Erdős-Rényi keeps small ones denser."""

    @property
    def pattern(self) -> patterns.Pattern:
        return patterns.parse(self.mask_type) or patterns.Unstructured()

    @property
    def ranks_globally(self) -> bool:
        return bool(getattr(self, "global_sparsity", False))

    def sparsity_at(self, epoch: float) -> float | None:
        """What an update at ``epoch`` prunes to, or None where that depends on the model."""
        return None

    def next_update(self, clock: Clock, last: float | None) -> int | None:
        """The step of the update after the one made at epoch ``last``."""
        return self.window.next_update(clock, self.update_frequency, last)

    def planned(self) -> Iterable[Planned]:
        params = self.params or [ALL_PRUNABLE]
        yield Planned(SPARSITY, self.sparsity_at, params, self.next_update, self.leave_enabled)

    def stated_sparsities(self) -> Iterable[tuple[str, float]]:
        """Each sparsity that the recipe gives, as (field, value)."""
        return ((k, v) for k, v in self if k.endswith("_sparsity") and isinstance(v, float))

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        pattern, by_shape = self.pattern, self.sparsity_strategy != "uniform"
        if self.ranks_globally and not pattern.ranks_globally:
            problem = f"{self.mask_type} pruning cannot rank globally; set global_sparsity: False"
            raise RecipeError(problem, field="mask_type")
        if by_shape and self.ranks_globally:
            problem = "needs each tensor ranked alone: use a tag with global_sparsity: False"
            raise RecipeError(problem, field="sparsity_strategy")
        if by_shape and pattern.fixed_sparsity is not None:
            problem = f"must be uniform: mask_type {self.mask_type} fixes each tensor's sparsity"
            raise RecipeError(problem, field="sparsity_strategy")
        raise_together(
            RecipeError(f"{self.pattern_rule}, not {sparsity:g}", field=field)
            for field, sparsity in self.stated_sparsities()
            if not pattern.gives(sparsity)
        )
        return self

    @property
    def pattern_rule(self) -> str:
        """For error messages: the sparsities that an N:M pattern allows."""
        return f"mask_type {self.mask_type} needs 0 or {self.pattern.fixed_sparsity:g}"

    def select(self, context: Context) -> dict[str, nn.Parameter]:
        """The parameters that the recipe names."""
        return context.targets.select(self.params or [ALL_PRUNABLE])

    def checked(self, context: Context, params: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
        """``params``, or a ``RecipeError`` for all of them that cannot be pruned."""
        first = next(iter(params.values()), None)
        raise_together(
            RecipeError(f"cannot prune {name}, of shape {list(param.shape)}: {why}", field=field)
            for name, param in params.items()
            for field, why in self._obstacles(context, name, first)
        )
        return params

    def _obstacles(self, context: Context, name: str, first: Any) -> Iterable[tuple[str, str]]:
        """Why a parameter cannot be pruned: the field to blame, and the reason."""
        param, pattern = context.targets.parameters[name], self.pattern
        # A stand-in with no data, as swapping the axes of a sharded tensor may gather it.
        stored = torch.empty(param.shape, device="meta")
        weight = self.oriented(context, name, stored)
        if not param.is_floating_point():
            yield "params", f"its type is {param.dtype}"
        elif misfit := pattern.misfit(weight.shape):
            yield "mask_type", f"mask_type {self.mask_type} does not fit, as {misfit}"
        elif is_sharded(param) and not self.works_sharded:
            yield "params", f"it is sharded, which {self.tag} does not support"
        elif is_sharded(param) and not is_split_by_rows(param):
            yield "params", "it is sharded other than by rows, which is not supported"
        elif is_sharded(param) and not (pattern.within_rows and weight is stored):
            yield "mask_type", f"it is sharded, which {self.mask_type} does not support"
        elif self.ranks_globally and not Shards(param).like(first):
            yield "params", "ranking globally needs all tensors sharded alike, or none"
        elif context.purpose == "one_shot" and not param.is_meta and local(param).isnan().any():
            yield "params", "it has NaN weights"

    @property
    def works_sharded(self) -> bool:
        return self.scorer.works_sharded

    def oriented(self, context: Context, name: str, tensor: Tensor) -> Tensor:
        """``tensor``, shaped like the parameter ``name``, with its outputs on the first axis.

        It is ``tensor`` itself, unless the layer stores its weight inputs first. A second call
        undoes the first.
        """
        path, _, attribute = name.rpartition(".")
        layer = context.targets.modules[path]
        if not (self.pattern.has_axes and attribute == "weight" and output_axis(layer)):
            return tensor
        return patterns.swap_axes(tensor, getattr(layer, "groups", 1))

    def schedule(self, context: Context, distribution: Distribution) -> Schedule:
        return Schedule(self, distribution)

    def attach(self, context: Context) -> Action[Any]:
        watches = self.scorer.see_gradients is not Scorer.see_gradients
        return _WatchingPruner(self, context) if watches else Pruner(self, context)


@dataclass
class Schedule:
    """Each parameter's sparsity at an epoch: the modifier's overall one, distributed."""

    spec: PruningModifier
    distribution: Distribution

    def at(self, epoch: float) -> dict[str, float]:
        return self.distribution.sparsities(self.spec.sparsity_at(epoch) or 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


P = TypeVar("P", bound=PruningModifier)


class Pruner(MaskHolder[P]):
    """At each update, prunes the lowest scores, in the pattern, to the schedule's sparsities.

    ``params`` are by default those that the recipe names. Each of ``groups`` is ranked together.
    """

    def __init__(
        self,
        spec: P,
        context: Context,
        params: dict[str, nn.Parameter] | None = None,
        groups: Sequence[Sequence[str]] = (),
    ) -> None:
        params = spec.checked(context, spec.select(context)) if params is None else params
        super().__init__(spec, context, params)
        self.orient = partial(spec.oriented, context)
        shapes = {name: self.orient(name, param).shape for name, param in params.items()}
        groups = [list(params)] if spec.ranks_globally else groups
        self.pattern = spec.pattern
        self.distribution = Distribution(shapes, spec.sparsity_strategy, groups)
        self.schedule = spec.schedule(context, self.distribution)
        self.scorer = spec.scorer(spec, context, params)

    def sparsities(self, epoch: float) -> dict[str, float]:
        """What an update at ``epoch`` prunes each parameter to. ``epoch`` may be infinite."""
        return self.schedule.at(epoch)

    @property
    def final_sparsities(self) -> dict[str, float]:
        return self.sparsities(math.inf)

    def prune(self, sparsities: Sparsities) -> None:
        """Choose new masks and enforce them."""
        previous = None if self.last_update is None else self.sparsities(self.last_update)
        for target in self.scorer.rounds(sparsities, previous):
            for name, keep in self.scorer.choose(partial(self._new_masks, target)).items():
                self.enforce(name, keep)

    def _new_masks(
        self, sparsities: Sparsities, scores: Callable[[str], Saliency]
    ) -> dict[str, Tensor]:
        # Other scores may fail halfway or rank twice. Magnitude saves the copy's memory.
        masks = self.present_masks(copy=self.spec.scorer is not Magnitude)
        self.rank(masks, sparsities, scores)
        for name, keep in masks.items():
            if not self.scorer.regrows and (held := self.mask(name)) is not None:
                keep.mul_(held)
        return masks

    def present_masks(self, *, copy: bool = False) -> dict[str, Tensor]:
        """This pruner's masks, to rewrite in place, each combined with other modifiers' masks."""
        masks = {}
        for name, param in self.params.items():
            own = self.mask(name)
            keep = masks[name] = keep_all(param) if own is None else own.clone() if copy else own
            for other in self.context.masks.of(name):
                if other is not own:
                    local(keep).mul_(local(other))
        return masks

    def rank(
        self, masks: Mapping[str, Tensor], sparsities: Sparsities, scores: Callable[[str], Saliency]
    ) -> None:
        """Rewrite ``masks`` so that they prune the lowest ``scores``."""
        for names in self.distribution.rankings():
            ranked = [
                (replace(s, values=self.orient(s.name, s.values)), self.orient(s.name, keep))
                for s, keep in ((scores(name), local(masks[name])) for name in names)
            ]
            number = self.units_to_prune(names, sparsities)
            self.pattern.prune(ranked, number, Shards(self.params[names[0]]))
            for name, (_, keep) in zip(names, ranked, strict=True):
                if keep.data_ptr() != local(masks[name]).data_ptr():  # orienting made a copy
                    masks[name].copy_(self.orient(name, keep))

    def units_to_prune(self, names: Sequence[str], sparsities: Sparsities) -> int:
        shapes = self.distribution.shapes
        return self.pattern.units_to_prune([(shapes[name], sparsities[name]) for name in names])

    def install(self) -> None:
        self.scorer.install()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **self.schedule.state_dict(), **self.scorer.state_dict()}

    def check_state(self, state: Mapping[str, Any]) -> None:
        super().check_state(state)
        self.scorer.check_state(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.schedule.load_state_dict(state)
        self.scorer.load_state_dict(state)
        if self.has_ended:
            self.scorer.close()

    def release_step(self) -> float:
        return math.inf if self.spec.leave_enabled else super().release_step()

    def next_update(self) -> int | None:
        return self.spec.next_update(self.context.clock, self.last_update)

    def update(self, epoch: float) -> None:
        releases = self.window.is_over(epoch) and not self.spec.leave_enabled
        began_after = self.last_update is None and epoch < self.context.clock.epoch
        if not (releases and began_after):
            with torch.no_grad():
                self.prune(self.sparsities(epoch))
        if self.window.is_over(epoch):
            self.scorer.close()
        if releases:
            self.release()

    def one_shot(self) -> None:
        with torch.no_grad():
            self.prune(self.sparsities(self.context.clock.epoch_or_infinity))

    def effect(self) -> Effect:
        until = math.inf if self.spec.leave_enabled else self.window.end
        return Effect(list(self.params), self._in_whole_units, masks_until=until)

    def _in_whole_units(self, epoch: float) -> dict[str, float]:
        """The sparsities that the pattern can give: half of 3 filters is 2."""
        wanted = self.final_sparsities if self.window.is_over(epoch) else self.sparsities(epoch)
        if self.spec.ranks_globally or getattr(self.spec, "param_groups", None):
            return wanted
        units = {n: max(self.pattern.units(s), 1) for n, s in self.distribution.shapes.items()}
        return {name: self.units_to_prune([name], wanted) / count for name, count in units.items()}

    def complete(self) -> None:
        """Make the last update, if the run has stopped just where it was due."""
        clock, due = self.context.clock, self.next_update()
        if due is not None and due <= clock.step and self.window.is_over(clock.epoch_of(due)):
            self.update(clock.epoch_of(due))
            self.last_update = clock.epoch_of(due)

    @property
    def has_ended(self) -> bool:
        """Whether the last update has been made."""
        return self.last_update is not None and self.window.is_over(self.last_update)

    def finalize(self) -> None:
        """Warn if training has stopped short of the final sparsity."""
        if self.context.optimizer is None or self.has_ended:
            return
        total = sum(param.numel() for param in self.params.values())
        target = sum(s * self.params[n].numel() for n, s in self.final_sparsities.items()) / total
        reached = sum(map(count_zeros, self.params.values())) / total
        if round(reached, 3) < round(target, 3):
            warn(
                f"{self.spec.tag} was to reach {target:.1%} sparsity ({target:.4g}) at epoch "
                f"{self.spec.end_epoch:g}, but the run stopped at epoch "
                f"{self.context.clock.epoch:g} with {reached:.1%} ({reached:.4g})"
            )


class _WatchingPruner(Pruner[P]):
    """For a score that reads training gradients. Other pruners are not called on each step."""

    def see_gradients(self) -> None:
        if not self.has_ended:
            self.scorer.see_gradients()

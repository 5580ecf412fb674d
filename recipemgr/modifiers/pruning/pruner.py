"""What all pruners share: their fields, ranking by a pattern, and a schedule of sparsities."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

import torch
from pydantic import BeforeValidator, model_validator
from torch import Tensor, nn

from recipemgr.errors import RecipeError, nearest, raise_together, warn
from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.model.ranks import Shards, count_zeros, is_sharded, is_split_by_rows, local
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, Modifier
from recipemgr.modifiers.fields import Epoch, Frequency, Params
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.pruning import patterns
from recipemgr.pruning.masks import keep_all
from recipemgr.pruning.scores import Scores
from recipemgr.schedule.clock import Clock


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

    start_epoch: Epoch
    end_epoch: Epoch
    update_frequency: Frequency
    params: Params
    leave_enabled: bool = True
    mask_type: MaskType = "unstructured"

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

    def stated_sparsities(self) -> Iterable[tuple[str, float]]:
        """Each sparsity that the recipe spells out, after the name of its field."""
        return ((k, v) for k, v in self if k.endswith("_sparsity") and isinstance(v, float))

    @model_validator(mode="after")
    def _suits_its_pattern(self) -> Self:
        pattern = self.pattern
        if self.ranks_globally and isinstance(pattern, patterns.Channels):
            problem = f"{self.mask_type} pruning cannot rank globally; set global_sparsity: False"
            raise RecipeError(problem, field="mask_type")
        if isinstance(pattern, patterns.NOutOfM):
            rule = f"mask_type {self.mask_type} needs 0 or {pattern.sparsity:g}"
            raise_together(
                RecipeError(f"{rule}, not {sparsity:g}", field=field)
                for field, sparsity in self.stated_sparsities()
                if sparsity and not pattern.gives(sparsity)
            )
        return self


P = TypeVar("P", bound=PruningModifier)


class Pruner(MaskHolder[P]):
    """Prunes the lowest scores on a schedule.

    A method gives ``sparsities`` (the schedule), and overrides ``scores`` (magnitude by
    default), ``rankings`` (the distribution), or ``prune`` as a whole.
    """

    works_sharded: ClassVar[bool] = False

    def __init__(self, spec: P, context: Context) -> None:
        super().__init__(spec, context)
        self.pattern = spec.pattern
        self.params = self.choose_params()
        raise_together(
            RecipeError(f"cannot prune {name}, of shape {list(param.shape)}: {why}", field=field)
            for name, param in self.params.items()
            for field, why in self.objections(name, param)
        )

    def choose_params(self) -> dict[str, nn.Parameter]:
        return self.context.targets.select(self.spec.params or [ALL_PRUNABLE])

    def objections(self, name: str, param: nn.Parameter) -> Iterable[tuple[str, str]]:
        """Why ``param`` cannot be pruned: the field to blame, and the reason."""
        if not param.is_floating_point():
            yield "params", f"its type is {param.dtype}"
        elif misfit := self.pattern.misfit(param.shape):
            yield "mask_type", f"mask_type {self.spec.mask_type} does not fit, as {misfit}"
        elif is_sharded(param) and not self.works_sharded:
            yield "params", f"it is sharded, which {self.spec.tag} does not support"
        elif is_sharded(param) and not is_split_by_rows(param):
            yield "params", "it is sharded other than by rows, which is not supported"
        elif is_sharded(param) and not self.pattern.within_rows:
            yield "mask_type", f"it is sharded, which {self.spec.mask_type} does not support"
        elif self.spec.ranks_globally and not Shards(param).like(self._first):
            yield "params", "ranking globally needs all tensors sharded alike, or none"
        elif self.context.purpose == "one_shot" and local(param).isnan().any():
            yield "params", "it has NaN weights"

    @property
    def _first(self) -> nn.Parameter:
        return next(iter(self.params.values()))

    def sparsities(self, epoch: float) -> dict[str, float]:
        """What an update at ``epoch`` prunes each parameter to. ``epoch`` may be infinite."""
        return dict.fromkeys(self.params, self.spec.sparsity_at(epoch) or 0.0)

    @property
    def final_sparsities(self) -> dict[str, float]:
        return self.sparsities(math.inf)

    def magnitudes(self, name: str) -> Scores:
        return Scores(name, local(self.params[name]), absolute=True)

    def scores(self, name: str) -> Scores:
        return self.magnitudes(name)

    def rankings(self) -> Iterable[Sequence[str]]:
        """The sets of parameters whose units are ranked together."""
        return [list(self.params)] if self.spec.ranks_globally else ([n] for n in self.params)

    def units_to_prune(self, names: Sequence[str], sparsities: Mapping[str, float]) -> int:
        units: dict[float, int] = {}  # by sparsity, so that a common one is multiplied only once
        for name in names:
            size = self.pattern.units(self.params[name].shape)
            units[sparsities[name]] = units.get(sparsities[name], 0) + size
        return round(sum(sparsity * size for sparsity, size in units.items()))

    def present_masks(self, *, copy: bool = False) -> dict[str, Tensor]:
        """This pruner's masks, to rewrite in place, with all that other masks prune too."""
        masks = {}
        for name, param in self.params.items():
            own = self.mask(name)
            keep = masks[name] = keep_all(param) if own is None else own.clone() if copy else own
            for other in self.context.masks.of(name):
                if other is not own:
                    local(keep).mul_(local(other))
        return masks

    def rank(
        self,
        masks: Mapping[str, Tensor],
        sparsities: Mapping[str, float],
        scores: Callable[[str], Scores],
    ) -> None:
        """Rewrite ``masks`` so that they prune the lowest ``scores``."""
        for names in self.rankings():
            ranked = [(scores(name), local(masks[name])) for name in names]
            number = self.units_to_prune(names, sparsities)
            self.pattern.prune(ranked, number, Shards(self.params[names[0]]))

    def prune(self, sparsities: Mapping[str, float]) -> None:
        """Choose new masks and enforce them."""
        masks = self.present_masks()
        self.rank(masks, sparsities, self.scores)
        for name, keep in masks.items():
            self.enforce(name, keep)

    def release_step(self) -> float:
        return math.inf if self.spec.leave_enabled else super().release_step()

    def next_update(self) -> int | None:
        return self.spec.next_update(self.context.clock, self.last_update)

    def update(self, epoch: float) -> None:
        lets_go = self.window.is_over(epoch) and not self.spec.leave_enabled
        began_after = self.last_update is None and epoch < self.context.clock.epoch
        if not (lets_go and began_after):
            with torch.no_grad():
                self.prune(self.sparsities(epoch))
        if lets_go:
            self.release()

    def one_shot(self) -> None:
        with torch.no_grad():
            self.prune(self.sparsities(self.context.clock.epoch_or_infinity))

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
        if self.context.optimizer is not None and not self.has_ended:
            self._warn_if_short()

    def _warn_if_short(self) -> None:
        total = sum(param.numel() for param in self.params.values())
        target = sum(s * self.params[n].numel() for n, s in self.final_sparsities.items()) / total
        reached = sum(map(count_zeros, self.params.values())) / total
        if round(reached, 3) < round(target, 3):
            warn(
                f"{self.spec.tag} was to reach {target:.1%} sparsity ({target:.4g}) at epoch "
                f"{self.spec.end_epoch:g}, but the run stopped at epoch "
                f"{self.context.clock.epoch:g} with {reached:.1%} ({reached:.4g})"
            )


def overlaps(actions: Iterable[Action[Any]]) -> Iterable[RecipeError]:
    """A fault for each pruner that would change a mask while another one does."""
    latest: dict[str, Pruner[Any]] = {}  # by parameter, the pruner so far that ends last
    pruners = [action for action in actions if isinstance(action, Pruner)]
    for pruner in sorted(pruners, key=lambda p: (p.window.start, p.window.end)):
        shared = [
            n for n in pruner.params if n in latest and pruner.window.overlaps(latest[n].window)
        ]
        if shared:
            rival = latest[shared[0]].spec
            problem = (
                f"{pruner.spec.tag} and the {rival.tag} of epochs {rival.start_epoch:g} to "
                f"{rival.end_epoch:g} would both prune {', '.join(shared[:5])} at the same time"
            )
            yield from pruner.spec._origin.locate(RecipeError(problem, field="params"))
        for name in pruner.params:
            if name not in latest or pruner.window.end >= latest[name].window.end:
                latest[name] = pruner

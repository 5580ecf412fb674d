"""Gradual pruning: a ramp of sparsities, and the magnitude pruners that follow one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Tag, model_validator
from torch import nn

from recipemgr.errors import RecipeError, raise_together
from recipemgr.model.ranks import zero_fraction
from recipemgr.modifiers.action import Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Fraction, Params, Ramp
from recipemgr.modifiers.forecast import Planned
from recipemgr.modifiers.pruning.pruner import PruningModifier, Schedule
from recipemgr.pruning.distributions import Distribution
from recipemgr.utils.clock import Clock
from recipemgr.utils.curves import CURVES, blend

FROM_PARAM = "__FROM_PARAM__"

# The branches are chosen by the value's form, so that a fault is reported once. Their tags
# are in brackets, which keeps them out of the field's name in the message.
_InitSparsity = Annotated[
    Annotated[Fraction, Tag("[number]")] | Annotated[Literal["__FROM_PARAM__"], Tag("[word]")],
    Discriminator(lambda value: "[word]" if str(value).startswith("_") else "[number]"),
]
_FinalSparsity = Annotated[
    Annotated[Fraction, Tag("[number]")] | Annotated[dict[Fraction, Params], Tag("[map]")],
    Discriminator(lambda value: "[map]" if isinstance(value, Mapping) else "[number]"),
]


class GradualPruningModifier(PruningModifier):
    """The fields of a pruner whose sparsity follows a ramp."""

    init_sparsity: _InitSparsity
    """The fraction pruned at the start. `__FROM_PARAM__` is each tensor's own."""
    final_sparsity: _FinalSparsity
    """The fraction pruned at the end, or a map from fractions to lists of parameters."""
    inter_func: Ramp = "cubic"
    """The shape of the ramp from `init_sparsity` to `final_sparsity`."""

    @model_validator(mode="after")
    def _check_sparsity_map(self) -> Self:
        if isinstance(self.final_sparsity, dict):
            if not any(self.final_sparsity.values()):
                raise RecipeError("the map names no parameter", field="final_sparsity")
            if self.params:
                raise RecipeError("must be [] when final_sparsity is a map", field="params")
            if self.ranks_globally:
                raise RecipeError("a map cannot be ranked globally", field="final_sparsity")
            if self.sparsity_strategy != "uniform":
                problem = "must be uniform when final_sparsity is a map"
                raise RecipeError(problem, field="sparsity_strategy")
        return self

    def stated_sparsities(self) -> Iterable[tuple[str, float]]:
        yield from super().stated_sparsities()
        if isinstance(self.final_sparsity, dict):
            yield from (("final_sparsity", sparsity) for sparsity in self.final_sparsity)

    def lints(self) -> Iterable[RecipeError]:
        init, final = self.init_sparsity, self.final_sparsity
        if math.isinf(self.window.end) and init != final:
            problem = "with -1 the ramp never ends, and so never leaves init_sparsity"
            yield RecipeError(problem, field="end_epoch")
        elif isinstance(init, float) and isinstance(final, float) and init > final:
            problem = f"the sparsity falls, from {init:g} to {final:g}; are the two swapped?"
            yield RecipeError(problem, field="final_sparsity")

    def ramp(self, init: float, final: float, epoch: float) -> float:
        return blend(init, final, CURVES[self.inter_func](self.window.progress(epoch)))

    def sparsity_at(self, epoch: float) -> float | None:
        if isinstance(self.final_sparsity, dict):
            return None
        if isinstance(self.init_sparsity, str):
            return self.final_sparsity if self.window.is_over(epoch) else None
        return self.ramp(self.init_sparsity, self.final_sparsity, epoch)

    def planned(self) -> Iterable[Planned]:
        if not isinstance(self.final_sparsity, dict):
            yield from super().planned()
            return
        taken: set[str] = set()
        for sparsity, listed in sorted(self.final_sparsity.items()):  # the lowest wins
            if entries := tuple(entry for entry in listed if entry not in taken):
                taken.update(entries)
                ramp = self.model_copy(update={"final_sparsity": sparsity, "params": entries})
                yield from ramp.planned()

    def select(self, context: Context) -> dict[str, nn.Parameter]:
        if not isinstance(self.final_sparsity, dict):
            return super().select(context)
        entries = [entry for listed in self.final_sparsity.values() for entry in listed]
        return context.targets.select(entries, field="final_sparsity")

    def schedule(self, context: Context, distribution: Distribution) -> Ramps:
        init, final, targets = self.init_sparsity, self.final_sparsity, context.targets
        if isinstance(init, float):
            inits = distribution.sparsities(init)
        else:
            inits = {name: zero_fraction(targets.parameters[name]) for name in distribution.shapes}
        if isinstance(final, float):
            finals = distribution.sparsities(final)
        else:  # the lowest wins
            finals = {n: s for s in sorted(final, reverse=True) for n in targets.select(final[s])}
        ramps = Ramps(self, distribution, inits, finals)
        if context.purpose != "one_shot":
            raise_together(ramps.off_pattern(context.clock))
        return ramps


@dataclass
class Ramps(Schedule):
    """A ramp for each parameter. One that ``finals`` does not name ends dense."""

    spec: GradualPruningModifier
    inits: dict[str, float]
    finals: dict[str, float]

    def at(self, epoch: float) -> dict[str, float]:
        spec, pattern = self.spec, self.spec.pattern
        ramps = {n: spec.ramp(s, self.finals.get(n, 0.0), epoch) for n, s in self.inits.items()}
        # A run that starts late may fall between two updates, where N:M has no mask to give.
        return {name: s if pattern.gives(s) else 0.0 for name, s in ramps.items()}

    def off_pattern(self, clock: Clock) -> Iterable[RecipeError]:
        """A fault for each ramp that passes through a sparsity which N:M cannot give."""
        spec, pattern, clock = self.spec, self.spec.pattern, replace(clock, step=0)
        ramps = {(init, self.finals.get(name, 0.0)): name for name, init in self.inits.items()}
        for (init, final), name in ramps.items():
            if pattern.gives(init) and pattern.gives(final) and pattern.gives((init + final) / 2):
                continue
            epoch = None
            while (due := spec.next_update(clock, epoch)) is not None:
                epoch = clock.epoch_of(due)
                if not pattern.gives(sparsity := spec.ramp(init, final, epoch)):
                    yield RecipeError(
                        f"{spec.pattern_rule}, but the ramp takes {name} to {sparsity:.3g} at "
                        f"epoch {epoch:.3g}; start it at {pattern.fixed_sparsity:g}",
                        field="init_sparsity",
                    )
                    break
                if math.isinf(spec.window.end):
                    break

    def state_dict(self) -> dict[str, Any]:
        return {"init_sparsities": list(self.inits.values())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = dict(zip(state["masks"], state["init_sparsities"], strict=True))
        self.inits = {name: saved[name] for name in self.inits}


@register
class GMPruningModifier(GradualPruningModifier):
    """Gradual magnitude pruning: each update prunes the weights of smallest absolute value.

    At progress t from 0 to 1, the default cubic ramp gives the sparsity
    final + (init - final) * (1 - t)^3. Zhu and Gupta, arXiv:1710.01878.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = GMPruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     init_sparsity=0.05, final_sparsity=0.9,
        ... )
    """

    global_sparsity: bool = False
    """Whether all tensors are ranked together, or each alone."""
    phased: Literal[False] = False
    """Must be false. To alternate dense and sparse phases, use `ACDCPruningModifier`."""
    score_type: Literal["magnitude"] = "magnitude"
    """Must be `magnitude`. Each other score has its own tag."""


@register
class MagnitudePruningModifier(GradualPruningModifier):
    """Gradual magnitude pruning, as in `GMPruningModifier`, with each tensor ranked alone.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = MagnitudePruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     init_sparsity=0.05, final_sparsity=0.9,
        ... )
    """


@register
class GlobalMagnitudePruningModifier(GradualPruningModifier):
    """Gradual magnitude pruning, as in `GMPruningModifier`, with all tensors ranked together.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = GlobalMagnitudePruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     init_sparsity=0.05, final_sparsity=0.9,
        ... )
    """

    ranks_globally: ClassVar[bool] = True

"""Gradual pruning: a ramp of sparsities, and the magnitude pruners that follow one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Discriminator, Tag, model_validator
from torch import nn

from recipemgr.errors import RecipeError, raise_together
from recipemgr.model.ranks import zero_fraction
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Fraction, Params, Ramp
from recipemgr.modifiers.pruning.pruner import Pruner, PruningModifier
from recipemgr.pruning.patterns import NOutOfM
from recipemgr.schedule.curves import CURVES, blend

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
    final_sparsity: _FinalSparsity
    inter_func: Ramp = "cubic"

    @model_validator(mode="after")
    def _map_stands_alone(self) -> Self:
        if isinstance(self.final_sparsity, dict):
            if not any(self.final_sparsity.values()):
                raise RecipeError("the map names no parameter", field="final_sparsity")
            if self.params:
                raise RecipeError("must be [] when final_sparsity is a map", field="params")
            if self.ranks_globally:
                raise RecipeError("a map cannot be ranked globally", field="final_sparsity")
        return self

    def stated_sparsities(self) -> Iterable[tuple[str, float]]:
        yield from super().stated_sparsities()
        if isinstance(self.final_sparsity, dict):
            yield from (("final_sparsity", sparsity) for sparsity in self.final_sparsity)

    def ramp(self, init: float, final: float, epoch: float) -> float:
        return blend(init, final, CURVES[self.inter_func](self.window.progress(epoch)))

    def sparsity_at(self, epoch: float) -> float | None:
        if isinstance(self.final_sparsity, dict):
            return None
        if isinstance(self.init_sparsity, str):
            return self.final_sparsity if self.window.is_over(epoch) else None
        return self.ramp(self.init_sparsity, self.final_sparsity, epoch)

    def attach(self, context: Context) -> Action[Any]:
        return _MagnitudePruner(self, context)


G = TypeVar("G", bound=GradualPruningModifier)


class GradualPruner(Pruner[G]):
    """A pruner with a ramp for each parameter."""

    def __init__(self, spec: G, context: Context) -> None:
        self.finals: dict[str, float] = {}
        super().__init__(spec, context)
        init, final = spec.init_sparsity, spec.final_sparsity
        if isinstance(final, float):
            self.finals = dict.fromkeys(self.params, final)
        self.inits = {
            name: init if isinstance(init, float) else zero_fraction(param)
            for name, param in self.params.items()
        }
        if isinstance(self.pattern, NOutOfM) and context.purpose != "one_shot":
            raise_together(self._off_pattern(self.pattern))

    def choose_params(self) -> dict[str, nn.Parameter]:
        final, targets = self.spec.final_sparsity, self.context.targets
        if not isinstance(final, dict):
            return super().choose_params()
        params = targets.select(
            [e for some in final.values() for e in some], field="final_sparsity"
        )
        for sparsity in sorted(final, reverse=True):  # the lowest wins
            self.finals.update(dict.fromkeys(targets.select(final[sparsity]), sparsity))
        return params

    def sparsities(self, epoch: float) -> dict[str, float]:
        ramps = {n: self.spec.ramp(self.inits[n], self.finals[n], epoch) for n in self.params}
        if isinstance(self.pattern, NOutOfM):  # a late start may fall between two updates
            return {n: s if self.pattern.gives(s) else 0.0 for n, s in ramps.items()}
        return ramps

    def _off_pattern(self, pattern: NOutOfM) -> Iterable[RecipeError]:
        """Faults for ramps that stop at a sparsity which the pattern cannot give."""
        ramps = {(self.inits[name], self.finals[name]): name for name in self.params}
        for (init, final), name in ramps.items():
            if init == final == 0 or (pattern.gives(init) and pattern.gives(final)):
                continue
            clock, epoch = dataclasses.replace(self.context.clock, step=0), None
            while (due := self.spec.next_update(clock, epoch)) is not None:
                epoch = clock.epoch_of(due)
                sparsity = self.spec.ramp(init, final, epoch)
                if sparsity and not pattern.gives(sparsity):
                    yield RecipeError(
                        f"mask_type {self.spec.mask_type} needs 0 or {pattern.sparsity:g}, but the "
                        f"ramp takes {name} to {sparsity:.3g} at epoch {epoch:.3g}; start it at "
                        f"{pattern.sparsity:g}",
                        field="init_sparsity",
                    )
                    break
                if math.isinf(self.window.end):
                    break

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "init_sparsities": list(self.inits.values())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.inits = dict(zip(self.params, state["init_sparsities"], strict=True))


class _MagnitudePruner(GradualPruner[GradualPruningModifier]):
    works_sharded = True


@register
class GMPruningModifier(GradualPruningModifier):
    """Gradual magnitude pruning (Zhu and Gupta, arXiv:1710.01878)."""

    global_sparsity: bool = False
    phased: Literal[False] = False
    score_type: Literal["magnitude"] = "magnitude"


@register
class MagnitudePruningModifier(GradualPruningModifier):
    """Gradual magnitude pruning, each tensor ranked alone."""


@register
class GlobalMagnitudePruningModifier(GradualPruningModifier):
    """Gradual magnitude pruning, all tensors ranked together."""

    @property
    def ranks_globally(self) -> bool:
        return True

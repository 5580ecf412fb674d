"""Pruning whole channels, the same ones in layers that are coupled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Tag
from torch import nn

from recipemgr.errors import RecipeError
from recipemgr.model.names import ALL_PRUNABLE, REGEX
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, register
from recipemgr.modifiers.fields import Many, Params
from recipemgr.modifiers.pruning.coupled import attach_coupled
from recipemgr.modifiers.pruning.gradual import GradualPruner, GradualPruningModifier


def _no_lone_name(group: Any) -> Any:
    if isinstance(group, str) and not group.startswith(REGEX):
        raise ValueError("must be auto, or lists of names, such as [[a.weight, b.weight]]")
    return group


_Group = Annotated[Params, BeforeValidator(_no_lone_name)]
_Groups = Annotated[
    Annotated[Literal["auto"], Tag("[word]")] | Annotated[Many[_Group], Tag("[lists]")],
    Discriminator(lambda value: "[word]" if isinstance(value, str) else "[lists]"),
]


@register
class StructuredPruningModifier(GradualPruningModifier):
    """Gradually prunes output channels (`filter`) or input channels (`channel`) by L2 norm.

    Each list in `param_groups` names parameters that lose the same channels. With `auto`,
    they are found by tracing the model, and `shrink` can then cut the channels out.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("pruning", "structured")

    params: Params = (ALL_PRUNABLE,)
    mask_type: Literal["filter", "channel"] = "filter"
    param_groups: _Groups | None = None

    def attach(self, context: Context) -> Action[Any]:
        if self.param_groups == "auto":
            return attach_coupled(self, context)
        return _ChannelPruner(self, context)


class _ChannelPruner(GradualPruner[StructuredPruningModifier]):
    def __init__(self, spec: StructuredPruningModifier, context: Context) -> None:
        self.groups = [
            list(context.targets.select(entries, field="param_groups"))
            for entries in spec.param_groups or ()
            if entries
        ]
        self.grouped = {name for group in self.groups for name in group}
        super().__init__(spec, context)
        self._check_groups()

    def choose_params(self) -> dict[str, nn.Parameter]:
        chosen = super().choose_params()
        for group in self.groups:  # a group has one sparsity: the lowest that its members have
            if finals := [self.finals[name] for name in group if name in self.finals]:
                self.finals.update(dict.fromkeys(group, min(finals)))
            elif self.finals:
                problem = f"final_sparsity names no member of the group of {group[0]}"
                raise RecipeError(problem, field="param_groups")
        return self.context.targets.select([*chosen, *self.grouped])

    def objections(self, name: str, param: nn.Parameter) -> Iterable[tuple[str, str]]:
        # A bias or a batch norm's scale can follow the layer that it is grouped with.
        follows = name in self.grouped and param.dim() == 1 and self.spec.mask_type == "filter"
        return () if follows else super().objections(name, param)

    def _check_groups(self) -> None:
        seen: set[str] = set()
        for group in self.groups:
            width = self._width(group)
            for name in group:
                channels = self._width([name])
                if name in seen:
                    raise RecipeError(f"{name} is in two groups", field="param_groups")
                if channels % width:
                    problem = f"{name} has {channels} channels, no multiple of its group's {width}"
                    raise RecipeError(problem, field="param_groups")
            seen.update(group)

    def _width(self, names: Sequence[str]) -> int:
        return min(self.pattern.units(self.params[name].shape) for name in names)

    def rankings(self) -> Iterable[Sequence[str]]:
        return [*self.groups, *([name] for name in self.params if name not in self.grouped)]

    def units_to_prune(self, names: Sequence[str], sparsities: Mapping[str, float]) -> int:
        return round(min(sparsities[name] for name in names) * self._width(names))

"""Pruning whole channels, the same ones in layers that are coupled."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from recipemgr.errors import RecipeError
from recipemgr.model.names import ALL_PRUNABLE, REGEX
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, register
from recipemgr.modifiers.fields import Many, Params
from recipemgr.modifiers.pruning.coupled import attach_coupled
from recipemgr.modifiers.pruning.gradual import GradualPruningModifier, Ramps
from recipemgr.modifiers.pruning.pruner import Pruner
from recipemgr.pruning.distributions import Distribution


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

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = StructuredPruningModifier(
        ...     start_epoch=0, end_epoch=10, update_frequency=1,
        ...     init_sparsity=0, final_sparsity=0.5, param_groups="auto",
        ... )
    """

    prunes_channels = True

    works_sharded: ClassVar[bool] = False
    kinds: ClassVar[tuple[Kind, ...]] = ("pruning", "structured")

    params: Params = (ALL_PRUNABLE,)
    """Names, `re:PATTERN`, `__ALL__` or `__ALL_PRUNABLE__`. `[]` is every prunable weight."""
    mask_type: Literal["filter", "channel"] = "filter"
    """`filter` prunes output channels, and `channel` input channels."""
    param_groups: _Groups | None = None
    """Lists of parameters that lose the same channels, or `auto` to trace them."""
    sparsity_strategy: Literal["uniform"] = "uniform"
    """Must be `uniform`, as the layers of a group share one sparsity."""

    def attach(self, context: Context) -> Action[Any]:
        if self.param_groups == "auto":
            return attach_coupled(self, context)
        targets, listed = context.targets, filter(None, self.param_groups or ())
        groups = [list(targets.select(entries, field="param_groups")) for entries in listed]
        grouped = {name for group in groups for name in group}
        params = targets.select([*self.select(context), *grouped])
        # A bias or a batch norm's scale can follow the layer that it is grouped with.
        followers = {n for n in grouped if params[n].dim() == 1 and self.mask_type == "filter"}
        self.checked(context, {n: param for n, param in params.items() if n not in followers})
        return Pruner(self, context, params, groups)

    def schedule(self, context: Context, distribution: Distribution) -> Ramps:
        """Checks the groups, and gives each the lowest final sparsity of its members."""
        ramps, seen = super().schedule(context, distribution), set[str]()
        for group in distribution.groups:
            if not (finals := [ramps.finals[name] for name in group if name in ramps.finals]):
                problem = f"final_sparsity names no member of the group of {group[0]}"
                raise RecipeError(problem, field="param_groups")
            ramps.finals.update(dict.fromkeys(group, min(finals)))
            widths = {name: self.pattern.units(distribution.shapes[name]) for name in group}
            width = min(widths.values())
            for name, channels in widths.items():
                if name in seen:
                    raise RecipeError(f"{name} is in two groups", field="param_groups")
                if channels % width:
                    problem = f"{name} has {channels} channels, no multiple of its group's {width}"
                    raise RecipeError(problem, field="param_groups")
            seen.update(group)
        return ramps

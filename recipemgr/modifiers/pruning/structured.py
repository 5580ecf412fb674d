"""Pruning whole channels, the same ones in layers that are coupled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Discriminator, Tag
from torch import Tensor, nn

from recipemgr.errors import MissingExtraError, RecipeError, UserError, raise_together, warn
from recipemgr.model.layers import Conv, Side, is_depthwise
from recipemgr.model.names import ALL, ALL_PRUNABLE, REGEX
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Many, Params
from recipemgr.modifiers.pruning.gradual import FROM_PARAM, GradualPruningModifier, Ramps
from recipemgr.modifiers.pruning.pruner import Pruner
from recipemgr.pruning.distributions import Distribution
from recipemgr.pruning.masks import keep_all
from recipemgr.quantization import suspended
from recipemgr.structure.channels import Group, Port, by_layer, magnitudes, masks
from recipemgr.structure.coupling import OUTPUT, SINGLE, Coupling, find_coupling
from recipemgr.utils.text import abridged

_IMAGE_SIZE = 224
_NO_PRODUCER = "they come from no convolution or linear layer that the forward pass calls"
_FOLLOWER = "they follow a convolution or linear layer, whose weight is not pruned"
_EXPECTED = (OUTPUT, SINGLE, _NO_PRODUCER, _FOLLOWER)  # reasons too common to warn about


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
    kinds = ("pruning", "structured")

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
            return _attach_coupled(self, context)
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


def _attach_coupled(spec: StructuredPruningModifier, context: Context) -> Action[Any]:
    """``param_groups: auto``: prune the groups of channels that ``shrink`` can then cut out."""
    try:
        coupling = _trace_coupling(context)
    except UserError as error:
        if context.purpose != "structure" or context.options.get("example_input") is not None:
            raise
        # Nothing will be pruned, so this need not stop a checkpoint from loading.
        warn(f"{spec.tag} is checked without its groups: {error}")
        return Pruner(spec, context)
    return _CoupledPruner(spec, context, _ChosenGroups(spec, context, coupling))


class _ChosenGroups:
    """The groups of coupled channels that the recipe prunes.

    A group is pruned if ``params`` names any of its layers, and is then masked whole: filters,
    biases, batch norms, and the weights of the next layers that read its channels.
    """

    def __init__(
        self, spec: StructuredPruningModifier, context: Context, coupling: Coupling
    ) -> None:
        self.spec, self.context = spec, context
        self._coupling, self._layers = coupling, context.targets.modules
        self._side: Side = "out" if spec.mask_type == "filter" else "in"
        chosen = spec.select(context)
        self.groups: list[tuple[Group, list[str]]] = []  # each with the weights that name it
        for group in coupling.groups:
            weights = [f"{port.layer}.weight" for port in self._ranked(group)]
            if named := [name for name in weights if name in chosen]:
                self.groups.append((group, named))
        whole = ((group, torch.ones(group.width, dtype=torch.bool)) for group, _ in self.groups)
        touched = self.masks(whole)
        grouped = {name for _, named in self.groups for name in named}
        self.left_dense = {
            name: self._why_dense(name)
            for name, param in chosen.items()
            if name not in (grouped if param.dim() > 1 else touched)
        }
        self._refuse_fixed_layers()
        self.params = context.targets.select(touched)

    def _why_dense(self, name: str) -> str:
        layer = name.removesuffix(".weight")
        side = "out" if is_depthwise(self._layers.get(layer)) else self._side
        if self.context.targets.parameters[name].dim() < 2:
            return _FOLLOWER
        return self._coupling.fixed.get((layer, side), _NO_PRODUCER)

    def _refuse_fixed_layers(self) -> None:
        """Refuse a layer that cannot shrink if the recipe names it exactly, or if none can."""
        final = self.spec.final_sparsity
        entries = [e for some in final.values() for e in some] if isinstance(final, dict) else []
        spelled = self.context.targets.select(
            entry
            for entry in (*entries, *self.spec.params)
            if entry not in (ALL, ALL_PRUNABLE) and not entry.startswith(REGEX)
        )
        raise_together(
            RecipeError(f"the channels of {name} cannot be removed: {why}", field="params")
            for name, why in self.left_dense.items()
            if name in spelled
        )
        if not self.groups:
            problem = f"names no layer whose channels can be removed: {_explain(self.left_dense)}"
            raise RecipeError(problem, field="params")

    def _ranked(self, group: Group) -> list[Port]:
        return [
            port
            for port in group.ports
            if isinstance(layer := self._layers[port.layer], (Conv, nn.Linear))
            and (port.side == self._side or is_depthwise(layer))
        ]

    def scores(self, group: Group) -> Tensor:
        total = torch.zeros(group.width, dtype=torch.float64)
        for port in self._ranked(group):
            norms = magnitudes(self._layers[port.layer], port.side)
            if norms.isnan().any():
                raise UserError(f"cannot prune {port.layer}.weight: it has NaN weights")
            total += norms[port.positions].mean(1)
        return total

    def choices(
        self, sparsities: Mapping[str, float], *, ranked: bool = True
    ) -> Iterable[tuple[Group, Tensor]]:
        """Each group with the channels that it keeps: the best if ``ranked``, else any."""
        for group, named in self.groups:
            run = group.width // group.sections
            count = min(round(min(sparsities[name] for name in named) * run), run - 1)
            scores = self.scores(group) if ranked else torch.zeros(group.width)
            yield group, group.lowest(scores, count)

    def masks(self, choices: Iterable[tuple[Group, Tensor]]) -> dict[str, Tensor]:
        return {
            f"{layer}.{attribute}": mask
            for layer, kept in by_layer(self._layers, choices).items()
            for attribute, mask in masks(self._layers[layer], kept).items()
        }


class _CoupledPruner(Pruner[StructuredPruningModifier]):
    schedule: Ramps

    def __init__(
        self, spec: StructuredPruningModifier, context: Context, chosen: _ChosenGroups
    ) -> None:
        super().__init__(spec, context, chosen.params)
        self.chosen = chosen
        if spec.init_sparsity == FROM_PARAM:
            for group, named in self.chosen.groups:
                pruned = float((self.chosen.scores(group) == 0).double().mean())
                self.schedule.inits.update(dict.fromkeys(named, pruned))
        raise_together(
            RecipeError(f"cannot prune {name}: it has NaN weights", field="params")
            for name, param in self.params.items()
            if context.purpose == "one_shot" and param.isnan().any()
        )

    def install(self) -> None:
        if dense := {n: why for n, why in self.chosen.left_dense.items() if why not in _EXPECTED}:
            warn(f"{self.spec.tag} leaves the channels that cannot be removed: {_explain(dense)}")

    def prune(self, sparsities: Mapping[str, float]) -> None:
        for name, mask in self.chosen.masks(self.chosen.choices(sparsities)).items():
            self.enforce(name, keep_all(self.params[name]).copy_(mask))

    @property
    def final_sparsities(self) -> dict[str, float]:
        """Counted in weights: a layer that loses half its inputs and outputs keeps a quarter."""
        final = self.chosen.masks(self.chosen.choices(self.sparsities(math.inf), ranked=False))
        return {name: 1 - int(mask.sum()) / mask.numel() for name, mask in final.items()}


def _explain(reasons: Mapping[str, str]) -> str:
    return abridged([f"{name} ({why})" for name, why in reasons.items()], separator="; ")


def _trace_coupling(context: Context) -> Coupling:
    given: Any = context.options.get("example_input")
    example = _trial_image(context.model) if given is None else given
    try:
        with suspended(context.model):
            return find_coupling(context.model, example)
    except MissingExtraError:
        raise
    except UserError as error:
        hint = f" (a {_IMAGE_SIZE} px image was tried; pass example_input=)"
        raise RecipeError(
            f"{error}{hint if given is None else ''}", field="param_groups"
        ) from error


def _trial_image(model: nn.Module) -> Tensor:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            shape = (1, layer.in_channels, _IMAGE_SIZE, _IMAGE_SIZE)
            return torch.randn(shape, generator=torch.Generator().manual_seed(0))
    raise RecipeError(
        "auto traces the model, so pass example_input= to modify, initialize or apply: "
        "only a convolutional model can do without",
        field="param_groups",
    )

"""``param_groups: auto``: pruning the groups of channels that ``shrink`` can then cut out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from recipemgr.errors import MissingExtraError, RecipeError, UserError, raise_together, warn
from recipemgr.model.layers import Conv, Side, is_depthwise
from recipemgr.model.names import ALL, ALL_PRUNABLE, REGEX
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.pruning.gradual import FROM_PARAM, Ramps
from recipemgr.modifiers.pruning.pruner import Pruner
from recipemgr.pruning.masks import keep_all
from recipemgr.quantization import suspended
from recipemgr.structure.channels import (
    Group,
    Port,
    by_layer,
    magnitudes,
    masks,
)
from recipemgr.structure.coupling import OUTPUT, SINGLE, Coupling, find_coupling
from recipemgr.utils.text import abridged

if TYPE_CHECKING:
    from recipemgr.modifiers.pruning.structured import StructuredPruningModifier

_IMAGE_SIZE = 224
_UNMADE = "they come from no convolution or linear layer that the forward pass calls"
_FOLLOWER = "they follow a convolution or linear layer, whose weight is not pruned"
_EXPECTED = (OUTPUT, SINGLE, _UNMADE, _FOLLOWER)  # reasons too common to warn about


def attach_coupled(spec: StructuredPruningModifier, context: Context) -> Action[Any]:
    try:
        coupling = _traced(context)
    except UserError as error:
        if context.purpose != "structure" or context.options.get("example_input") is not None:
            raise
        # Nothing will be pruned, so this need not stop a checkpoint from loading.
        warn(f"{spec.tag} is checked without its groups: {error}")
        return Pruner(spec, context, spec.checked(context, spec.select(context)))
    return _CoupledPruner(spec, context, _ChosenGroups(spec, context, coupling))


class _ChosenGroups:
    """A group is pruned if ``params`` names any of its layers, and is then masked whole:
    filters, biases, batch norms, and the weights of the next layers that read its channels.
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
        self._refuse_if_asked_for()
        self.params = context.targets.select(touched)

    def _why_dense(self, name: str) -> str:
        layer = name.removesuffix(".weight")
        side = "out" if is_depthwise(self._layers.get(layer)) else self._side
        if self.context.targets.parameters[name].dim() < 2:
            return _FOLLOWER
        return self._coupling.fixed.get((layer, side), _UNMADE)

    def _refuse_if_asked_for(self) -> None:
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
            problem = f"names no layer whose channels can be removed: {_listed(self.left_dense)}"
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


class _CoupledPruner(Pruner["StructuredPruningModifier"]):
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
        if dense := {
            name: why for name, why in self.chosen.left_dense.items() if why not in _EXPECTED
        }:
            warn(f"{self.spec.tag} leaves the channels that cannot be removed: {_listed(dense)}")

    def prune(self, sparsities: Mapping[str, float]) -> None:
        for name, mask in self.chosen.masks(self.chosen.choices(sparsities)).items():
            self.enforce(name, keep_all(self.params[name]).copy_(mask))

    @property
    def final_sparsities(self) -> dict[str, float]:
        """Counted in weights: a layer that loses half its inputs and outputs keeps a quarter."""
        final = self.chosen.masks(self.chosen.choices(self.sparsities(math.inf), ranked=False))
        return {name: 1 - int(mask.sum()) / mask.numel() for name, mask in final.items()}


def _listed(reasons: Mapping[str, str]) -> str:
    return abridged([f"{name} ({why})" for name, why in reasons.items()], separator="; ")


def _traced(context: Context) -> Coupling:
    given: Any = context.options.get("example_input")
    example = _image_for(context.model) if given is None else given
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


def _image_for(model: nn.Module) -> Tensor:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            shape = (1, layer.in_channels, _IMAGE_SIZE, _IMAGE_SIZE)
            return torch.randn(shape, generator=torch.Generator().manual_seed(0))
    raise RecipeError(
        "auto traces the model, so pass example_input= to modify, initialize or apply: "
        "only a convolutional model can do without",
        field="param_groups",
    )

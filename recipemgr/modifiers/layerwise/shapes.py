"""The tags that take whole channels and attention heads out of a model, from calibration data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import torch
from pydantic import model_validator
from torch import Tensor

from recipemgr.errors import RecipeError, nearest, raise_together
from recipemgr.layerwise.elimination import Elimination, choose_channels
from recipemgr.layerwise.layers import Layer, body_of, layers_of
from recipemgr.layerwise.passes import in_float
from recipemgr.layerwise.pipeline import walk
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.calibration import Calibration, inputs_of
from recipemgr.model.calling import device_of
from recipemgr.model.names import ALL_PRUNABLE, Targets, named_modules
from recipemgr.model.ranks import broadcast_
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, register
from recipemgr.modifiers.fields import Count, Fraction, Name, Params
from recipemgr.modifiers.forecast import Effect
from recipemgr.modifiers.layerwise.base import LayerwiseModifier, Step
from recipemgr.modifiers.layerwise.selection import Selection
from recipemgr.modifiers.pruning.layers import resolve_layers
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.pruning.masks import keep_all
from recipemgr.quantization import is_quantized
from recipemgr.structure.channels import Group, by_layer, masks, mixes_channels
from recipemgr.structure.coupling import find_coupling
from recipemgr.structure.heads import cut_heads, heads_of
from recipemgr.structure.shapes import resize


class ShapeModifier(LayerwiseModifier):
    """The fields of the modifiers that make layers narrower."""

    kinds: ClassVar[tuple[Kind, ...]] = ("pruning", "structured")
    prunes_channels: ClassVar[bool] = True

    sparsity: Fraction = 0.0
    """The share to remove, wherever `keep` gives no number. One always stays."""
    keep: dict[Name, Count] | None = None
    """How many stay, by the name of a layer."""
    targets: Params | None = None
    """The blocks or layers that `sparsity` is for, and to refit. By default, the model's body."""
    num_calibration_steps: Count | None = 128
    """The most batches of `calibration_dataloader` to use; null is 128."""

    @model_validator(mode="after")
    def _says_how_many(self) -> Self:
        if not self.keep and not self.sparsity:
            raise RecipeError(f"{self.tag} needs this above 0, or `keep`", field="sparsity")
        return self


@register
class HeadPruningModifier(ShapeModifier):
    """Removes the attention heads that the outputs miss least, and refits the layers after them.

    `keep` names attention layers. Heads that share their keys and values count as one. `apply`
    cuts the heads out. In training they are masked, and `shrink` cuts them out afterwards.

    Raises:
        RecipeError: If a field is missing, unknown or invalid.

    Example:
        >>> modifier = HeadPruningModifier(sparsity=0.25, keep={"blocks.0.attn": 2})
    """

    def attach(self, context: Context) -> Action[Any]:
        return _RemoveHeads(self, context)


@register
class ChannelPruningModifier(ShapeModifier):
    """Removes the channels that the outputs miss least, and refits the layers after them.

    `keep` names any layer that makes the channels. Coupled layers, such as those of a residual
    stream, lose the same ones. `apply` cuts the channels out. In training they are masked, and
    `shrink` cuts them out afterwards. It needs the `shrink` extra.

    Raises:
        RecipeError: If a field is missing, unknown or invalid.

    Example:
        >>> modifier = ChannelPruningModifier(keep={"layer4.0.conv1": 256})
    """

    def attach(self, context: Context) -> Action[Any]:
        return _RemoveChannels(self, context)


@dataclass
class _Cut:
    """A group that is to lose ``count`` channels in each section, and which ones it keeps."""

    group: Group
    count: int
    keep: Tensor | None = None

    @property
    def readers(self) -> dict[str, Tensor]:
        """The positions of the channels, by the weight that reads them."""
        return {f"{p.layer}.weight": p.positions for p in self.group.ports if p.side == "in"}

    def choose(self, solvers: Mapping[str, Elimination]) -> None:
        readers = [(solvers[name], at) for name, at in self.readers.items() if name in solvers]
        self.keep = choose_channels(readers, self.count, self.group.sections)


S = TypeVar("S", bound=ShapeModifier)


class _Remove(Step[S], MaskHolder[S]):
    order = 1
    needs_gram = True
    reshapes = True
    what: ClassVar[str]

    def __init__(self, spec: S, context: Context) -> None:
        targets, self._cuts_out = context.targets, context.purpose == "one_shot"
        MaskHolder.__init__(self, spec, context, {} if self._cuts_out else targets.parameters)
        selection, entries = Selection(targets, spec.ignore), spec.targets or (ALL_PRUNABLE,)
        selection.check(entries)
        self._chosen = {layer.path for e in entries for layer in selection.layers(e).values()}
        self._ignored = {n for n, m in targets.modules.items() if mixes_channels(m)}
        self._ignored = {n for n in self._ignored if selection.is_ignored(targets.modules[n])}
        names = resolve_layers(targets.modules, spec.keep or (), "keep")
        self._keep = dict(zip(names, (spec.keep or {}).values(), strict=True))
        if self._cuts_out and is_quantized(context.model):
            raise RecipeError(f"cut the {self.what} out before quantizing", field=spec.tag)
        self._cuts: list[_Cut] = []
        self.enrol(body_of(targets))

    def groups(self, calibration: Calibration) -> list[tuple[list[str], Group]]:
        """List the groups that can lose channels, each with the names that stand for it."""
        raise NotImplementedError

    def cut_out(self, cuts: list[tuple[Group, Tensor]]) -> None:
        raise NotImplementedError

    def release_step(self) -> float:
        return math.inf

    def effect(self) -> Effect:
        named = tuple(f"{name}." for name in self._keep)
        chosen = self._chosen if self.spec.sparsity else ()
        return Effect(
            [n for n, w in self.layers.items() if w.path in chosen or n.startswith(named)]
        )

    def prepare(self, calibration: Calibration) -> list[Layer]:
        with in_float(calibration):
            self._cuts = self._planned(self.groups(calibration))
        every = layers_of(Targets(self.context.model))
        readers = {name: every[name] for cut in self._cuts for name in cut.readers}
        self.importance = self.measure_importance() if readers else {}
        self._choose_for_several_readers(calibration, readers)
        return list(readers.values())

    def bystanders(self) -> list[Layer]:
        """List the Linear layers, which can make up for a cut. Convolutions gain nothing by it."""
        layers = self.layers.values() if self._cuts else ()
        return [layer for layer in layers if layer.path in self._chosen and len(layer.shape) == 2]

    def _planned(self, groups: list[tuple[list[str], Group]]) -> list[_Cut]:
        known = [name for names, _ in groups for name in names]
        faults = [
            RecipeError(
                f"no {self.what} can be removed from {name}",
                field="keep",
                suggestion=nearest(name, known),
            )
            for name in self._keep
            if name not in known
        ]
        cuts = []
        for names, group in groups:
            run = group.width // group.sections
            makers = {*names, *(port.layer for port in group.ports if port.side == "out")}
            if wanted := [self._keep[name] for name in names if name in self._keep]:
                if max(wanted) > group.width:
                    problem = f"{names[0]} has only {group.width} {self.what}, not {max(wanted)}"
                    faults.append(RecipeError(problem, field="keep"))
                cuts.append(_Cut(group, run - math.ceil(max(wanted) / group.sections)))
            elif makers & self._chosen and not makers & self._ignored:
                cuts.append(_Cut(group, min(round(self.spec.sparsity * run), run - 1)))
        if not cuts and not faults:
            faults = [RecipeError(f"finds no {self.what} that can be removed", field=self.spec.tag)]
        raise_together(located for fault in faults for located in self.spec.origin.locate(fault))
        return [cut for cut in cuts if cut.count and cut.readers]

    def _choose_for_several_readers(
        self, calibration: Calibration, layers: Mapping[str, Layer]
    ) -> None:
        """Hear all readers of a group, in a pass of their own, before the first is refitted."""
        waiting = [cut for cut in self._cuts if len(cut.readers) > 1]
        solvers: dict[str, Elimination] = {}

        def visit(layer: Layer, statistics: Statistics) -> None:
            weight = layer.read(statistics.mean.device)
            solvers[layer.name] = Elimination(weight, statistics)
            for cut in waiting:
                if cut.keep is None and cut.readers.keys() <= solvers.keys():
                    cut.choose(solvers)
            needed = {name for cut in waiting if cut.keep is None for name in cut.readers}
            for name in solvers.keys() - needed:
                del solvers[name]

        readers = list({name: layers[name] for cut in waiting for name in cut.readers}.values())
        walk(
            calibration,
            readers,
            visit,
            changes_weights=False,
            rough=True,
            importance=self.importance,
            title="Choosing channels",
        )
        for cut in waiting:  # those with a reader that only training calls
            if cut.keep is None and cut.readers.keys() & solvers.keys():
                cut.choose(solvers)

    def compress(
        self, layer: Layer, statistics: Statistics, dense: Tensor, weight: Tensor
    ) -> Tensor:
        cuts = [cut for cut in self._cuts if layer.name in cut.readers]
        if not cuts and (statistics.drift is None or not statistics.drift.any()):
            return weight
        solver = Elimination(dense, statistics)
        for cut in cuts:
            if cut.keep is not None:
                solver.remove(cut.readers[layer.name][~cut.keep])
        for cut in cuts:
            if cut.keep is None:
                cut.choose({layer.name: solver})
        # The zeros of a layer that was pruned before are not filled in.
        return solver.weight().where(dense != 0, 0.0)

    def conclude(self) -> None:
        cuts = [(cut.group, cut.keep) for cut in self._cuts if cut.keep is not None]
        if self._cuts_out:
            self.cut_out(cuts)
            return
        device = device_of(self.context.model)
        for _, keep in cuts:  # each rank has seen other data
            broadcast_([shared := keep.to(device, torch.uint8)])
            keep.copy_(shared)
        modules = self.context.targets.modules
        for path, kept in by_layer(modules, cuts).items():
            for attribute, mask in masks(modules[path], kept).items():
                name = f"{path}.{attribute}"
                self.enforce(name, keep_all(self.params[name]).copy_(mask))


class _RemoveHeads(_Remove[HeadPruningModifier]):
    what = "heads"

    def groups(self, calibration: Calibration) -> list[tuple[list[str], Group]]:
        self._found = heads_of(calibration)
        return [([attention.name], attention.group) for attention in self._found]

    def cut_out(self, cuts: list[tuple[Group, Tensor]]) -> None:
        by_group = {id(attention.group): attention for attention in self._found}
        for group, keep in cuts:
            cut_heads(self.context.model, by_group[id(group)], keep)


class _RemoveChannels(_Remove[ChannelPruningModifier]):
    what = "channels"

    def groups(self, calibration: Calibration) -> list[tuple[list[str], Group]]:
        model, example = self.context.model, self.context.options.get("example_input")
        if example is None:
            example = inputs_of(model, calibration.samples(0, 1).batches[0])
        coupling, layers = find_coupling(model, example), dict(named_modules(model))
        groups = [g for g in coupling.groups if not coupling.within_reach_of_unseen(g, layers)]
        return [([p.layer for p in group.ports if p.side == "out"], group) for group in groups]

    def cut_out(self, cuts: list[tuple[Group, Tensor]]) -> None:
        modules = self.context.targets.modules
        for path, kept in by_layer(modules, cuts).items():
            resize(modules[path], kept)

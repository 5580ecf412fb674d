"""Which channels of a model are coupled, and which of those can be cut out exactly.

torch-pruning's dependency graph proposes the groups. It takes any operation that it does
not know for an elementwise one, so each group is then tried on a copy of the model.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from recipemgr.errors import UserError, require
from recipemgr.model.calling import tensors_in
from recipemgr.model.layers import Side
from recipemgr.model.ranks import is_sharded
from recipemgr.model.torch_compat import cat_axis, output_shape
from recipemgr.structure.channels import Group, Port, mixes_channels, sections, widths
from recipemgr.structure.probe import Probe

OUTPUT = "they are outputs of the network"
SINGLE = "the layer has only one channel"
_INEXACT = "cutting them out would break the forward pass or change its results"
_ATTENTION = ("Softmax", "ScaledDotProduct", "Bmm")  # in the names of autograd's nodes


@dataclass
class Coupling:
    groups: list[Group] = field(default_factory=list)
    # For each side of a layer whose channels must stay, why.
    fixed: dict[tuple[str, Side], str] = field(default_factory=dict)
    # The layers that the example never reached, so that what they read is unknown.
    unseen: list[str] = field(default_factory=list)

    def within_reach_of_unseen(self, group: Group, layers: Mapping[str, nn.Module]) -> bool:
        """Tell whether a layer that the example missed is of a width to share these channels.

        It might take them alone, flattened, or joined to those of another layer.
        """
        own = {widths(layers[port.layer])[port.side] for port in group.ports}
        own |= {group.width + w for layer in layers.values() for w in widths(layer).values()}
        sides = [side for name in self.unseen for side in widths(layers[name]).items()]
        return any(
            width == group.width or (side == "in" and (width in own or width % group.width == 0))
            for side, width in sides
        )


def find_coupling(model: nn.Module, example_input: Any) -> Coupling:
    """Trace a copy of ``model``. The model and the random generators stay as they are."""
    torch_pruning = require("torch_pruning", "shrink")
    if any(is_sharded(param) for param in model.parameters()):
        raise UserError("the channels of a sharded model cannot be traced")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu", enabled=False),
    ):
        probe = Probe(model, example_input)
        coupling = _Graph(torch_pruning, probe).coupling()
        faulty = {id(group) for group in probe.faulty(coupling.groups)}
    for group in coupling.groups:
        if id(group) in faulty:
            coupling.fixed.update({(port.layer, port.side): _INEXACT for port in group.ports})
    coupling.groups = [group for group in coupling.groups if id(group) not in faulty]
    return coupling


class _Index(NamedTuple):
    """A position, and the channel that it comes from, as the graph's mappings read them."""

    idx: int
    root_idx: int


class _Graph:
    def __init__(self, torch_pruning: Any, probe: Probe) -> None:
        def forward(model: nn.Module, example: None) -> list[torch.Tensor]:
            outputs = tensors_in(probe.run(training=probe.has_training_branches))
            # The sum gives each output a node of its own.
            return [output.sum() for output in outputs if output.requires_grad]

        # A PReLU with one slope for all channels is elementwise.
        ignored = [m for m in probe.model.modules() if isinstance(m, nn.PReLU) and _is_single(m)]
        self._graph = torch_pruning.DependencyGraph()
        try:
            with warnings.catch_warnings(action="ignore"):
                self._graph.build_dependency(
                    probe.model, None, forward_fn=forward, ignored_layers=ignored, verbose=False
                )
        except Exception as error:
            # If it only failed to size a reshape or a split, the probe drops the groups affected.
            if not hasattr(self._graph, "module2node"):
                raise UserError(f"torch-pruning cannot trace this model: {error!r}") from error
        for node in self._graph.module2node.values():
            if node.type.name == "CONCAT":
                _measure_cat(node)
        self._layers, self._uncalled = probe.layers, probe.uncalled
        self._names: dict[Any, str] = {m: name for name, m in reversed(probe.layers.items())}
        self._names.update({param: name for name, param in probe.model.named_parameters()})
        self._owners = Counter(p for m in probe.model.modules() for p in m.parameters(False))

    def coupling(self) -> Coupling:
        found = Coupling(unseen=self._unseen())
        roots = [m for m in self._names if m in self._graph.module2node and mixes_channels(m)]
        covered: set[str] = set()
        # Narrow layers first: if their cat is added to a wide layer, each is a group of its own.
        for root in sorted(roots, key=lambda layer: widths(layer)["out"]):
            if self._names[root] in covered:
                continue
            if _is_single(root):
                found.fixed[self._names[root], "out"] = SINGLE
                continue
            reach, why = self._reach(root)
            group = self._group(reach, widths(root)["out"])
            if isinstance(group, Group) and not why:
                found.groups.append(group)
            else:
                found.fixed.update(dict.fromkeys(reach, why or str(group)))
            covered.update(name for name, side in reach if side == "out")
        return found

    def _unseen(self) -> list[str]:
        steps = (node.grad_fn for node in self._graph.module2node.values())
        used = {getattr(f, "variable", None) for step in steps for f, _ in step.next_functions}
        return [n for n in self._uncalled if used.isdisjoint(self._layers[n].parameters())]

    def _reach(self, root: nn.Module) -> tuple[dict[tuple[str, Side], set[_Index]], str | None]:
        """Where the channels of ``root`` go, and the first obstacle that they meet.

        torch-pruning's own walk never ends if it has misread a cat or a reshape on a cycle.
        """
        graph = self._graph
        start = graph.module2node[root], graph.get_pruner_of_module(root).prune_out_channels
        seen = {start: {_Index(i, i) for i in range(widths(root)["out"])}}
        queue = deque([(start, list(seen[start]))])
        reach: dict[tuple[str, Side], set[_Index]] = {}
        why = None
        while queue:
            (node, handler), indices = queue.popleft()
            layer = node.module
            if widths(layer):
                reads = mixes_channels(layer) and not graph.is_out_channel_pruning_fn(handler)
                side: Side = "in" if reads else "out"
                if widths(layer)[side] == 1 and not _is_single(root):
                    continue  # a gate, broadcast over all channels
                reach[self._names[layer], side] = seen[node, handler]
                if not 0 <= min(indices).idx <= max(indices).idx < widths(layer)[side]:
                    return reach, why or _INEXACT
            if obstacle := self._obstacle(node):
                why = why or obstacle
                continue
            for edge in node.dependencies:
                if edge.is_triggered_by(handler):
                    if (moved := _along(edge, indices)) is None:
                        why = why or _INEXACT
                        continue
                    known = seen.setdefault((edge.target, edge.handler), set())
                    if new := set(moved) - known:
                        known.update(new)
                        queue.append(((edge.target, edge.handler), list(new)))
        return reach, why

    def _obstacle(self, node: Any) -> str | None:
        layer, name = node.module, self._names.get(node.module)
        if node.type.name == "OUTPUT":
            return OUTPUT
        if name is None:
            operation = type(node.grad_fn).__name__
            if operation.startswith(("Softmax", "LogSoftmax")) and self._ends_at_output(node):
                return OUTPUT
            attends = any(word in operation for word in _ATTENTION)
            return "they pass through attention or a softmax" if attends else None
        if not widths(layer):
            return f"they pass through {name}, a {type(layer).__name__}"
        if layer.weight is not None and self._owners[layer.weight] != 1:
            return f"the weight of {name} is tied to another, or computed"
        return None

    def _ends_at_output(self, node: Any) -> bool:
        return any(after.type.name == "OUTPUT" for after in node.outputs)

    def _group(self, reach: dict[tuple[str, Side], set[_Index]], width: int) -> Group | str:
        """The group that ``reach`` describes, or why it is none."""
        ports = list(_ports(reach, width))
        if len(ports) < len(reach):
            return _INEXACT
        runs = 1
        for port in ports:
            layer = self._layers[port.layer]
            if sections(layer) > 1:
                if not torch.equal(
                    port.positions.flatten(), torch.arange(widths(layer)[port.side])
                ):
                    return f"they cover only part of the grouped convolution {port.layer}"
                runs = math.lcm(runs, sections(layer))
        if width % runs or width == runs:
            return "each group of a grouped convolution has only one of them"
        return Group(tuple(ports), runs)


def _along(edge: Any, indices: list[_Index]) -> list[_Index] | None:
    """Where an edge takes ``indices``. None if the graph failed to size its split or cat."""
    try:
        for mapping in filter(None, edge.index_mapping):
            indices = mapping(indices)
    except (IndexError, TypeError):
        return None
    return indices


def _is_single(layer: nn.Module) -> bool:
    return widths(layer)["out"] == 1


def _measure_cat(node: Any) -> None:
    """Map a cat of channels by the sizes that autograd saw, where the graph infers them."""
    cat = node.grad_fn
    shape, dim = output_shape(cat), cat_axis(cat)
    sizes = [part and output_shape(part, i)[dim] for part, i in cat.next_functions]
    # Of three axes, either of the last two may hold the channels. The input has no history.
    if dim != 1 or len(shape) == 3 or sizes.count(None) > 1:
        return
    rest = shape[dim] - sum(filter(None, sizes))
    bounds = pairwise(accumulate((size or rest for size in sizes), initial=0))
    spans = [span for span, size in zip(bounds, sizes, strict=True) if size is not None]
    if len(spans) != len(node.inputs):
        return
    entries = {
        part: iter([edge for edge in part.dependencies if edge.target is node])
        for part in node.inputs
    }
    for part, back, (start, end) in zip(node.inputs, node.dependencies, spans, strict=False):
        next(entries[part]).index_mapping[1] = partial(_shifted, range(end - start), start)
        back.index_mapping[1] = partial(_shifted, range(start, end), -start)


def _shifted(within: range, offset: int, indices: list[_Index]) -> list[_Index]:
    return [_Index(position + offset, root) for position, root in indices if position in within]


def _ports(reach: dict[tuple[str, Side], set[_Index]], width: int) -> Iterator[Port]:
    """The ports where all channels have the same number of positions, and share none."""
    for (name, side), indices in reach.items():
        pairs = torch.tensor(sorted((channel, position) for position, channel in indices))
        channels, positions = pairs.unbind(1)
        even = torch.arange(width).repeat_interleave(len(pairs) // width)
        if torch.equal(channels, even) and len(positions.unique()) == len(positions):
            yield Port(name, side, positions.reshape(width, -1))

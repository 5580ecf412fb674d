"""Which nodes run in the engine, and which in ONNX Runtime.

The nodes are put in order. A run of them goes to the engine if its layers save more time than it
takes to carry tensors in and out. So one dense layer among sparse ones stays in the engine.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from recipemgr.engine import costs
from recipemgr.engine.graph.layers import WeightLayer
from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.shapes import ShapeInfo
from recipemgr.engine.kernels.sizes import typical
from recipemgr.engine.kernels.targets import Target


def schedule(info: ShapeInfo, layers: Mapping[Node, WeightLayer]) -> list[Node]:
    """Order the nodes so that the engine's runs are long.

    Nodes that depend on no layer, such as embeddings and masks, come first. Nodes whose shapes
    are not known before the run come last.
    """
    after_a_layer: set[str] = set()
    ranks = {}
    for node in info.nodes:
        is_after = node in layers or not after_a_layer.isdisjoint(node.reads)
        after_a_layer.update(node.outputs if is_after else ())
        ranks[node] = int(is_after) if info.is_typed(node) else 2
    for node in filter(_goes_with_its_user, reversed(info.nodes)):
        users = info.graph.consumers.get(node.outputs[0], ())
        ranks[node] = min((ranks[user] for user in users if user in ranks), default=ranks[node])
    return sorted(info.nodes, key=ranks.__getitem__)


def _goes_with_its_user(node: Node) -> bool:
    """Tell a dequantizer, without which ONNX Runtime would not use an integer kernel."""
    return node.op == "DequantizeLinear"


def place(
    nodes: Sequence[Node],
    info: ShapeInfo,
    layers: Mapping[Node, WeightLayer],
    refused: Mapping[Node, str],
    target: Target,
    everything: bool = False,
) -> set[Node]:
    """Choose the nodes for the engine. With ``everything`` those are all that it can run."""
    in_runtime: dict[Node, float] = {}

    def saving(node: Node) -> float:
        if node in refused:
            return -math.inf
        if everything or node not in layers:
            return float(everything)
        layer, positions = layers[node], layers[node].positions(info)
        in_runtime[node] = costs.runtime_cycles(layer, positions, target)
        return in_runtime[node] - costs.engine_cycles(layer, positions, target)

    crossings = [0.0 if everything else cost for cost in _crossings(nodes, info)]
    for number, node in enumerate(nodes[:-1], start=1):
        if _goes_with_its_user(node) and node.outputs[0] not in info.graph.outputs:
            crossings[number] = math.inf
    total, chosen = _best_runs({node: saving(node) for node in nodes}, crossings)
    return chosen if total >= costs.LEAST_SAVING * sum(in_runtime.values()) else set()


def _best_runs(
    savings: Mapping[Node, float], crossings: Sequence[float]
) -> tuple[float, set[Node]]:
    """Find the largest saving less the crossings, and its nodes, by dynamic programming."""
    # The best total so far that ends outside the engine, and inside; and where each changed sides.
    outside, inside, entered, left = 0.0, -math.inf, [], []
    for saving, crossing in zip(savings.values(), crossings, strict=False):
        entered.append(outside - crossing >= inside)
        left.append(inside - crossing > outside)
        outside, inside = max(outside, inside - crossing), max(inside, outside - crossing)
        inside += saving
    inside -= crossings[-1]
    is_inside, chosen = inside > outside, set()
    for node, has_entered, has_left in reversed(list(zip(savings, entered, left, strict=True))):
        if is_inside:
            chosen.add(node)
        is_inside = not has_entered if is_inside else has_left
    return max(outside, inside), chosen


def _crossings(nodes: Sequence[Node], info: ShapeInfo) -> list[float]:
    """Estimate what it costs to change sides before each node, and after the last."""
    born = dict.fromkeys(info.inputs, 0)
    born |= {name: at + 1 for at, node in enumerate(nodes) for name in node.outputs}
    last_read = {name: at for at, node in enumerate(nodes) for name in node.reads}
    last_read |= dict.fromkeys(info.graph.outputs, len(nodes))
    changes = [0] * (len(nodes) + 2)
    for name in born.keys() & last_read.keys() & info.types.keys():
        changes[born[name]] += typical(info.types[name].nbytes)
        changes[last_read[name] + 1] -= typical(info.types[name].nbytes)
    live = list(itertools.accumulate(changes[:-1]))
    between = [costs.CROSSING + size * costs.CROSSING_A_BYTE for size in live[1:-1]]
    return [live[0] * costs.COPY_A_BYTE, *between, live[-1] * costs.COPY_A_BYTE]

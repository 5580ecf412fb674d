"""The role of each prunable weight in a model: embedding, stem, depthwise, head or body."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from torch import nn

from recipemgr.model.layers import EMBEDDINGS, Conv, is_depthwise
from recipemgr.model.names import Targets


@dataclass(frozen=True)
class Roles:
    """The names of a model's prunable weights, in its order. Each has exactly one role.

    Attributes:
        embeddings: The lookup tables, and with them a head that is tied to one.
        stem: The first layer, if it is a convolution.
        depthwise: The convolutions that have a group for each input.
        head: The layers that turn features into predictions.
        body: All others, which are compressed by default. It is never empty while the model has
            a weight: a model with nothing else has its stem here, then its head, then all.
    """

    embeddings: list[str]
    stem: list[str]
    depthwise: list[str]
    head: list[str]
    body: list[str]


def roles_of(targets: Targets) -> Roles:
    """Sort the prunable weights of a model by their roles."""
    weights = targets.prunable
    modules = {name: targets.modules[name.rpartition(".")[0]] for name in weights}
    tables = {id(m.weight) for m in targets.modules.values() if isinstance(m, EMBEDDINGS)}
    embeddings = [name for name, weight in weights.items() if id(weight) in tables]
    depthwise = [name for name, m in modules.items() if is_depthwise(m, any_multiplier=True)]
    others = {n: m for n, m in modules.items() if n not in embeddings and n not in depthwise}
    if not others:
        return Roles([], [], [], [], list(weights))
    head = _head(targets, others)
    first = next(iter(weights))
    stem = [first] if isinstance(others.get(first), Conv) and first not in head else []
    for own_stem in (stem, []):
        if body := [name for name in others if name not in own_stem and name not in head]:
            return Roles(embeddings, own_stem, depthwise, head, body)
    return Roles(embeddings, [], depthwise, [], list(others))


def _head(targets: Targets, layers: dict[str, nn.Module]) -> list[str]:
    """Find what a Hugging Face model adds to its base model.

    In any other model the head is the last layer, unless that only ends one of several like blocks.
    """
    model = targets.modules[""]
    if isinstance(base := getattr(model, "base_model", None), nn.Module):
        inside = set(base.modules())
        if outside := [name for name, layer in layers.items() if layer not in inside]:
            return outside
    last = next(reversed(layers))
    kinds = {name: (re.sub(r"\d+\.", "", name), targets.parameters[name].shape) for name in layers}
    is_repeated = Counter(kinds.values())[kinds[last]] > 1
    in_block = is_repeated and re.search(r"(^|\.)\d+\.", last.rpartition(".")[0])
    tied_head = getattr(model, "get_output_embeddings", lambda: None)()
    return [] if in_block or tied_head not in (None, layers[last]) else [last]

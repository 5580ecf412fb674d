"""Sorting a model's weights into those to prune and those to spare, and naming them briefly."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recipemgr.errors import UserError, warn
from recipemgr.model.layers import EMBEDDINGS, Conv, is_depthwise
from recipemgr.model.names import ALL_PRUNABLE, REGEX, Targets

# Of the weights that stay non-zero, the most that dense layers may take up: those that must
# not be pruned, and each kind that is merely better off dense.
_MOST_FRAGILE, _MOST_OPTIONAL = 0.9, 0.25


@dataclass(frozen=True)
class Layers:
    """Names of prunable weights, each in one place."""

    sizes: dict[str, int]
    dense: dict[str, list[str]]  # by a phrase for their kind
    # Their scale or their size has little to do with the body's, so each is ranked alone.
    apart: list[str]
    body: list[str]

    @property
    def pruned(self) -> list[str]:
        return [*self.body, *self.apart]

    def size(self, names: Collection[str]) -> int:
        return sum(self.sizes[name] for name in names)


def sort_layers(targets: Targets, sparsity: float) -> Layers:
    sizes = {name: weight.numel() for name, weight in targets.prunable.items()}
    total = sum(sizes.values())
    if not total:
        raise UserError("the model has no prunable weights: no Linear, Conv or Embedding")
    layers = {name: targets.modules[name.rpartition(".")[0]] for name in sizes}
    convs = {n: m for n, m in layers.items() if isinstance(m, Conv)}
    first, last = next(iter(sizes)), next(reversed(sizes))
    fragile = {
        "the stem": [first] if first in convs else [],
        "the depthwise layers": [
            n for n, m in convs.items() if is_depthwise(m, any_multiplier=True)
        ],
    }
    optional = {
        "the embeddings": [name for name, layer in layers.items() if isinstance(layer, EMBEDDINGS)],
        "the head": [last],
    }
    dense: dict[str, list[str]] = {}
    body, apart, spared, room = list(sizes), [], 0, (1 - sparsity) * total
    for kind, members in (fragile | optional).items():
        names = [name for name in members if name in body]
        size = sum(sizes[name] for name in names)
        if len(names) in (0, len(body)):
            continue
        body = [name for name in body if name not in names]
        fits = spared + size <= _MOST_FRAGILE * room
        if fits and (kind in fragile or size <= _MOST_OPTIONAL * room):
            dense[kind], spared = names, spared + size
        else:
            apart += names
            if kind in fragile:
                warn(f"a sparsity of {sparsity:g} cannot spare {kind}")
    return Layers(sizes, dense, apart, body)


def entries_for(names: Sequence[str], targets: Targets) -> list[str]:
    """Few entries of ``params`` that match ``names`` and no other parameter."""
    if set(names) == set(targets.prunable):
        return [ALL_PRUNABLE]
    # Names are split into text and numbers by turns, and merged where one number differs.
    patterns = dict.fromkeys(tuple(re.split(r"(\d+)", re.escape(name))) for name in names)
    others = targets.parameters.keys() - set(names)
    for place in range(1, max(map(len, patterns), default=0), 2):
        alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for parts in patterns:
            alike.setdefault((*parts[:place], r"\d+", *parts[place + 1 :]), []).append(parts)
        for general, members in alike.items():
            if len(members) > 1:
                if any(map(re.compile("".join(general)).fullmatch, others)):
                    choice = f"({'|'.join(parts[place] for parts in members)})"
                    general = (*general[:place], choice, *general[place + 1 :])
                patterns = {parts: None for parts in (*patterns, general) if parts not in members}
    # A general pattern may also match the names of a narrower one.
    tests = {parts: re.compile("".join(parts)).fullmatch for parts in patterns}
    matches = {parts: list(filter(test, names)) for parts, test in tests.items()}
    entries, left = {}, set(names)
    for parts, matched in sorted(matches.items(), key=lambda item: -len(item[1])):
        if left.intersection(matched):
            entries[f"{REGEX}{''.join(parts)}$" if matched[1:] else matched[0]] = matched[0]
            left.difference_update(matched)
    return sorted(entries, key=lambda entry: names.index(entries[entry]))

"""The layers that the fields ``targets`` and ``ignore`` name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from torch import nn

from recipemgr.errors import RecipeError, nearest, raise_together, warn
from recipemgr.layerwise.layers import Layer, body_of, layers_of
from recipemgr.model.layers import class_names, is_weight
from recipemgr.model.names import ALL, ALL_PRUNABLE, REGEX, Targets, without_prefixes
from recipemgr.utils.regexes import matcher
from recipemgr.utils.text import few


class Selection:
    """Resolves entries that name modules, their classes or their weights.

    An entry stands for all layers within what it names. Of the layers outside the model's body,
    it takes only those that it names themselves, unless it has no others.
    """

    def __init__(self, targets: Targets, ignore: Sequence[str] | None) -> None:
        self._targets = targets
        self._every, self._body = layers_of(targets), body_of(targets)
        self._ignored = {name for entry in ignore or () for name in self._within(entry, "ignore")}

    def layers(self, entry: str) -> dict[str, Layer]:
        within = self._within(entry, "targets")
        wanted = within & (self._body.keys() | self.named(entry))
        if not wanted and entry not in (ALL, ALL_PRUNABLE):
            wanted = within
        wanted -= self._ignored
        return {n: layer for n, layer in self._every.items() if n in wanted}

    def named(self, entry: str) -> set[str]:
        """The weights that ``entry`` names themselves, or whose very module it names."""
        if entry in (ALL, ALL_PRUNABLE):
            return set()
        modules = set(self.modules(entry).values())
        own = {name for name, layer in self._every.items() if layer.module in modules}
        return own | self._targets.select([entry], strict=False).keys()

    def modules(self, entry: str) -> dict[str, nn.Module]:
        """The modules with this name, or whose names begin with this pattern."""
        modules = self._targets.modules
        if entry.startswith(REGEX):
            matches = matcher(entry.removeprefix(REGEX))
            return {name: module for name, module in modules.items() if matches(name)}
        return {name: modules[name] for name in (entry, without_prefixes(entry)) if name in modules}

    def is_ignored(self, module: nn.Module) -> bool:
        return any(id(param) in self._ignored_ids for param in module.parameters())

    @cached_property
    def _ignored_ids(self) -> set[int]:
        return {id(self._targets.parameters[name]) for name in self._ignored}

    def _within(self, entry: str, field: str) -> set[str]:
        """The names of all parameters within what ``entry`` names."""
        targets = self._targets
        if entry in (ALL, ALL_PRUNABLE):
            return set(targets.parameters)
        of_class = [module for module in targets.modules.values() if entry in class_names(module)]
        modules = [*self.modules(entry).values(), *of_class]
        params = targets.select([entry], strict=False)
        if not modules and not params:
            classes = {name for module in targets.modules.values() for name in class_names(module)}
            guess = nearest(entry.removeprefix(REGEX), [*targets.modules, *sorted(classes)])
            problem = f"'{entry}' matches no module, class or parameter of the model"
            raise RecipeError(problem, field=field, suggestion=guess)
        inside = {id(param) for module in modules for param in module.parameters()}
        return {*params, *(name for name, p in targets.parameters.items() if id(p) in inside)}

    def check(self, entries: Iterable[str], field: str = "targets") -> None:
        """Raise one error for all entries that match nothing."""
        faults = []
        for entry in entries:
            try:
                self._within(entry, field)
            except RecipeError as fault:
                faults.append(fault)
        raise_together(faults)

    def warn_of_other_weights(self, tag: str, entries: Iterable[str]) -> None:
        """Name the weights that the entries cover, but that belong to no layer that we know.

        A bias or a norm's gains count too, if they are all that an entry covers.
        """
        targets = self._targets
        by_entry = [self._within(entry, "targets") for entry in entries]
        covered = set().union(*by_entry)
        in_vain = set().union(*(names for names in by_entry if names.isdisjoint(self._every)))
        others = [
            name
            for name, param in targets.parameters.items()
            if name in covered and name not in self._ignored and name not in self._every
            for path, _, attribute in [name.rpartition(".")]
            if name in in_vain or is_weight(targets.modules[path], attribute, param)
        ]
        if others:
            warn(
                f"{tag} leaves out {few(others)}: it takes only the weights of Linear layers, "
                "convolutions and attention, and not fused experts or recurrent layers"
            )

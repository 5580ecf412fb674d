"""Finding a model's parameters and modules by the names that recipes use."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from torch import nn

from recipemgr.errors import RecipeError, UserError, nearest, raise_together
from recipemgr.model.layers import is_box_decoder, is_prunable
from recipemgr.utils.regexes import matcher

ALL = "__ALL__"
ALL_PRUNABLE = "__ALL_PRUNABLE__"
REGEX = "re:"

_PREFIXES = ("module.", "_orig_mod.")
# What peft adds to a name: around the model, a layer with an adapter, and a layer trained whole.
_PEFT_PARTS = re.compile(r"\bbase_model\.model\.|\.base_layer\b|\.modules_to_save\.[^.]+")


def _wrapped_child(module: nn.Module) -> nn.Module | None:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        child: nn.Module = module.module
        return child
    # A scripted module's table has no get().
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DataParallel, DDP and ``torch.compile`` wrappers."""
    if not isinstance(model, nn.Module):
        raise UserError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    while (child := _wrapped_child(model)) is not None:
        model = child
    return model


def named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names, as if no wrapper were there, at any depth."""
    model = unwrap(model)
    yield prefix, model
    for name, child in model._modules.items():
        if child is not None:
            yield from named_modules(child, _join(prefix, name))


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def without_prefixes(name: str) -> str:
    """``name`` without the leading parts that wrappers add."""
    while name.startswith(_PREFIXES):
        name = name.partition(".")[2]
    return name.replace("._orig_mod.", ".")


def without_peft(name: str) -> str:
    """``name`` as it was before peft wrapped the model, and as it is after a merge."""
    return _PEFT_PARTS.sub("", name)


def adapter_modules(modules: Mapping[str, nn.Module]) -> set[str]:
    """The names of peft's adapters, and of the unused originals of layers that it trains whole."""
    found: set[str] = set()
    for name in modules:  # parents come first
        parent, _, child = name.rpartition(".")
        in_peft_layer = bool(name) and hasattr(type(modules[parent]), "adapter_layer_names")
        if parent in found or (in_peft_layer and child not in ("base_layer", "modules_to_save")):
            found.add(name)
    return found


class Targets:
    """An index of a model's names, as they are now. A tied parameter has its first name.

    Under peft, a parameter also answers to the name that it had before.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = dict(named_modules(model))
        self.parameters: dict[str, nn.Parameter] = {}
        self._first_names: dict[str, str] = {}
        self._prunable: set[str] = set()
        self._constants: set[str] = set()
        self.adapters: set[str] = set()
        by_identity: dict[int, str] = {}
        adapter_paths = adapter_modules(self.modules)
        for path, module in self.modules.items():
            for attribute, param in module.named_parameters(recurse=False, remove_duplicate=False):
                name = _join(path, attribute)
                first = self._first_names[name] = by_identity.setdefault(id(param), name)
                self.parameters[first] = param
                if path in adapter_paths:
                    self.adapters.add(name)
                elif is_prunable(module, attribute):
                    self._prunable.add(first)
                elif is_box_decoder(module):
                    self._constants.add(first)
        aliases = {without_peft(name): first for name, first in self._first_names.items()}
        # torch's attention gets a layer for its projection when it loses heads.
        for old, new in itertools.permutations(("in_proj_weight", "in_proj.weight")):
            aliases |= {n.replace(old, new): first for n, first in aliases.items() if old in n}
        self._first_names = aliases | self._first_names

    @property
    def prunable(self) -> dict[str, nn.Parameter]:
        return self._in_model_order(self._prunable)

    def select(
        self,
        entries: Iterable[str],
        *,
        field: str = "params",
        strict: bool = True,
        adapters: bool = False,
    ) -> dict[str, nn.Parameter]:
        """The parameters that ``entries`` name, in the model's order.

        Without ``adapters``, an entry takes peft's only if it says "lora" or matches nothing else.
        It takes a box decoder's constants only if it matches nothing else.
        """
        matches = {entry: self._match(entry) for entry in entries}
        for entry, names in matches.items():
            if not adapters and "lora" not in entry:
                names = names - self.adapters or names
            matches[entry] = names - self._constants or names
        if strict:
            raise_together(self._unmatched(e, field) for e, names in matches.items() if not names)
        return self._in_model_order(set().union(*matches.values()))

    def _match(self, entry: str) -> set[str]:
        if entry == ALL:
            return set(self.parameters)
        if entry == ALL_PRUNABLE:
            return self._prunable
        if not entry.startswith(REGEX):
            first = self._first_names.get(entry) or self._first_names.get(without_prefixes(entry))
            return {first} if first else set()
        matches = matcher(entry.removeprefix(REGEX))
        # Wrappers' prefixes are tried last: with "module.", "re:m.*" would match everything.
        spelled = [prefix for prefix in _PREFIXES if prefix[:-1] in entry]
        for prefix in ("", *spelled, "".join(spelled), "".join(reversed(spelled))):
            names = {first for n, first in self._first_names.items() if matches(prefix + n)}
            if names:
                break
        return names

    def _unmatched(self, entry: str, field: str) -> RecipeError:
        guess = nearest(entry.removeprefix(REGEX), [*self._first_names, ALL, ALL_PRUNABLE])
        problem = f"'{entry}' matches no parameter of the model"
        return RecipeError(problem, field=field, suggestion=guess)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.parameters)}

    def _in_model_order(self, names: set[str]) -> dict[str, nn.Parameter]:
        return {name: self.parameters[name] for name in sorted(names, key=self._places.__getitem__)}

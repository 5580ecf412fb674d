"""The scheme that a policy gives to each module of a model."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property

from torch import nn

from recipemgr.model.layers import class_names, is_box_decoder, is_linear, output_axis
from recipemgr.model.names import adapter_modules, named_modules, without_peft
from recipemgr.quantization import layers
from recipemgr.quantization.policy import Policy, Scheme, lineage, names_exactly


class Coverage:
    """A policy's names and classes, resolved against one model."""

    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self.policy = policy
        self.names: dict[nn.Module, list[str]] = defaultdict(list)
        self.paths: dict[nn.Module, list[str]] = defaultdict(list)  # without peft's aliases
        self._classes: dict[str, list[str]] = {}
        # Under each name: how many layers are of transformers (True), and how many batch norms.
        self._norms: dict[str, Counter[bool]] = defaultdict(Counter)
        modules = dict(named_modules(model))
        self._adapters = {modules[name] for name in adapter_modules(modules)}
        for name, module in modules.items():
            self.names[module] += dict.fromkeys([without_peft(name), name])
            self.paths[module].append(name)
            above = self._classes[name.rpartition(".")[0]] if name else []
            self._classes[name] = [*class_names(module), *above]
            self._classes[without_peft(name)] = self._classes[name]
            if (kind := layers.kind_of(module)) in ("norm", "layer_norm", "attention"):
                for ancestor in lineage(without_peft(name)):
                    self._norms[ancestor][kind != "norm"] += 1

    def exclusion(self, module: nn.Module) -> str | None:
        """Why the policy leaves a module out, if it does. Any of its names can match an entry."""
        names = self.names[module]
        if module in self._adapters:
            return "an adapter, which learns in float"
        if not any(map(self.policy.includes, names)):
            return "outside the recipe's submodules"
        entries = filter(None, (self.policy.ignoring(n, self._classes[n]) for n in names))
        return next((f"ignored by the recipe ({entry})" for entry in entries), None)

    def override(self, module: nn.Module) -> Scheme | None:
        if self.policy.listed_classes_only:
            return self.policy.override("", class_names(module))
        found = (self.policy.override(name, self._classes[name]) for name in self.names[module])
        return next(filter(None, found), None)

    def is_named(self, module: nn.Module) -> bool:
        """Whether an override names this very module, or its class."""
        return any(
            entry in class_names(module) or any(names_exactly(entry, n) for n in self.names[module])
            for entry, _ in self.policy.overrides
        )

    def is_in_transformer(self, module: nn.Module) -> bool:
        """Whether the nearest norms around it are mostly layer norms, and not batch norms."""
        around = reversed(lineage(self.names[module][0]))
        norms = next((self._norms[name] for name in around if name in self._norms), Counter())
        return norms[True] >= max(1, norms[False])

    def caution(self, module: nn.Module) -> str | None:
        """Why a layer stays in float although the recipe covers it."""
        if is_box_decoder(module):
            return "it decodes boxes, which must stay exact"
        if module in self._vocabulary_layers:
            return "it scores the vocabulary; name it under scheme_overrides to quantize it"
        if self._is_small_table(module):
            return "it is small, and all texts share its rows; scheme_overrides can quantize it"
        return None

    def _is_small_table(self, module: nn.Module) -> bool:
        """Tell positions and token types from words, under a transformer's default scheme.

        Rounding them saves next to nothing, and gives every text the same large error.
        """
        if not isinstance(module, nn.Embedding) or self.is_named(module):
            return False
        most = max(table.num_embeddings for table in self.names if isinstance(table, nn.Embedding))
        inputs, is_small = self.layer_scheme(module).inputs, module.num_embeddings < most / 10
        return bool(inputs and inputs.adaptive and is_small and self.is_in_transformer(module))

    @cached_property
    def _vocabulary_layers(self) -> set[nn.Module]:
        """A language model's head, under a default scheme, and any embedding that is tied to it.

        The head's input has a few huge channels, and no later layer averages its noise out.
        """
        tables = [module for module in self.names if isinstance(module, nn.Embedding)]
        shapes, found = {table.weight.shape for table in tables}, set()
        for head in filter(is_linear, self.names):
            weight, inputs = head._parameters.get("weight"), self.layer_scheme(head).inputs
            if weight is None or not (inputs and inputs.adaptive) or self.is_named(head):
                continue
            words, width = shape = weight.shape[:: -1 if output_axis(head) else 1]
            # A layer of a numbered block may have the shape of a table of positions.
            is_last = not any(part.isdigit() for part in self.names[head][0].split(".")[:-1])
            if shape in shapes and words > width and is_last and self.is_in_transformer(head):
                found |= {head, *(table for table in tables if table.weight is weight)}
        return found

    def scheme(self, module: nn.Module) -> Scheme:
        """The scheme for the adds, gates, cats and pools in the module's own ``forward``."""
        if self.exclusion(module):
            return Scheme()
        return self.override(module) or self.policy.scheme

    def layer_scheme(self, module: nn.Module) -> Scheme:
        kind, override = layers.kind_of(module), self.override(module)
        unlisted = self.policy.listed_classes_only and kind not in layers.POOLS
        # A softmax often takes masked scores, whose range leaves nothing of the others.
        if kind == "passive" or (override is None and (unlisted or kind == "softmax")):
            return Scheme()
        return self.scheme(module)

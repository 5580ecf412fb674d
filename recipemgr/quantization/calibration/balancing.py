"""Evening out the channels that a norm hands to Linear layers.

A few of them are often huge, and then decide the range of every token. So a layer's input is
divided by a *balance* before it is rounded, and its weight is multiplied by it. Unlike SmoothQuant,
this changes no parameter, and so also works where the residual stream reads the norm, as in BERT.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from recipemgr.model.ranks import from_all_ranks
from recipemgr.quantization import layers
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.install import quantizers, set_balance


class _Powers(NamedTuple):
    """The sums of squares in each channel: of a layer's inputs, and of its weights."""

    norm: str
    inputs: Tensor
    weights: Tensor


class Balancing:
    """Gathers what the balances are made from. It sees nothing unless it is ``watching``."""

    def __init__(self) -> None:
        self._norms: Any = WeakIdKeyDictionary()
        self._found: dict[Quantizer, _Powers] = {}

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if layers.kind_of(module) == "layer_norm":
                    stack.enter_context(module.register_forward_hook(partial(self._mark, name)))
            yield

    def _mark(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self._norms[output] = name

    def see(self, quantizer: Quantizer, values: Tensor, counted: Tensor) -> None:
        """Take in a site's ``values``, of which ``counted`` are those that are no padding."""
        layer: Any = quantizer.module
        if values in self._norms and type(layer).forward is nn.Linear.forward:
            inputs, weights = (_power(part) for part in (counted, layer.weight))
            inputs += self._found[quantizer].inputs if quantizer in self._found else 0
            self._found[quantizer] = _Powers(self._norms[values], inputs, weights)

    def finish(self, model: nn.Module) -> None:
        """Set the balances. The readers of one norm get the same."""
        members = [quantizer for _, quantizer in quantizers(model) if _may_change(quantizer)]
        of_ranks = from_all_ranks([self._found.get(quantizer) for quantizer in members])
        readers: dict[str, dict[Quantizer, list[_Powers]]] = defaultdict(dict)
        for quantizer, *found in zip(members, *of_ranks, strict=True):
            if parts := list(filter(None, found)):
                readers[parts[0].norm][quantizer] = parts
        for own in readers.values():
            _, inputs, weights = zip(
                *(part for parts in own.values() for part in parts), strict=True
            )
            # The floors keep a channel that is idle now from wrecking the others once it is not.
            balance = (_relative(inputs, 0.1) / _relative(weights, 0.01)) ** 0.25
            for quantizer in own:
                set_balance(quantizer, balance)


def _may_change(quantizer: Quantizer) -> bool:
    """Tell whether a layer may go by token, and has no grid that was made for another balance."""
    if quantizer.active is None or (plan := quantizer.active.plan).pinned:
        return False
    is_adaptive = list(plan.sites) == ["input0"] and plan.sites["input0"].format.adaptive
    return is_adaptive and list(plan.weights) == ["weight"]


def _power(values: Tensor) -> Tensor:
    return values.detach().float().reshape(-1, values.shape[-1]).square().sum(0).cpu()


def _relative(powers: tuple[Tensor, ...], floor: float) -> Tensor:
    total = torch.stack(powers).sum(0)
    return (total / total[total > 0].median()).nan_to_num(1).clamp(min=floor)

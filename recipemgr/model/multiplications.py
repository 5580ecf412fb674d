"""How many multiplications each weight takes part in, counted while the model runs.

The count watches torch's operators rather than the layers, so it also finds a weight that a
parent reads, that is tied, or that is rounded, normalized or sliced before it is used.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from recipemgr.errors import UserError
from recipemgr.model.calling import call_model, device_of, evaluating, tensors_in, to_device
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.model.torch_compat import TorchDispatchMode, force_eager

# Matrix products, with the position of their left factor.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
# Fused layers, which multiply each row of their input by each of their weights.
_FUSED = ("_rnn", "_lstm_mps", "_trilinear", "_multi_head_attention", "_encoder_layer_fwd")
_FROM_DATA: frozenset[str] = frozenset()


def count_multiplications(
    model: nn.Module, inputs: Any, weights: Mapping[str, Tensor]
) -> Counter[str]:
    """The multiplications of each of ``weights``, zeros included, in one call in eval mode."""
    if any(map(is_sharded, weights.values())):
        raise UserError("multiplications cannot be counted in a sharded model: leave out the input")
    model = unwrap(model)
    inputs = to_device(inputs, device_of(model))
    counter = _Counter(weights, inputs)
    try:
        with evaluating(model), force_eager(), torch.random.fork_rng(devices=[]), counter:
            call_model(model, inputs)
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"the model does not run on example_input: {error}") from error
    return counter.counts


class _Counter(TorchDispatchMode):
    """Follows each tensor back to the weights that it was made from, or else to the data."""

    def __init__(self, weights: Mapping[str, Tensor], inputs: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[str]()
        self._weights = weights
        self._origins = WeakTensorKeyDictionary()  # constants have no entry
        for name, weight in weights.items():
            self._origins[weight] = frozenset([name])
        for tensor in tensors_in(inputs):
            self._origins[tensor] = _FROM_DATA

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, operators such as linear arrive whole
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        takes_norm = name == "mv" and args[1] not in self._origins  # as spectral_norm does
        factors = [] if takes_norm else list(_factors(name, args, result))
        for factor, count in factors:
            self._credit(self._origins.get(factor, ()), count)
        origin = _FROM_DATA if factors or "embedding" in name else self._origin_of((args, kwargs))
        if origin is not None:
            for tensor in tensors_in(result):
                self._origins[tensor] = origin
        return result

    def _origin_of(self, operands: Any) -> frozenset[str] | None:
        """A weight stays one when data indexes it, but not when data is added or multiplied in."""
        known = [(t, self._origins[t]) for t in tensors_in(operands) if t in self._origins]
        if any(origin == _FROM_DATA and t.is_floating_point() for t, origin in known):
            return _FROM_DATA
        return frozenset().union(*(origin for _, origin in known)) if known else None

    def _credit(self, names: frozenset[str], count: int) -> None:
        """Weights that were joined into one factor share its count by their sizes."""
        sizes = {name: self._weights[name].numel() for name in names}
        for name, size in sizes.items():
            self.counts[name] += count * size // max(sum(sizes.values()), 1)


def _factors(operator: str, args: Any, result: Any) -> Iterator[tuple[Tensor, int]]:
    """The operands that may be weights, each with the multiplications that it takes part in."""
    if operator in _PRODUCTS:
        left, right = args[_PRODUCTS[operator] :][:2]
        count = result.numel() * left.size(-1)
        yield from ((left, count), (right, count))
    elif operator in ("convolution", "_convolution"):
        data, weight, transposed = args[0], args[1], args[6]
        yield weight, (data if transposed else result).numel() * weight.shape[1:].numel()
    elif any(part in operator for part in _FUSED):
        rows = args[0].numel() // args[0].size(-1)
        yield from ((tensor, rows * tensor.numel()) for tensor in tensors_in(args[1:]))

"""Finding the weights that a folder can store rounded, without changing what the model computes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor, nn

from recipemgr.adapters.transformers.probing import reads_of
from recipemgr.quantization import is_quantizer_key
from recipemgr.quantization.coverage import Use, always_rounded, weight_uses
from recipemgr.storage import weights
from recipemgr.storage.packing import rounded


@dataclass
class RoundedWeights:
    """How the layers of a model read their weights.

    Tied layers may differ, as when a head rounds the weight that an embedding reads in float. Each
    then gets a tensor of its own in the folder, and Transformers leaves them untied.
    """

    uses: dict[tuple[nn.Module, Tensor], Use] = field(default_factory=dict)  # by layer and weight
    untied: dict[str, str] = field(default_factory=dict)  # for such a key, that of the float tensor
    unclear: str | None = None  # the key of a quantized weight that has to be stored unrounded
    # Their parents read their weights, so their inputs are never rounded. A loader may call them.
    uncalled: set[nn.Module] = field(default_factory=set)

    def use_of(self, model: nn.Module, key: str, tensor: Tensor) -> Use | None:
        """Return the rounding of the tensor under ``key``, or None if it is stored as it is."""
        return self.uses.get((model.get_submodule(key.rpartition(".")[0]), tensor))


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without the quantizers. A tied weight is one object under each key."""
    state = weights.state_of(model, keep_vars=True)
    return {key: tensor for key, tensor in state.items() if not is_quantizer_key(key)}


def rounded_weights(model: nn.Module) -> RoundedWeights:
    """Decide, for each layer that has a quantized weight, how the folder is to store it."""
    result, certain = RoundedWeights(), always_rounded(model)
    holders: dict[Tensor, dict[str, nn.Module]] = defaultdict(dict)
    for key, tensor in own_tensors(model).items():
        holders[tensor][key] = model.get_submodule(key.rpartition(".")[0])
    quantized = weight_uses(model)
    readers = {
        weight: {*holders[weight].values(), *(use.quantizer.module for use in uses)}
        for weight, uses in quantized.items()
    }
    reads = reads_of(model, readers) if quantized else {}
    lent = {w: {u.holder} for w, uses in quantized.items() for u in uses if u.is_read_by_parent}
    for weight, own_reads in reads_of(model, lent).items() if lent else ():
        if own_reads == {False}:
            result.uncalled |= lent[weight]
    for weight, uses in quantized.items():
        # After GPTQ a weight is on its grid already, so it does not matter who reads it.
        is_bypassed = False in reads[weight] and not rounded(weight, uses[0]).equal(weight)
        if is_bypassed and True not in reads[weight]:
            continue
        by_holder = {u.holder: u for u in sorted(uses, key=lambda u: not u.is_read_by_parent)}
        in_float = [key for key, holder in holders[weight].items() if holder not in by_holder]
        if is_bypassed or len({u.format for u in uses}) > 1 or not (in_float or weight in certain):
            result.unclear = next(iter(holders[weight]))
            continue
        result.uses |= {(holder, weight): use for holder, use in by_holder.items()}
        if in_float:
            result.untied |= dict.fromkeys(holders[weight].keys() - in_float, in_float[0])
    return result

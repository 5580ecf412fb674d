"""What lets an attention layer run with fewer heads. Pickled models name these classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipemgr.model.calling import map_tensors


class SelfAttention(nn.Module):
    """Takes the place of ``nn.MultiheadAttention``, whose heads must fill its whole width.

    It has the same parameters and arguments, but returns no attention weights.
    """

    in_proj_bias = None  # this keeps TransformerEncoderLayer from its fused kernel

    def __init__(self, original: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = original.num_heads, original.head_dim
        self.batch_first, self.dropout = original.batch_first, original.dropout
        self.in_proj = _linear(original.in_proj_weight, original.in_proj_bias)
        self.out_proj = _linear(original.out_proj.weight, original.out_proj.bias)
        self.train(original.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        tokens = query if self.batch_first else query.transpose(0, 1)
        parts = self.in_proj(tokens).unflatten(-1, (3, self.num_heads, self.head_dim))
        parts = parts.permute(2, 0, 3, 1, 4)  # [part, batch, head, token, feature]
        mask = None if attn_mask is None else _additive(attn_mask, query)
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, query)[:, None, None]
            mask = padding if mask is None else mask + padding
        dropout = self.dropout if self.training else 0.0
        heads = F.scaled_dot_product_attention(parts[0], parts[1], parts[2], mask, dropout)
        result = self.out_proj(heads.transpose(1, 2).flatten(2))
        return result if self.batch_first else result.transpose(0, 1), None


def _linear(weight: Any, bias: Any) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = weight, bias
    return layer


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


class HeadSelection:
    """Hooks that narrow a position bias which all blocks share, as in T5 and MPNet."""

    def __init__(self, keep: Sequence[int]) -> None:
        self.count, self.kept = len(keep), [head for head, stays in enumerate(keep) if stays]

    def install(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.narrow, with_kwargs=True)
        module.register_forward_hook(self.widen, prepend=True)

    def narrow(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def narrowed(tensor: Tensor) -> Tensor:
            if tensor.dim() != 4 or tensor.shape[1] != self.count:
                return tensor
            result = tensor[:, self.kept]
            vars(result)["with_all_heads"] = tensor
            return result

        return map_tensors((args, kwargs), narrowed)

    def widen(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Hand the whole bias on to the next block."""
        return map_tensors(output, lambda tensor: getattr(tensor, "with_all_heads", tensor))

"""A sentence-transformers model as one torch module, built from its files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.storage.reading import read
from recipemgr.tasks.hub import ModelFiles
from recipemgr.tasks.pretrained import drop_pooler, load_model


def _weighted(states: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    total = weights.sum(1, keepdim=True).clamp_min(1e-9)
    return (states * weights[..., None]).sum(1) / (total if power == 1 else total**power)


def _last(states: Tensor, mask: Tensor) -> Tensor:
    counts = mask.cumsum(1)
    return _weighted(states, mask * (counts == mask.sum(1, keepdim=True)))


# From [text, token, feature] and a float mask. In these forms the engine sees that no padded
# position is read. Each has the key that switched it on in older files, in the order of joining.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states, mask: states[:, 0]),
    "max": ("max_tokens", lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1)),
    "mean": ("mean_tokens", _weighted),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _weighted(x, mask, 0.5)),
    "weightedmean": (
        "weightedmean_tokens",
        lambda states, mask: _weighted(states, mask * torch.ones_like(mask).cumsum(1)),
    ),
    "lasttoken": ("lasttoken", _last),
}


class Embedder(nn.Module):
    """A Transformers encoder, its poolings side by side, and the layers that follow them."""

    def __init__(
        self, model: nn.Module, poolings: Sequence[str], pools_prompt: bool, head: nn.Sequential
    ) -> None:
        super().__init__()
        self.model, self.poolings, self.pools_prompt, self.head = (
            model,
            poolings,
            pools_prompt,
            head,
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        pooled: Tensor | None = None,
    ) -> Any:
        """``pooled`` is 0 at the tokens of a prompt that stays out of the pooling."""
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        mask = (attention_mask if pooled is None else attention_mask * pooled).to(states.dtype)
        parts = [_POOLINGS[name][1](states, mask) for name in self.poolings]
        return self.head(parts[0] if len(parts) == 1 else torch.cat(parts, 1))


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class _Truncate(nn.Module):
    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.dimensions = dimensions

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[:, : self.dimensions]


def load_embedder(files: ModelFiles) -> Embedder:
    """Follow ``modules.json``. A model without one takes the mean of its tokens."""
    steps = [
        (name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name, folder)
        for name, folder in files.modules
    ]
    if steps and [kind for kind, _ in steps[:2]] != ["Transformer", "Pooling"]:
        raise _unknown(files, " and then ".join(kind for kind, _ in steps))
    pooling = files.read(steps[1][1], "config.json") if steps else {}
    older = [name for name, (key, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{key}")]
    names = pooling.get("pooling_mode") or older or "mean"
    names, pools_prompt = (
        [names] if isinstance(names, str) else names,
        pooling.get("include_prompt", True),
    )
    if not _POOLINGS.keys() >= set(names) or ("cls" in names and not pools_prompt):
        raise _unknown(files, f"the pooling {pooling}")
    head = nn.Sequential(*(layer for step in steps[2:] for layer in _layers(files, *step)))
    if dimensions := files.sentence_config.get("truncate_dim"):
        head.append(_Truncate(dimensions))

    is_half = "Encoder" in files.architecture or files.config.get("is_encoder_decoder")
    model = load_model(files, "AutoModelForTextEncoding" if is_half else "AutoModel", False)
    drop_pooler(model)
    model.config.use_cache = False
    return Embedder(model, names, pools_prompt, head).eval()


def _layers(files: ModelFiles, kind: str, folder: str) -> list[nn.Module]:
    config = files.read(folder, "config.json")
    reads_tokens = config.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if kind == "Dropout":
        return []
    if kind == "Normalize" and not reads_tokens:
        return [_Normalize()]
    if kind == "LayerNorm":
        return [_loaded(nn.LayerNorm(config["dimension"]), files.fetch(folder))]
    if kind == "Dense" and not reads_tokens and not config.get("use_residual"):
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        return [_loaded(linear, files.fetch(folder)), _activation(files, config)]
    raise _unknown(files, f"this {kind}")


def _activation(files: ModelFiles, config: Mapping[str, Any]) -> nn.Module:
    """Look the class up in ``torch.nn`` alone, so that a file cannot name other code."""
    name = config.get("activation_function", "torch.nn.Tanh")
    kind = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise _unknown(files, f"the activation {name}")
    return kind()


def _loaded(layer: nn.Module, folder: Path) -> nn.Module:
    file = folder / "model.safetensors"
    state = read(file if file.exists() else folder / "pytorch_model.bin", "weights").state_dict
    layer.load_state_dict({key.rpartition(".")[2]: value for key, value in state.items()})
    return layer


def _unknown(files: ModelFiles, what: str) -> UserError:
    return UserError(
        f"{files.name} embeds with {what}, which recipemgr does not have: wrap the model in a "
        "torch module, and call recipemgr.compress in Python"
    )

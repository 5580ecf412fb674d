"""Saving a model for deployment in a small safetensors file, and loading it back."""

from __future__ import annotations

from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from recipemgr import quantization
from recipemgr.errors import UserError
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.quantization.coverage import always_rounded
from recipemgr.storage import weights
from recipemgr.storage.packing import Parts, metadata_for, pack
from recipemgr.storage.reading import read
from recipemgr.storage.structure import Structure
from recipemgr.utils.files import StrPath, replacing

__all__ = ["load_compact", "save_compact"]

Model = TypeVar("Model", bound=nn.Module)

_OWN_KEYS = ("shapes", "bits", "aliases", "channels_last", *Structure._fields, weights.NAMES)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def save_compact(model: nn.Module, path: StrPath, **extra: Any) -> None:
    """Save a model in a safetensors file that stores no zeros, and quantized weights as integers.

    The file holds weights and structure, but no run to resume: ``save_checkpoint`` saves that.

    Args:
        model: The model, which may be pruned, quantized or shrunk.
        path: The file to write, atomically. Missing folders are created.
        **extra: More to store, as anything that JSON can hold.

    Raises:
        UserError: If the model is sharded or on the meta device, or an extra is not JSON or
            takes a name that the file uses itself.

    Example:
        >>> save_compact(model, "model.safetensors", arch_key="resnet18")  # doctest: +SKIP
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"save_compact takes the model, then a path, not a {type(model).__name__}")
    if taken := sorted(extra.keys() & _OWN_KEYS):
        raise UserError(f"a compact file has its own {taken[0]!r}: give that value another name")
    tensors, about = _packed(unwrap(model))
    try:
        metadata = metadata_for(tensors, about | extra)
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} was not written: its extras must be JSON: {error}") from error
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def load_compact(model: Model, path: StrPath) -> Model:
    """Load a file from ``save_compact`` into a freshly built model.

    Args:
        model: A model of the saved architecture. It is shrunk and quantized as the saved one was.
        path: The compact file.

    Returns:
        ``model``, which now gives the saved model's outputs.

    Raises:
        UserError: If the file is damaged, of a newer format, or of another architecture.
            The model is then unchanged.
        OSError: If the file cannot be opened.

    Example:
        >>> model = load_compact(resnet18(), "model.safetensors").eval()  # doctest: +SKIP
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"load_compact takes the model, then a path, not a {type(model).__name__}")
    saved = read(path, "compact")
    saved.restore(model)
    # Convolutions sum in an order that depends on the layout of their weights.
    for name, param in unwrap(model).named_parameters():
        if weights.plain_key(name) in saved.saved["channels_last"]:
            param.data = param.data.contiguous(memory_format=_CHANNELS_LAST[param.dim()])
    return model


def _packed(model: nn.Module) -> tuple[Parts, dict[str, Any]]:
    quantized, uses = quantization.is_quantized(model), always_rounded(model)
    tensors: Parts = {}
    shapes, bits, aliases, channels_last = {}, {}, {}, []
    first_keys: dict[int, str] = {}
    for key, tensor in weights.state_of(model, keep_vars=True).items():
        if not isinstance(tensor, Tensor) or is_sharded(tensor) or tensor.is_meta:
            raise UserError(f"a compact file holds whole tensors, and {key} is not one")
        if quantization.is_quantizer_key(key) and not quantized:
            continue
        if first_keys.setdefault(id(tensor), key) != key:
            aliases[key] = first_keys[id(tensor)]
            continue
        parts = pack(tensor, uses.get(tensor, ()))
        if len(parts) == 1:
            tensors[key] = parts["values"].clone()  # safetensors refuses views of one buffer
        else:
            tensors |= {f"{key}:{name}": part for name, part in parts.items()}
            shapes[key] = list(tensor.shape)
        if tensor in uses:
            bits[key] = uses[tensor][0].format.bits
        if tensor.dim() in _CHANNELS_LAST and tensor.stride(1) == 1 < tensor.stride(-1):
            channels_last.append(key)
    structure = Structure.of(model)
    if not quantized:  # quantizers that never came on are left out
        structure = structure._replace(quantization=None)
    values = (shapes, bits, aliases, channels_last, *structure, weights.weight_keys(model))
    return tensors, dict(zip(_OWN_KEYS, values, strict=True))

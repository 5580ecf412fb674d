"""Saving a model for deployment in a small safetensors file, and loading it back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from recipemgr import quantization
from recipemgr.errors import UserError
from recipemgr.model.calling import copy_sharing_tensors
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.quantization.coverage import Use, always_rounded
from recipemgr.quantization.install import pin
from recipemgr.quantization.plan import pin_keys
from recipemgr.storage import weights
from recipemgr.storage.packing import Parts, metadata_for, pack, rounded, rounds_alike
from recipemgr.storage.reading import read
from recipemgr.storage.structure import Structure
from recipemgr.utils.files import StrPath, replacing

__all__ = ["load_compact", "save_compact"]

Model = TypeVar("Model", bound=nn.Module)

_TENSOR_KEYS = ("shapes", "bits", "aliases", "channels_last")
_OWN_KEYS = (*_TENSOR_KEYS, *Structure._fields, weights.NAMES)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def save_compact(model: nn.Module, path: StrPath, **extra: Any) -> None:
    """Save a model in a safetensors file that stores no zeros, and quantized weights as integers.

    An integer takes only as many bits as its quantizer has. The file holds weights and structure,
    but no run to resume: ``save_checkpoint`` saves that.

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
    model = unwrap(model)
    for key, tensor in weights.state_of(model).items():
        if not isinstance(tensor, Tensor) or is_sharded(tensor) or tensor.is_meta:
            raise UserError(f"a compact file holds whole tensors, and {key} is not one")
    if _unstable(model, grouped_only=True):  # the extremes of each group would take too much room
        model = copy_sharing_tensors(model, "saving weights that are quantized in groups")
        pin_unstable_grids(model, grouped_only=True)
    state, structure = weights.state_of(model, keep_vars=True), Structure.of(model)
    if not quantization.is_quantized(model):  # quantizers that never came on are left out
        state = {k: v for k, v in state.items() if not quantization.is_quantizer_key(k)}
        structure = structure._replace(quantization=None)
    tensors, about = _packed(state, always_rounded(model))
    about |= {**structure.to_dict(), weights.NAMES: weights.weight_keys(model)}
    _write(path, tensors, about | extra)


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


def write_tensors(path: StrPath, state: Mapping[str, Tensor], about: Mapping[str, Any]) -> None:
    """Write a compact file of some tensors, none of them as integers."""
    tensors, layout = _packed(state, {})
    _write(path, tensors, {**layout, **about})


def pin_unstable_grids(model: nn.Module, grouped_only: bool = False) -> None:
    """Store the scales of the weights that, once rounded, would give slightly other scales."""
    for use in _unstable(model, grouped_only):
        pin(use.quantizer, use.path, use.grid_of(use.weight))


def _unstable(model: nn.Module, grouped_only: bool) -> list[Use]:
    return [
        use
        for weight, uses in always_rounded(model).items()
        for use in uses
        if not use.is_pinned
        and (use.format.group_size or use.setup.plan.balanced or not grouped_only)
        if not rounds_alike(rounded(weight, use), weight, [use])
    ]


def _write(path: StrPath, tensors: Parts, about: Mapping[str, Any]) -> None:
    try:
        metadata = metadata_for(tensors, about)
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} was not written: its extras must be JSON: {error}") from error
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def _packed(
    state: Mapping[str, Tensor], uses: Mapping[Tensor, Sequence[Use]]
) -> tuple[Parts, dict[str, Any]]:
    """The tensors to store, and what the metadata must say of them."""
    tensors: Parts = {}
    shapes, bits, aliases, channels_last = {}, {}, {}, []
    first_keys: dict[int, str] = {}
    for key, tensor in state.items():
        if first_keys.setdefault(id(tensor), key) != key:
            aliases[key] = first_keys[id(tensor)]
            continue
        parts = pack(tensor, uses.get(tensor, ()))
        parts = {name: part.clone() for name, part in parts.items()}  # safetensors refuses views
        if len(parts) == 1:
            tensors[key] = parts["values"]
        else:
            tensors |= {f"{key}:{name}": part for name, part in parts.items()}
            shapes[key] = list(tensor.shape)
        if tensor in uses:
            bits[key] = (use := uses[tensor][0]).format.bits
            for name, buffer in zip(("scale", "zero"), pin_keys(use.path), strict=True):
                if use.is_pinned and name in parts:  # so that it is stored once
                    first_keys.setdefault(id(use.quantizer.buffer(buffer)), f"{key}:{name}")
        if tensor.dim() in _CHANNELS_LAST and tensor.stride(1) == 1 < tensor.stride(-1):
            channels_last.append(key)
    return tensors, dict(zip(_TENSOR_KEYS, (shapes, bits, aliases, channels_last), strict=True))

"""Remembering all of a model's state, so that it can be put back in place."""

from __future__ import annotations

import copy
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.ranks import local

_MOST_IN_MEMORY = 1 << 30  # bytes. The weights of a larger model wait in a temporary file


class Snapshot:
    """A model's weights, shapes, layers, hooks and quantizers. Use it as a context manager.

    Every module and parameter keeps its identity, so an optimizer stays valid after ``restore``.
    """

    def __init__(self, model: nn.Module) -> None:
        self._containers = [(found, copy.copy(found)) for found in _containers(model)]
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._tensors = [(t, t.data, t.requires_grad, t.grad) for t in tensors if _has_values(t)]
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        try:
            for _, data, *_ in self._tensors:
                self._file.write(_bytes_of(local(data).cpu().contiguous()))
        except OSError as error:
            raise UserError(
                f"there is no room in {tempfile.gettempdir()} for a spare copy of the weights "
                f"({error.strerror}): set TMPDIR to a folder that has some"
            ) from error

    def restore(self) -> None:
        """Undo every change to the model since the snapshot was taken."""
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        self._file.seek(0)
        for tensor, data, requires_grad, grad in self._tensors:
            values = torch.empty(local(data).shape, dtype=data.dtype, device="cpu")
            self._file.readinto(_bytes_of(values))
            with torch.inference_mode(data.is_inference()), torch.no_grad():
                # An expanded buffer cannot be written to, and so has not changed.
                if 0 not in local(data).stride() or data.numel() == 1:
                    local(data).copy_(values)
                tensor.grad, tensor.data = None, data
                if tensor.is_leaf:
                    tensor.requires_grad_(requires_grad).grad = grad

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def _has_values(tensor: Tensor) -> bool:
    """Tell whether it is a plain array. Nothing here writes to the other kinds."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided and type(local(tensor.data)) is Tensor


def _bytes_of(values: Tensor) -> Any:
    return values.detach().reshape(-1).view(torch.uint8).numpy().data


def _containers(model: nn.Module) -> Iterator[Any]:
    """Find the dicts, lists and sets that hold the state of the modules and of our objects."""
    waiting: list[Any] = [model]
    seen = set()
    while waiting:
        value = waiting.pop()
        is_ours = type(value).__module__.startswith("recipemgr.") and hasattr(value, "__dict__")
        if isinstance(value, nn.Module) or is_ours:
            value = vars(value)
        is_plain = type(value).__module__ in ("builtins", "collections")
        if isinstance(value, (dict, list, set)) and is_plain and id(value) not in seen:
            seen.add(id(value))
            yield value
            waiting.extend(value.values() if isinstance(value, dict) else value)

"""Calling a model on a batch, walking its inputs and outputs, and copying it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
import operator
import re
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.names import unwrap

Model = TypeVar("Model", bound=nn.Module)
KeyPath = tuple[object, ...]

LABELS = ("label", "labels", "target", "targets", "y")
_SEQUENCE_TYPE = re.compile(r"(<class ')?[\w.]*\b(list|sequence|iterable)\b", re.IGNORECASE)


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call ``model`` on ``inputs``, which become arguments as ``arguments_for`` says."""
    args, kwargs = arguments_for(model, inputs)
    return model(*args, **kwargs)


def arguments_for(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that ``inputs`` stand for.

    A tuple is spread, unless it is too long for ``forward``. A mapping gives keywords, without
    those that ``forward`` does not take. A list of images is one argument, as is any list of
    tensors if ``forward`` is annotated to take a list. Other lists are read as tuples, because a
    ``DataLoader`` collates tuples into lists.
    """
    if not isinstance(inputs, (Mapping, list, tuple)):
        return (inputs,), {}
    forward = _Forward(model)
    if isinstance(inputs, Mapping):
        keywords = {k: v for k, v in inputs.items() if k in forward.named or forward.any_keyword}
        if keywords or forward.any_keyword:
            return (), keywords
        # No key names a parameter: the model takes the mapping, or the only image in it.
        data = [v for k, v in inputs.items() if k not in LABELS and isinstance(v, Tensor)]
        lone = len(data) == 1 and data[0].is_floating_point() and not forward.takes_mapping()
        return (data[0] if lone else inputs,), {}
    fits = len(inputs) <= len(forward.named) or forward.any_positional
    whole = not fits or forward.takes_images(inputs) or forward.takes_list(inputs)
    return ((inputs,) if whole else tuple(inputs)), {}


def split_batch(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """A loader's batch as the inputs for ``call_model``, and its target if it is a pair."""
    target = None
    is_pair = isinstance(batch, (list, tuple)) and len(batch) in (1, 2)
    if is_pair and not _Forward(model).takes_images(batch):
        batch, target = (*batch, None)[:2]
    # Detection loaders collate with zip, which gives a tuple of images.
    return list(batch) if type(batch) is tuple else without_labels(model, batch), target


def without_labels(model: nn.Module, inputs: Any) -> Any:
    """``inputs`` without the labels that would otherwise end up in the model's ``**kwargs``."""
    if isinstance(inputs, Mapping) and (forward := _Forward(model)).any_keyword:
        return {k: v for k, v in inputs.items() if k in forward.named or k not in LABELS}
    return inputs


class _Forward:
    """What the signature of a model's ``forward`` says about its inputs."""

    def __init__(self, model: nn.Module) -> None:
        self._model = unwrap(model)
        scripted = isinstance(self._model, torch.jit.ScriptModule)  # its forward has no signature
        taken = inspect.signature(model.__call__ if scripted else self._model.forward).parameters
        variadic = {
            p.kind: n for n, p in taken.items() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self.named = {name: p for name, p in taken.items() if name not in variadic.values()}
        self.any_positional = inspect.Parameter.VAR_POSITIONAL in variadic
        self.any_keyword = inspect.Parameter.VAR_KEYWORD in variadic

    def takes_mapping(self) -> bool:
        hint = next((f"{p.name} {p.annotation}".lower() for p in self.named.values()), "")
        return any(word in hint for word in ("batch", "dict", "mapping", "sample"))

    def takes_list(self, inputs: Any) -> bool:
        first = self._receiver_of(inputs)
        return first is not None and bool(_SEQUENCE_TYPE.match(str(first.annotation)))

    def takes_images(self, inputs: Any) -> bool:
        """Whether ``inputs`` lists images with no batch axis, as detectors take them."""
        first = self._receiver_of(inputs)
        stem = next((m for m in self._model.modules() if isinstance(m, nn.Conv2d)), None)
        # A grey image has the shape of a batch of one spectrogram, so the name decides.
        if not first or stem is None or (stem.in_channels == 1 and first.name != "images"):
            return False
        return all(item.shape[:-2] == (stem.in_channels,) for item in inputs)

    def _receiver_of(self, inputs: Any) -> inspect.Parameter | None:
        """The first parameter, if ``inputs`` is a list of tensors and no other is required."""
        first, *others = self.named.values() or [None]
        tensors = isinstance(inputs, list) and all(isinstance(item, Tensor) for item in inputs)
        return first if tensors and all(p and p.default is not p.empty for p in others) else None


def children_of(value: Any) -> Mapping[Any, Any] | None:
    """The items of a mapping, list, tuple or dataclass by key. None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (list, tuple)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module)):
        fields = (f.name for f in dataclasses.fields(value) if hasattr(value, f.name))
        return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in fields}
    return None


def leaves_in(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Everything in nested containers except None, each with the keys that lead to it."""
    if (children := children_of(value)) is not None:
        for key, child in children.items():
            yield from leaves_in(child, (*path, key))
    elif value is not None:
        yield path, value


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for _, leaf in leaves_in(value) if isinstance(leaf, Tensor))


def map_tensors(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of ``value`` with each tensor converted, in containers of the same types."""
    if isinstance(value, nn.utils.rnn.PackedSequence):  # its lengths must stay on the CPU
        return value._replace(data=convert(value.data))
    if (children := children_of(value)) is None or next(tensors_in(value), None) is None:
        return convert(value) if isinstance(value, Tensor) else value
    converted = {key: map_tensors(child, convert) for key, child in children.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(converted.values()))
    if isinstance(value, Mapping) and not isinstance(value, (dict, UserDict)):
        return converted
    twin: Any = copy.copy(value)
    store: Any = operator.setitem if isinstance(value, (Mapping, list)) else object.__setattr__
    for key, child in converted.items():
        store(twin, key, child)
    return twin


def to_device(value: Any, device: torch.device | None) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device))


def device_of(model: nn.Module) -> torch.device | None:
    """The device of its first parameter or buffer, if it has any."""
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), None)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        if any(modes.values()):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            if module.training != training:
                module.training = training


def copy_model(model: Model, purpose: str, replacements: Mapping[int, Any] | None = None) -> Model:
    """A deep copy, or a ``UserError`` that says that ``purpose`` needs one.

    ``replacements`` maps the ``id`` of an object in the model to what the copy gets instead.
    """
    # Results that a module keeps, as weight_norm does, cannot be copied with their history.
    kept = (value for module in model.modules() for value in vars(module).values())
    detached = {id(t): t.detach().clone() for t in kept if isinstance(t, Tensor) and not t.is_leaf}
    try:
        return copy.deepcopy(model, {**detached, **(replacements or {})})
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UserError(f"{purpose} needs a model that can be deep-copied: {error}") from error


def copy_sharing_tensors(model: Model, purpose: str) -> Model:
    """A copy that takes little memory, for changes to the structure alone."""
    shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    return copy_model(model, purpose, shared)


def batches_from(
    build_loader: Callable[[], Iterable[Any]], name: str, *, endless: bool = True
) -> Iterator[Any]:
    """The batches of a loader, built again whenever it runs out. ``name`` is for errors."""
    while True:
        if not isinstance(loader := build_loader(), Iterable) and not hasattr(
            loader, "__getitem__"
        ):
            raise UserError(f"{name} must be an iterable, not a {type(loader).__name__}")
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise UserError(f"{name} gave no batch")
        if not endless:
            return

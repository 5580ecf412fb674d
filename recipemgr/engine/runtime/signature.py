"""What a file takes and gives, and checking a call against that before any kernel runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recipemgr.engine.kernels.views import Array
from recipemgr.errors import UserError, nearest

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class ValueInfo:
    """An input or output, like ONNX Runtime's ``NodeArg``. A free axis has a name, or None."""

    name: str
    type: str
    sizes: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """Its sizes as a new list, which callers often edit to make a trial input."""
        return list(self.sizes)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any] | None:
        """The numpy type of its elements, or None unless it is a tensor of numbers."""
        element = self.type.removeprefix("tensor(").removesuffix(")")
        name = _NUMPY_NAMES.get(element, element)
        return np.dtype(name) if name in np.sctypeDict and name != "string" else None


class Metadata(NamedTuple):
    """A file's description of itself, like ONNX Runtime's ``ModelMetadata``."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Signature:
    """A copy of what a session says of itself, which does not keep the session alive."""

    def __init__(self, session: Any) -> None:
        self.inputs, self.outputs, self.overridable = (
            [ValueInfo(value.name, value.type, tuple(value.shape)) for value in values]
            for values in (
                session.get_inputs(),
                session.get_outputs(),
                session.get_overridable_initializers(),
            )
        )
        metadata = session.get_modelmeta()
        self.metadata = Metadata(*(getattr(metadata, field) for field in Metadata._fields))
        self.input_names = [value.name for value in self.inputs]
        self.output_names = [value.name for value in self.outputs]

    def checked_outputs(self, names: Iterable[str] | None) -> list[str]:
        """Check the names of outputs. None, or an empty list, stands for all of them."""
        if isinstance(names, str) or not isinstance(names, Iterable | None):
            raise UserError(f"give the names of the outputs as a list, such as {self.output_names}")
        names = [] if names is None else list(names)
        for name in names:
            if name not in self.output_names:
                guess = nearest(name, self.output_names)
                raise UserError(f"the model has no output {name!r}", suggestion=guess)
        return names or self.output_names

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Check the inputs of a call, and return them as arrays in the file's order."""
        if not isinstance(feeds, Mapping):
            raise UserError(f"give the inputs as a dict by name, with the keys {self.input_names}")
        known = {value.name: value for value in (*self.inputs, *self.overridable)}
        for name in feeds:
            if name not in known:
                raise UserError(f"the model has no input {name!r}", suggestion=nearest(name, known))
        for value in self.inputs:
            if value.name not in feeds and not value.type.startswith("optional"):
                raise UserError(f"the input {value.name!r} is missing")
        return {
            name: _checked(feeds[name], value) for name, value in known.items() if name in feeds
        }


def _checked(given: Any, value: ValueInfo) -> Any:
    if value.dtype is None:
        return given
    try:
        array: Array = np.asarray(given, value.dtype if isinstance(given, list) else None)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise UserError(f"the input {value.name!r} is no array of numbers: {error}") from error
    if array.dtype != value.dtype:
        raise UserError(f"the input {value.name!r} must be {value.dtype}, not {array.dtype}")
    fixed = zip(value.sizes, array.shape, strict=False)
    if value.sizes and (  # a file that gives no shape takes any
        array.ndim != len(value.sizes) or any(isinstance(a, int) and a != b for a, b in fixed)
    ):
        shape = list(array.shape)
        raise UserError(f"the input {value.name!r} must have the shape {value.shape}, not {shape}")
    return array

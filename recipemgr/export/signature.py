"""A model as ONNX sees it: named tensors in, named tensors out, and the axes that may vary."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, nearest, warn
from recipemgr.model.calling import KeyPath, arguments_for, leaves_in, tensors_in, without_labels
from recipemgr.model.torch_compat import pytree

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
Axes = dict[int, str]

BATCH = "batch"
# Inputs that always have the same tokens.
_OF_ONE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


class FlatModel(nn.Module):
    """``model`` from a list of tensors to a list of tensors. Its other arguments are fixed."""

    def __init__(self, model: nn.Module, example: Any, names: Sequence[str] | None) -> None:
        super().__init__()
        self.model = model
        args, kwargs = arguments_for(model, without_labels(model, example))
        # Inputs are taken apart as the exporter does it, which knows users' registered classes.
        found, self._structure = pytree.tree_flatten_with_path((args, kwargs))
        self._leaves = [leaf for _, leaf in found]
        if not any(isinstance(leaf, Tensor) for leaf in self._leaves):
            raise UserError(
                "example_input must be a tensor, or a tuple or dict that holds some, "
                f"not a {type(example).__name__}"
            )
        # A path starts with 0 for the positional arguments, and 1 for the keywords.
        paths = [tuple(map(_key_of, path)) for path, leaf in found if isinstance(leaf, Tensor)]
        places = [path[1:] if path[0] or len(args) > 1 else path[2:] for path in paths]
        if len(args) > 1:
            places = [_by_parameter(model, place) for place in places]
        tensors = [_for_export(leaf) for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.example = dict(zip(_named("input", places, names), tensors, strict=True))
        self.output_count = 0

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self.model(*args, **kwargs)

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(tensors_in(self._call(tensors)))

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return self.forward([tensor.clone() for tensor in inputs.values()])

    def outputs(self, names: Sequence[str] | None) -> dict[str, Tensor]:
        """What the model makes of the example, by name."""
        try:
            found = list(
                leaves_in(self._call([tensor.clone() for tensor in self.example.values()]))
            )
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"the model cannot take example_input: {error}") from error
        places = [path for path, leaf in found if isinstance(leaf, Tensor)]
        if not places:
            raise UserError("the model returns no tensor")
        if others := [_name("output", p) for p, leaf in found if not isinstance(leaf, Tensor)]:
            warn(f"only tensors are exported, so not {', '.join(others)}")
        chosen = _named("output", places, names)
        if names is None:
            chosen = [f"output_{name}" if name in self.example else name for name in chosen]
        elif both := [name for name in chosen if name in self.example]:
            raise UserError(f"{both[0]!r} cannot name both an input and an output")
        self.output_count = len(chosen)
        return dict(zip(chosen, (t for _, t in found if isinstance(t, Tensor)), strict=True))


def _key_of(entry: Any) -> object:
    return dataclasses.astuple(entry)[0]


def _by_parameter(model: nn.Module, place: KeyPath) -> KeyPath:
    taken = inspect.signature(model.forward).parameters.values()
    names = dict(enumerate(p.name for p in taken if p.kind == p.POSITIONAL_OR_KEYWORD))
    return (names.get(place[0], place[0]), *place[1:])  # type: ignore[call-overload]


def _for_export(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _name(side: str, path: KeyPath) -> str:
    return "_".join(map(str, path if path and isinstance(path[0], str) else (side, *path)))


def _named(side: str, places: Sequence[KeyPath], given: Sequence[str] | None) -> list[str]:
    usual = [_name(side, place) for place in places]
    names = usual if given is None else [given] if isinstance(given, str) else list(given)
    if len(names) != len(usual) or len(set(filter(None, names))) != len(names):
        raise UserError(
            f"{side}_names needs a different name for each of the {len(usual)} tensors "
            f"({', '.join(usual)}), not {names}"
        )
    return names


def with_batch(axes: Mapping[str, Axes], inputs: Mapping[str, Tensor]) -> dict[str, Axes]:
    """``axes``, and the first axis of each input where it is as long as the first input's."""
    sizes = {name: len(tensor) for name, tensor in inputs.items() if tensor.dim()}
    batched = [name for name, size in sizes.items() if size == next(iter(sizes.values()))]
    return {
        name: {0: BATCH} | own if name in batched and BATCH not in own.values() else own
        for name, own in axes.items()
    }


def with_tokens(axes: Mapping[str, Axes], flat: FlatModel) -> dict[str, Axes]:
    """Add the token axis of a model that embeds matrices of integers, and of their masks."""
    embeds = any(isinstance(module, nn.Embedding) for module in flat.model.modules())
    matrices = {name: t for name, t in flat.example.items() if embeds and t.dim() == 2}
    shapes = {t.shape for t in matrices.values() if t.dtype in (torch.int32, torch.int64)}
    return dict(axes) | {
        name: {1: "sequence" if name in _OF_ONE_TEXT else usual_label(name, 1)}
        for name, tensor in matrices.items()
        if tensor.shape in shapes and (not tensor.is_floating_point() or "mask" in name)
    }


def usual_label(name: str, axis: int) -> str:
    return f"{name}_axis{axis}" if axis else BATCH


def named_axes(tensors: Mapping[str, Tensor], given: DynamicAxes) -> dict[str, Axes]:
    """``dynamic_axes`` as ``torch.onnx.export`` takes it, checked, with a name for every axis."""
    named: dict[str, Axes] = {name: {} for name in tensors}
    for name, axes in given.items():
        if name not in tensors:
            raise UserError(
                f"dynamic_axes: no input or output is called {name!r}, only {', '.join(tensors)}",
                suggestion=nearest(name, tensors),
            )
        if not isinstance(axes, Iterable):
            raise UserError(f"dynamic_axes: {name} needs a list of axes, such as [{axes!r}]")
        rank = tensors[name].dim()
        for axis in axes:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise UserError(f"dynamic_axes: {name} has {rank} axes, so no axis {axis!r}")
            usual = usual_label(name, axis % rank)
            named[name][axis % rank] = axes[axis] if isinstance(axes, Mapping) else usual
    return named

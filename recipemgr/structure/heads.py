"""Finding the heads of a model's attention layers, and cutting some of them out.

No two libraries lay attention out alike. So a layer's names only suggest which rows, attributes
and tables belong to each head, and each suggestion is tried on a copy of the layer: cutting a head
out must give the same output as zeroing the weights that read it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import copy_model, map_tensors, tensors_in
from recipemgr.model.layers import is_linear
from recipemgr.model.names import named_modules
from recipemgr.structure.attention import SelfAttention
from recipemgr.structure.channels import Group, Port, by_layer, masks, widths
from recipemgr.structure.head_cuts import HeadCut, unfuse
from recipemgr.structure.probe import distance
from recipemgr.structure.shapes import resize

_OUTPUT = re.compile(r"(^|_)(o|out|output|wo)(_|$)|^(c_)?proj(ection)?$|^dense$", re.IGNORECASE)
_HEAD_SIZE = re.compile(r"^(attention_)?head_(dim|size)$|^(dim|d)_head$|^key_value_proj_dim$")
_HEAD_COUNT = re.compile(r"heads$|^n_?head$|^num_head$")
_INNER_WIDTH = re.compile("all_head|inner|split|attn_dim")


@dataclass(frozen=True)
class Attention:
    """An attention layer whose heads can be cut out.

    Where several query heads share keys and values, they count as one head.

    Attributes:
        name: The module that holds all of its projections.
        group: The heads as channels: the rows that make them, and the one layer that reads them.
        sizes: The integer attributes within it that are proportional to the number of heads.
        tables: Its other tensors that have entries for each head, with the axis of those.
        has_shared_bias: Whether it is given a position bias for each head.
    """

    name: str
    group: Group
    sizes: tuple[str, ...] = ()
    tables: tuple[tuple[str, int], ...] = ()
    has_shared_bias: bool = False

    @property
    def count(self) -> int:
        return self.group.width


def heads_of(calibration: Calibration) -> list[Attention]:
    """List the attention layers whose heads can be cut out, by running one sample."""
    modules = dict(named_modules(calibration.model))
    guesses = [found for name in modules if (found := list(_guesses(name, modules)))]
    calls: dict[str, Any] = {}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.setdefault(name, map_tensors((args, kwargs), Tensor.clone))

    with calibration.inference():
        with ExitStack() as hooks:
            for name in {first.name for first, *_ in guesses}:
                hook = partial(note, name)
                hooks.enter_context(modules[name].register_forward_pre_hook(hook, with_kwargs=True))
            replace(calibration, device=None).run(calibration.first(1).batches[0])
        exact = (
            next((g for g in some if _is_exact(g, modules[g.name], calls[g.name])), None)
            for some in guesses
            if some[0].name in calls
        )
        return list({attention.name: attention for attention in exact if attention}.values())


def cut_heads(model: nn.Module, attention: Attention, keep: Tensor) -> None:
    """Cut out the heads that ``keep`` does not mark, and note that for ``shrunk_layout``."""
    unit = unfuse(model, attention.name)
    _cut(unit, _relative(attention, unit), keep)


def _cut(unit: nn.Module, attention: Attention, keep: Tensor) -> None:
    layers = dict(unit.named_modules())
    for name, kept in by_layer(layers, [(attention.group, keep)]).items():
        resize(layers[name], kept)
    sizes, tables = list(attention.sizes), dict(attention.tables)
    HeadCut(keep.int().tolist(), sizes, tables, attention.has_shared_bias).apply(unit)


def _relative(attention: Attention, unit: nn.Module) -> Attention:
    """Name the ports from within ``unit``. torch's attention has no layer for its first one."""
    prefix = f"{attention.name}." if attention.name else ""
    ports = [replace(p, layer=p.layer.removeprefix(prefix)) for p in attention.group.ports]
    if isinstance(unit, SelfAttention) and len(ports) == 1:
        ports.append(
            Port("in_proj", "out", _positions(unit.in_proj.out_features, attention.count, 3))
        )
    return replace(attention, group=Group(tuple(ports)))


def _positions(width: int, heads: int, parts: int = 1) -> Tensor:
    """Share ``width`` positions among the heads, in each of several parts such as q, k and v."""
    return torch.arange(width).view(parts, heads, -1).transpose(0, 1).flatten(1)


def _is_exact(attention: Attention, unit: nn.Module, call: Any) -> bool:
    def outputs(module: nn.Module) -> list[Tensor]:
        args, kwargs = map_tensors(call, Tensor.clone)
        first, *others = tensors_in(module(*args, **kwargs))
        return [first, *(tensor for tensor in others if not _are_attention_weights(tensor))]

    keep, trial = torch.arange(attention.count) > 0, copy_model(unit, "pruning heads")
    reader = _relative(attention, unit).group.ports[0]
    layer: Any = trial.get_submodule(reader.layer)
    kept = by_layer({reader.layer: layer}, [(Group((reader,)), keep)])[reader.layer]
    layer.weight.mul_(masks(layer, kept)["weight"])
    try:
        wanted = outputs(trial)
        trial = SelfAttention(trial) if isinstance(trial, nn.MultiheadAttention) else trial
        _cut(trial, _relative(attention, trial), keep)
        gap = distance(wanted, outputs(trial))
    except Exception:  # any complaint about a size, torch's or the model's own
        return False
    return gap <= max(2e-4 if layer.weight.is_cpu else 1e-2, 4 * torch.finfo(wanted[0].dtype).eps)


def _are_attention_weights(tensor: Tensor) -> bool:
    return tensor.dim() > 2 and bool(
        tensor.min() >= 0 and (tensor.sum(-1) < 1.01).all() and tensor.any()
    )


def _guesses(name: str, modules: Mapping[str, nn.Module]) -> Iterator[Attention]:
    """Suggest how a module might hold heads, starting with the guess that changes least."""
    module = modules[name]
    if isinstance(module, nn.MultiheadAttention):
        if name and module.num_heads > 1:
            reader = Port(f"{name}.out_proj", "in", _positions(module.embed_dim, module.num_heads))
            yield Attention(name, Group((reader,)), ("num_heads",))
        return
    numbers = {
        key: value for key, value in vars(module).items() if type(value) is int and value > 0
    }
    size = next((value for key, value in numbers.items() if _HEAD_SIZE.search(key)), None)
    count = next((value for key, value in numbers.items() if _HEAD_COUNT.search(key)), None)
    if not (size or count) or (projections := _projections(name, modules)) is None:
        return
    unit, makers, output = projections
    inner = widths(modules[output])["in"]
    size = size or max(inner // (count or 1), 1)
    made = {maker: widths(modules[maker])["out"] for maker in makers}
    heads = min(inner, *made.values()) // size
    if heads < 2 or any(width % heads for width in (inner, *made.values())):
        return
    within = name.removeprefix(unit).lstrip(".")
    counts = [k for k, v in numbers.items() if _HEAD_COUNT.search(k) and v % heads == 0]
    alike = [k for k, v in numbers.items() if v in (inner, heads * size)]
    tables = tuple(_tables(module, within, (inner // size, inner)))
    options = itertools.product(
        (False, True),
        dict.fromkeys([(), tables]),
        dict.fromkeys([tuple(filter(_INNER_WIDTH.search, alike)), tuple(alike)]),
        dict.fromkeys([False, max(made.values()) > inner]),
    )
    for has_shared_bias, own_tables, sizes, interleaved in options:
        ports = [Port(output, "in", _positions(inner, heads))]
        for maker, width in made.items():
            parts = 1 if interleaved or width % inner else width // inner
            ports.append(Port(maker, "out", _positions(width, heads, parts)))
        paths = tuple(f"{within}.{key}".lstrip(".") for key in dict.fromkeys((*counts, *sizes)))
        yield Attention(unit, Group(tuple(ports)), paths, own_tables, has_shared_bias)


def _projections(name: str, modules: Mapping[str, nn.Module]) -> tuple[str, list[str], str] | None:
    """Name the whole attention layer, the layers that make its heads, and the one that reads them.

    As in BERT, that last one may belong to the next module of the same parent.
    """

    def linears(path: str) -> list[str]:
        return [inside for inside, m in modules[path].named_modules(prefix=path) if is_linear(m)]

    children = {key: f"{name}.{key}".lstrip(".") for key, _ in modules[name].named_children()}
    outputs = [
        own for key, path in children.items() if _OUTPUT.search(key) for own in linears(path)
    ]
    makers = [p for p in children.values() if is_linear(modules[p]) and p not in outputs]
    parent = name.rpartition(".")[0]
    if makers and outputs:
        return name, makers, outputs[0]
    following = linears(parent)[linears(parent).index(makers[-1]) + 1 :] if makers else []
    return (parent, makers, following[0]) if following else None


def _tables(module: nn.Module, within: str, sizes: tuple[int, int]) -> Iterator[tuple[str, int]]:
    """Find the tensors outside the projections that have an axis of one of these sizes."""
    for path, part in module.named_modules(prefix=within):
        own = (
            *part.named_parameters(path, recurse=False),
            *part.named_buffers(path, recurse=False),
        )
        for name, tensor in () if is_linear(part) else own:
            axes = [axis for axis, length in enumerate(tensor.shape) if length in sizes]
            if axes and tensor.is_floating_point() and "_quantizer" not in name:
                yield name, axes[-1]

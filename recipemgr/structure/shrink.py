"""Cutting out the channels that pruning has made useless."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, warn
from recipemgr.model.calling import Model, copy_model, evaluating, tensors_in
from recipemgr.model.layers import channel_axis
from recipemgr.model.names import named_modules, unwrap
from recipemgr.quantization import is_quantized, suspended
from recipemgr.structure.channels import Group, Port, by_layer, magnitudes, mixes_channels
from recipemgr.structure.coupling import find_coupling
from recipemgr.structure.probe import call_seeded, distance
from recipemgr.structure.shapes import resize


def shrink(model: Model, example_input: Any) -> Model:
    """A copy of ``model`` without the channels whose removal changes no output.

    ``example_input`` is a tensor, or a tuple or mapping that is spread as arguments.
    Prune with ``StructuredPruningModifier`` and ``param_groups: auto`` first.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    with torch.inference_mode(False):
        small = copy_model(unwrap(model), "shrinking")
        with evaluating(small):
            _shrink_in_place(small, example_input)
    return cast(Model, small)


def _shrink_in_place(model: nn.Module, example: Any) -> None:
    layers, quantized = dict(named_modules(model)), is_quantized(model)
    # In float, since a sum taken in another order may round to the next integer.
    with suspended(model):
        coupling = find_coupling(model, example)
        wanted, signals = _observe(model, example, layers)
        choices = [(g, _to_keep(g, layers, signals, exactly=quantized)) for g in coupling.groups]
        _warn_of_leftovers(choices, layers)
        for name, kept in by_layer(layers, [c for c in choices if not c[1].all()]).items():
            resize(layers[name], kept)
        gap = distance(wanted, _outputs(model, example))
    if gap > _tolerance(model):
        raise UserError(
            f"shrinking would change the model's outputs by {gap:.2g} of their size. In eval "
            "mode they must be finite, and the same on every call"
        )
    if coupling.unseen and not all(keep.all() for _, keep in choices):
        warn(
            f"no output for example_input depends on {', '.join(coupling.unseen[:3])}: if another "
            "input leads there, through channels that were cut, the smaller model fails on it"
        )
    if quantized:
        try:
            _outputs(model, example)
        except RuntimeError as error:
            raise UserError(
                "this model's quantizers keep a range for each channel, so it cannot shrink: "
                "shrink first, then quantize"
            ) from error


def _outputs(model: nn.Module, example: Any) -> list[Tensor]:
    like = next(model.parameters(), torch.empty(0))

    def placed(tensor: Tensor) -> Tensor:
        dtype = like.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(like.device, dtype, copy=True)

    return list(tensors_in(call_seeded(model, example, placed)))


def _tolerance(model: nn.Module) -> float:
    """Rounding error. An accelerator may multiply float32 with the precision of float16."""
    return max(
        (
            max(1e-4 if p.is_cpu else 1e-2, 8 * torch.finfo(p.dtype).eps)
            for p in model.parameters()
            if p.is_floating_point()
        ),
        default=0.0,
    )


def _observe(
    model: nn.Module, example: Any, layers: Mapping[str, nn.Module]
) -> tuple[list[Tensor], dict[nn.Module, Tensor]]:
    """The model's outputs, and for each layer the input positions that were ever not zero."""
    signals: dict[nn.Module, Tensor] = {}

    def record(axis: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        given = next(tensors_in([args, kwargs])).movedim(axis, -1)
        nonzero = given.reshape(-1, given.shape[-1]).ne(0).any(0).cpu()
        signals[layer] = signals.get(layer, nonzero) | nonzero

    with ExitStack() as handles:
        for layer in filter(mixes_channels, set(layers.values())):
            hook = partial(record, channel_axis(layer))
            handles.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        return _outputs(model, example), signals


def _is_zero(port: Port, layers: Mapping[str, nn.Module]) -> Tensor:
    return (magnitudes(layers[port.layer], port.side)[port.positions] == 0).all(1)


def _is_constant(group: Group, layers: Mapping[str, nn.Module]) -> Tensor:
    """The channels that no input can change, as all the filters that make them are zero."""
    makers = [p for p in group.ports if p.side == "out" and mixes_channels(layers[p.layer])]
    return torch.stack([_is_zero(port, layers) for port in makers]).all(0)


def _to_keep(
    group: Group,
    layers: Mapping[str, nn.Module],
    signals: Mapping[nn.Module, Tensor],
    *,
    exactly: bool,
) -> Tensor:
    """A channel can go if each layer that reads it has zero weights for it, or always gets 0.

    With ``exactly``, only zeros may go: any other weight may be the one that sets a scale.
    """
    constant = _is_constant(group, layers)
    useless = constant.clone() if exactly else torch.ones_like(constant)
    for port in group.ports:
        if port.side == "in":
            unread, signal = _is_zero(port, layers), signals.get(layers[port.layer])
            if signal is not None and not exactly:
                unread |= constant & ~signal[port.positions].any(1)
            useless &= unread
    count = int(useless.view(group.sections, -1).sum(1).min())
    return group.lowest((~useless).float(), min(count, group.width // group.sections - 1))


def _warn_of_leftovers(
    choices: list[tuple[Group, Tensor]], layers: Mapping[str, nn.Module]
) -> None:
    advice = "prune with StructuredPruningModifier and `param_groups: auto`"
    if all(keep.all() for _, keep in choices):
        warn(f"no channel can go without changing the outputs: {advice}")
    elif stuck := [
        port.layer
        for group, keep in choices
        for port in group.ports
        if port.side == "out"
        and mixes_channels(layers[port.layer])
        and (_is_zero(port, layers) & keep).sum() > group.sections
    ]:
        warn(
            f"zero filters stay in {len(stuck)} layers, such as {stuck[0]}, since a bias, a batch "
            f"norm or a coupled layer still feeds their channels: {advice}"
        )

"""Cutting out the channels that pruning has made useless."""

from __future__ import annotations

from collections.abc import Mapping, Set
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, warn
from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import Model, copy_model, evaluating, tensors_in
from recipemgr.model.layers import channel_axis
from recipemgr.model.names import named_modules, unwrap
from recipemgr.quantization import is_quantized, suspended
from recipemgr.quantization.coverage import weight_uses
from recipemgr.structure.channels import Group, Port, by_layer, magnitudes, mixes_channels
from recipemgr.structure.coupling import find_coupling
from recipemgr.structure.heads import cut_heads, heads_of
from recipemgr.structure.probe import call_seeded, distance
from recipemgr.structure.saving import guard_methods
from recipemgr.structure.shapes import resize
from recipemgr.utils.text import few


def shrink(model: Model, example_input: Any) -> Model:
    """Return a smaller copy of a model, without the channels whose removal changes no output.

    Prune with ``StructuredPruningModifier`` and ``param_groups: auto`` first, which zeroes
    whole groups of coupled channels. Needs the ``shrink`` extra.

    Args:
        model: The pruned model. It is left unchanged.
        example_input: An input to trace the model on and to compare its outputs for. A tuple is
            spread as arguments, a mapping gives keywords, and a list of images is one argument.

    Returns:
        A model of the same class with narrower layers. ``save_checkpoint`` and ``save_compact``
        record the new widths, so their files load into a freshly built model.

    Raises:
        UserError: If the model is sharded, cannot be copied, does not run on ``example_input``
            or gives different outputs on each call, or if its quantizers have activation
            ranges per channel, or stored or grouped scales.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model[2].weight.data[:, :3] = 0  # nothing reads the first three channels
        >>> shrink(model, torch.randn(1, 4))[0]
        Linear(in_features=4, out_features=5, bias=True)
    """
    with torch.inference_mode(False):
        small = copy_model(unwrap(model), "shrinking")
        with evaluating(small):
            _shrink_in_place(small, example_input)
    guard_methods(small)
    return cast(Model, small)


def _shrink_in_place(model: nn.Module, example: Any) -> None:
    quantized = is_quantized(model)
    uses = (use for some in weight_uses(model).values() for use in some)
    fixed_scales = {use.holder for use in uses if use.is_pinned or use.format.group_size}
    # In float, since a sum taken in another order may round to the next integer.
    with suspended(model):
        coupling = find_coupling(model, example)
        expected = _outputs(model, example)
        lost_heads = _cut_unread_heads(model, example, fixed_scales)
        layers = dict(named_modules(model))
        nonzero_inputs = _observe(model, example, layers)
        choices = [
            (g, _to_keep(g, layers, nonzero_inputs, exactly=quantized)) for g in coupling.groups
        ]
        if not lost_heads:
            _warn_of_leftovers(choices, layers)
        cuts = [(group, keep) for group, keep in choices if not keep.all()]
        safe = [cut for cut in cuts if not coupling.within_reach_of_unseen(cut[0], layers)]
        for name, kept in by_layer(layers, safe).items():
            if layers[name] in fixed_scales:
                raise UserError(
                    f"{name} is quantized with scales that are stored or shared by groups of "
                    "channels, so it cannot shrink: shrink first, then quantize"
                )
            resize(layers[name], kept)
        gap = distance(expected, _outputs(model, example))
    if gap > _tolerance(model):
        raise UserError(
            f"shrinking would change the model's outputs by {gap:.2g} of their size. In eval "
            "mode they must be finite, and the same on every call"
        )
    if len(safe) < len(cuts):
        warn(
            f"example_input never reaches {few(coupling.unseen)}, so the channels that could lead "
            "there stay: give an input that reaches it, or delete it if it is unused"
        )
    if quantized:
        try:
            _outputs(model, example)
        except RuntimeError as error:
            raise UserError(
                "this model's quantizers keep a range for each channel, so it cannot shrink: "
                "shrink first, then quantize"
            ) from error


def _cut_unread_heads(model: nn.Module, example: Any, fixed_scales: Set[nn.Module]) -> bool:
    """Cut out the attention heads whose output weights are all zero, and say if there were any."""
    layers, found = dict(named_modules(model)), False
    sample = Calibration(model, [None], lambda _, module: _outputs(module, example))
    for attention in heads_of(sample):
        keep = ~_is_zero(attention.group.ports[0], layers)
        keep[0] |= not keep.any()
        # torch's own attention has to be replaced, which its quantizers would not survive.
        unit = layers[attention.name]
        is_fixed = isinstance(unit, nn.MultiheadAttention) and is_quantized(unit)
        if not keep.all() and not is_fixed and fixed_scales.isdisjoint(unit.modules()):
            cut_heads(model, attention, keep)
            found = True
    return found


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
) -> dict[nn.Module, Tensor]:
    """Find, for each layer, the input positions that were ever not zero."""
    nonzero_inputs: dict[nn.Module, Tensor] = {}

    def record(axis: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        given = next(tensors_in([args, kwargs])).movedim(axis, -1)
        nonzero = given.reshape(-1, given.shape[-1]).ne(0).any(0).cpu()
        nonzero_inputs[layer] = nonzero_inputs.get(layer, nonzero) | nonzero

    with ExitStack() as handles:
        for layer in filter(mixes_channels, set(layers.values())):
            hook = partial(record, channel_axis(layer))
            handles.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        _outputs(model, example)
    return nonzero_inputs


def _is_zero(port: Port, layers: Mapping[str, nn.Module]) -> Tensor:
    return (magnitudes(layers[port.layer], port.side)[port.positions] == 0).all(1)


def _is_constant(group: Group, layers: Mapping[str, nn.Module]) -> Tensor:
    """The channels that no input can change, as all the filters that make them are zero."""
    producers = [p for p in group.ports if p.side == "out" and mixes_channels(layers[p.layer])]
    return torch.stack([_is_zero(port, layers) for port in producers]).all(0)


def _to_keep(
    group: Group,
    layers: Mapping[str, nn.Module],
    nonzero_inputs: Mapping[nn.Module, Tensor],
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
            unread, nonzero = _is_zero(port, layers), nonzero_inputs.get(layers[port.layer])
            if nonzero is not None and not exactly:
                unread |= constant & ~nonzero[port.positions].any(1)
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

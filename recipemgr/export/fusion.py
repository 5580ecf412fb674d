"""Rearranging a marked graph, with no change in its results, so that runtimes can fuse it."""

from __future__ import annotations

import dataclasses
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from recipemgr.export import graph_edits
from recipemgr.export.graph_edits import attribute, before, constant, made_by, operand, optional
from recipemgr.export.markers import ACTIVATION, DOMAIN, WEIGHT, Markers, Rounding, Weight

# Rounding before one of these is the same as rounding after it.
_COMMUTING = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")


def fuse(graph: ir.Graph, marks: Markers) -> None:
    for node in graph:
        if node.op_type == "ReduceMean":
            _mean_to_pool(node)
        elif node.op_type == "Transpose" and made_by(operand(node), WEIGHT):
            _fold_transpose(node, marks)
        elif node.op_type == "BatchNormalization":
            _fold_norm(graph, node, marks)
    for node in reversed(graph):
        if node.op_type == ACTIVATION:
            _round_earlier(node, marks.roundings[attribute(node, "index")])


def _mean_to_pool(node: ir.Node) -> None:
    source, axes = operand(node), constant(optional(node, 1))
    rank = graph_edits.rank(source) or 0
    if rank > 2 and axes is not None and sorted((axes % rank).tolist()) == list(range(2, rank)):
        pooled = before(node, "GlobalAveragePool", [source])
        keeps_axes = attribute(node, "keepdims", 1)
        graph_edits.replace(node, pooled if keeps_axes else before(node, "Flatten", [pooled]))


def weight_of(value: ir.Value | None, marks: Markers) -> Weight | None:
    mark = made_by(value, WEIGHT)
    return None if mark is None else marks.weights[attribute(mark, "index")]


def _marked(node: ir.Node, kind: str, source: ir.Value, index: int) -> ir.Value:
    mark = ir.node(kind, [source], {"index": index}, domain=DOMAIN)
    node.prepend(mark)
    return mark.outputs[0]


def with_weight(node: ir.Node, old: ir.Value, weight: Weight, marks: Markers) -> ir.Value:
    """A mark for a variant of the weight ``old``, which others may still use."""
    marks.weights.append(weight)
    return _marked(node, WEIGHT, operand(old.producer()), len(marks.weights) - 1)  # type: ignore[arg-type]


def _fold_transpose(node: ir.Node, marks: Markers) -> None:
    weight = marks.weights[attribute(operand(node).producer(), "index")]  # type: ignore[arg-type]
    order = list(attribute(node, "perm", reversed(range(weight.codes.dim()))))
    turned = dataclasses.replace(
        weight, codes=weight.codes.permute(order), axis=order.index(weight.axis)
    )
    graph_edits.replace(node, with_weight(node, operand(node), turned, marks))


def _fold_norm(graph: ir.Graph, norm: ir.Node, marks: Markers) -> None:
    """Fold a batch norm into the layer's scales and bias. The integer weights do not change."""
    layer = made_by(operand(norm), "Conv", "ConvTranspose", "Gemm")
    weight = None if layer is None else weight_of(operand(layer, 1), marks)
    if layer is None or weight is None or graph_edits.sole_user(operand(norm)) is not norm:
        return
    given: list[Any] = [constant(value) for value in norm.inputs[1:]]
    bias = torch.zeros(()) if optional(layer, 2) is None else constant(layer.inputs[2])
    if bias is None or any(value is None for value in given):
        return
    gamma, beta, mean, variance = given
    if len(gamma) != weight.codes.shape[weight.axis]:  # the groups of a transposed convolution
        return
    gain = gamma * torch.rsqrt(variance + attribute(norm, "epsilon", 1e-5))
    shift = graph_edits.stored(graph, _bias_name(weight), (bias - mean) * gain + beta)
    layer.resize_inputs(3)
    layer.replace_input_with(1, with_weight(layer, operand(layer, 1), _scaled(weight, gain), marks))
    layer.replace_input_with(2, shift)
    graph_edits.replace(norm, layer.outputs[0])


def _bias_name(weight: Weight) -> str:
    return f"{weight.name.removesuffix('weight')}folded_bias"


def by_channel(values: Tensor, weight: Weight) -> Tensor:
    return values.view(-1, *[1] * (weight.codes.dim() - 1 - weight.axis))


def _scaled(weight: Weight, gain: Tensor) -> Weight:
    """Multiply each channel by ``gain``. Scales must be positive, so signs go to the integers."""
    scale, zero = weight.scale * gain, weight.zero.int()
    sign = scale.sign().int()
    mirror = -(sign < 0).int() if zero.any() else torch.zeros_like(sign)
    folded_zero = sign * zero + mirror
    codes = by_channel(sign, weight) * weight.codes + by_channel(mirror, weight)
    scale, dead = scale.abs(), sign == 0
    # Per-tensor weights were quantized so that all channels have one scale after folding.
    live, live_zero = scale[~dead], folded_zero[~dead]
    if len(live) and live.allclose(live[0], 1e-5, 0) and (live_zero == live_zero[0]).all():
        codes = torch.where(by_channel(dead, weight), live_zero[0], codes)
        scale, folded_zero = live[:1], live_zero[:1]
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny ** 0.5)
    return dataclasses.replace(weight, codes=codes.char(), scale=scale, zero=folded_zero.char())


def _round_earlier(mark: ir.Node, rounding: Rounding) -> None:
    """Move a rounding up to the layer that computes its input, so that the two can fuse."""
    source = operand(mark).producer()
    if (
        source is None
        or rounding.axis is not None
        or graph_edits.sole_user(operand(mark)) is not mark
    ):
        return
    if _is_implied(source, rounding):
        graph_edits.replace(source, operand(source))
        _round_earlier(mark, rounding)
    elif _commutes(source) and not made_by(operand(source), ACTIVATION):
        earlier = _marked(source, ACTIVATION, operand(source), attribute(mark, "index"))
        source.replace_input_with(0, earlier)


def _commutes(node: ir.Node) -> bool:
    """Whether rounding its input changes nothing but its first output."""
    if node.op_type not in _COMMUTING or graph_edits.sole_user(operand(node)) is not node:
        return False
    return not any(output.uses() for output in node.outputs[1:])


def _is_implied(node: ir.Node, rounding: Rounding) -> bool:
    """Whether ``node`` is a ReLU or a clip that cuts off only what the rounding would."""
    if node.op_type not in ("Relu", "Clip"):
        return False
    half, scale, zero = 2 ** (rounding.bits - 1), rounding.scale[0], rounding.zero[0]
    low, high = torch.tensor(0.0), torch.tensor(torch.inf)
    if node.op_type == "Clip":
        low, high = constant(optional(node, 1)), constant(optional(node, 2))  # type: ignore[assignment]
        if low is None or high is None:
            return False
    return bool((low / scale).round() <= -half - zero and (high / scale).round() >= half - 1 - zero)

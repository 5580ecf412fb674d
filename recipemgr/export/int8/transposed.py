"""A transposed convolution as a convolution, since only that has an integer kernel.

With a stride of s, the outputs fall into s phases along each axis. Each phase is a convolution of
the input with every s-th tap of the kernel, so one convolution with s times the channels gives
them all, and they only need to be interleaved (Shi et al., arXiv:1609.07009).
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch.nn import functional

from recipemgr.export import graph_edits
from recipemgr.export.graph_edits import END, attribute, before, constant, operand, optional
from recipemgr.export.int8.marker_nodes import before_moves, rounding_of, weight_mark, weight_of
from recipemgr.export.markers import Markers, Weight


def to_convolutions(graph: ir.Graph, marks: Markers) -> None:
    for node in graph:
        if node.op_type != "ConvTranspose" or attribute(node, "group", 1) > 1:
            continue
        weight = weight_of(operand(node, 1), marks)
        is_rounded = rounding_of(before_moves(operand(node)), marks) is not None
        is_dilated = max(attribute(node, "dilations", [1])) > 1
        has_bias = optional(node, 2) is None or constant(optional(node, 2)) is not None
        if weight and not weight.group_size and is_rounded and has_bias and not is_dilated:
            _rewrite(node, weight, marks)


def _rewrite(node: ir.Node, weight: Weight, marks: Markers) -> None:
    kernel, source = weight.codes.shape[2:], operand(node)
    rank = len(kernel)
    strides = list(attribute(node, "strides", [1] * rank))
    pads = list(attribute(node, "pads", [0] * 2 * rank))
    extra = attribute(node, "output_padding", [0] * rank)
    reach = [k + more - pad for k, more, pad in zip(kernel, extra, pads[rank:], strict=True)]
    taps = [math.ceil(max(k, r) / s) for k, r, s in zip(kernel, reach, strides, strict=True)]

    bias = constant(optional(node, 2))
    biases = [] if bias is None else [bias.repeat_interleave(math.prod(strides))]
    phase_weight = weight_mark(node, _by_phase(weight, taps, strides), marks)
    margins = [count - 1 for count in taps]
    phases = before(node, "Conv", source, phase_weight, *biases, pads=margins * 2)

    lengths = before(node, "Add", graph_edits.sizes(node, source, 2), margins)
    apart = graph_edits.reshaped(node, phases, [0, weight.channels, *strides], lengths)
    order = [0, 1, *(axis for i in range(2, 2 + rank) for axis in (i + rank, i))]
    woven = before(node, "Transpose", apart, perm=order)
    result = graph_edits.reshaped(node, woven, [0, 0], before(node, "Mul", lengths, strides))
    ends = [r - t * s or END for r, t, s in zip(reach, taps, strides, strict=True)]
    if any(pads) or set(ends) != {END}:
        result = before(node, "Slice", result, pads[:rank], ends, list(range(2, 2 + rank)))
    graph_edits.replace(node, result)


def _by_phase(weight: Weight, taps: Sequence[int], strides: Sequence[int]) -> Weight:
    """Rearrange the weights from [in, out, *kernel] to [out * phases, in, *taps]."""
    inputs, _, *kernel = weight.codes.shape
    rank, phases = len(kernel), math.prod(strides)
    padding = [n for k, t, s in zip(kernel, taps, strides, strict=True) for n in (t * s - k, 0)]
    codes = functional.pad(weight.codes.int() - weight.zero, padding[::-1]) + weight.zero
    pairs = [n for pair in zip(taps, strides, strict=True) for n in pair]
    tap_axes = range(2, 2 + 2 * rank, 2)
    codes = codes.reshape(inputs, -1, *pairs).flip(list(tap_axes))
    codes = codes.permute(1, *(axis + 1 for axis in tap_axes), 0, *tap_axes)
    scale, zero = (
        part.transpose(0, 1).repeat_interleave(phases, 0) for part in (weight.scale, weight.zero)
    )
    codes = codes.reshape(-1, inputs, *taps).to(torch.int8)
    return dataclasses.replace(weight, codes=codes, scale=scale, zero=zero, axis=0)

"""Storing quantized weights, and the operators that turn them into what a layer takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from recipemgr.export.graph_edits import before, stored
from recipemgr.export.int8.overflow import either
from recipemgr.export.markers import Weight
from recipemgr.utils.onnx_metadata import BITS, ZEROS

_LARGEST_BIAS = 2**30  # half of int32, which leaves room for the sum of the products


@dataclass(frozen=True)
class StoredWeight:
    """A weight for the use of ``node``. A ``guarded`` one has uint8 codes: see ``overflow``.

    If it has a condition ``unless``, it is dequantized from int8 where that holds.
    """

    node: ir.Node
    weight: Weight
    integers: bool
    guarded: bool = False
    unless: Callable[[], ir.Value] | None = None

    def scale(self) -> ir.Value:
        return self._parameter("scale", self.weight.scale)

    def zero(self) -> ir.Value:
        zero = self.weight.zero
        return self._parameter("zero_point", (zero.int() + 128).byte() if self.guarded else zero)

    def _parameter(self, suffix: str, values: Tensor) -> ir.Value:
        """Store one value if all channels have the same grid, and otherwise a vector."""
        parts = (self.weight.scale, self.weight.zero)
        is_shared = all(part.min() == part.max() for part in parts)
        return self._stored(suffix, values.flatten()[0] if is_shared else values.flatten())

    def _stored(self, suffix: str, values: Tensor) -> ir.Value:
        return stored(self.node, f"{self.weight.name}_{suffix}", values)

    def codes(self) -> ir.Value:
        """Store the integers, or floats that a runtime turns into them on loading."""
        node, weight = self.node, self.weight
        codes = stored(node, weight.name, weight.codes if self.integers else weight.values())
        codes.metadata_props[BITS] = str(weight.bits)
        if weight.zero.any():
            codes.metadata_props[ZEROS] = str(int((weight.values() == 0).sum()))
        if not self.integers and not weight.group_size:
            grid = self.scale(), self.zero()
            return before(node, "QuantizeLinear", codes, *grid, axis=weight.axis)
        if not self.integers:
            steps = before(node, "Round", before(node, "Div", codes, self._spread("scale")))
            codes = before(node, "Add", steps, self._spread("zero"))
            codes = before(node, "Cast", codes, to=ir.DataType.INT8)
        if not self.guarded:
            return codes
        wide = before(node, "Cast", codes, to=ir.DataType.INT32)
        offset = stored(node, "unsigned_offset", torch.tensor(128, dtype=torch.int32))
        return before(node, "Cast", before(node, "Add", wide, offset), to=ir.DataType.UINT8)

    def dequantized(self) -> ir.Value:
        """Put the weight behind a DequantizeLinear, which runtimes fuse into an integer kernel."""
        if self.guarded and self.unless:
            signed = StoredWeight(self.node, self.weight, integers=True).dequantized()
            guarded = dataclasses.replace(self, unless=None).dequantized()
            return either(self.unless(), signed, guarded, self.node)
        inputs = self.codes(), self.scale(), self.zero()
        return before(self.node, "DequantizeLinear", *inputs, axis=self.weight.axis)

    def in_float(self, rows: ir.Value | None = None) -> ir.Value:
        """Convert the weight, or some ``rows`` of an embedding, for a float kernel.

        Behind a DequantizeLinear, ONNX Runtime would either convert the weight at every call or
        round the layer's input to 8 bits. This it converts once, on loading.
        """
        node = self.node
        codes = self.codes() if rows is None else before(node, "Gather", self.codes(), rows)
        values = before(node, "Cast", codes, to=ir.DataType.FLOAT)
        if self.weight.zero.any():
            values = before(node, "Sub", values, self._spread("zero", rows))
        return before(node, "Mul", values, self._spread("scale", rows))

    def _spread(self, part: str, rows: ir.Value | None = None) -> ir.Value:
        """Store the scale or zero point in float, so that it broadcasts against the codes."""
        values = self._stored(part, getattr(self.weight, part).float())
        if rows is not None:
            values = before(self.node, "Gather", values, rows)
        if not self.weight.group_size:
            return values
        axis = 1 - self.weight.axis if rows is None else -1
        return before(self.node, "Gather", values, self.weight.groups.int(), axis=axis)

    def integer_bias(self, bias: Tensor, input_scale: float, exact: bool) -> ir.Value:
        """Store the bias as integers, in units of the input's scale times the weight's."""
        units = self.weight.scale.flatten() * input_scale
        steps = bias.double() / units
        codes = self._stored("bias", steps.round().int())
        scale = self._parameter("bias_scale", units)
        rounded = before(self.node, "DequantizeLinear", codes, scale, axis=0)
        remainder = ((steps - steps.round()) * units).float()
        return before(self.node, "Add", rounded, remainder) if exact else rounded


def with_room_for(weight: Weight, bias: Tensor, input_scale: float) -> Weight:
    """Coarsen the scales of channels whose bias would overflow, as when all but pruned away."""
    least = weight.by_channel(bias.abs() / (input_scale * _LARGEST_BIAS))
    if (weight.scale >= least).all():
        return weight
    scale = weight.scale.maximum(least)
    codes = (weight.values() / scale).round() + weight.zero
    return dataclasses.replace(weight, codes=codes.char(), scale=scale)

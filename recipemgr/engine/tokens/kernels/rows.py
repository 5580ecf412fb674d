"""Moving tokens between slots and arrays that have a row for each token, as numpy's do.

An embedding table is such an array too: a token's row is then the one that its id names.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recipemgr.engine.kernels.code import I8, I32, I64, Code, Value, vector_of
from recipemgr.engine.kernels.int8 import transposed
from recipemgr.engine.tokens.kernels.frame import ERROR, ORIGIN, POSITION, SEQUENCE, Frame, Strided

FAMILY = "copy, by token"


def point_at_rows(frame: Frame, row_of_lane: Callable[[Value], Value]) -> None:
    """Put the address of each lane's row into the frame's spare bytes."""
    code = frame.code
    for lane in code.range(0, frame.count.like(code.target.lanes)):
        code.store(row_of_lane(lane), frame.spare + lane * 8)


def load_rows(frame: Frame, dtype: str, channels: Value, destination: Value, pitch: int) -> None:
    """Transpose the rows that the frame points at into vectors that are ``pitch`` bytes apart."""
    code, lanes, size = frame.code, frame.code.target.lanes, np.dtype(dtype).itemsize
    element, signed, whole = I8 if size == 1 else I32, dtype == "int8", channels & -lanes
    for channel in code.plain_range(0, whole, lanes):
        starts = (_row(frame, lane) + channel * size for lane in range(lanes))
        rows = [code.load(vector_of(element, lanes), start).to(I32, signed) for start in starts]
        for number, vector in enumerate(transposed(rows)):
            code.store(vector, destination + channel * pitch + number * pitch)
    for channel in code.range(whole, channels):
        for lane in code.range(0, channel.like(lanes)):
            value = code.load(element, _row(frame, lane) + channel * size).to(I32, signed)
            code.store(value, destination + channel * pitch + lane * 4)


def _row(frame: Frame, lane: Value | int) -> Value:
    return frame.code.load(I64, frame.spare + lane * 8)


def _token_row(frame: Frame, array: Strided, vector: Value, lane: Value) -> Value:
    sequence, position = (frame.token(row, vector, lane) for row in (SEQUENCE, POSITION))
    return array.address + sequence * array.by_sequence + position * array.by_position


@dataclass(frozen=True)
class ImportKernel:
    """Copies an array of the call into a slot, or looks its ids up in an embedding table.

    It takes the slot, the array and the number of channels, and then any table and its length.
    Bytes are widened to 32 bits. An id that is out of range sets the header's error.
    """

    family = FAMILY

    dtype: str
    has_table: bool

    def write(self, code: Code) -> None:
        frame = Frame(code)
        destination, array, channels = frame.slot(), frame.array(), code.argument()
        if self.has_table:
            table, length = code.arguments(2)

        def row(vector: Value, lane: Value) -> Value:
            address = _token_row(frame, array, vector, lane)
            if not self.has_table:
                return address
            index = code.load(I64, address)
            index = (index < 0).select(index + length, index)
            inside = index.at_least(0).at_most(length - 1)
            with code.when(inside.compare("!=", index)):
                code.store(index.like(1), frame.header + 8 * ERROR)
            return table + inside * channels * np.dtype(self.dtype).itemsize

        for vector in code.range(0, frame.count):
            point_at_rows(frame, lambda lane: row(vector, lane))  # noqa: B023
            load_rows(frame, self.dtype, channels, destination.at(vector), code.target.vector_bytes)


@dataclass(frozen=True)
class ExportKernel:
    """Copies a slot to an array of the call. It takes those two, and the number of channels."""

    family = FAMILY

    def write(self, code: Code) -> None:
        frame, lanes, size = Frame(code), code.target.lanes, code.target.vector_bytes
        source, array, channels = frame.slot(), frame.array(), code.argument()
        whole = channels & -lanes
        for vector in code.range(0, frame.count):
            point_at_rows(frame, lambda lane: _token_row(frame, array, vector, lane))  # noqa: B023
            for channel in code.plain_range(0, whole, lanes):
                start = source.at(vector) + channel * size
                vectors = [code.load(code.integers, start + n * size) for n in range(lanes)]
                for number, row in enumerate(transposed(vectors)):
                    code.store(row, _row(frame, number) + channel * 4)
            for channel in code.range(whole, channels):
                for lane in code.range(0, channel.like(lanes)):
                    value = code.load(I32, source.at(vector) + channel * size + lane * 4)
                    code.store(value, _row(frame, lane) + channel * 4)


@dataclass(frozen=True)
class SelectKernel:
    """Copies the tokens that the outputs need from a global slot of all tokens to another slot."""

    family = FAMILY

    def write(self, code: Code) -> None:
        frame, lanes, size = Frame(code), code.target.lanes, code.target.vector_bytes
        source, destination = frame.slot(), frame.slot()
        for vector in code.range(0, frame.count):
            origins = (frame.token(ORIGIN, vector, lane) for lane in range(lanes))
            starts = [
                source.origin + o / lanes * source.stride + (o & lanes - 1) * 4 for o in origins
            ]
            for offset in code.range(0, source.stride, size):
                gathered = code.vector([code.load(I32, start + offset) for start in starts])
                code.store(gathered, destination.at(vector) + offset)

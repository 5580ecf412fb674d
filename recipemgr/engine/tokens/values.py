"""A tensor of a transformer's body while it is lowered, and the arrays that a call supplies."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recipemgr.engine.kernels.formulas import Expression
from recipemgr.engine.kernels.views import Array
from recipemgr.engine.lowering.algebra import Quantized, QuantParams
from recipemgr.engine.tokens.axes import Axes, channel_shape
from recipemgr.engine.tokens.sources import width_of

FLOAT: np.dtype[Any] = np.dtype(np.float32)
BYTES = np.uint8, np.int8


class Import(NamedTuple):
    """A value from outside the body, which the call broadcasts to ``axes``. Ids are int64.

    Attributes:
        is_entry: Whether the body goes on from it, so that it must have just that shape.
    """

    name: str
    axes: Axes
    dtype: np.dtype[Any]
    is_entry: bool = False


class BiasTerm(NamedTuple):
    """A value from outside the body that is added to scores which have ``axes``.

    Attributes:
        fill: If the value is a condition, what replaces the score where it is true and where it is
            false. A zero leaves the score as it is.
    """

    name: str
    axes: Axes
    fill: tuple[float, float] | None = None


class Bias(NamedTuple):
    """All that is added to the scores of an attention.

    Attributes:
        can_mask: Whether the softmax comes directly after it, so that a low bias hides a key.
    """

    terms: tuple[BiasTerm, ...]
    can_mask: bool


class Scores(NamedTuple):
    """An attention that is lowered as far as its scores or, once ``is_softmax``, its weights.

    Attributes:
        formulas: The finished arithmetic: that before the bias, then that before the softmax.
    """

    queries: Tokens
    keys: Tokens
    formulas: tuple[Expression, ...] = ()
    terms: tuple[BiasTerm, ...] = ()
    is_softmax: bool = False
    allows_empty: bool = False


@dataclass(frozen=True, eq=False)
class Tokens:
    """A tensor of the body. Moving its elements changes only ``axes`` and ``channels``.

    Attributes:
        expression: Its value for one token, or its integer codes if there are ``params``.
        channels: For each element of one token's part, which channel of the expression it is.
        is_whole: Whether it surely has all of ``axes``. Position embeddings may lack the batch.
        scores: If it lies inside an attention, the rest of that. The expression is then arithmetic
            on one score.
    """

    expression: Expression
    axes: Axes
    channels: Array
    dtype: np.dtype[Any] = FLOAT
    params: QuantParams | None = None
    is_whole: bool = True
    scores: Scores | None = None

    @classmethod
    def in_order(cls, expression: Expression, axes: Axes, **fields: Any) -> Tokens:
        """Make a tensor whose elements are the expression's channels, in their order."""
        channels = np.arange(width_of(expression)).reshape(channel_shape(axes))
        return cls(expression, axes, channels, **fields)

    def replace(self, **changes: Any) -> Tokens:
        return dataclasses.replace(self, **changes)

    def real(self) -> Tokens:
        """Give the tensor with any codes dequantized."""
        if self.params is None:
            return self
        return self.replace(
            expression=Quantized(self.expression, self.params).values(), params=None
        )

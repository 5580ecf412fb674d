"""Recognizing attention by what its operators do, however an exporter has spelt it.

A product of two tensors of tokens begins an attention. Its scores then pass through any arithmetic
with scalars, masks and reshapes, a softmax, and more arithmetic, until a product with a third
tensor ends it. All of that becomes one kernel.
"""

from __future__ import annotations

import math

import numpy as np

from recipemgr.engine.graph.nodes import Node
from recipemgr.engine.graph.reading import Unsupported
from recipemgr.engine.kernels.formulas import Apply, Expression, in_order
from recipemgr.engine.kernels.views import View
from recipemgr.engine.lowering.algebra import multiply, real, without_factor
from recipemgr.engine.tokens.axes import channel_axis, channel_shape, token_factors
from recipemgr.engine.tokens.context import Rule, TokenLowering
from recipemgr.engine.tokens.kernels.attention import HIGHEST_FILL, AttentionKernel
from recipemgr.engine.tokens.kernels.dots import Arithmetic, dense_rows
from recipemgr.engine.tokens.kernels.heads import HeadsKernel, Role, head_channels
from recipemgr.engine.tokens.kernels.slot_formulas import SlotFormula
from recipemgr.engine.tokens.rules.arithmetic import arithmetic, where
from recipemgr.engine.tokens.rules.linear import linear
from recipemgr.engine.tokens.sources import (
    FormulaBuilder,
    Permuted,
    Result,
    Source,
    by_channel,
    term_of,
)
from recipemgr.engine.tokens.values import FLOAT, Bias, BiasTerm, Scores, Tokens


def _scores_in(lowering: TokenLowering, name: str) -> Scores | None:
    return lowering.values[name].scores if name in lowering.values else None


def _anew(node: Node, x: Tokens, scores: Scores) -> Tokens:
    """Go on with an attention, from a result that the kernel has just computed."""
    return x.replace(expression=Source(1, node=node).view(), params=None, scores=scores)


def _product(lowering: TokenLowering, node: Node) -> Tokens:
    if node.inputs[1] not in lowering.values:
        return linear(lowering, node)
    if scores := _scores_in(lowering, node.inputs[0]):
        return _attend(lowering, node, scores)
    queries, keys = (lowering.tokens(name).real() for name in node.inputs)
    sequences, positions = lowering.token_axes
    leading, depth = queries.axes[:-2], queries.axes[-1]
    if (
        (queries.axes, keys.axes) != ((*leading, positions, depth), (*leading, depth, positions))
        or token_factors([*leading, depth]) != list(sequences)
        or token_factors([depth])
        or (queries.dtype, queries.is_whole, keys.is_whole) != (FLOAT, True, True)
    ):
        raise Unsupported("it is not a product of each sequence's queries and keys")
    (left, first), (right, second) = (without_factor(x.expression) for x in (queries, keys))
    scores = Scores(queries.replace(expression=left), keys.replace(expression=right))
    axes = (*leading, positions, positions)
    x = _anew(node, Tokens(left, axes, np.zeros(channel_shape(axes), np.int64)), scores)
    return x.replace(expression=multiply(x.expression, real(first * second)))


def _biased(node: Node, x: Tokens, *terms: BiasTerm) -> Tokens:
    scores = x.scores
    assert scores
    if scores.is_softmax or (scores.terms and (x.params or not isinstance(x.expression, View))):
        raise Unsupported("it adds a bias where the attention kernel cannot")
    formulas = scores.formulas or (x.real().expression,)
    return _anew(node, x, scores._replace(formulas=formulas, terms=(*scores.terms, *terms)))


def _add(lowering: TokenLowering, node: Node) -> Tokens:
    for own, other in (node.inputs, node.inputs[::-1]):
        if _scores_in(lowering, own) and other not in lowering.values:
            x, value = lowering.values[own], lowering.constant(other)
            if value is None or value.size > 1:
                # A position bias is often added to the mask first. Apart, each can be kept.
                source = lowering.graph.producers.get(other)
                names = map(
                    lowering.sizes.first_equal,
                    source.inputs if source and source.op == "Add" else [other],
                )
                return _biased(node, x, *(BiasTerm(name, x.axes) for name in names))
    return arithmetic(lowering, node)


def _where(lowering: TokenLowering, node: Node) -> Tokens:
    """Make a term of the bias of a mask that replaces scores, as ``masked_fill`` does."""
    condition, *choices = node.inputs
    for own, other in (choices, choices[::-1]):
        if _scores_in(lowering, own) and condition not in lowering.values:
            x, value = lowering.values[own], lowering.constant(other)
            if value is not None and value.size == 1 and (low := value.item()) <= HIGHEST_FILL:
                fill = (0.0, low) if own == choices[0] else (low, 0.0)
                return _biased(
                    node, x, BiasTerm(lowering.sizes.first_equal(condition), x.axes, fill)
                )
    return where(lowering, node)


def _softmax(lowering: TokenLowering, node: Node) -> Tokens:
    x = lowering.values[node.inputs[0]]
    axis = node.attributes.get("axis", -1 if lowering.graph.opset >= 13 else 1)
    if not x.scores or x.scores.is_softmax or axis not in (-1, len(x.axes) - 1):
        raise Unsupported("it is not the softmax of an attention")
    if x.axes[-1] != lowering.token_axes[1]:
        raise Unsupported("it is not over the keys")
    formulas = (*x.scores.formulas, x.real().expression, Source(1, node=node).view())[:2]
    return _anew(node, x, x.scores._replace(formulas=formulas, is_softmax=True))


def _zero_if_nan(lowering: TokenLowering, node: Node) -> Tokens:
    x = lowering.values[node.inputs[0]]
    if not (x.scores and x.scores.is_softmax and (x.params or isinstance(x.expression, View))):
        raise Unsupported("it does not follow the softmax of an attention")
    return x.replace(scores=x.scores._replace(allows_empty=True))


def _attend(lowering: TokenLowering, node: Node, scores: Scores) -> Tokens:
    weights, values = lowering.values[node.inputs[0]].real(), lowering.tokens(node.inputs[1]).real()
    positions, leading = lowering.token_axes[1], weights.axes[:-2]
    depth, value_depth = scores.queries.channels.shape[-1], values.channels.shape[-1]
    operations = [x for x in in_order(weights.expression) if isinstance(x, Apply)]
    if (
        not scores.is_softmax
        or weights.axes[-2:] != (positions, positions)
        or values.axes != (*leading, positions, channel_axis(value_depth))
        or value_depth < dense_rows(lowering.target)
        or not all(map(_keeps_zero, operations))
    ):
        raise Unsupported("it is not the last product of an attention that the kernel can do")
    heads = math.prod(channel_shape(leading))
    has_pairs = lowering.target.is_x86 and depth % 2 == value_depth % 2 == 0
    wide: Arithmetic = "INT16" if lowering.is_quantized and has_pairs else "float"
    mixing: Arithmetic = "INT8" if wide == "INT16" and lowering.target.dot == "vnni" else wide
    first, factor = without_factor(scores.formulas[0])
    if not isinstance(first, View):  # the kernel applies the factor before the formula
        first, factor = scores.formulas[0], real(1)
    # Only where scores are just scaled does the kernel know what rounding them to bytes does.
    is_plain = isinstance(first, View) and isinstance(scores.formulas[1], View)
    kind = mixing if is_plain and depth % 4 == 0 else wide
    size = lowering.target.vector_bytes
    operands = [
        _by_head(node, "queries", scores.queries, heads, kind, size),
        _by_head(node, "keys", scores.keys, heads, kind, size),
        _by_head(node, "values", values, heads, mixing, size),
    ]

    bias = Bias(scores.terms, bool(scores.terms) and isinstance(scores.formulas[1], View))
    (before, after, last), arguments = zip(
        *map(_of_result, (first, scores.formulas[1], weights.expression)), strict=True
    )
    kernel = AttentionKernel(
        kind,
        mixing,
        any(term.fill for term in bias.terms),
        before,
        after,
        last if operations else None,
    )
    floor = np.finfo(np.float32).min if scores.allows_empty else -np.inf
    sizes = [
        lowering.array_number(bias),
        heads,
        depth,
        value_depth,
        *map(np.float32, (factor, floor)),
    ]
    result = Result(
        heads * value_depth,
        node=node,
        operands=operands,
        of_all_tokens=operands[1:],
        kernel=kernel,
        arguments=[*sizes, *(argument for own in arguments for argument in own)],
        uses_scratch=True,
    )
    return Tokens.in_order(result.view(), values.axes)


def _keeps_zero(step: Apply) -> bool:
    """Tell whether a step leaves a weight of 0 as it is, so that a hidden key stays hidden."""
    _, *others = step.arguments
    if step.operation in ("at_least", "at_most") and isinstance(bound := others[0], np.ndarray):
        return bool(bound <= 0 if step.operation == "at_least" else bound >= 0)
    return step.operation in ("multiply", "round")


def _by_head(
    node: Node, role: Role, x: Tokens, heads: int, kind: Arithmetic, vector_bytes: int
) -> Expression:
    expression, channels = x.expression, x.channels.ravel()
    if isinstance(term := term_of(expression), Permuted):
        expression, channels = term.operands[0], term.channels[channels]
    depth = channels.size // heads
    return Result(
        heads * head_channels(depth, kind),
        node=node,
        operands=[expression],
        kernel=HeadsKernel(role, kind, math.gcd(depth, 8)),
        arguments=[by_channel(channels * vector_bytes, np.int32), heads, depth],
    ).view()


def _of_result(expression: Expression) -> tuple[SlotFormula, list[np.generic]]:
    builder = FormulaBuilder(lambda term: ("result", []) if isinstance(term, Source) else None)
    builder.number(expression)
    return SlotFormula(tuple(builder.instructions)), builder.arguments


RULES: dict[str, Rule] = {
    "Add": _add,
    "MatMul": _product,
    "Softmax": _softmax,
    "Where": _where,
    "ZeroIfNaN": _zero_if_nan,
}

"""Random graphs, in which layouts, fusion and regions meet in ways that no one wrote down."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipemgr.engine.runtime.programs import Program
from recipemgr.engine.runtime.regions import Region
from tests.engine.graphs import (
    TARGETS,
    Net,
    assert_close,
    in_kernels,
    in_runtime,
    plan_of,
    run_plan,
    sparse,
)

UNARY = ["Relu", "Sigmoid", "Tanh", "Erf", "HardSwish", "LeakyRelu", "Abs", "Neg", "Gelu", "Sin"]
KINDS = ["unary", "constant", "binary", "binary", "where", "conv", "conv", "depthwise", "pool"]
KINDS += ["linear", "linear", "product", "softmax", "norm", "reduce", "gate"]
KINDS += ["transpose", "reshape", "slice", "concat", "split", "resize"]


EXACT_KINDS = ["binary", "where", "pool", "transpose", "reshape", "slice", "concat", "resize"]


def grow(net, random, x, shape, earlier, kinds=KINDS):
    """Add one random operator to ``x``."""
    rank = len(shape)
    axis = int(random.integers(rank))
    kind = random.choice(kinds)
    if kind == "constant":
        sizes = [size if random.random() < 0.4 else 1 for size in shape][axis:]
        operator = getattr(net, random.choice(["Add", "Mul", "Sub", "Div", "Max"]))
        return operator(x, random.uniform(0.5, 2, sizes).astype(np.float32))
    if kind in ("binary", "concat", "where"):
        other = random.choice([name for name, its in earlier.items() if its == shape])
        if kind == "where":
            return net.Where(random.random(shape[axis:]) < 0.5, x, other)
        if kind == "concat":
            return net.Concat(x, other, axis=axis)
        return getattr(net, random.choice(["Add", "Mul", "Sub", "Min"]))(other, x)
    if kind in ("conv", "depthwise") and rank == 4:
        groups = shape[1] if kind == "depthwise" else 1
        outputs = shape[1] if groups > 1 or random.random() < 0.7 else 8
        size, stride = random.choice([1, 3]), random.choice([1, 1, 2])
        weights = sparse(random, (outputs, shape[1] // groups, size, size), 0.5)
        return net.Conv(x, weights, pads=[size // 2] * 4, strides=[stride] * 2, group=groups)
    if kind == "linear" and shape[-1] < 200:
        return net.MatMul(x, sparse(random, (random.choice([shape[-1], 12]), shape[-1]), 0.5).T)
    if kind == "transpose":
        return net.Transpose(x, perm=random.permutation(rank).tolist())
    if kind == "reshape":
        merged = [*shape[:axis], -1, *shape[axis + 2 :]]
        divided = [*shape[:axis], 2 - shape[axis] % 2, -1, *shape[axis + 1 :]]
        return net.Reshape(x, merged if rank > 3 else divided)
    if kind == "slice" and shape[axis] > 2:
        return net.Slice(x, [random.integers(2)], [99], [axis], [random.integers(1, 4)])
    if kind == "split" and shape[axis] % 2 == 0:
        return net.Mul(*net.Split(x, axis=axis, num_outputs=2, outputs=2))
    if kind == "softmax":
        return net.Softmax(x, axis=axis)
    if kind == "norm" and np.prod(shape[axis:]) > 4:
        weight = random.standard_normal(shape[axis:], np.float32)
        return net.LayerNormalization(x, weight, weight, axis=axis, epsilon=0.1)
    if kind in ("reduce", "gate"):
        operator = getattr(net, random.choice(["ReduceMean", "ReduceMax", "ReduceMin"]))
        reduced = operator(x, np.unique(random.integers(rank, size=2)))
        return net.Mul(x, net.Sigmoid(reduced)) if kind == "gate" else net.Sub(reduced, x)
    if kind == "product" and rank > 1 and shape[-2] < 100:
        flipped = net.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])
        return net.Tanh(net.MatMul(net.Mul(x, np.float32(0.1)), flipped))
    if kind == "pool" and rank == 4:
        return net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    if kind == "resize" and rank == 4 and np.prod(shape) < 9999:
        return net.Resize(x, "", np.float32([1, 1, 2, 2]))
    return getattr(net, random.choice(UNARY))(x) if "unary" in kinds else net.Relu(x)


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.sampled_from(TARGETS), st.integers(1, 2))
def test_a_random_graph_agrees_with_onnx_runtime(seed, target, threads):
    random, net = np.random.default_rng(seed), Net(opset=20)
    shape = (random.choice([1, 1, 3]), random.choice([1, 6, 16]), *random.choice([1, 5, 12, 34], 2))
    x = net.input(random.standard_normal(shape, np.float32))
    shapes = {x: shape}
    for _ in range(random.integers(3, 11)):
        x = random.choice(list(shapes)[-2:]) if random.random() < 0.2 else x
        x = grow(net, random, x, shapes[x], shapes)
        shapes[x] = in_runtime(net.model(x), net.feeds)[0].shape
    model = net.model(*{x: None, random.choice(list(shapes)[1:]): None})

    plan = plan_of(model, net.feeds, target, threads)

    if plan.stages:
        assert_close(run_plan(plan, model, net.feeds, threads), in_runtime(model, net.feeds), 1e-4)
    else:
        assert plan.refused


def rounded(net, random, x):
    dtype = random.choice([np.int8, np.uint8])
    zero = random.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 7, 100])
    return net.rounded(x, 2.0 ** random.integers(-5, -3), dtype(zero))


def quantized_conv(net, random, x, channels):
    groups, size = random.choice([1, channels]), random.choice([1, 3])
    shape, zero = (channels, channels // groups, size, size), random.integers(-9, 9, channels)
    steps = random.integers(-128, 128, shape) * (random.random(shape) < 0.3)
    codes = np.clip(steps + zero[:, None, None, None], -128, 127).astype(np.int8)
    scale = np.float32(2.0 ** random.integers(-9, -6, channels))
    weights = net.DequantizeLinear(codes, scale, zero.astype(np.int8), axis=0)
    return net.Conv(x, weights, group=groups, pads=[size // 2] * 4)


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from(TARGETS), st.integers(1, 2))
def test_a_random_quantized_graph_gives_the_same_codes_as_onnx_runtime(seed, target, threads):
    """Its scales are powers of two, so that float arithmetic is exact too."""
    random, net = np.random.default_rng(seed), Net()
    shape = (random.choice([1, 3]), random.choice([6, 16]), *random.choice([1, 5, 12], 2))
    x = rounded(net, random, net.input(random.standard_normal(shape, np.float32)))
    shapes = {x: shape}
    for _ in range(random.integers(3, 9)):
        x = random.choice(list(shapes)[-2:])
        if len(shapes[x]) == 4 and random.random() < 0.4:
            x = quantized_conv(net, random, x, shapes[x][1])
        else:
            x = grow(net, random, x, shapes[x], shapes, EXACT_KINDS)
        x = rounded(net, random, x)
        shapes[x] = in_runtime(net.model(x), net.feeds)[0].shape
    model = net.model(*{x: None, random.choice(list(shapes)): None})

    ours = run_plan(plan_of(model, net.feeds, target, threads), model, net.feeds, threads)

    assert_close(ours, in_runtime(model, net.feeds), 0)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 64), (3, 37), (2, 1)])
def test_attention_with_a_mask_runs_in_the_engine(target, batch, tokens):
    random, net = np.random.default_rng(0), Net()
    x = net.input(random.standard_normal((batch, tokens, 48), np.float32))
    hidden = np.triu(np.ones((batch, 1, tokens, tokens), bool), 1)
    mask = net.input(np.where(hidden, -np.inf, 0).astype(np.float32))

    def heads(*order):
        projected = net.MatMul(x, sparse(random, (48, 48), 0.7))
        return net.Transpose(net.Reshape(projected, [0, 0, 4, 12]), perm=order)

    scores = net.Div(net.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), np.float32(3))
    mixed = net.MatMul(net.Softmax(net.Add(scores, mask)), heads(0, 2, 1, 3))
    merged = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 48])
    total = net.Add(net.MatMul(merged, sparse(random, (48, 48), 0.7)), x)
    model = net.model(net.LayerNormalization(total, np.ones(48, np.float32)))

    assert_close(in_kernels(model, net.feeds, target, threads=2), in_runtime(model, net.feeds))


def test_an_unsupported_node_is_a_region_between_programs():
    random, net = np.random.default_rng(0), Net()
    x = net.input(random.standard_normal((1, 8, 6, 6), np.float32))
    first = net.Relu(net.Conv(x, sparse(random, (8, 8, 1, 1), 0.5)))
    model = net.model(net.Add(net.Conv(net.Sin(first), sparse(random, (8, 8, 1, 1), 0.5)), first))

    plan = plan_of(model, net.feeds)

    assert [type(stage) for stage in plan.stages] == [Program, Region, Program]
    assert_close(run_plan(plan, model, net.feeds), in_runtime(model, net.feeds))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("operator", ["Exp", "Erf", "Tanh", "Sigmoid"])
def test_a_function_is_accurate_over_all_floats(target, operator):
    sizes = np.geomspace(1e-30, 88.7, 2000)
    x = np.concatenate([sizes, -sizes, [0, 89, 1e38, np.inf, -1e38, -np.inf, np.nan]])
    x, net = x.astype(np.float32), Net()
    model = net.model(getattr(net, operator)(net.input(x)))
    functions = {"Exp": np.exp, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}
    with np.errstate(over="ignore"):
        exact = functions.get(operator, lambda x: 1 / (1 + np.exp(-x)))(x.astype(float))
        exact = exact.astype(np.float32)

    np.testing.assert_allclose(in_kernels(model, net.feeds, target)[0], exact, 6e-7, 1e-37)

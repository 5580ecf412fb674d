"""Symbolic sizes, and the one plan that serves images of every size."""

import operator

import numpy as np
import pytest

from recipemgr.engine import Engine
from recipemgr.engine.kernels.sizes import SizeNeeded, Symbols, larger, smaller
from recipemgr.engine.kernels.views import ceil_div
from recipemgr.engine.plans import Planner
from tests.engine.graphs import (
    Net,
    assert_close,
    general_plan_of,
    in_runtime,
    run_plan,
    sparse,
    types_of,
)

RANDOM, AXES = np.random.default_rng(0), ["batch", 8, "height", "width"]
SAME, HALVING = {"pads": [1] * 4}, {"pads": [1] * 4, "strides": [2, 2]}


def images(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_sizes_do_the_arithmetic_of_integers():
    symbols, given = Symbols(), RANDOM.integers(1, 99, (20, 2)).tolist()
    pool = [(symbols.free(axis, 7), [call[axis] for call in given]) for axis in range(2)]
    pool += [(number, [number] * len(given)) for number in (-3, 2, 4, 64)]
    operations = (operator.add, operator.sub, operator.mul, operator.floordiv, larger, smaller)
    for _ in range(300):
        operation = operations[RANDOM.integers(len(operations))]
        (a, a_values), (b, b_values) = (pool[at] for at in RANDOM.integers(len(pool), size=2))
        if min(b_values) > 0 and getattr(b, "typical", b) and max(map(abs, a_values)) < 10**6:
            pool.append((operation(a, b), [*map(operation, a_values, b_values)]))
    pool = [(size, values) for size, values in pool if max(map(abs, values)) < 2**62]
    for size, _ in pool:
        symbols.wanted(size)

    found = [*map(symbols.evaluator(), given)]

    assert len(pool) > 100
    assert all([values(size) for values in found] == expected for size, expected in pool)


def test_sizes_are_equal_if_they_always_are_and_a_comparison_is_a_condition():
    symbols = Symbols()
    height, width = symbols.free(0, 8), symbols.free(1, 8)

    assert (height - 1) // 2 + 1 == ceil_div(height, 2) != height // 2
    assert (height - 2) * (width + 1) * 4 // (width + 1) == 4 * height - 8
    assert height != width
    assert height > 5
    assert [symbols.evaluator()((n, 1)) is not None for n in (5, 6)] == [False, True]
    with pytest.raises(SizeNeeded):
        range(height)


def conv(net, x, size=3, inputs=8, outputs=8, **options):
    return net.Conv(x, sparse(RANDOM, (outputs, inputs, size, size), 0.7), **options)


def size_of(net, x, axis):
    return net.Gather(net.Shape(x), axis)


def squeeze_and_excite(net, x):
    gate = net.Sigmoid(conv(net, net.GlobalAveragePool(x), 1))
    return net.Gemm(net.Flatten(net.ReduceMean(net.Mul(x, gate), [2, 3])), images(8, 5))


def average_pools(net, x):
    x = net.AveragePool(x, kernel_shape=[3, 3], **SAME)
    return net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)


def automatic_padding(net, x):
    same = {"auto_pad": "SAME_UPPER", "strides": [2, 2]}
    x = conv(net, conv(net, x, **same), 5, inputs=1, group=8, **same)
    return net.MaxPool(x, kernel_shape=[3, 3], **same)


def channel_shuffle(net, x):
    batch, _, *sides = (size_of(net, x, [axis]) for axis in range(4))
    x = net.Reshape(x, net.Concat(batch, [2, 4], *sides, axis=0))
    x = net.Transpose(x, perm=[0, 2, 1, 3, 4])
    return conv(net, net.Reshape(x, net.Concat(batch, [-1], *sides, axis=0)), 1)


def pyramid(net, x):
    """Its upsampling is to another tensor's size, which ONNX Runtime does."""
    upsampled = net.Resize(conv(net, x, **HALVING), "", "", net.Shape(x))
    return conv(net, net.Add(x, upsampled), **SAME)


def other_operators(net, x):
    x = net.ConvTranspose(x, images(8, 8, 2, 2), strides=[2, 2])
    return conv(net, net.Slice(net.DepthToSpace(x, blocksize=2), [1], [-1], [3], [2]), 1, 2)


def detector(net, x):
    """It joins two scales, which takes even sizes, and adds anchors that follow from those."""
    coarse = conv(net, x, **HALVING)
    x = net.Concat(net.Resize(coarse, "", np.float32([1, 1, 2, 2])), x, axis=1)
    scales = [net.Reshape(y, [0, 8, -1]) for y in (conv(net, x, 1, 16), coarse)]
    boxes = net.Concat(*scales, axis=2)
    anchors = net.Range(np.float32(0), net.Cast(size_of(net, boxes, 2), to=1), np.float32(1))
    return net.Add(boxes, net.Sin(anchors))


@pytest.mark.parametrize(
    "build",
    [
        *(squeeze_and_excite, average_pools, automatic_padding, channel_shuffle),
        *(pyramid, other_operators, detector),
    ],
)
def test_the_usual_parts_of_a_model_have_one_plan_for_all_sizes(build):
    net = Net()
    model = net.model(build(net, conv(net, net.input(images(1), AXES), **SAME)))
    general, step = general_plan_of(model), 2 if build is detector else 1

    for batch, height, width in ((1, 1, 1), (2, 5, 8), (1, 12, 37), (3, 23, 70)):
        feeds = {"x0": images(batch, 8, height * step, width * step)}
        found = general.at(types_of(feeds))
        if found or height > 1:
            assert_close(run_plan(found.pieces[0][0], model, feeds), in_runtime(model, feeds))


def test_a_shape_that_fails_a_condition_has_no_general_plan():
    net = Net()
    general = general_plan_of(net.model(detector(net, net.input(images(1), AXES))))

    assert general.at(types_of({"x0": images(1, 8, 6, 6)}))
    assert not general.at(types_of({"x0": images(1, 8, 7, 6)}))
    assert not general.at(types_of({"x0": images(0, 8, 6, 6)}))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_only_a_shape_that_recurs_is_planned_and_its_results_stay(
    tmp_path, monkeypatch, threads, is_quantized
):
    net = Net()
    x, channels = net.input(images(1), AXES), 8
    for size in (3, 3, 1):
        weights = sparse(RANDOM, (64, channels, size, size), 0.9)
        if is_quantized:
            x = net.rounded(x, 0.031, np.uint8(90))
            codes = np.clip(weights * 50, -127, 127).astype(np.int8)
            weights = net.DequantizeLinear(codes, np.float32(0.02))
        x, channels = net.Relu(net.Conv(x, weights, images(64), pads=[size // 2] * 4)), 64
    y = net.GlobalAveragePool(net.rounded(x, 0.031, np.uint8(0)) if is_quantized else x)
    engine, plan, planned = Engine(net.save(tmp_path / "m.onnx", y), threads), Planner.plan, []
    monkeypatch.setattr(Planner, "plan", lambda *given: planned.append(plan(*given)) or planned[-1])
    stream = [images(1 + side % 2, 8, side, 100 - side) for side in range(50, 56)]

    first = [engine(x) for x in stream * 2]
    assert not planned
    later = [engine(stream[0]) for _ in stream]

    assert planned == [engine._dispatcher.route({"x0": stream[0]}).pieces[0][0]]
    assert all(np.array_equal(y, first[0]) for y in later)
    assert_close(first[:1], in_runtime(net.model(y), {"x0": stream[0]}), 1e-3)


@pytest.mark.parametrize("is_mlp", [False, True])
def test_a_stream_of_batch_sizes_shares_one_plan(tmp_path, monkeypatch, is_mlp):
    net, shape = Net(), (256,) if is_mlp else (64, 6, 6)
    x = net.input(images(1), ["batch", *shape])
    weights = sparse(RANDOM, (256, 256) if is_mlp else (64, 64, 3, 3), 0.95)
    y = net.Relu(net.Gemm(x, weights, transB=1) if is_mlp else net.Conv(x, weights, **SAME))
    engine, plan, planned = Engine(net.save(tmp_path / "m.onnx", y)), Planner.plan, []
    engine(images(1, *shape))
    monkeypatch.setattr(Planner, "plan", lambda *given: planned.append(plan(*given)) or planned[-1])

    for batch in range(16, 70, 7):
        feeds = {"x0": images(batch, *shape)}
        assert_close(engine.run(None, feeds), in_runtime(net.model(y), feeds))

    assert [bool(each.stages) for each in planned] == [True]

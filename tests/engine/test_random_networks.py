"""Seeded networks of realistic widths, which reach the kernels' full tiles as well as their edges.

All scales are powers of two, so the engine must give the very codes that ONNX Runtime does.
To cover a new kernel, add a function to ``STEPS``.
"""

import numpy as np
import pytest

from recipemgr.engine import Engine
from tests.engine.graphs import (
    INTEGER_TARGETS,
    Net,
    assert_close,
    general_plan_of,
    in_runtime,
    plan_of,
    run_plan,
    types_of,
)


def pick(random, *options):
    return options[random.integers(len(options))]


def rounded(net, random, x):
    zero = pick(random, np.uint8(0), np.uint8(0), np.uint8(131), np.uint8(255), np.int8(-3))
    return net.rounded(x, 2.0**-4, zero)


def weights(net, random, shape, transposed=False):
    """Output channels first. They may have no zeros, single ones, or blocks of 4 inputs."""
    outputs, inputs, *taps = shape
    block, sparsity = pick(random, 1, 4), pick(random, 0, 0, 0.5, 0.7, 0.9)
    kept = random.random((outputs, -(-inputs // block), *taps)) >= sparsity
    codes = random.integers(-128, 128, shape) * kept.repeat(block, axis=1)[:, :inputs]
    spread = np.sqrt(max(np.count_nonzero(codes) / outputs, 1)) * 74
    scale = np.float32(2.0 ** (random.integers(-1, 2, outputs) - np.round(np.log2(spread))))
    zero = pick(random, np.int8(0), np.uint8(128))
    codes = (codes + int(zero)).astype(zero.dtype)
    grid = scale, np.full(outputs, zero)
    stored = net.DequantizeLinear(codes.T if transposed else codes, *grid, axis=int(transposed))
    bias = net.DequantizeLinear(random.integers(-999, 999, outputs, np.int32), scale / 16, axis=0)
    return stored, bias


def window(random, rank):
    size = pick(random, 1, 1, 3, 3, 3, 2, 5, 7 if rank < 3 else 3)
    dilation = pick(random, 1, 1, 1, 2)
    same = [size // 2 * dilation] * 2 * rank
    return {
        "kernel_shape": [size] * rank,
        "strides": [pick(random, 1, 1, 1, 2, 2, 4)] * rank,
        "dilations": [dilation] * rank,
        "pads": pick(random, same, same, random.integers(size, size=2 * rank).tolist()),
    }


def convolution(net, random, x, shape):
    groups = pick(random, 1, 1, 1, shape[1], 2 - shape[1] % 2)
    outputs = shape[1] if groups > 1 else pick(random, shape[1], 7, 16, 24, 64, 80)
    options = window(random, len(shape) - 2)
    stored = weights(net, random, (outputs, shape[1] // groups, *options["kernel_shape"]))
    y = net.Conv(x, *stored, group=groups, **options)
    return pick(random, lambda: y, lambda: net.Relu(y))()


def residual(net, random, x, shape):
    size, rank = pick(random, 1, 3), len(shape) - 2
    stored = weights(net, random, (shape[1], shape[1], *[size] * rank))
    y = net.Conv(x, *stored, pads=[size // 2] * 2 * rank)
    return net.Relu(net.Add(pick(random, lambda: y, lambda: rounded(net, random, y))(), x))


def linear(net, random, x, shape):
    """Along the channels, as in ConvNeXt."""
    rank = len(shape)
    stored, bias = weights(net, random, (pick(random, 12, 32, 96), shape[1]), transposed=True)
    tokens = rounded(net, random, net.Transpose(x, perm=[0, *range(2, rank), 1]))
    y = net.Add(net.MatMul(tokens, stored), bias)
    return net.Transpose(y, perm=[0, rank - 1, *range(1, rank - 1)])


def pool(net, random, x, shape):
    options = window(random, len(shape) - 2)
    options["pads"] = [min(pad, options["kernel_shape"][0] - 1) for pad in options["pads"]]
    return net.MaxPool(x, **options | {"dilations": [1] * (len(shape) - 2)})


def padding(net, random, x, shape):
    before, after = random.integers(3, size=(2, len(shape) - 2)).tolist()
    return net.Pad(x, [0, 0, *before, 0, 0, *after])


def concatenation(net, random, x, shape):
    return net.Concat(x, rounded(net, random, residual(net, random, x, shape)), axis=1)


def side_by_side(net, random, x, shape):
    other = rounded(net, random, residual(net, random, x, shape))
    return net.Concat(other, x, axis=random.integers(2, len(shape)))


def upsampling(net, random, x, shape):
    scales = [1, 1, *random.choice([1, 2], len(shape) - 3), pick(random, 2, 2, 4)]
    return net.Resize(x, "", np.float32(scales))


def flattened_linear(net, random, x, shape):
    """As exporters write a Linear on channels: a Gemm between reshapes, and then its residual."""
    rank = len(shape)
    last = net.Transpose(x, perm=[0, *range(2, rank), 1])
    tokens = net.Reshape(last, [-1, shape[1]])
    y = net.Gemm(rounded(net, random, tokens), *weights(net, random, shape[1:2] * 2), transB=1)
    y = net.Relu(net.Reshape(y, net.Shape(last)))
    return net.Add(net.Transpose(y, perm=[0, rank - 1, *range(1, rank - 1)]), x)


STEPS = [convolution] * 6 + [residual, residual, linear, pool, padding, concatenation]
STEPS += [side_by_side, upsampling, flattened_linear]


def random_network(seed, shape=None, first=None):
    random, net = np.random.default_rng(seed), Net()
    sides = pick(random, (70,), (7, 7), (14, 14), (17, 23), (33, 36), (5, 6, 7))
    shape = shape or (pick(random, 1, 1, 3), pick(random, 3, 16, 32, 52, 64), *sides)
    x = net.input(
        random.standard_normal(shape, np.float32), ["batch", shape[1], *"dhw"[-len(shape[2:]) :]]
    )
    x = rounded(net, random, x)
    x = rounded(net, random, first(net, random, x, shape)) if first else x
    for _ in range(random.integers(2, 6)):
        if min(shape[2:]) < 5:
            break
        before = len(net.nodes)
        y = rounded(net, random, pick(random, *STEPS)(net, random, x, shape))
        try:
            x, shape = y, in_runtime(net.model(y), net.feeds)[0].shape
        except Exception:  # the window is larger than its input
            del net.nodes[before:]
    return net, x


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 60))]
)
def test_the_kernels_give_the_codes_of_onnx_runtime(seed):
    (net, y), threads = random_network(seed), 1 + seed % 2
    model, target = net.model(y), INTEGER_TARGETS[seed // 2 % len(INTEGER_TARGETS)]

    ours = run_plan(plan_of(model, net.feeds, target, threads), model, net.feeds, threads)

    assert_close(ours, in_runtime(model, net.feeds), 0)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 30))]
)
def test_stripes_of_one_image_give_the_codes_of_onnx_runtime(seed):
    (net, y), threads = random_network(200 + seed, (1, 12, 45 + seed, 37)), 2 + seed % 3
    model = net.model(y)

    ours = run_plan(plan_of(model, net.feeds, threads=threads), model, net.feeds, threads)

    assert_close(ours, in_runtime(model, net.feeds), 0)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_one_plan_for_all_sizes_gives_the_codes_of_onnx_runtime(seed):
    random, threads = np.random.default_rng(seed), 1 + seed % 3
    sides = pick(random, (70,), (14, 14), (17, 23), (33, 36))
    net, y = random_network(300 + seed, (1, pick(random, 3, 16, 32, 52), *sides), first=residual)
    model, target = net.model(y), INTEGER_TARGETS[seed % len(INTEGER_TARGETS)]
    general, channels = general_plan_of(model, target, threads), net.feeds["x0"].shape[1]

    for batch, most in ((1, 1), (1, 4), (2, 9), (3, 30), (1, 150)):
        shape = (batch, channels, *random.integers(most // 2, most, len(sides)) + 1)
        feeds = {"x0": random.standard_normal(shape, np.float32)}
        if found := general.at(types_of(feeds)):
            ours = run_plan(found.pieces[0][0], model, feeds, threads)
            assert_close(ours, in_runtime(model, feeds), 0)
        else:
            assert most < 30, "only a window that is larger than its input needs a plan of its own"


def test_stripes_are_joined_for_a_region_and_go_on_after_it():
    random, net, shape = np.random.default_rng(0), Net(), (1, 8, 40, 30)
    x = rounded(net, random, net.input(random.standard_normal(shape, np.float32)))
    x = rounded(net, random, residual(net, random, x, shape))
    outside = net.Sign(x)
    y = net.Add(x, outside)
    model = net.model(
        net.MaxPool(y, kernel_shape=[9, 3]),
        net.ReduceMax(x, [2]),
        net.Mul(x, net.GlobalAveragePool(x)),
    )

    ours = run_plan(plan_of(model, net.feeds, threads=3), model, net.feeds, 3)

    assert_close(ours, in_runtime(model, net.feeds))


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_call_depends_on_no_other_call(seed, tmp_path):
    net, y = random_network(seed)
    engine, x = Engine(net.save(tmp_path / "model.onnx", y), 1 + seed % 2), net.feeds["x0"]
    first = engine(x)
    kept = first.copy()

    engine(np.full_like(x, np.nan))
    larger = engine(np.concatenate([-x, x, -x]))

    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(engine(np.asfortranarray(x)), kept)
    assert larger.shape == (3 * len(x), *kept.shape[1:])

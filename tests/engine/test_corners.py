"""Unusual but valid uses of operators, where ONNX Runtime's result is the one to give."""

import numpy as np
import pytest

from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.graph.shapes import ShapeInfo, TensorType
from tests.engine.graphs import Net, assert_close, in_kernels, in_runtime, plan_of, run_plan, sparse

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
real = np.float32

CORNERS = {
    "an empty part of a join": lambda net, x: net.Concat(x, np.zeros((2, 0, 5, 6), real), axis=1),
    "a step beyond any size": lambda net, x: net.Slice(x, [0], [9], [1], [2**62]),
    "factors whose product overflows": lambda net, x: net.Max(
        net.Mul(net.Mul(net.Relu(x), real(-3e38)), real(4)), real(-1)
    ),
    "a cast that wraps around": lambda net, x: net.Cast(
        net.Cast(net.Mul(net.Round(x), real(200)), to=2), to=1
    ),
    "a size that is rounded in float32": lambda net, x: net.Shape(
        net.Resize(net.Neg(x), "", real([1, 1, 1.4, 7 / 6]))
    ),
    "a last window that would begin outside": lambda net, x: net.MaxPool(
        x, kernel_shape=[1, 1], strides=[3, 3], ceil_mode=1
    ),
    "a window larger than its input": lambda net, x: net.AveragePool(
        x, kernel_shape=[6, 1], strides=[3, 1], count_include_pad=1
    ),
    "a padded plane of 160 GB": lambda net, x: net.Conv(
        x, np.ones((8, 1, 3, 3), real), group=8, dilations=[10**5] * 2, pads=[10**5] * 4
    ),
    "a softmax of an older opset": lambda net, x: net.QLinearSoftmax(
        net.QuantizeLinear(x, real(0.1)),
        *(real(0.1), np.uint8(0), real(1 / 256), np.uint8(0)),
        opset=11,
        axis=1,
        domain="com.microsoft",
    ),
}


@pytest.mark.parametrize("corner", CORNERS)
def test_a_corner_agrees_with_onnx_runtime(corner):
    random, net = np.random.default_rng(0), Net()
    x = net.input(random.standard_normal((2, 8, 5, 6), real))
    features = net.Conv(x, sparse(random, (8, 8, 1, 1), 0.5))
    model = net.model(CORNERS[corner](net, features), features)

    ours = run_plan(plan_of(model, net.feeds), model, net.feeds)

    assert_close(ours, in_runtime(model, net.feeds))


def test_the_planned_shape_of_a_random_pool_is_that_of_onnx_runtime():
    random, compared = np.random.default_rng(0), 0
    for _ in range(300):
        net = Net(opset=random.choice([19, 22]))
        x, kernel = np.zeros((1, 1, random.integers(1, 10)), real), random.integers(1, 5)
        padding = {"pads": random.integers(kernel, size=2).tolist()}
        if random.random() < 0.5:
            padding = {"auto_pad": random.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}
        y = net.AveragePool(
            net.input(x),
            kernel_shape=[kernel],
            strides=[random.integers(1, 4)],
            dilations=[random.choice([1, 1, 2])],
            ceil_mode=random.integers(2),
            **padding,
        )
        types = ShapeInfo(Graph(net.model(y)), {"x0": TensorType(x.dtype, x.shape)}).types
        if y in types:
            assert types[y].shape == in_runtime(net.model(y), net.feeds)[0].shape, net.nodes
            compared += 1

    assert compared > 200


def test_parameters_that_do_not_broadcast_are_left_for_onnx_runtime_to_refuse():
    net = Net()
    x = net.input(np.ones((2, 5, 6), real))
    model = net.model(net.LayerNormalization(x, np.ones(7, real), axis=1))

    assert "do not broadcast" in str(plan_of(model, net.feeds).refused)


@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin", "GlobalMaxPool"])
@pytest.mark.parametrize("place", [0, 7, 35])
def test_a_reduction_keeps_nan_wherever_it_lies(operator, place):
    net, x = Net(), np.ones((1, 2, 6, 6), real)
    x.flat[place] = np.nan
    axes = [] if operator == "GlobalMaxPool" else [[2, 3]]
    model = net.model(getattr(net, operator)(net.input(x), *axes))

    np.testing.assert_array_equal(in_kernels(model, net.feeds)[0].ravel(), [np.nan, 1])

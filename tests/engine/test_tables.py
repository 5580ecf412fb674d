"""Costly functions of one byte, which become look-ups."""

import numpy as np
import pytest

from recipemgr.engine.kernels.formulas import in_order
from recipemgr.engine.lowering import context
from tests.engine.graphs import TARGETS, Net, assert_close, in_kernels, in_runtime, plan_of, sparse

SHAPE = (1, 8, 19, 19)
FUNCTIONS = {
    "SiLU": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "SiLU with a rounded gate": lambda net, x: net.Mul(
        x, net.rounded(net.Sigmoid(x), 1 / 256, np.uint8(0))
    ),
    "GELU": lambda net, x: net.Gelu(x),
    "a scaled tanh": lambda net, x: net.Mul(net.Tanh(x), np.float32(-3)),
}


def activated(function, zero, source):
    random, net = np.random.default_rng(0), Net(opset=20)
    x = net.input(6 * random.standard_normal(SHAPE, np.float32))
    if source == "stored":
        limits = np.iinfo(zero.dtype)
        codes = random.integers(limits.min, limits.max, SHAPE, zero.dtype, endpoint=True)
        return net, x, function(net, net.DequantizeLinear(net.input(codes), np.float32(0.05), zero))
    # Whole numbers, so that ONNX Runtime has the same sums to round.
    sums = net.Conv(net.Round(x), np.rint(sparse(random, (8, 8, 1, 1), 0.5) * 3))
    return net, x, function(net, net.rounded(sums, 0.25, zero))


def exponentials(net, model, monkeypatch):
    """How many steps compute a costly function of more than 256 values."""
    seen = []

    def tabulated(expression, store, original=context.tabulated):
        seen.append(original(expression, store))
        return seen[-1]

    with monkeypatch.context() as patch:
        patch.setattr(context, "tabulated", tabulated)
        plan_of(model, net.feeds)
    operations = [{getattr(node, "operation", "") for node in in_order(each)} for each in seen]
    return sum(bool(own & {"exp", "erf", "tanh"}) for own in operations)


@pytest.mark.parametrize("source", ["stored", "a layer"])
@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-128), np.int8(5)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_a_byte_is_looked_up_beside_a_residual(name, zero, source, monkeypatch):
    net, x, y = activated(FUNCTIONS[name], zero, source)
    model = net.model(net.Add(y, x))

    assert exponentials(net, model, monkeypatch) == 0
    assert_close(in_kernels(model, net.feeds), in_runtime(model, net.feeds))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_codes_are_the_same_as_without_a_table(target, monkeypatch):
    net, _, y = activated(FUNCTIONS["SiLU with a rounded gate"], np.uint8(131), "a layer")
    model = net.model(net.QuantizeLinear(y, np.float32(0.1), np.uint8(3)))
    (looked_up,) = in_kernels(model, net.feeds, target, threads=2)

    monkeypatch.setattr(context, "tabulated", lambda expression, store: expression)

    np.testing.assert_array_equal(looked_up, in_kernels(model, net.feeds, target)[0])


@pytest.mark.parametrize("other", ["input", "channel"])
def test_a_function_of_more_than_the_byte_is_computed(other, monkeypatch):
    net, x, y = activated(lambda net, y: y, np.uint8(131), "a layer")
    shift = x if other == "input" else np.arange(8, dtype=np.float32)[:, None, None]
    model = net.model(net.Sigmoid(net.Add(y, shift)))

    assert exponentials(net, model, monkeypatch) == 1
    assert_close(in_kernels(model, net.feeds), in_runtime(model, net.feeds))


def test_nan_and_infinity_stay_inside_the_table():
    net = Net()
    x = np.resize(np.float32([np.nan, np.inf, -np.inf, 1]), SHAPE)
    model = net.model(net.Sigmoid(net.rounded(net.input(x), 0.05, np.uint8(128))))

    (y,) = in_kernels(model, net.feeds)

    np.testing.assert_allclose(y.flat[1:4], 1 / (1 + np.exp([-6.35, 6.4, -1])), rtol=1e-5)
    assert 0 < y.flat[0] < 1

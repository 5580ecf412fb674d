"""Elementwise functions at the ends of their ranges."""

import numpy as np

from tests.engine.graphs import Net, in_kernels, in_runtime

F = np.float32


def test_erf_and_tanh_reach_one_and_never_pass_it():
    net = Net(20)
    far = F([20, 1e10, np.inf])
    x = net.input(np.concatenate([np.linspace(-12, 12, 100_001, dtype=F), far, -far]))
    model = net.model(net.Erf(x), net.Tanh(x), net.Gelu(x), net.Gelu(x, approximate="tanh"))
    *steps, gelu, tanh_gelu = in_kernels(model, net.feeds)
    for step in steps:
        assert np.abs(step).max() == 1
        assert step[-6:].tolist() == [1, 1, 1, -1, -1, -1]
    assert gelu[-3:-1].tolist() == tanh_gelu[-3:-1].tolist() == [0, 0]


def test_a_bound_that_clip_omits_is_the_largest_finite_float():
    net = Net()
    x = net.input(F([-np.inf, -1, np.nan, 60, np.inf]))
    model = net.model(net.Clip(x, "", F(50)), net.Clip(x, F(0)))
    np.testing.assert_array_equal(in_kernels(model, net.feeds), in_runtime(model, net.feeds))

"""Planning ends soon, and neither a fork nor a passing error leaves it stuck."""

import os
import signal
import threading
import time

import numpy as np
import pytest

from recipemgr.engine import Engine
from recipemgr.engine.plans import Planner
from tests.engine.graphs import Net, assert_close, in_kernels, in_runtime, sparse

X = np.random.default_rng(0).standard_normal((300, 128), np.float32)
WEIGHTS = sparse(np.random.default_rng(0), (128, 128), 0.95)


@pytest.fixture
def engine(tmp_path):
    net = Net()
    return Engine(net.save(tmp_path / "m.onnx", net.MatMul(net.input(X, ["n", 128]), WEIGHTS)))


def test_a_factor_is_not_pushed_through_every_shared_sum():
    net = Net()
    h = net.Mul(net.MatMul(net.input(X), WEIGHTS), np.float32(0.1))
    for _ in range(28):
        h = net.Add(h, net.Relu(h))
    model = net.model(net.Mul(h, np.float32(0.1)))
    assert_close(in_kernels(model, net.feeds), in_runtime(model, net.feeds))


@pytest.mark.parametrize(("error", "times"), [(MemoryError, 3), (TypeError, 1)])
def test_an_error_that_passes_is_not_remembered(engine, monkeypatch, error, times):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Planner, "plan", fail)
        for _ in range(times):
            with pytest.warns(UserWarning, match="failed to plan"):
                assert_close([engine(X)], [X @ WEIGHTS])
    assert {row.runs_in for row in engine.profile(X).rows} == {"engine"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_that_is_forked_while_another_thread_plans_can_plan(engine, monkeypatch):
    plan, has_begun = Planner.plan, threading.Event()

    def slowly(*arguments):
        has_begun.set()
        time.sleep(0.1)
        return plan(*arguments)

    monkeypatch.setattr(Planner, "plan", slowly)
    other = threading.Thread(target=engine, args=[X])
    other.start()
    assert has_begun.wait(30)
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(not np.allclose(engine(X[:200]), X[:200] @ WEIGHTS, atol=1e-4))
    other.join()
    assert os.waitpid(child, 0)[1] == 0

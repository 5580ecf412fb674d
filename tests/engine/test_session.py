"""The engine as its users meet it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from recipemgr import UserError
from recipemgr.engine import Engine, session
from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.jit import compiled
from recipemgr.engine.kernels.views import constant
from recipemgr.engine.runtime import dispatch, selfcheck
from recipemgr.utils.onnx_runtime import open_session
from tests.engine.graphs import Net, assert_close, sparse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def images(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def cnn(net, sparsities=(0.95, 0.95), width=64):
    random, x = np.random.default_rng(0), net.input(images(1, width, 1, 1), ["n", width, "h", "w"])
    for sparsity in sparsities:
        x = net.Relu(net.Conv(x, sparse(random, (width, width, 3, 3), sparsity), pads=[1] * 4))
    return x


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    net = Net()
    features = cnn(net)
    return net.save(
        tmp_path_factory.mktemp("engine") / "cnn.onnx", net.GlobalAveragePool(features), features
    )


def places(engine, x):
    return [row.runs_in for row in engine.profile(x).rows if row.sparsity is not None]


def assert_as_runtime(engine, path, x):
    assert_close(engine.run(None, {"x0": x}), open_session(path).run(None, {"x0": x}))


def test_it_stands_in_for_an_inference_session(path):
    engine, runtime, x = Engine(path), open_session(path), images(2, 64, 14, 14)

    for ours, theirs in zip(
        engine.get_inputs() + engine.get_outputs(),
        runtime.get_inputs() + runtime.get_outputs(),
        strict=True,
    ):
        assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
    last = [runtime.get_outputs()[1].name]
    assert_close(engine.run(last, {"x0": x}), runtime.run(last, {"x0": x}))
    assert engine.get_modelmeta().graph_name == "net"
    assert places(engine, x) == ["engine", "engine"]


def test_tensors_give_tensors(path):
    import torch

    engine, x = Engine(path), images(1, 64, 14, 14)
    tensor = torch.from_numpy(x).to(memory_format=torch.channels_last).requires_grad_()

    assert torch.equal(engine(x0=tensor)[1], torch.from_numpy(engine(x)[1]))


def test_an_output_outlives_the_next_call(path):
    engine = Engine(path)
    first = engine(images(1, 64, 14, 14))[1]
    kept = first.copy()

    engine(-images(1, 64, 14, 14))

    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", [(1, 30, 31), (40, 3, 3), (5, 60, 50), (0, 4, 4), (1, 1, 1)])
def test_any_batch_and_size_on_any_threads(path, threads, shape):
    assert_as_runtime(Engine(path, threads), path, images(shape[0], 64, *shape[1:]))


@pytest.mark.parametrize("mixing", ["softmax", "mean", "reverse", "count"])
def test_a_batch_whose_images_mix_is_not_run_in_pieces(tmp_path, mixing):
    net = Net()
    x = cnn(net, [0.95])
    y = {
        "softmax": lambda: net.Softmax(x, axis=0),
        "mean": lambda: net.Sub(x, net.ReduceMean(x, [0])),
        "reverse": lambda: net.Slice(x, [-1], [-99], [0], [-1]),
        "count": lambda: net.Div(x, net.Cast(net.Shape(x, end=1), to=1)),
    }[mixing]()
    path = net.save(tmp_path / "mixing.onnx", y)

    assert_as_runtime(Engine(path), path, images(4, 64, 60, 60))


@pytest.mark.parametrize("meeting", ["broadcast", "gather", "scales", "bias"])
def test_an_axis_that_is_as_long_as_the_batch_is_not_taken_for_it(tmp_path, meeting):
    net, steps = Net(), np.float32([1, 2, 3, 4])
    x = cnn(net, [0.95])
    rows = net.Slice(net.Flatten(net.GlobalAveragePool(x)), [0], [4], [1])
    y = {
        "broadcast": lambda: net.Mul(rows, net.input(steps, ["n"])),
        "gather": lambda: net.Gather(rows, net.input(np.full((4, 1), -2), ["n", 1]), axis=-2),
        "scales": lambda: net.QuantizeLinear(rows, steps / 99, np.zeros(4, np.uint8), axis=0),
        "bias": lambda: net.Gemm(rows, images(4, 4), steps[:, None]),
    }[meeting]()
    path, feeds = net.save(tmp_path / "axes.onnx", y), net.feeds | {"x0": images(4, 64, 80, 80)}

    assert_close(Engine(path).run(None, feeds), open_session(path).run(None, feeds))


def test_an_input_that_is_also_an_output_is_copied(tmp_path):
    net, x = Net(), images(1, 64, 14, 14)
    engine = Engine(net.save(tmp_path / "through.onnx", cnn(net), "x0"))

    assert not np.shares_memory(engine(x)[1], x)


def test_an_input_may_be_called_self(tmp_path):
    net, x = Net(), images(1, 64, 14, 14)
    model = net.model(cnn(net))
    model.graph.input[0].name = model.graph.node[0].input[0] = "self"
    onnx.save(model, tmp_path / "self.onnx")
    engine = Engine(tmp_path / "self.onnx")

    np.testing.assert_array_equal(engine(self=x), engine(x))
    assert len(engine.profile(self=x).rows) == 2


def test_a_call_works_when_no_thread_can_be_started(path):
    """Python shuts every executor down once the main thread ends, though other threads go on."""
    engine = Engine(path, np.int64(2))
    engine._dispatcher.helpers.shutdown()

    for batch in (1, 4):
        assert_as_runtime(engine, path, images(batch, 64, 60, 60))


def test_a_file_that_the_engine_fails_to_read_still_runs(path, monkeypatch):
    monkeypatch.setattr(session, "read_graph", lambda path: 1 / 0)

    with pytest.warns(UserWarning, match="failed to read it: ZeroDivisionError"):
        engine = Engine(path)

    assert_as_runtime(engine, path, images(1, 64, 14, 14))


def test_a_name_that_is_not_text_and_a_model_that_is_no_path_are_refused(path, tmp_path):
    (tmp_path / "name.onnx").write_bytes(path.read_bytes().replace(b"\x02x0", b"\x02\xff0"))

    with pytest.raises(UserError, match="is damaged"):
        Engine(tmp_path / "name.onnx")
    with pytest.raises(UserError, match="not a bytes object"):
        Engine(path.read_bytes())


def test_the_cache_of_plans_is_bounded(path, monkeypatch):
    monkeypatch.setattr(dispatch, "CACHED_SHAPES", 3)
    engine = Engine(path)

    for size in (10, 11, 12, 10, 13, 14):
        assert_as_runtime(engine, path, images(1, 64, size, 8))

    assert [types[0].shape[2] for types in engine._dispatcher._entries] == [10, 13, 14]


@pytest.mark.parametrize("threads", [1, 2])
def test_calls_from_several_threads_do_not_mix(path, threads):
    inputs = [images(1, 64, 20 + number % 3, 20) + number for number in range(24)]
    alone = Engine(path)

    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(Engine(path, threads), inputs))

    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result[1], alone(x)[1])


def test_the_file_may_go_once_it_is_loaded(path, tmp_path):
    copy = tmp_path / "copy.onnx"
    onnx.save(onnx.load(path), copy, save_as_external_data=True, location="weights")
    engine = Engine(copy)
    for file in tmp_path.iterdir():
        file.unlink()

    assert_as_runtime(engine, path, images(1, 64, 14, 14))
    assert_as_runtime(engine, path, images(0, 64, 14, 14))


def test_a_dense_file_goes_to_onnx_runtime_and_says_so(tmp_path):
    net = Net()
    path, x = net.save(tmp_path / "dense.onnx", cnn(net, [0, 0])), images(1, 64, 14, 14)
    engine = Engine(path)

    assert_as_runtime(engine, path, x)
    assert places(engine, x) == ["ONNX Runtime"] * 2
    assert "enough zeros" in str(engine.profile(x))
    with pytest.raises(UserError, match="must be float32"):
        engine(x.astype(np.float64))


def test_one_dense_layer_among_sparse_ones_stays_in_the_engine(tmp_path):
    net = Net()
    engine = Engine(net.save(tmp_path / "mixed.onnx", cnn(net, [0.95, 0, 0.95])))

    profile = engine.profile(images(1, 64, 28, 28))

    assert [row.note for row in profile.rows] == ["sparse float", "dense float", "sparse float"]
    assert [round(row.sparsity, 2) for row in profile.rows] == [0.95, 0, 0.95]
    assert all(row.seconds > 0 for row in profile.rows)


def test_branches_and_shapes_that_depend_on_the_data_run(tmp_path):
    net = Net()
    x = cnn(net)

    def branch(operator):
        node = onnx.helper.make_node(operator, [x], [operator])
        output = onnx.helper.make_tensor_value_info(operator, onnx.TensorProto.FLOAT, None)
        return onnx.helper.make_graph([node], operator, [], [output])

    positive = net.Greater(net.ReduceMean("x0", keepdims=0), np.float32(0))
    chosen = net.If(positive, then_branch=branch("Sqrt"), else_branch=branch("Neg"))
    large = net.NonZero(net.Greater(x, np.float32(3)))
    path = net.save(tmp_path / "branches.onnx", net.Relu(chosen), large, net.Shape(x), "x0")
    engine = Engine(path)

    for shift in (-1, 1):
        x = images(1, 64, 28, 28) + shift
        assert_close(engine.run(None, {"x0": x}), open_session(path).run(None, {"x0": x}), 1e-3)
    assert places(engine, x) == ["engine", "engine"]
    assert "NonZero" in str(engine.profile(x))


def test_an_initializer_that_is_also_an_input_can_be_overridden(tmp_path):
    net = Net()
    model = net.model(net.Mul(cnn(net), np.float32(2)))
    name, x = model.graph.initializer[-1].name, images(1, 64, 14, 14)
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []))
    onnx.save(model, tmp_path / "gain.onnx")
    engine = Engine(tmp_path / "gain.onnx")

    assert_close([engine(x, **{name: np.array(4, np.float32)})], [2 * engine(x)])


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"x0": images(1, 63, 8, 8)}, r"shape \['n', 64, 'h', 'w'\], not \[1, 63, 8, 8\]"),
        (None, {"x0": images(64, 8, 8)}, "must have the shape"),
        (None, {"x0": np.zeros((1, 64, 8, 8))}, "must be float32, not float64"),
        (None, {"x0": [[1], [1, 2]]}, "no array of numbers"),
        (None, {"x0": None}, "must be float32"),
        (None, {"x": images(1, 64, 8, 8)}, "no input 'x'.*did you mean 'x0'"),
        (None, {}, "'x0' is missing"),
        (None, images(1, 64, 8, 8), "as a dict"),
        (["y"], {"x0": images(1, 64, 8, 8)}, "no output 'y'"),
        (1, {"x0": images(1, 64, 8, 8)}, "outputs as a list"),
        (None, {"x0": [10**400]}, "no array of numbers"),
    ],
)
def test_a_wrong_call_is_refused(path, names, feeds, message):
    with pytest.raises(UserError, match=message):
        Engine(path).run(names, feeds)


def test_shapes_that_only_the_weights_rule_out_are_refused(tmp_path):
    net = Net()
    y = cnn(net)
    net.axes["x0"] = ["n", "c", "h", "w"]
    engine = Engine(net.save(tmp_path / "open.onnx", y))

    for channels in (3, 65):
        with pytest.raises(UserError, match="cannot run on these inputs"):
            engine(images(1, channels, 28, 28))


def test_a_damaged_file_is_refused_or_runs_as_in_onnx_runtime(tmp_path):
    net, random, x = Net(), np.random.default_rng(0), images(1, 16, 40, 40)
    whole = net.model(cnn(net, [0.95], width=16)).SerializeToString()
    path, refused = tmp_path / "damaged.onnx", 0
    for trial in range(150):
        damaged = bytearray(whole[: random.integers(len(whole))] if trial < 10 else whole)
        if trial >= 10:  # the structure is at the two ends
            damaged[random.integers(-90, 150)] = random.integers(8)
        path.write_bytes(damaged)
        try:
            outputs = Engine(path).run(None, {"x0": x})
        except UserError:
            refused += 1
        else:
            assert_close(outputs, open_session(path).run(None, {"x0": x}))

    assert 10 < refused < 150
    with pytest.raises(UserError, match="not a file"):
        Engine(tmp_path)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_threads_are_counted_from_one(path, threads):
    with pytest.raises(UserError, match="threads must be"):
        Engine(path, threads)


def test_another_cpu_falls_back(path, monkeypatch):
    monkeypatch.setattr(session, "host_targets", tuple)
    engine, x = Engine(path), images(1, 64, 14, 14)

    assert_as_runtime(engine, path, x)
    assert "no kernels for this CPU" in str(engine.profile(x))


def test_a_kernel_that_fails_its_check_is_not_used(tmp_path, monkeypatch):
    random, net = np.random.default_rng(0), Net()
    x = random.integers(0, 50, (256, 1024), np.uint8)
    weights = (sparse(random, (1024, 256), 0.97) * 50).astype(np.int8)
    path = net.save(tmp_path / "int8.onnx", net.MatMulInteger(net.input(x), weights))
    monkeypatch.setenv("RECIPEMGR_CACHE", str(tmp_path))
    caches = (compiled, selfcheck.passes)
    monkeypatch.setattr(int8, "prepare_for_interleave", lambda row: row ^ 1)
    for cache in caches:
        cache.cache_clear()
    try:
        with pytest.warns(UserWarning, match="sparse INT8 kernels give wrong results"):
            y = Engine(path)(x)
    finally:
        for cache in caches:
            cache.cache_clear()

    np.testing.assert_array_equal(y, x.astype(int) @ weights)


def test_a_forked_process_starts_threads_of_its_own(path):
    script = f"""
import os, threading, numpy
from recipemgr.engine import Engine
engine, x = Engine({str(path)!r}, threads=2), numpy.ones((2, 64, 80, 80), "float32")
before = engine(x)[0]
if os.fork() == 0:
    print(numpy.array_equal(engine(x)[0], before), threading.active_count(), flush=True)
    os._exit(0)
os.wait()
"""
    shown = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=120
    )

    assert shown.stdout.split() == ["True", "2"]


def test_it_needs_no_torch(path):
    script = f"""
import sys, numpy
from recipemgr.engine import Engine
print(Engine({str(path)!r}).profile(numpy.zeros((1, 64, 14, 14), "float32")))
assert "torch" not in sys.modules
"""
    shown = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )

    assert "sparse float" in shown.stdout


def test_batches_of_different_sizes_share_the_plan_of_a_piece(path):
    dispatcher = Engine(path)._dispatcher

    two, three = (dispatcher.route({"x0": images(n, 64, 90, 90)}).pieces for n in (2, 3))

    assert len({id(plan) for plan, _ in two + three}) == 1


def test_equal_constants_share_their_memory():
    table = np.arange(100)

    assert constant(table).buffer is constant(table.copy()).buffer is not constant(-table).buffer

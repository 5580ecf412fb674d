"""Files and constants that the onnx package would read otherwise than ONNX Runtime does."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

from recipemgr import UserError
from recipemgr.engine import Engine
from recipemgr.engine.graph import overflow, shapes
from recipemgr.engine.graph.reading import Graph
from recipemgr.utils.onnx_runtime import onnxruntime, open_session
from tests.engine.graphs import assert_close, sparse

real = np.float32
RANDOM = np.random.default_rng(0)
W, X = sparse(RANDOM, (256, 256), 0.95), RANDOM.standard_normal((4, 64, 256), real)
LEAKY = """<domain: "local", opset_import: ["": 18]>
    Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""


def model_of(body="y = Relu(h)", opset=18, functions="", **constants):
    """``body`` makes ``y`` from ``h``, the output of a sparse layer."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>
        net (float[n, 64, 256] x) => (y) {{ h = MatMul(x, w) {body} }} {functions}"""
    )
    for name, value in {"w": W, **constants}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


@pytest.fixture
def opened(tmp_path):
    def open_model(model, **options):
        onnx.save(model, tmp_path / "model.onnx", **options)
        return Engine(tmp_path / "model.onnx")

    return open_model


def layers_of(engine, *inputs):
    return [row for row in engine.profile(*inputs or [X]).rows if row.sparsity is not None]


def assert_as_runtime(engine, model, tolerance=1e-5):
    right = open_session(model.SerializeToString()).run(None, {"x": X})
    assert_close(engine.run(None, {"x": X}), right, tolerance)


CASES = {
    "a constant that saturates": model_of(
        "q = QuantizeLinear(m, s, z) d = DequantizeLinear(q, s, z) y = Add(h, d)",
        m=np.resize(real([0, -3e38, 3e38]), 256),
        s=real(0.1),
        z=np.int8(-5),
    ),
    "unsorted axes": model_of(
        "c = Squeeze <axes = [2, 0]> (m) y = MatMul(h, c)", 11, m=X[:1, 0, :, None, None]
    ),
    "a backward slice from before the start": model_of(
        "c = Slice(m, a, b, k, k) y = Concat <axis = -1> (h, c)", m=X, a=[-300], b=[-400], k=[-1]
    ),
    "a division of integers": model_of(
        "q = Div(m, d) f = Cast <to = 1> (q) y = Add(h, f)", m=np.arange(-128, 128), d=7
    ),
    "a reshape by the input's size in an old opset": model_of(
        """s = Shape(h) n = Gather(s, zero) u = Unsqueeze <axes = [0]> (n)
        t = Concat <axis = 0> (u, rest) r = Reshape(h, t) y = MatMul(r, w)""",
        11,
        zero=0,
        rest=[-1, 256],
    ),
    "a function's default": model_of("y = local.Leaky(h)", functions=LEAKY),
    "a transposed convolution's padding": model_of(
        """t = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]> (x, k)
        s = Shape(t) f = Cast <to = 1> (s) m = ReduceMax(f) y = Mul(h, m)""",
        k=np.ones((64, 1, 3), real),
    ),
    "no axes to squeeze": model_of(
        "u = Unsqueeze(h, a) y = Squeeze(u, b)", a=[0], b=np.zeros(0, np.int64)
    ),
    "scales as an attribute": model_of(
        """c = Slice <starts = [0], ends = [5], axes = [2]> (x)
        u = Upsample <scales = [1.0, 1.0, 1.4]> (c) s = Shape(u) f = Cast <to = 1> (s)
        m = ReduceSum(f) y = Mul(h, m)""",
        7,
    ),
    "int16 weights with a zero point": model_of(
        "d = DequantizeLinear(q, s, z) y = MatMul(h, d)",
        21,
        q=np.where(W, RANDOM.integers(-32768, 32768, W.shape), -9000).astype(np.int16),
        s=real(1e-4),
        z=np.int16(-9000),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_the_results_of_onnx_runtime_in_the_engine(case, opened):
    engine = opened(CASES[case])

    assert_as_runtime(engine, CASES[case])
    assert {row.runs_in for row in layers_of(engine) if row.sparsity > 0.9} == {"engine"}


def test_a_quantized_softmax_takes_the_last_axis_at_any_opset(opened):
    body = """q = QuantizeLinear(h, s, z)
        p = com.microsoft.QLinearSoftmax <opset = 11> (q, s, z, t, o)
        y = DequantizeLinear(p, t, o)"""
    model = model_of(body, 11, s=real(0.2), z=np.uint8(128), t=real(1 / 256), o=np.uint8(0))

    assert_as_runtime(opened(model), model, 0.05)


def test_an_output_of_another_shape_than_was_planned_hands_the_file_over(opened, monkeypatch):
    model = model_of("y = Tile(h, twice)", twice=[1, 2, 1])
    true_shapes = shapes.output_shapes

    def wrong_for_tile(node, *others):
        return [(8, 64, 256)] if node.op == "Tile" else true_shapes(node, *others)

    monkeypatch.setattr(shapes, "output_shapes", wrong_for_tile)
    engine = opened(model)

    assert_as_runtime(engine, model)
    assert "has the shape (4, 128, 256)" in str(engine.profile(X))


def test_two_weights_of_one_name_are_left_to_onnx_runtime(opened):
    model = model_of()
    model.graph.initializer.append(onnx.numpy_helper.from_array(2 * W, "w"))
    engine = opened(model)

    assert_as_runtime(engine, model)
    assert "2 initializers that are called 'w'" in str(engine.profile(X))


def test_a_constant_in_the_sparse_format_is_left_to_onnx_runtime(opened):
    model = model_of("y = Add(h, c)")
    values, places = map(onnx.numpy_helper.from_array, (real([5, 7]), np.array([1, 9])), "vp")
    stored = onnx.helper.make_sparse_tensor(values, places, [256])
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], sparse_value=stored))

    assert_as_runtime(opened(model), model)


def test_weights_that_have_a_second_link_run_in_the_engine(opened, tmp_path):
    opened(model_of(), save_as_external_data=True, location="weights")
    os.link(tmp_path / "weights", tmp_path / "backup")
    engine = Engine(tmp_path / "model.onnx")

    assert_as_runtime(engine, model_of())
    assert layers_of(engine)[0].runs_in == "engine"


PRODUCTS = {
    "QDQ": """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        u = DequantizeLinear(v, s) y = MatMul(d, u)""",
    "QOperator": "q = QuantizeLinear(x, s, z) y = QLinearMatMul(q, s, z, v, s, o, s, z)",
    "integer": "q = QuantizeLinear(x, s, z) y = MatMulInteger(q, v, z)",
    "dynamic": "q, t, p = DynamicQuantizeLinear(x) y = MatMulInteger(q, v, p, o)",
}


@pytest.mark.parametrize("zero", [np.uint8(128), np.int8(0)])
@pytest.mark.parametrize("form", PRODUCTS)
def test_the_guard_on_what_is_handed_over_changes_no_sum(form, zero, monkeypatch):
    codes = (np.eye(256) * 127).astype(np.int8)  # which cannot overflow, on any CPU
    model = model_of(PRODUCTS[form], v=codes, s=real(1 / 32), z=zero, o=np.int8(0))
    handed_over = []
    for overflows in (False, True):
        monkeypatch.setattr(overflow, "int8_overflows", lambda answer=overflows: answer)
        handed_over.append(Graph(model).original())

    plain, guarded = (open_session(each.SerializeToString()) for each in handed_over)

    is_needed = zero.dtype == np.uint8 or form in ("QDQ", "dynamic")
    assert (handed_over[0] != handed_over[1]) == is_needed
    assert_close(guarded.run(None, {"x": X / 8}), plain.run(None, {"x": X / 8}))


def test_what_it_tells_of_the_file_is_a_copy(opened):
    onnx.helper.set_model_props(model := model_of(), {"stride": "32"})
    engine = opened(model)

    engine.get_inputs()[0].shape[0] = 1
    engine.get_modelmeta().custom_metadata_map.clear()

    assert engine(X).shape == X.shape
    assert engine.get_modelmeta().custom_metadata_map == {"stride": "32"}


def test_it_has_what_other_libraries_ask_of_a_session(opened):
    engine, options = opened(model_of()), onnxruntime().RunOptions()
    session = open_session(engine._model_path)

    assert engine.get_providers() == session.get_providers()
    assert engine.get_provider_options() == session.get_provider_options()
    assert engine.get_overridable_initializers() == []
    assert onnxruntime().IOBinding(engine)
    assert_close(engine.run(None, {"x": X}, options), session.run(None, {"x": X}))
    options.terminate = True
    with pytest.raises(UserError, match="cancelled"):
        engine.run(None, {"x": X}, options)
    with pytest.raises(TypeError, match="pass the path"):
        pickle.dumps(engine)


def test_a_forked_process_can_drop_an_engine_that_has_handed_its_file_over(opened):
    path = opened(model_of(w=W + 1))._model_path
    script = f"""
import os, signal
from recipemgr.engine import Engine
engine = Engine({path!r}, threads=2)
if os.fork() == 0:
    signal.alarm(20)
    del engine
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


BRANCHES = """y = If (flag) <then_branch = a () => (float[] p) { p = MatMul(x, v) },
    else_branch = b () => (float[] q) { q = Neg(x) }>"""
REASONS = {
    "float16": model_of("c = Cast <to = 10> (x) y = MatMul(c, v)", v=W.astype(np.float16)),
    "subgraph of If": model_of(f"m = ReduceMax(x) flag = Cast <to = 9> (m) {BRANCHES}", v=W),
    "no kernel for Einsum": model_of('y = Einsum <equation = "abc,cd->abd"> (x, v)', v=W),
    "its first operand": model_of("t = Transpose <perm = [0, 2, 1]> (x) y = MatMul(v, t)", v=W),
    "not enough zeros": model_of(w=W + 1),
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_profile_says_why_a_layer_gains_nothing(reason, opened):
    (layer,) = layers_of(opened(REASONS[reason]))

    assert reason in layer.note
    assert (layer.sparsity > 0.9) == (reason != "not enough zeros")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_lack_of_memory_neither_ends_the_process_nor_is_blamed_on_the_file(opened):
    path = opened(model_of("y = Add(h, v)", v=np.ones((500, 1, 64, 256), real)))._model_path
    script = f"""
import contextlib, resource, numpy
from recipemgr.engine import Engine
engine, x = Engine({path!r}), numpy.ones((1, 64, 256), "float32")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 20 * 2**20, -1))
with contextlib.suppress(Exception):
    engine(x)
try:
    engines = [Engine({path!r}) for _ in range(9)]
except MemoryError:
    print("no memory")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "no memory\n"

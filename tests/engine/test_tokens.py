"""Transformers run by one plan for all shapes, against ONNX Runtime."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from recipemgr import UserError
from recipemgr.engine import Engine, session
from recipemgr.engine.graph.patterns import fused_forms
from recipemgr.engine.kernels.jit import assembly, compiled
from recipemgr.engine.kernels.targets import TARGETS as ALL_TARGETS
from recipemgr.engine.plans import Planner
from recipemgr.engine.tokens import choice, plan
from recipemgr.engine.tokens.rules import arithmetic
from tests.engine.encoders import LOWEST, VOCABULARY, Encoder, run_guarded, token_plan_of
from tests.engine.graphs import INTEGER_TARGETS, TARGETS, Net, assert_close, in_runtime

QUICK = 6


def assert_like(ours, theirs, encoder, slack=1):
    """In INT8, the least difference now and then turns a rounding the other way."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    tolerance = 1e-5 if encoder.precision == "float" else 1.5e-2
    assert np.linalg.norm(ours - theirs) <= slack * tolerance * np.linalg.norm(theirs), encoder


def check(encoder, model, token_plan, feeds):
    assert_like(run_guarded(token_plan, feeds), in_runtime(model, feeds)[0], encoder)


@pytest.mark.parametrize(
    "number", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.slow) for n in range(QUICK, 60))]
)
def test_random_encoders(number):
    encoder, threads = Encoder.numbered(number), 1 + number % 3
    model = encoder.model()
    token_plan = token_plan_of(model, INTEGER_TARGETS[number % len(INTEGER_TARGETS)], threads)
    assert len(token_plan.body.lowering.layers.keys() - token_plan.kernels) <= 1  # a head
    calls = list(map(encoder.feeds, ([1], [16], [5, 19, 2], [70, 33], [1, 2, 3] * 7)))
    ours = [run_guarded(token_plan, feeds, threads) for feeds in calls]
    theirs = [in_runtime(model, feeds)[0] for feeds in calls]
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    assert_like(np.concatenate(ours, axis=None), np.concatenate(theirs, axis=None), encoder)
    for our, their in zip(ours, theirs, strict=True):
        assert_like(our, their, encoder, slack=4)  # a few numbers may hold one such rounding


@pytest.mark.parametrize("mask", ["keys", "fill", "causal", "by head"])
def test_masks_that_are_not_padding_on_the_right(mask):
    encoder = Encoder(mask=mask, blocks=2)
    token_plan, feeds = token_plan_of(model := encoder.model()), encoder.feeds([21] * 4)
    feeds["x1"][0, :9] = feeds["x1"][1, 3:17:2] = feeds["x1"][2] = 0
    check(encoder, model, token_plan, feeds)
    check(encoder, model, token_plan, encoder.feeds([21, 3, 9, 20]))  # the same shapes


@pytest.mark.parametrize(
    ("encoder", "skip_padding", "tokens"),
    [
        (Encoder(head="mean"), False, 48),
        (Encoder(head="max", mask="fill"), False, 48),
        (Encoder(head="first"), False, 48),
        (Encoder(head="states"), True, 48),
        (Encoder(head="states"), False, 160),
        (Encoder(head="learnt", attention="fused"), True, 160),
        (Encoder(head="mean", mask="none"), True, 160),
        (Encoder(head="mean", precision="dynamic"), False, 160),
    ],
)
def test_padding_is_left_out_only_where_no_output_changes(encoder, skip_padding, tokens):
    token_plan = token_plan_of(model := encoder.model(), skip_padding=skip_padding)
    feeds = encoder.feeds([40, 3, 1, 4])
    assert token_plan.binder.bind(feeds).vectors * TARGETS[0].lanes == tokens
    assert token_plan.binder.skips_padding == (tokens == 48)
    ours, (theirs,) = run_guarded(token_plan, feeds), in_runtime(model, feeds)
    read = feeds["x1"] > 0 if skip_padding and encoder.head == "states" else ...
    assert_like(ours[read], theirs[read], encoder)


@pytest.mark.parametrize(("target", "sparsity"), [*zip(INTEGER_TARGETS, (0, 0.9, 0), strict=False)])
def test_a_float_layer_among_int8_ones_runs_in_16_bits(target, sparsity):
    class Mixed(Encoder):
        def pooled(self, x):
            net, self.precision = self.net, "float"
            self.given = net.Mul(
                self.linear(x, self.width, 131), np.r_[50, np.ones(130)].astype("f")
            )
            self.weights = self.noise(131, 70) * (self.random.random((131, 70)) >= sparsity)
            return net.Concat(self.given, net.MatMul(self.given, self.weights), axis=-1)

    encoder = Mixed(precision="token")
    token_plan = token_plan_of(encoder.model(), target)
    kinds = [kind for kind in token_plan.kernels.values() if "INT16, by token" in kind]
    assert len(kinds) == target.is_x86
    given, found = np.split(run_guarded(token_plan, encoder.feeds([21, 54])), [131], axis=-1)
    wanted = given @ encoder.weights
    assert np.linalg.norm(found - wanted) < 3e-4 * np.linalg.norm(wanted)


def test_a_classifier_runs_its_last_block_on_one_token_of_each_text():
    encoder = Encoder(head="first", blocks=2)
    token_plan, feeds = token_plan_of(model := encoder.model()), encoder.feeds([100, 90])
    assert token_plan.binder.bind(feeds).header[plan.OUTPUT_TOKENS] == 1
    check(encoder, model, token_plan, feeds)


@pytest.mark.parametrize("precision", ["float", "token"])
def test_a_text_gives_the_same_bits_in_any_batch_and_keeps_its_nan_to_itself(precision):
    encoder = Encoder(precision=precision, embeddings="given", blocks=2)
    token_plan, feeds = token_plan_of(encoder.model()), encoder.feeds([70, 12, 9])
    alone = run_guarded(token_plan, {name: x[1:2] for name, x in feeds.items()})
    feeds["x0"][0, 6, 3] = feeds["x0"][2, 0, 0] = np.nan
    together = run_guarded(token_plan, feeds)
    np.testing.assert_array_equal(together[1], alone[0])
    assert np.isnan(together[0, 6]).all()
    assert np.isnan(together[2, 0]).all()


@pytest.mark.parametrize("precision", ["float", "dynamic"])
def test_a_rare_attention_is_an_island_between_layers_that_stay_in_the_engine(precision):
    encoder = Encoder(attention="rare", precision=precision, head="first", blocks=2)
    token_plan = token_plan_of(model := encoder.model())
    assert len(token_plan.body.islands) == 2
    assert len(token_plan.body.lowering.layers.keys() - token_plan.kernels) == 1  # the head
    check(encoder, model, token_plan, encoder.feeds([20, 7]))


def test_an_int8_model_normalizes_values_far_from_zero():
    encoder = Encoder(precision="static", embeddings="given", norm="pre")
    model, feeds = encoder.model(), encoder.feeds([9])
    feeds["x0"] += 3000
    ours, (theirs,) = run_guarded(token_plan_of(model), feeds), in_runtime(model, feeds)
    assert_like(ours - 3000, theirs - 3000, encoder, slack=4)


def test_a_second_plan_leaves_the_constants_of_the_first_alone():
    encoder = Encoder(precision="static")
    first = token_plan_of(model := encoder.model())
    second = token_plan_of(model)
    second._constants[:] = 255
    check(encoder, model, first, encoder.feeds([5]))


def test_thousands_of_tiny_weights_still_count_in_integers():
    net, x = Net(), np.zeros((1, 3000, 8), np.float32)
    x[..., 0], x[0, 0, :2], x[0, 1:, 2] = 1, (8, 0), 8  # every query attends to the first token
    codes = net.rounded(net.input(x, [1, "length", 8]), 1, np.uint8(0))
    h = net.MatMul(codes, net.DequantizeLinear(np.eye(8, dtype=np.int8), np.float32(1)))
    keys = net.Transpose(net.Mul(h, np.float32([1.7, *[0] * 7])), perm=[0, 2, 1])
    model = net.model(net.MatMul(net.Softmax(net.MatMul(h, keys)), h))
    (theirs,) = in_runtime(model, net.feeds)
    assert theirs[0, 1, 2] > 0.1
    np.testing.assert_allclose(run_guarded(token_plan_of(model), net.feeds), theirs, atol=2e-3)


@pytest.mark.parametrize("target", INTEGER_TARGETS[::2], ids=lambda target: target.name)
def test_a_text_gives_the_same_bits_whatever_lanes_its_tokens_get(target):
    """The lengths leave every number of lanes over, and lie around those that take bytes."""
    encoder = Encoder(precision="token", embeddings="given")
    token_plan = token_plan_of(model := encoder.model(), target, skip_padding=True)
    feeds = encoder.feeds(lengths := [*range(1, 52), 319, 320])
    together = run_guarded(token_plan, feeds)
    for at, length in enumerate(lengths):
        own = {name: x[at : at + 1, :length] for name, x in feeds.items()}
        np.testing.assert_array_equal(run_guarded(token_plan, own)[0], together[at, :length])
        if length > 47:
            check(encoder, model, token_plan, own)


@pytest.mark.parametrize("target", INTEGER_TARGETS[::3], ids=lambda target: target.name)
def test_large_scores_stay_sharp_beside_small_ones(target):
    """All keys share a large part. Bytes would blur the rest for the large queries."""
    net, random = Net(), np.random.default_rng(0)
    x = random.integers(-127, 128, (1, 60, 16)).astype(np.float32)
    x[0, ::2] //= 64
    codes = net.rounded(net.input(x, [1, "length", 16]), 1, np.int8(0))
    h = net.MatMul(codes, net.DequantizeLinear(np.eye(16, dtype=np.int8), np.float32(0.01)))
    keys = net.Transpose(net.Add(h, np.float32([0, 60, *[0] * 14])), perm=[0, 2, 1])
    model = net.model(net.MatMul(net.Softmax(net.MatMul(net.Mul(h, np.float32(4)), keys)), h))
    (theirs,) = in_runtime(model, net.feeds)
    ours = run_guarded(token_plan_of(model, target), net.feeds)
    np.testing.assert_allclose(ours, theirs, atol=0.03)


def one_attention(masked):
    """Its scores reach some hundreds, and so are not lost in a sum with -1e9."""
    net, random = Net(), np.random.default_rng(0)
    x = net.input(random.standard_normal((2, 6, 8), np.float32), ["batch", 6, 8])
    padding = net.input(np.arange(6) < np.array([3, 6])[:, None, None], ["batch", 1, 6])
    h = net.MatMul(x, random.standard_normal((8, 8), np.float32) * 2)
    scores = masked(net, net.MatMul(h, net.Transpose(h, perm=[0, 2, 1])), padding)
    return net.model(net.MatMul(net.Softmax(scores), h)), net.feeds


@pytest.mark.parametrize("low", [np.float32(-1e9), LOWEST])
@pytest.mark.parametrize("steps", ["fill", "fill fill", "add fill", "fill add"])
def test_a_query_that_sees_no_key_under_masks_that_replace_scores(steps, low):
    def masked(net, scores, padding):
        for step, mask in zip(steps.split(), [padding, ~np.tri(6, dtype=bool)], strict=False):
            if step == "fill":
                scores = net.Where(mask, low, scores)
            else:
                scores = net.Add(scores, net.Where(mask, LOWEST, np.float32(0)))
        return scores

    model, feeds = one_attention(masked)
    check(Encoder(), model, token_plan_of(model), feeds)


def test_tokens_that_are_picked_before_any_attention(opened):
    net, random = Net(), np.random.default_rng(0)
    x = net.input(random.standard_normal((3, 5, 8), np.float32), ["batch", "length", 8])
    h = net.LayerNormalization(x, np.ones(8, np.float32))
    first = net.Gather(net.MatMul(h, random.standard_normal((8, 8), np.float32)), 0, axis=1)
    model = net.model(first, net.Softmax(net.MatMul(first, net.Transpose(first))))
    assert_close(opened(model).run(None, net.feeds), in_runtime(model, net.feeds))


def test_each_fusion_is_found():
    found = set()
    for activation in ("erf", "tanh"):
        model = Encoder(opset=11, mask="causal", activation=activation).model()
        graph = token_plan_of(model).body.lowering.graph
        forms = (form for node in graph.nodes for form in fused_forms(node, graph))
        found |= {(form.op, *form.attributes.values()) for form in forms}
    assert found == {("Gelu",), ("Gelu", b"tanh"), ("Standardize",), ("ZeroIfNaN",)}


@pytest.fixture
def opened(tmp_path):
    def open_(model, **options):
        onnx.save(model, tmp_path / "model.onnx")
        return Engine(tmp_path / "model.onnx", **options)

    return open_


def test_no_shape_is_planned_or_compiled_for_and_no_call_changes_another(opened, monkeypatch):
    encoder = Encoder(precision="static", head="mean")
    engine, first = opened(encoder.model()), encoder.feeds([9, 4])
    before, compilations = engine.run(None, first)[0], compiled.cache_info().misses
    monkeypatch.delattr(Planner, "plan")
    for length in range(1, 100):
        engine.run(None, encoder.feeds([length] * (1 + length % 3), seed=length))
    assert compiled.cache_info().misses == compilations
    np.testing.assert_array_equal(engine.run(None, first)[0], before)


def test_calls_from_several_threads_give_what_each_gives_alone(opened):
    encoder = Encoder(precision="static", head="mean")
    engine = opened(encoder.model(), threads=2)
    calls = [encoder.feeds([1 + 7 * number % 60, 5], seed=number) for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda feeds: engine(**feeds), calls))
    np.testing.assert_array_equal(together, [engine(**feeds) for feeds in calls])


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_quick_gelu_is_within_its_stated_error(approximate):
    net, x = Net(20), np.linspace(-9, 9, 20_000, dtype=np.float32)
    (exact,) = in_runtime(net.model(net.Gelu(net.input(x), approximate=approximate)), net.feeds)
    expression = arithmetic._quick_gelu(x, arithmetic._GELU_FITS[approximate.encode()])
    steps = {"at_least": np.maximum, "at_most": np.minimum, "absolute": np.abs}
    steps |= {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}

    def value(node):
        return (
            node
            if isinstance(node, np.ndarray)
            else steps[node.operation](*map(value, node.arguments))
        )

    assert np.abs(value(expression) - exact).max() < 1.7e-4


def test_calls_that_do_not_fit_the_plan_fare_as_in_onnx_runtime(opened):
    encoder = Encoder()
    engine, feeds = opened(model := encoder.model()), encoder.feeds([5, 5])
    strided = {"x0": (feeds["x0"] - VOCABULARY)[:, ::-1], "x1": feeds["x1"][:1]}
    assert_like(engine.run(None, strided)[0], in_runtime(model, strided)[0], encoder)
    for bad in ({"x0": feeds["x0"] + VOCABULARY}, {"x1": feeds["x1"][:, :3]}):
        with pytest.raises(UserError, match="cannot run on these inputs"):
            engine.run(None, feeds | bad)


def test_the_profile_lists_every_layer_and_the_attention(opened):
    encoder = Encoder(precision="static", sparsity=0.8, head="mean")
    rows = opened(encoder.model()).profile(**encoder.feeds([20])).rows
    layers = [row for row in rows if row.sparsity is not None]
    assert [(row.runs_in, row.seconds > 0) for row in layers] == [("engine", True)] * 6
    assert sum("attention" in row.note for row in rows) == 1
    assert (rows[0].runs_in, rows[-1].runs_in) == ("ONNX Runtime", "ONNX Runtime")


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_self_check_passes(is_quantized):
    assert choice.passes(is_quantized, INTEGER_TARGETS[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_TARGETS)
def test_every_kernel_compiles_for_every_instruction_set(name, monkeypatch):
    """It compiles for Windows, which calls a library to probe a frame of 4 KiB or more."""
    triple = f"{'x86_64' if ALL_TARGETS[name].is_x86 else 'aarch64'}-pc-windows-msvc"
    target, texts = dataclasses.replace(ALL_TARGETS[name], triple=triple), []

    def as_text(kernel, _):
        texts.append(assembly(kernel, target))
        return compiled(plan.PhaseKernel(), TARGETS[0])

    monkeypatch.setattr(plan, "compiled", as_text)
    monkeypatch.setattr(plan, "Program", lambda *_: None)
    for sparsity in (0, 0.8):
        precision = "token" if target.dot else "float"
        token_plan_of(Encoder(precision=precision, sparsity=sparsity, head="first").model(), target)
    assert any(("sdot" if target.dot == "sdot" else "fm") in text for text in texts)
    named = r"\t(call\w*|bl)\t[^*]|\$(?!__\w+@)[a-z_]"  # a function, but not a constant
    assert not re.search(named, "".join(texts))


def test_with_amx_a_dense_transformer_is_handed_over_and_never_planned(opened, monkeypatch):
    monkeypatch.setattr(choice, "_AMX_SPARSITY", 1)
    with_amx = dataclasses.replace(INTEGER_TARGETS[0], amx=True)
    monkeypatch.setattr(session, "host_targets", lambda: [with_amx])
    encoder = Encoder(precision="static", head="mean")
    engine, feeds = opened(model := encoder.model()), encoder.feeds([9, 4])
    monkeypatch.delattr(Planner, "plan")
    assert not engine.packs_tokens
    assert_like(engine.run(None, feeds)[0], in_runtime(model, feeds)[0], encoder)
    assert "with AMX" in str(engine.profile(**feeds))

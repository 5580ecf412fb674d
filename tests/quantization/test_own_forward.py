"""With quantizers that pass values through, a model is its float self, bit for bit."""

import copy
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from recipemgr.errors import UserError
from recipemgr.quantization.control import rounding_by
from recipemgr.quantization.rounding import Rounding
from tests.quantization import nets
from tests.quantization.nets import call, qat, quantized, sites
from tests.toys import Training, assert_same


class PassingThrough(Rounding):
    """Like real rounding, it returns a new tensor."""

    def __init__(self):
        self.calls = 0

    def weight(self, quantizer, path, weight):
        return weight.clone()

    def activation(self, quantizer, name, values):
        self.calls += 1
        return values.clone()


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2)


class Written(nn.Module):
    """Some layers, and a ``body`` that says what to do with them."""

    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.act, self.twice = nn.SiLU(inplace=True), Doubling()
        self.config, self.log, self.body = types.SimpleNamespace(alpha=1.0, calls=0), [], body

    def forward(self, x):
        return self.head(self.body(self, x))

    @staticmethod
    def input():
        return torch.randn(4, 8)


def reads_a_config(m, x):
    return m.a(x) + m.config.alpha * m.b(x)


def has_side_effects(m, x):
    m.config.calls += 1
    m.log.append(y := m.a(x) + m.b(x))
    m.a.kept = y
    return y


def branches_on_a_type(m, x):
    y = m.a(x) + m.b(x)
    return y + y.tanh() if torch.is_tensor(x) else y


def branches_on_data(m, x):
    return m.a(x) + m.b(x) if x.sum() > 0 else m.b(x)


def draws_in_python(m, x):
    return m.a(x) + (m.b(x) if random.random() < 0.5 else x)


def adds_in_place_to_a_view(m, x):
    y = m.a(x).clone()
    view = y.view(-1, 8)
    view += m.b(x)
    return y + view


def drops_the_results_of_in_place_layers(m, x):
    y, z = m.a(x), m.b(x)
    return m.act(y).sum() * 0 + m.twice(z).sum() * 0 + torch.cat(tensors=[y, z], dim=0)


def switches_modes(m, x):
    with torch.no_grad():
        fixed = m.a(x) + m.b(x)
    with torch.autocast("cpu", torch.bfloat16):
        return (m.a(x) * m.b(x)).float() + fixed


def checkpoints_a_closure(m, x):
    return checkpoint(lambda y: (m.b(y) + y).tanh(), m.a(x), use_reentrant=False)


def checkpoints_a_closure_reentrantly(m, x):
    y = m.a(x)
    if torch.is_tensor(y) and torch.is_grad_enabled():
        return checkpoint(lambda y: (m.b(y) + y).tanh(), y, use_reentrant=True)
    return (m.b(y) + y).tanh()


def checkpoints_a_second_call(m, x):
    return checkpoint(m.a, 50 * m.a(x), use_reentrant=False).tanh()


CHECKPOINTING = [
    checkpoints_a_closure,
    checkpoints_a_closure_reentrantly,
    checkpoints_a_second_call,
]
BODIES = [
    reads_a_config,
    has_side_effects,
    branches_on_a_type,
    branches_on_data,
    draws_in_python,
    adds_in_place_to_a_view,
    drops_the_results_of_in_place_layers,
    switches_modes,
    *CHECKPOINTING,
]
MODELS = {
    **{body.__name__: lambda body=body: (Written(body), Written.input()) for body in BODIES},
    **{net.__name__: lambda net=net: (net(), net.input()) for net in nets.HAND_WRITTEN},
    **{
        name: lambda name=name: (nets.torchvision_model(name), torch.randn(2, 3, 32, 32))
        for name in nets.FAMILIES
    },
    "bert": lambda: (nets.bert(), nets.sentences()),
    "llama": lambda: (nets.llama(), nets.sentences()),
}


def what_happens(model, x, training):
    random.seed(0)
    torch.manual_seed(0)
    if isinstance(model, Written):
        model.config.alpha = 0.5
    model.train(training).zero_grad()
    outputs = [leaf for leaf in tree_leaves(call(model, x)) if torch.is_tensor(leaf)]
    sum(output.square().sum() for output in outputs).backward()
    buffers = [b for name, b in model.named_buffers() if "quantizer" not in name]
    effects = [model.config.calls, *model.log] if isinstance(model, Written) else []
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [outputs, buffers, effects, gradients, random.random(), torch.rand(1)]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_effects_are_those_of_the_float_model(name):
    model, x = MODELS[name]()
    plain = copy.deepcopy(model)
    Training(qat(), model)
    assert not hasattr(getattr(model, "a", None), "kept")  # tracing has left no mark
    with rounding_by(model, passing := PassingThrough()):
        for training in (True, False):
            assert_same(what_happens(model, x, training), what_happens(plain, x, training))
    assert passing.calls


def test_an_add_is_rounded_whatever_the_code_around_it_does():
    for body in (has_side_effects, reads_a_config):
        model = quantized(Written(body), Written.input())
        assert {":add0_a", ":add1_b"} <= sites(model)
        assert model.quantizer_add0_a[2] == model.quantizer_add1_b[2] == 1


@pytest.mark.parametrize("body", CHECKPOINTING)
def test_a_checkpoint_repeats_exactly_what_the_forward_pass_computed(body, monkeypatch):
    original, results = checkpoint, []

    def recording(function, y, **_):
        def run(y):
            results.append(result := function(y))
            return result

        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            return original(run, y, use_reentrant=body is checkpoints_a_closure_reentrantly)

    model = quantized(Written(body), x := Written.input(), activation_bits=3).train()
    monkeypatch.setitem(globals(), "checkpoint", recording)
    model(x).sum().backward()
    first, again = results
    assert_same(first, again)


def test_a_replaced_child_leaves_the_add_behind_it_rounded():
    model = quantized(nets.Block(), x := nets.Block.input())
    wanted, norm = model(x), nn.BatchNorm2d(16).eval()
    norm.load_state_dict(model.norm.state_dict(), strict=False)
    model.norm = norm
    assert_same(model(x), wanted)


@pytest.mark.parametrize("net", [nets.Block, nets.LanguageModel])
def test_torchs_own_tools_see_the_rounding(net):
    model = quantized(net(), x := net.input())
    wanted = model(x)
    with pytest.warns((torch.jit.TracerWarning, DeprecationWarning, FutureWarning)):
        assert_same(torch.jit.trace(model, x, check_trace=False)(x), wanted)
    assert_same(torch.export.export(model, (x,)).module()(x), wanted)
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), wanted)
    with pytest.raises(UserError, match="cannot compile a quantized model"):
        torch.jit.script(model)


def test_functional_gradients_are_those_of_backward():
    model = quantized(Written(reads_a_config), x := Written.input())
    wanted = torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0]
    assert_same(torch.func.grad(lambda x: model(x).sum())(x.detach()), wanted)


def test_a_pool_written_with_keywords_is_rounded():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv1d(2, 4, 1), nn.Conv1d(4, 1, 1)

        def forward(self, x):
            return self.head(F.avg_pool1d(input=self.conv(x), kernel_size=2))

    assert quantized(Pooling(), torch.randn(3, 2, 6)).quantizer_pool0_conv[2] == 1

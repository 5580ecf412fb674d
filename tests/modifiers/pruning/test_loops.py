"""Every method, in the loops that people have."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.modifiers.pruning.common import FIELDS, WEIGHTS, masks, method, sampler, saved
from tests.toys import MLP, Training, assert_same, batch, entry, snapshot, sparsity

RECIPES = {name: method(name) for name in FIELDS} | {
    "TopKAST": method("TopKAST", active_weight_decay=0.1),
    "buffered": method("MFAC", use_gradient_buffering=True),
}
pytestmark = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def training(recipe, build=MLP, **options):
    torch.manual_seed(0)
    model = build()
    return Training(recipe, model, grad_sampler=sampler(model), **options)


def loss_of(run, part=slice(None)):
    x, y = batch(run.model, run.optimizer.wrapped_steps)
    return F.cross_entropy(run.model(x[part]), y[part])


def kept(run):
    return sum(int(keep.sum()) for keep in masks(run).values())


def form(state):
    if isinstance(state, dict):
        return {key: form(value) for key, value in state.items()}
    return (state.shape, state.dtype) if isinstance(state, torch.Tensor) else type(state)


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_changes_nothing_and_a_skipped_step_is_an_emulated_one(recipe, fused, unscales):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)

    plain = training(recipe, optimizer=adam)
    scaled = training(recipe, optimizer=adam, wrap_optim=torch.amp.GradScaler("cpu"))
    scaler, optimizer = scaled.optimizer, scaled.optimizer.wrapped_optimizer
    for step in range(10):
        skips = step in (3, 4)  # the second has an update
        plain.optimizer.emulated_step() if skips else plain.step()
        optimizer.zero_grad()
        scaler.scale(loss_of(scaled)).backward()
        if skips:
            scaled.model.fc2.bias.grad[0] = math.inf
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_same(snapshot(scaled.model), snapshot(plain.model))
        assert_same(saved(scaled).get("movement"), saved(plain).get("movement"))


def test_accumulation_equals_the_whole_batch(recipe):
    whole, parts = (training(recipe, lambda: MLP().double()) for _ in range(2))
    for _ in range(10):
        whole.step()
        parts.optimizer.zero_grad()
        for half in (slice(8), slice(8, 16)):
            (loss_of(parts, half) / 2).backward()
        parts.optimizer.step()
    torch.testing.assert_close(snapshot(parts.model), snapshot(whole.model))


def test_a_closure_sees_only_the_sparse_model(recipe):
    run, seen = training(recipe), []

    def closure():
        seen.append(sparsity(run.model.fc1.weight, run.model.fc2.weight))
        assert seen[-1] >= 1 - kept(run) / 640
        run.optimizer.zero_grad()
        loss_of(run).backward()

    for _ in range(10):
        run.optimizer.step(closure)
    assert seen[-1] >= 0.75


class Tied(MLP):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(16, 32)
        self.again.weight = self.fc1.weight

    def forward(self, x):
        return self.fc2(self.fc1(x).relu() + self.again(x.flip(1)).tanh())


def frozen():
    model = MLP()
    model.fc1.weight.requires_grad_(False)
    return model


def transposed():
    model = MLP()
    model.fc1.weight = nn.Parameter(model.fc1.weight.detach().T.contiguous().T)
    return model


@pytest.mark.parametrize(
    ("build", "extra"),
    [
        (lambda: MLP().bfloat16(), ""),
        (Tied, ""),
        (frozen, ""),
        (transposed, ""),
        (MLP, entry("QuantizationModifier", start_epoch=0.25)),
    ],
    ids=["bfloat16", "tied", "frozen", "transposed", "quantized"],
)
def test_it_reaches_its_target_and_resumes_on_any_model(recipe, build, extra):
    def traits(model):
        return [(p.dtype, p.stride(), p.requires_grad) for p in model.parameters()]

    run = training(recipe + extra, build).until(5)
    resumed = training(recipe + extra, build).load(run.save())
    assert_same(snapshot(resumed.until(10).model), snapshot(run.until(10).model))
    assert kept(run) == 160
    assert traits(run.model) == traits(build())
    for name in WEIGHTS:
        assert not run.model.get_parameter(name)[~masks(run)[name]].any()


def test_it_works_with_the_whole_step_under_autocast(recipe):
    run = training(recipe)
    for _ in range(10):
        with torch.autocast("cpu"):
            run.step()
    assert kept(run) == 160


def test_its_state_has_the_same_form_at_every_step(recipe):
    run = training(recipe.replace("start_epoch: 0", "start_epoch: 0.5"))
    first = form(saved(run))
    assert all(form(saved(run.until(step))) == first for step in range(11))


def test_without_leave_enabled_the_weights_grow_back(recipe):
    run = training(recipe + "  leave_enabled: false\n").until(8)
    assert sparsity(run.model.fc1.weight, run.model.fc2.weight) > 0.7
    assert sparsity(run.until(11).model.fc2.weight) < 0.5


def test_finalize_makes_the_last_update(recipe):
    run = training(recipe).until(8)
    run.manager.finalize()
    assert kept(run) == 160
    assert sparsity(run.model.fc1.weight, run.model.fc2.weight) >= 0.75

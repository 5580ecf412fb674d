import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from recipemgr import RecipeError
from recipemgr.errors import UserError
from tests.modifiers.pruning.common import method, sampler
from tests.toys import (
    MLP,
    ConvNet,
    Training,
    assert_same,
    backward,
    batch,
    one_shot,
    snapshot,
    sparsity,
)

TEMPLATE = MLP()


def built_by(builder, loss=F.cross_entropy):
    return {"data_loader_builder": builder, "loss_function": loss}


def shuffling(settings):
    random.random(), np.random.rand()
    loader = DataLoader(TensorDataset(*batch(TEMPLATE, 0)), batch_size=2, shuffle=True)
    return (([x], {}, y) for x, y in loader)


def test_sampling_runs_in_eval_mode_and_leaves_modes_gradients_and_statistics_alone():
    model, modes = ConvNet(), []
    model.mix.eval()
    model.conv.weight.requires_grad_(False)
    backward(model)
    model.register_forward_pre_hook(lambda module, _: modes.append(module.bn.training))

    def traces():
        grads = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        flags = [
            [m.training for m in model.modules()],
            [p.requires_grad for p in model.parameters()],
        ]
        return grads, flags, snapshot(model.bn)

    before = traces()
    with torch.no_grad():
        one_shot(method("OBS", params=["conv.weight"]), model, grad_sampler=sampler(model))
    assert_same(traces(), before)
    assert modes == [False] * 6
    assert sparsity(model.conv.weight) == 0.75


def test_it_works_under_inference_mode():
    model = MLP()
    with torch.inference_mode():
        one_shot(method("OBS"), model, grad_sampler=sampler(model))
    assert sparsity(model.fc1.weight, model.fc2.weight) == 0.75


def test_a_shuffling_loader_neither_moves_the_generators_nor_depends_on_them():
    results = []
    for seed in (1, 2):
        torch.manual_seed(0)
        model = MLP()
        torch.manual_seed(seed)
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[2]
        results.append(snapshot(one_shot(method("OBS"), model, grad_sampler=built_by(shuffling))))
        assert torch.equal(torch.get_rng_state(), before[0])
        assert (random.getstate(), np.random.get_state()[2]) == before[1:]
    assert_same(*results)


def test_each_recomputation_shuffles_anew():
    seen = []

    def loss(outputs, target):
        seen.append(target.tolist())
        return F.cross_entropy(outputs, target)

    one_shot(method("OBS", num_recomputations=2), MLP(), grad_sampler=built_by(shuffling, loss))
    assert len(seen) == 12
    assert seen[:6] != seen[6:]


@pytest.mark.parametrize(
    ("name", "settings", "call"),
    [
        ("OBS", None, ((None,), {})),
        ("MFAC", {"batch_size": 3}, (({"batch_size": 3},), {})),
        ("RigL", {"batch_size": 3}, ((), {"batch_size": 3})),
    ],
)
def test_the_builder_gets_its_settings_and_is_called_again_when_it_runs_out(name, settings, call):
    calls, (x, y) = [], batch(TEMPLATE, 0)

    def build(*args, **kwargs):
        calls.append((args, kwargs))
        return [((), {"x": x}, y)]

    recipe = method(name, grad_sampler_kwargs=settings, num_grads=2, end_epoch=0.25)
    Training(recipe, grad_sampler=built_by(build)).until(2)
    assert calls == [call] * 2


def test_sparse_gradients_and_unused_weights_are_sampled():
    model = nn.Sequential(nn.Embedding(8, 4, sparse=True))
    model[0].unused = nn.Linear(4, 4)
    tokens = torch.arange(4)
    recipe = method("OBS", params="__ALL_PRUNABLE__", global_sparsity=False)
    one_shot(recipe, model, grad_sampler=built_by(lambda _: [([tokens], {}, tokens)]))
    assert sparsity(model[0].weight) == sparsity(model[0].unused.weight) == 0.75


@pytest.mark.parametrize("name", ["OBS", "RigL"])
def test_a_missing_sampler_is_an_error_at_attach(name):
    with pytest.raises(RecipeError, match=f"line 1: {name}PruningModifier .* grad_sampler="):
        Training(method(name))


def test_one_shot_mfac_needs_a_sampler():
    with pytest.raises(RecipeError, match="grad_sampler="):
        one_shot(method("MFAC"), MLP())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data_loader": []}, r"not \['data_loader'\]"),
        (built_by([]), "data_loader_builder must be a function, not a list"),
        (built_by(lambda _: None), "must be an iterable"),
        (built_by(lambda _: []), "gave no batch"),
        (built_by(lambda _: [batch(TEMPLATE, 0)]), r"must give \(args, kwargs, target\)"),
        (sampler(TEMPLATE, loss=lambda out, _: out), "must return one number"),
        (
            sampler(TEMPLATE, loss=lambda out, _: out.sum() / 0),
            "fc1.weight: a sampled gradient is NaN",
        ),
    ],
)
def test_a_faulty_sampler_is_named_and_changes_nothing(given, message):
    model = MLP()
    before = snapshot(model)
    with pytest.raises(UserError, match=message):
        one_shot(method("OBS"), model, grad_sampler=given)
    assert_same(snapshot(model), before)
    assert model.training

import pytest
import torch
from torch import nn

from recipemgr.model.names import Targets
from tests.toys import MLP, STEPS, Training, one_shot, pruning, sparsity


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ("fc1.weight", ["fc1.weight"]),
        ("re:fc2", ["fc2.weight", "fc2.bias"]),
        ("re:.*bias", ["fc1.bias", "fc2.bias"]),
        ("re:weight", []),
        ("re:m.*", []),
        ("module.fc1.weight", ["fc1.weight"]),
        ("_orig_mod.module.fc1.weight", ["fc1.weight"]),
        (r"re:module\.fc\d\.weight", ["fc1.weight", "fc2.weight"]),
        ("__ALL__", ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]),
        ("__ALL_PRUNABLE__", ["fc1.weight", "fc2.weight"]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["plain", "parallel"])
def test_names_and_patterns(entry, names, wrap):
    assert list(Targets(wrap(MLP())).select([entry], strict=False)) == names


def test_what_is_prunable():
    model = nn.Sequential(
        nn.Embedding(4, 4),
        nn.MultiheadAttention(4, 1),
        nn.LayerNorm(4),
        nn.ConvTranspose1d(1, 1, 1),
    )
    expected = ["0.weight", "1.in_proj_weight", "1.out_proj.weight", "3.weight"]
    assert list(Targets(model).prunable) == expected


def test_names_match_through_torch_compile():
    model = MLP()
    run = Training(pruning(), torch.compile(model, backend="eager")).until(3 * STEPS)
    run.manager.finalize(model)
    assert sparsity(model.fc1.weight) == 0.75


@pytest.mark.parametrize("params", ["__ALL_PRUNABLE__", ["1.weight", "2.weight"]])
def test_a_tied_weight_counts_once_under_either_name(params):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10), nn.Linear(10, 4))
    model[1].weight = model[0].weight
    one_shot(pruning("GlobalMagnitudePruningModifier", params=params), model)
    assert model[1].weight is model[0].weight
    assert sparsity(model[0].weight, model[2].weight) == 0.75

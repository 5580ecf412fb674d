"""Any score goes with any pattern and distribution, on layers of either layout."""

import copy

import pytest
import torch
from torch import nn

from recipemgr import RecipeError
from recipemgr.model.ranks import Shards
from recipemgr.modifiers import Scorer, register_score
from recipemgr.modifiers.base import REGISTRY
from recipemgr.pruning.patterns import PerRow
from recipemgr.pruning.scores import Saliency
from tests.modifiers.pruning.common import SPAN, WEIGHTS, method, sampler
from tests.toys import MLP, Training, assert_same, entry, one_shot, pruning, snapshot, sparsity

ERK = {"sparsity_strategy": "erdos_renyi_kernel"}
ALONE = ERK | {"global_sparsity": False}
RAMP = SPAN | {"init_sparsity": 0, "final_sparsity": 0.75}


@pytest.fixture
def own_tag():
    @register_score
    class Busiest(Scorer):
        """Keeps the weights with the largest summed gradients."""

        def __init__(self, spec, context, params):
            super().__init__(spec, context, params)
            self.sums = {name: torch.zeros_like(param) for name, param in params.items()}

        def see_gradients(self):
            for name, param in self.params.items():
                self.sums[name] += param.grad.abs()

        def scores(self, name):
            return self.sums[name]

        def state_dict(self):
            return {"sums": copy.deepcopy(self.sums)}

        def load_state_dict(self, state):
            self.sums = copy.deepcopy(state["sums"])

    yield Busiest
    del REGISTRY["Busiest"]


@pytest.mark.parametrize(
    "recipe",
    [
        entry("GMPruningModifier", **RAMP | ERK),
        entry("Busiest", **RAMP | ERK),
        entry("ACDCPruningModifier", **SPAN | ALONE, compression_sparsity=0.75),
        method("Movement", **ERK),
        method("MFAC", **ERK),
        method("OBS", **ALONE),
        method("TopKAST", **ALONE),
    ],
    ids=lambda recipe: recipe.split()[1],
)
def test_erk_works_with_any_score(recipe, own_tag):
    model = MLP()
    Training(recipe, model, grad_sampler=sampler(model)).until(10)
    weights = [model.get_parameter(name) for name in WEIGHTS]
    # A tensor keeps a number of weights proportional to the sum of its axes.
    kept = 0.25 * sum(weight.numel() for weight in weights)
    axes = [sum(weight.shape) for weight in weights]
    assert [int(w.count_nonzero()) for w in weights] == [round(kept * a / sum(axes)) for a in axes]


@pytest.mark.parametrize(
    "fields",
    [
        {"global_sparsity": True},
        {"mask_type": "2:4", "init_sparsity": 0.5, "final_sparsity": 0.5},
        {"params": [], "final_sparsity": {0.5: ["fc1.weight"]}},
    ],
)
def test_erk_is_refused_where_something_else_sets_each_sparsity(fields):
    with pytest.raises(RecipeError, match="sparsity_strategy"):
        one_shot(entry("GMPruningModifier", **RAMP | ERK | fields), MLP())


def test_a_scorer_with_state_resumes_exactly(own_tag):
    run = Training(pruning("Busiest")).until(3)
    resumed = Training(pruning("Busiest")).load(run.save())
    assert_same(snapshot(resumed.until(10).model), snapshot(run.until(10).model))
    assert sparsity(run.model.fc1.weight) == 0.75


def halve(model, tag="GMPruningModifier", options=None, **fields):
    half = SPAN | {"params": [], "init_sparsity": 0.5, "final_sparsity": 0.5}
    one_shot(entry(tag, **half | fields), model, **options or {})


@pytest.mark.parametrize(
    ("tag", "mask_type"),
    [
        *(("GM", kind) for kind in ("2:4", "block4", "filter", "channel", [2, 4])),
        ("Structured", "filter"),
        ("OBS", "block4"),
    ],
)
def test_transformers_conv1d_is_pruned_like_the_linear_that_it_equals(tag, mask_type):
    from transformers.pytorch_utils import Conv1D

    linear, conv = nn.Linear(16, 6), Conv1D(6, 16)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    data = [([x], {}, x[:, :6]) for x in torch.randn(8, 4, 16)]
    given = {"data_loader_builder": lambda _: data, "loss_function": nn.functional.mse_loss}
    fields = {"num_grads": 8, "fisher_block_size": 8, "damp": 1e-2} if tag == "OBS" else {}
    options = {"grad_sampler": given} if fields else {}
    for layer in (linear, conv):
        halve(layer, f"{tag}PruningModifier", options, mask_type=mask_type, **fields)
    assert sparsity(linear.weight) == 0.5
    torch.testing.assert_close(conv.weight.T, linear.weight)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_loses_real_outputs_and_inputs(groups):
    filters, channels = (nn.ConvTranspose2d(4, 12, 3, groups=groups, bias=False) for _ in "ab")
    halve(filters, mask_type="filter")
    outputs = filters(torch.randn(1, 4, 5, 5))
    assert int((outputs.abs().sum((0, 2, 3)) == 0).sum()) == 6
    halve(channels, mask_type="channel")
    x = torch.randn(1, 4, 5, 5, requires_grad=True)
    channels(x).square().sum().backward()
    assert int((x.grad.abs().sum((0, 2, 3)) == 0).sum()) == 2


def test_ranking_within_rows_prunes_the_lowest_of_each():
    scores = torch.tensor([[4.0, 1, 3, 2], [10, 40, 20, 30]])
    keep, pattern = torch.ones(2, 4, dtype=torch.uint8), PerRow()
    number = pattern.units_to_prune([(scores.shape, 0.5)])
    pattern.prune([(Saliency("w", scores), keep)], number, Shards(scores))
    assert keep.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]


@pytest.mark.parametrize("reset", [True, False])
def test_acdc_resets_the_momentum_of_adam(reset):
    model = MLP()
    optimizer = torch.optim.Adam(model.parameters())
    fields = SPAN | {"end_epoch": 4, "update_frequency": 1, "momentum_buffer_reset": reset}
    recipe = entry("ACDCPruningModifier", **fields, compression_sparsity=0.5)
    Training(recipe, model, lambda _: optimizer).until(
        9
    )  # the first step of the second dense phase
    assert all(bool(s["exp_avg"].any()) != reset for s in optimizer.state.values())
    assert all(state["exp_avg_sq"].any() for state in optimizer.state.values())


def test_a_constant_mask_takes_an_integer_parameter():
    model = MLP()
    model.fc2.counts = nn.Parameter(torch.tensor([0, 1, 2]), requires_grad=False)
    model.fc1.weight.detach()[0] = 0
    Training(entry("ConstantPruningModifier", params="__ALL__"), model).until(3)
    assert model.fc2.counts.tolist() == [0, 1, 2]
    assert not model.fc1.weight[0].any()

"""Each method against its mathematics, and against its paper's algorithm written out plainly."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.pruning import Reconstruction, refit
from recipemgr.layerwise.rounding import clipped, gptq
from recipemgr.layerwise.statistics import Problem
from recipemgr.pruning.patterns import parse
from recipemgr.quantization.grid import pinned_grid, round_weight, weight_grid
from recipemgr.quantization.policy import Format
from tests.layerwise.common import applied, correlated, error, linear_problem


def surgeon(weight, gram, decide):
    """Column by column, fix a value and update the later ones by the inverse of their Hessian."""
    weight, gram = weight.double().clone(), gram.double()
    for j in range(weight.shape[1]):
        inverse = gram[j:, j:].inverse()
        change = weight[:, j] - decide(j, weight)
        weight[:, j:] -= change[:, None] * inverse[0] / inverse[0, 0]
    return weight.float()


def papers_sparsegpt(weight, gram, group):
    """Of each group of columns, half go, by their squares over the inverse Hessian's diagonal."""
    gram = gram + 0.01 * gram.diag().mean() * torch.eye(len(gram))
    costs = torch.stack([1 / gram[j:, j:].inverse()[0, 0] for j in range(len(gram))])
    keep = torch.ones_like(weight, dtype=torch.bool)

    def decide(j, current):
        if j % group == 0:
            scores = (current.square() * costs)[:, j : j + group]
            keep[:, j : j + group] = scores > scores.median(1, keepdim=True).values
        return current[:, j] * keep[:, j]

    return surgeon(weight, gram, decide)


@pytest.mark.parametrize(("pattern", "group"), [("unstructured", 32), ("2:4", 4)])
def test_reconstruction_beats_the_papers_sweep(pattern, group):
    model, x, statistics = linear_problem()
    weight = model.weight.detach()
    ours, keep = Reconstruction(weight, statistics).prune(parse(pattern), 0.5)
    theirs = papers_sparsegpt(weight, statistics.gram[0], group)
    assert torch.equal(ours != 0, keep) and keep.sum() == weight.numel() // 2
    assert error(x @ ours.T, model(x)) < 0.9 * error(x @ theirs.T, model(x))


def test_refitting_converges_to_least_squares_on_the_mask():
    model, _, statistics = linear_problem(outputs=3, inputs=12)
    statistics = replace(statistics, drift=torch.randn(1, 3, 12))
    problem = Problem.of(model.weight.detach(), statistics, 0.1)
    keep = torch.rand(1, 3, 12) < 0.6
    found = refit(problem, problem.weight * keep, keep.float(), 30)[0]
    gram, wanted = problem.gram[0], (problem.weight @ problem.gram + problem.drift)[0]
    for row, own in enumerate(keep[0]):
        exact = torch.linalg.solve(gram[own][:, own], wanted[row, own])
        assert_close(found[row, own], exact, rtol=1e-3, atol=1e-4)
    assert not found[~keep[0]].any()


def test_refitting_correlated_outputs_converges_to_their_joint_least_squares():
    model, _, statistics = linear_problem(outputs=3, inputs=6)
    statistics = replace(statistics, drift=torch.randn(1, 3, 6))
    statistics = statistics.weighted(torch.tensor([1.0, 4, 9]), torch.eye(3) * 0.3 + 0.7)
    problem, keep = Problem.of(model.weight.detach(), statistics, 0.1), torch.rand(18) < 0.6
    kept = keep.float().view(1, 3, 6)
    found = refit(problem, problem.weight * kept, kept, 30).flatten()
    hessian = torch.kron(problem.metric, problem.gram[0].contiguous())
    wanted = (problem.metric @ (problem.weight @ problem.gram + problem.drift)).flatten()
    exact = torch.linalg.solve(hessian[keep][:, keep], wanted[keep])
    assert_close(found[keep], exact, rtol=1e-3, atol=1e-4)
    assert not found[~keep].any()


def test_a_kernel_is_also_fitted_for_a_channel_that_calibration_never_saw():
    def smooth(count):
        return nn.functional.avg_pool2d(torch.randn(count, 16, 12, 12), 7, 1)

    dense, seen, unseen = nn.Conv2d(16, 32, 3, bias=False), smooth(8), smooth(50)
    seen[:, :4], unseen[:, 4:] = 0, 0
    model = applied(copy.deepcopy(dense), [seen], "SparseGPTModifier", {"sparsity": 0.6})
    only_masked = nn.functional.conv2d(unseen, dense.weight * (model.weight != 0))
    assert error(model(unseen), dense(unseen)) < 0.4 * error(only_masked, dense(unseen))


@pytest.mark.parametrize("tag", ["SparseGPTModifier", "GPTQModifier"])
def test_later_layers_make_up_for_earlier_ones(tag):
    dense = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32))
    x, fresh = correlated(2000, 16), correlated(500, 16)
    fields = {"sparsity": 0.6} if "Sparse" in tag else {"scheme": {"weights": {"num_bits": 3}}}
    together = applied(copy.deepcopy(dense), [x], tag, fields | {"targets": ["0", "2"]})
    apart = nn.Sequential(
        together[:2], applied(copy.deepcopy(dense[2]), [dense[:2](x)], tag, fields)
    )
    assert error(together(fresh), dense(fresh)) < 0.95 * error(apart(fresh), dense(fresh))
    assert_close(together(x).mean(0), dense(x).mean(0), rtol=0, atol=1e-4)  # the bias


def test_wanda_keeps_each_rows_largest_products_unchanged():
    model, x = nn.Linear(20, 6), correlated(100, 20)
    weight, bias = model.weight.detach().clone(), model.bias.detach().clone()
    applied(model, list(x.split(30)), "WandaPruningModifier", {"sparsity": 0.35})
    lowest = (weight.abs() * x.norm(dim=0)).argsort(1)[:, :7]
    assert torch.equal(model.weight, weight.scatter(1, lowest, 0))
    assert torch.equal(model.bias, bias)


def quantized(model, statistics, form, weight=None):
    layer, dense = Layer("weight", model.weight, model), model.weight.detach()
    weight = dense if weight is None else weight
    return gptq(layer, statistics, dense, weight, form, lambda w: weight_grid(w, form, 0))


@pytest.mark.parametrize("symmetric", [True, False])
def test_gptq_is_the_surgeons_update_from_the_largest_input_down(symmetric):
    model, x, statistics = linear_problem(outputs=8, inputs=80)  # more than one block
    weight, form = model.weight.detach(), Format(3, symmetric, True, group_size=32)
    ours, grid = quantized(model, statistics, form)

    problem = Problem.of(weight, statistics, 0.01)
    gram = (problem.gram * problem.scales * problem.scales.mT)[0]
    order, (scale, zero, least, most, *_) = (
        gram.diag().argsort(descending=True),
        grid.spread(weight),
    )

    def nearest(j, current):
        size, offset = scale[:, order[j]], zero[:, order[j]]
        return ((current[:, j] / size).round() + offset).clamp(least, most).sub(offset) * size

    assert_close(ours[:, order], surgeon(weight[:, order], gram[order][:, order], nearest))
    assert torch.equal(round_weight(ours, grid), ours)
    plain = round_weight(weight, weight_grid(weight, form, 0))
    assert error(x @ ours.T, model(x)) < 0.5 * error(x @ plain.T, model(x))


def test_gptq_keeps_zeros_and_still_beats_rounding():
    model, x, statistics = linear_problem()
    sparse, keep = Reconstruction(model.weight.detach(), statistics).prune(parse("2:4"), 0.5)
    ours, _ = quantized(model, statistics, form := Format(3, True, True), sparse)
    plain = round_weight(sparse, weight_grid(sparse, form, 0))
    assert not ours[~keep].any()
    assert error(x @ ours.T, model(x)) < error(x @ plain.T, model(x))


def test_the_search_clips_an_outlier_only_where_it_costs_little():
    weight, costs, form = torch.rand(2, 64) - 0.5, torch.ones(2, 64), Format(3, True, True)
    weight[:, 0], costs[:, 0] = 2, torch.tensor([1e-6, 1e6])
    full = pinned_grid(*weight_grid(weight, form, 0)[:2], form, 0)
    shares = clipped(full, weight, costs, form).scale / full.scale
    assert shares.flatten().tolist() == pytest.approx([0.55, 1])


@pytest.mark.parametrize("strength", [0.5, 0.8])
def test_smoothing_follows_the_formula_and_keeps_the_function(strength):
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 2))
    model[0].weight.detach()[3], model[0].bias.detach()[5] = 40, 9
    dense, x = copy.deepcopy(model), torch.randn(50, 8)
    applied(model, list(x.split(20)), "SmoothQuantModifier", {"smoothing_strength": strength})
    peaks, largest = dense[0](x).abs().amax(0), dense[1].weight.abs().amax(0)
    assert_close(model[1].weight, dense[1].weight * peaks**strength / largest ** (1 - strength))
    assert_close(model(x), dense(x))

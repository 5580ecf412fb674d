"""OBS and M-FAC against dense linear algebra, in float64."""

import copy

import pytest
import torch
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.errors import UserError
from recipemgr.pruning.fisher import FisherBlocks, InverseFisher
from tests.modifiers.pruning.common import gradients, masks, method, sampler, saved, still
from tests.toys import MLP, Training, assert_same, one_shot, pruning, snapshot, sparsity

NAMES = ["conv.weight", "fc.weight"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}  # samples are held in float32


class Net(nn.Module):
    """Its kernel spreads a block of four inputs, and four divides neither layer's inputs."""

    input_shape = (6, 3)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(6, 5, 2, dtype=torch.float64)
        self.fc = nn.Linear(10, 4, dtype=torch.float64)

    def forward(self, x):
        return self.fc(self.conv(x).tanh().flatten(1))


def inverse(samples, block, damp):
    blocks = [g.T @ g / len(g) for g in samples.double().split(block, dim=1)]
    return torch.linalg.inv(torch.block_diag(*blocks) + damp * torch.eye(samples.shape[1]).double())


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten() for name in NAMES])


def drawn(model, numbers):
    return torch.stack([flat(gradients(model, number)) for number in numbers])


def units(run):
    """The places of each unit's weights, for each tensor."""
    conv, fc = torch.arange(60).view(5, 6, 2), torch.arange(60, 100).view(4, 10, 1)
    return [[q for row in t.mT.flatten(0, 1) for q in row.split(run)] for t in (conv, fc)]


def surgery(w, h, rankings, target):
    shifts = [[torch.linalg.solve(h[q][:, q], w[q]) for q in some] for some in rankings]
    result, gone = w.clone(), w == 0
    for some, moves in zip(rankings, shifts, strict=True):
        costs = torch.stack([w[q] @ move / 2 for q, move in zip(some, moves, strict=True)])
        for place in costs.argsort()[: round(target * len(some))]:
            result -= h[:, some[place]] @ moves[place]
            gone[some[place]] = True
    return result.masked_fill(gone, 0)


def obs_inverse(model, count, block):
    samples = drawn(model, range(100, 100 + count)) * (flat(snapshot(model)) != 0)
    return torch.block_diag(*(inverse(g, block, 1e-3) for g in samples.split(60, dim=1)))


def mfac_inverse(w, samples, block):
    alive, h = w.nonzero().flatten(), torch.eye(100, dtype=torch.float64)
    h[alive[:, None], alive] = inverse(samples[:, alive], block or 100, 1e-3)
    return h


def applied(name, model, **changes):
    return one_shot(method(name, params=NAMES, **changes), model, grad_sampler=sampler(model))


@pytest.mark.parametrize(("block", "count"), [(1, 5), (7, 20), (7, 7), (16, 3), (50, 9)])
def test_the_inverse_is_exact_at_the_usual_damping(block, count):
    samples, vector = torch.randn(count, 50), torch.randn(50, dtype=torch.float64)
    samples[:, 1::2] = samples[:, ::2]  # singular but for the damping
    fisher = InverseFisher(FisherBlocks(50, block, count), 1e-7, torch.device("cpu"))
    for sample in samples:
        fisher.add(sample)
    h = inverse(samples, block, 1e-7)
    torch.testing.assert_close(fisher.times(vector), h @ vector, rtol=1e-4, atol=0)
    for offset, band in zip((0, 1), fisher.diagonals([0, 1]), strict=True):
        torch.testing.assert_close(band[: 50 - offset], h.diagonal(offset), rtol=1e-4, atol=1)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("run", "block", "count"),
    [(1, 1, 5), (1, 7, 9), (1, 1000, 70), (1, 1000, 5), (4, 4, 6), (4, 16, 5), (4, 60, 64)],
)
def test_obs_equals_the_closed_form(run, block, count, together):
    model, (conv, fc) = Net(), units(run)
    rankings = [conv + fc] if together else [conv, fc]
    wanted = surgery(flat(snapshot(model)), obs_inverse(model, count, block), rankings, 0.75)
    fields = {"fisher_block_size": block, "num_grads": count, "global_sparsity": together}
    applied("OBS", model, mask_type="block4" if run == 4 else "unstructured", **fields)
    torch.testing.assert_close(flat(snapshot(model)), wanted, **CLOSE)


def test_removing_one_weight_reaches_the_least_loss_that_is_possible_without_it():
    model = Net()
    before, f = flat(snapshot(model)), torch.linalg.inv(obs_inverse(model, 8, 60))
    applied("OBS", model, final_sparsity=0.01, fisher_block_size=60, num_grads=8)
    after = flat(snapshot(model))
    slope = f @ (after - before)
    assert int((after == 0).sum()) == 1
    assert slope[after != 0].abs().max() < 1e-4 * slope.abs().max()


def test_recomputations_are_equal_rises_with_fresh_samples():
    model = Net()
    stepwise = copy.deepcopy(model)
    for target in (0.25, 0.5, 0.75):
        applied("OBS", stepwise, final_sparsity=target)
    assert_same(snapshot(applied("OBS", model, num_recomputations=3)), snapshot(stepwise))


def test_a_gradual_update_masks_its_samples():
    model, (conv, fc) = Net(), units(1)
    recipe = method("OBS", params=NAMES, inter_func="linear", final_sparsity=0.8)
    run = Training(recipe, model, still, grad_sampler=sampler(model)).until(4)
    wanted = surgery(flat(snapshot(model)), obs_inverse(model, 6, 4), [conv + fc], 0.4)
    torch.testing.assert_close(flat(snapshot(run.until(5).model)), wanted, **CLOSE)


@pytest.mark.parametrize("name", ["OBS", "MFAC"])
def test_what_is_pruned_stays_pruned_even_on_a_falling_ramp(name):
    model = MLP()
    recipe = method(name, init_sparsity=0.75, final_sparsity=0.5)
    run = Training(recipe, model, grad_sampler=sampler(model))
    assert_same(masks(run.until(1)), masks(run.until(10)))


@pytest.mark.parametrize(("block", "count"), [(None, 5), (32, 5), (8, 12)])
def test_mfac_lays_the_unpruned_weights_of_all_tensors_end_to_end(block, count):
    model = one_shot(pruning(params=NAMES, final_sparsity=0.25), Net())
    w = flat(snapshot(model))
    h = mfac_inverse(w, drawn(model, range(100, 100 + count)), block)
    applied("MFAC", model, fisher_block_size=block, num_grads=count)
    torch.testing.assert_close(flat(snapshot(model)), surgery(w, h, units(1), 0.75), **CLOSE)


def test_mfac_ranks_blocks_by_their_mean_score():
    model = Net()
    w = flat(snapshot(model))
    h = mfac_inverse(w, drawn(model, (100, 101)), 50)
    costs, gone = w**2 / h.diagonal(), torch.zeros(100, dtype=torch.bool)
    for some in units(4):
        gone[torch.cat(sorted(some, key=lambda q: costs[q].mean())[: len(some) * 3 // 4])] = True
    wanted = (w - h @ (w / h.diagonal() * gone)).masked_fill(gone, 0)
    applied("MFAC", model, mask_type="block4")
    torch.testing.assert_close(flat(snapshot(model)), wanted, **CLOSE)


@pytest.mark.parametrize("has_sampler", [True, False])
def test_buffered_mfac_uses_the_last_training_gradients(has_sampler):
    model = Net()
    w = flat(snapshot(model))
    wanted = surgery(w, mfac_inverse(w, drawn(model, (6, 7, 8)), 50), units(1), 0.75)
    fields = {"start_epoch": 2, "num_grads": 3, "use_gradient_buffering": has_sampler or None}
    options = {"grad_sampler": sampler(model)} if has_sampler else {}
    Training(method("MFAC", params=NAMES, **fields), model, still, **options).until(9)
    torch.testing.assert_close(flat(snapshot(model)), wanted, **CLOSE)


def test_the_buffer_is_given_back_after_the_last_update():
    ring = saved(Training(method("MFAC")).until(9))["gradients"]["rings"]["fc1.weight"]
    assert (ring.shape, ring.untyped_storage().nbytes()) == ((3, 32, 16), 4)


def test_too_few_training_gradients_are_an_error():
    with pytest.raises(UserError, match=r"gradients of 5 steps \(num_grads\), and has 3"):
        Training(method("MFAC", num_grads=5)).until(3)


def test_a_late_start_on_pruned_weights_needs_no_gradients():
    model = one_shot(pruning(params="__ALL_PRUNABLE__"), MLP())
    Training(method("MFAC", num_grads=5), model, epoch=3).until(14)
    assert sparsity(model.fc1.weight) == 0.75


def test_a_map_of_counts_goes_by_the_present_sparsity():
    model, losses = MLP(), []

    def loss(outputs, target):
        losses.append(run.optimizer.wrapped_steps)
        return nn.functional.cross_entropy(outputs, target)

    recipe = method("MFAC", inter_func="linear", final_sparsity=0.8, num_grads={0.2: 1, 0.5: 3})
    run = Training(recipe, model, grad_sampler=sampler(model, loss=loss))
    run.until(9)
    assert [losses.count(step) for step in (0, 2, 4, 6, 8)] == [0, 1, 1, 3, 3]


@pytest.mark.parametrize("name", ["OBS", "MFAC"])
def test_what_cannot_fit_is_refused_at_attach_with_both_sizes(name):
    model = nn.Linear(1000, 1000)
    recipe = method(name, params=["weight"], fisher_block_size=10**6, num_grads=10**7)
    with pytest.raises(RecipeError, match=r"needs about [\d,.]+ GB .* GB free: lower fisher_block"):
        Training(recipe, model, grad_sampler=sampler(model))
    ScheduledModifierManager.from_yaml(recipe).apply_structure(model)


def test_damping_that_float64_cannot_hold_is_named():
    fisher = InverseFisher(FisherBlocks(2, 2, 2), 1e-30, torch.device("cpu"))
    for _ in range(2):
        fisher.add(torch.ones(2))
    with pytest.raises(UserError, match="damp 1e-30 is too small"):
        fisher.diagonals([0])


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("OBS", {"mask_type": "2:4"}, "mask_type: must be 'unstructured' or 'block4'"),
        ("OBS", {"mask_type": "block4", "fisher_block_size": 6}, "fisher_block_size: .* of 4"),
        ("OBS", {"damp": 0}, "damp: must be greater than 0"),
        ("MFAC", {"num_grads": {}}, "num_grads: "),
        ("MFAC", {"available_gpus": ["cuda:0"]}, "available_gpus: "),
    ],
)
def test_a_bad_field_is_named(name, fields, message):
    with pytest.raises(RecipeError, match=message):
        ScheduledModifierManager.from_yaml(method(name, **fields))

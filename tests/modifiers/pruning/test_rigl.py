import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.pruning.distributions import densities
from tests.modifiers.pruning.common import (
    WEIGHTS,
    gradients,
    highest,
    masks,
    method,
    sampler,
    still,
)
from tests.toys import MLP, Training, entry, one_shot, snapshot, sparsity

SHAPES = {"conv": (16, 8, 3, 3), "fc": (64, 100)}


def rigl(optimizer=still, extra="", model=None, **changes):
    model = model or MLP()
    return Training(
        method("RigL", **changes) + extra, model, optimizer, grad_sampler=sampler(model)
    )


@pytest.mark.parametrize(
    ("strategy", "ratio"),
    [
        ("uniform", 1),
        ("erdos_renyi", (24 / 128) / (164 / 6400)),
        ("erdos_renyi_kernel", (30 / 1152) / (164 / 6400)),
    ],
)
def test_densities_are_in_the_ratio_of_the_strategy(strategy, ratio):
    found = densities(SHAPES, 0.1, strategy)
    assert found["conv"] / found["fc"] == pytest.approx(ratio)


@given(
    st.lists(st.lists(st.integers(1, 40), max_size=4), min_size=1, max_size=6),
    st.floats(0, 1),
    st.sampled_from(["uniform", "erdos_renyi", "erdos_renyi_kernel"]),
)
def test_densities_are_capped_and_add_up(shapes, overall, strategy):
    found = densities(dict(enumerate(shapes)), overall, strategy)
    sizes = [math.prod(shape) for shape in shapes]
    assert all(0 <= density <= 1 for density in found.values())
    assert sum(found[i] * n for i, n in enumerate(sizes)) == pytest.approx(overall * sum(sizes))


@pytest.mark.parametrize("step", [0, 2, 4, 6, 8])
def test_an_update_keeps_the_largest_weights_and_regrows_the_largest_gradients(step):
    run = rigl(lambda m: torch.optim.SGD(m.parameters(), lr=0.1), num_grads=3).until(step)
    run.optimizer.param_groups[0]["lr"] = 0.0
    before = snapshot(run.model)
    samples = [gradients(run.model, 100 + i) for i in range(3)]
    run.step()
    traded = 0.3 * (1 + math.cos(math.pi * step / 8)) / 2
    for name, share in zip(WEIGHTS, (48 / 84, 36 / 84), strict=True):
        held = 160 * share
        survivors = highest(before[name].abs(), round((1 - traded) * held))
        pull = sum(sample[name] for sample in samples).abs().masked_fill(survivors, math.inf)
        assert torch.equal(masks(run)[name], highest(pull, round(held)))
        assert torch.equal(run.model.get_parameter(name), before[name] * survivors)


def test_the_count_holds_at_every_step_and_regrown_weights_train():
    run = rigl(lambda m: torch.optim.AdamW(m.parameters()))
    for step in range(1, 12):
        assert sum(int(keep.sum()) for keep in masks(run.until(step)).values()) == 160
    assert sparsity(run.model.fc1.weight, run.model.fc2.weight) == 0.75


@pytest.mark.parametrize("reset", [True, False])
def test_momentum_buffer_reset_decides_whether_pruned_moments_are_zero(reset):
    run = rigl(lambda m: torch.optim.Adam(m.parameters()), momentum_buffer_reset=reset).until(4)
    state, pruned = run.optimizer.state[run.model.fc1.weight], ~masks(run)["fc1.weight"]
    assert [bool(state[key][pruned].any()) for key in ("exp_avg", "exp_avg_sq")] == [not reset] * 2


def test_nothing_regrows_under_a_constant_mask():
    model = MLP()
    model.fc1.weight.detach()[:16] = 0
    constant = entry("ConstantPruningModifier", params=["fc1.weight"], end_epoch=1.75)
    run = rigl(extra=constant, model=model).until(3)
    keep = masks(run, place=1)["fc1.weight"]
    assert (int(keep[:16].sum()), int(keep.sum())) == (0, 91)


def test_one_shot_prunes_to_the_densities_of_the_strategy():
    model = MLP()
    one_shot(method("RigL"), model, grad_sampler=sampler(model))
    assert [int(model.get_parameter(name).count_nonzero()) for name in WEIGHTS] == [91, 69]


def test_only_unstructured_masks_are_taken():
    with pytest.raises(RecipeError, match="mask_type: must be 'unstructured'"):
        ScheduledModifierManager.from_yaml(method("RigL", mask_type="block4"))

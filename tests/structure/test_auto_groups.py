"""What `param_groups: auto` masks."""

import copy

import pytest
import torch
from torch import nn

from recipemgr import RecipeError, ScheduledModifierManager, shrink
from tests.structure.nets import IMAGES, Residual, assert_same_outputs, auto, mlp, pruned, train

pytestmark = pytest.mark.filterwarnings("error")


def gone(tensor, axis=0):
    return [i for i, channel in enumerate(tensor.movedim(axis, 0)) if not channel.any()]


def counts(model):
    return [len(gone(layer[0].weight)) for layer in (model.stem, model.inner, model.outer)]


def test_a_group_loses_its_lowest_summed_norms_everywhere():
    model = Residual()
    norms = sum(layer[0].weight.flatten(1).norm(dim=1) for layer in (model.stem, model.outer))
    lowest = sorted(norms.argsort()[:2].tolist())
    pruned(model, sparsity=0.25)
    for conv, norm, _ in (model.stem, model.outer):
        assert [gone(t) for t in (conv.weight, conv.bias, norm.weight, norm.bias)] == [lowest] * 4
    assert gone(model.inner[0].weight, 1) == gone(model.fc.weight, 1) == lowest
    assert gone(model.fc.weight) == gone(model.fc.bias) == gone(model.stem[0].weight, 1) == []


def test_mask_type_channel_ranks_by_the_weights_that_read():
    model = Residual()
    lowest = model.outer[0].weight.transpose(0, 1).flatten(1).norm(dim=1).argsort()[:6]
    pruned(model, mask_type="channel")
    assert gone(model.inner[0].weight) == sorted(lowest.tolist())


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"params": ["inner.0.weight"]}, [0, 6, 0]),
        ({"params": ["re:outer"]}, [4, 0, 4]),
        ({"params": "__ALL__"}, [4, 6, 4]),
        ({"final_sparsity": 1.0}, [7, 11, 7]),
        (
            {"params": [], "final_sparsity": {0.25: ["re:stem"], 0.75: ["re:inner|outer"]}},
            [2, 9, 2],
        ),
    ],
)
def test_params_choose_whole_groups(fields, wanted):
    assert counts(pruned(Residual(), **fields)) == wanted


@pytest.mark.parametrize(
    ("name", "why"), [("fc.weight", "outputs of the network"), ("stem.1.weight", "they follow")]
)
def test_a_name_that_would_have_no_effect_is_refused(name, why):
    with pytest.raises(RecipeError, match=f"{name} cannot be removed: .*{why}"):
        pruned(Residual(), params=["inner.0.weight", name])


def test_a_slip_for_auto_is_named():
    with pytest.raises(RecipeError, match=r"param_groups: .*did you mean 'auto'"):
        auto(param_groups="automatic")


def test_a_flat_list_of_names_is_no_group():
    with pytest.raises(RecipeError, match="param_groups: must be auto, or lists of names"):
        auto(param_groups=["stem.0.weight", "outer.0.weight"])


def test_only_a_model_for_large_images_needs_no_example():
    assert counts(pruned(Residual(), None)) == [4, 6, 4]
    with pytest.raises(RecipeError, match="pass example_input="):
        pruned(mlp(), None)
    with pytest.raises(RecipeError, match="224 px image was tried; pass example_input="):
        pruned(nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(16, 2)), None)
    with pytest.warns(UserWarning, match="checked without its groups"):
        ScheduledModifierManager([auto()]).apply_structure(mlp(), epoch=5)


def test_attaching_changes_nothing():
    model = Residual()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    ScheduledModifierManager([auto()]).initialize(model, example_input=IMAGES)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(layer.training and not layer._forward_hooks for layer in model.modules())


def ramping(seed):
    torch.manual_seed(seed)
    model = Residual()
    ramp = auto(0.75, init_sparsity=0.0, inter_func="linear", end_epoch=3)
    manager = ScheduledModifierManager([ramp])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return model, manager, manager.modify(model, optimizer, 2, example_input=IMAGES)


def test_training_follows_the_ramp_and_then_shrinks():
    model, manager, optimizer = ramping(0)
    seen = []
    for epoch in range(4):
        train(model, optimizer, [epoch, epoch + 10])
        seen.append(set(gone(model.inner[0].weight)))
    assert [len(channels) for channels in seen] == [0, 3, 6, 9]
    assert seen[1] < seen[2] < seen[3]
    manager.finalize(model)
    small = shrink(model.eval(), IMAGES)
    assert small.inner[0].weight.shape == (3, 2, 3, 3)
    assert_same_outputs(model, small)


def test_a_run_that_stops_short_warns_in_weights():
    model, manager, optimizer = ramping(0)
    train(model, optimizer, range(3))
    # A quarter of each side stays: 54 + 54 + 54 + 8 weights, and 7 of each bias and scale.
    with pytest.warns(UserWarning, match=f"was to reach {1 - (170 + 21) / 2060:.1%}"):
        manager.finalize(model)


def test_a_run_resumes_bit_for_bit():
    unbroken, broken, resumed = ramping(0), ramping(0), ramping(1)
    train(unbroken[0], unbroken[2], range(8))
    train(broken[0], broken[2], range(3))
    for fresh, saved in zip(resumed, broken, strict=True):
        fresh.load_state_dict(saved.state_dict())
    train(resumed[0], resumed[2], range(3, 8))
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)


def test_a_ramp_can_start_from_the_channels_already_pruned():
    model = pruned(Residual(), sparsity=0.25)
    ramp = auto(0.75, init_sparsity="__FROM_PARAM__", inter_func="linear")
    ScheduledModifierManager([ramp]).apply(model, epoch=0.5, example_input=IMAGES)
    assert counts(model) == [4, 6, 4]

import copy
import io
import itertools
import sys

import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager, shrink
from recipemgr.errors import UserError
from recipemgr.modifiers import GMPruningModifier
from tests.structure.nets import (
    IMAGES,
    Residual,
    Wired,
    as_if_trained,
    assert_same_outputs,
    auto,
    mlp,
    pruned,
    size,
    train,
)

pytestmark = pytest.mark.filterwarnings("error")


def test_the_model_is_left_as_it_was_and_the_copy_is_like_it():
    model = pruned(Residual()).train()
    model.stem.eval().requires_grad_(False)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = shrink(model, IMAGES)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert type(small) is Residual and small.state_dict().keys() == before.keys()
    for old, new in zip(model.modules(), small.modules(), strict=True):
        assert new.training == old.training and not new._forward_pre_hooks
    for old, new in zip(model.parameters(), small.parameters(), strict=True):
        assert new.requires_grad == old.requires_grad and new.data_ptr() != old.data_ptr()


def test_the_copy_trains_pickles_and_shrinks_again():
    small = shrink(pruned(Residual()), IMAGES)
    before = small.inner[0].weight.clone()
    train(small, torch.optim.SGD(small.parameters(), lr=0.1), range(2))
    assert not torch.equal(small.inner[0].weight, before)
    file = io.BytesIO()
    torch.save(small, file)
    assert b"recipemgr" not in file.getvalue()
    assert shrink(pruned(small), IMAGES).inner[0].weight.shape == (3, 2, 3, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_and_memory_format_are_kept(dtype):
    model = pruned(Residual().to(dtype, memory_format=torch.channels_last), IMAGES.to(dtype))
    weight = shrink(model, IMAGES.to(dtype)).inner[0].weight
    assert (weight.shape, weight.dtype) == ((6, 4, 3, 3), dtype)
    assert weight.is_contiguous(memory_format=torch.channels_last)


def test_it_works_through_wrappers_and_in_inference_mode():
    model = nn.DataParallel(pruned(Residual()))
    with torch.inference_mode():
        small = shrink(model, IMAGES.clone())
    assert small.fc.in_features == 4
    train(small, torch.optim.SGD(small.parameters(), lr=0.1), range(1))


def test_the_copy_of_a_model_in_training_is_free_of_its_masks():
    model = Residual()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ScheduledModifierManager([auto()]).modify(model, optimizer, 2, example_input=IMAGES)
    train(model, optimizer, range(1))
    small = shrink(model, IMAGES)
    train(small, torch.optim.SGD(small.parameters(), lr=0.1), range(1))
    train(model, optimizer, range(1))
    assert (small.fc.in_features, model.fc.in_features) == (4, 8)


def test_groups_written_by_hand_shrink_if_they_are_whole():
    model = as_if_trained(Residual())
    group = [name for name, _ in model.inner.named_parameters("inner")]
    pruned(model, params=group[:1], param_groups=[group])
    small = shrink(model, IMAGES)
    assert small.inner[0].out_channels == 6
    assert_same_outputs(model, small)


def test_zero_filters_stay_if_a_batch_norm_still_feeds_them():
    model = pruned(Residual(), params=["stem.0.weight"])
    pruned(model, params=["inner.0.weight"], param_groups=None)
    nn.init.constant_(model.inner[1].bias, 2.0)
    with pytest.warns(UserWarning, match=r"zero filters stay in .*inner\.0.*param_groups: auto"):
        small = shrink(model, IMAGES)
    assert (small.stem[0].out_channels, small.inner[0].out_channels) == (4, 12)
    assert_same_outputs(model, small)


def test_a_unit_that_only_the_example_silences_stays():
    model = pruned(mlp())
    kept = int(model[2].bias.abs().argmax())
    model[2].bias.data[kept] = -100.0
    assert shrink(model, IMAGES)[2].out_features == 6


def test_unstructured_zeros_give_a_plain_copy_and_a_warning():
    model = Residual().eval()
    fields = auto().written()
    del fields["param_groups"]
    ScheduledModifierManager([GMPruningModifier(params="__ALL_PRUNABLE__", **fields)]).apply(model)
    with pytest.warns(UserWarning, match="no channel can go"):
        assert size(shrink(model, IMAGES)) == size(model)


def test_bad_arguments_are_named():
    with pytest.raises(UserError, match="does not run on example_input"):
        shrink(pruned(Residual()), torch.randn(2, 5))
    with pytest.raises(UserError, match=r"expected a torch\.nn\.Module, not a .*Dict"):
        shrink(Residual().state_dict(), IMAGES)


def test_a_model_that_samples_shrinks_to_the_same_draws():
    model = pruned(Wired(lambda m, x: m.net(x) + torch.randn(4), net=Residual()))
    outputs = []
    for net in (model, shrink(model, IMAGES)):
        torch.manual_seed(1)
        outputs.append(net(IMAGES))
    assert net.net.fc.in_features == 4
    torch.testing.assert_close(*outputs)


def test_outputs_that_cannot_be_checked_are_refused():
    calls = itertools.count()
    restless = Wired(lambda m, x: m.net(x) + next(calls), net=pruned(Residual()))
    with pytest.raises(UserError, match="the same on every call"):
        shrink(restless, IMAGES)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_pruning", None)
    for use in (shrink, pruned):
        with pytest.raises(ImportError, match=r'pip install "\.\[shrink\]"'):
            use(Residual(), IMAGES)

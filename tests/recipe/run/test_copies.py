"""A copy that is averaged in the user's own loop."""

import peft
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from recipemgr import ScheduledModifierManager, UserError
from tests.recipe.run.pairing import LAST, RECIPE, assert_on_target, network
from tests.toys import MLP, STEPS, assert_same, batch, predict, pruning, sgd, sparsity


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("older", [False, True], ids=["made after modify", "made before"])
def test_an_average_ends_with_the_zeros_and_the_models_own_ranges(older, use_buffers):
    def averaged():
        return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)

    model, manager = network(), ScheduledModifierManager.from_yaml(RECIPE)
    average = averaged()
    optimizer = manager.modify(model, sgd(model), STEPS)
    if older:
        manager.apply_masks(average)
    else:
        average = averaged()
    for step in range(LAST):
        x, y = batch(model, step)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        average.update_parameters(model)
    manager.finalize()
    manager.apply_masks(average)

    assert_on_target(average.module)
    assert not torch.equal(average.module.conv.weight, model.conv.weight)
    own = {key: value for key, value in model.state_dict().items() if "quantizer" not in key}
    average.module.load_state_dict(average.module.state_dict() | own)
    assert_same(predict(average.module), predict(model))


def test_a_model_whose_adapters_were_merged_gets_the_zeros_back():
    config = peft.LoraConfig(target_modules=["fc1"], r=2, init_lora_weights=False)
    model = peft.get_peft_model(MLP(), config)
    manager = ScheduledModifierManager.from_yaml(pruning(params=["fc1.weight"]))
    manager.apply(model)
    merged = model.base_model.merge_and_unload()  # peft's own
    assert merged.fc1.weight.all()
    manager.apply_masks(merged)
    assert sparsity(merged.fc1.weight) == 0.75


def test_another_architecture_is_refused():
    model, manager = network(), ScheduledModifierManager.from_yaml(RECIPE)
    manager.modify(model, sgd(model), STEPS).step()
    with pytest.raises(UserError, match=r"no conv\.weight of shape"):
        manager.apply_masks(MLP())

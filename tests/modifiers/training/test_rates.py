"""Learning rates and weight decays reach the groups that are added during a run."""

import pytest
import torch

from tests.toys import STEPS, Training, entry

SET = entry("SetLearningRateModifier", learning_rate=0.01)
FIRST_ONLY = entry("SetLearningRateModifier", start_epoch=0.1, learning_rate=0.2, param_groups=[0])
HALVING = entry(
    "LearningRateModifier",
    start_epoch=0,
    init_lr=0.01,
    lr_class="StepLR",
    lr_kwargs={"step_size": 1, "gamma": 0.5},
)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("added_at", [2, STEPS + 1])
@pytest.mark.parametrize(
    ("recipe", "key", "wanted"),
    [
        (SET, "lr", [0.01, 0.01]),
        (HALVING, "lr", [0.005, 0.005]),
        (FIRST_ONLY, "lr", [0.2, 1.0]),
        (SET + FIRST_ONLY, "lr", [0.2, 0.01]),
        (HALVING + FIRST_ONLY, "lr", [0.1, 0.005]),
        (entry("SetWeightDecayModifier", weight_decay=0.3), "weight_decay", [0.3, 0.3]),
    ],
)
def test_a_late_group_takes_what_was_set_for_all_groups(recipe, key, wanted, added_at, resumed):
    run = Training(recipe).until(added_at)
    if resumed:
        run = Training(recipe).load(run.save())
    run.optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)], key: 1.0})
    assert [group[key] for group in run.until(STEPS + 2).optimizer.param_groups] == wanted

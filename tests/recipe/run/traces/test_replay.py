"""Rates, decay, zeros and masks at every step, against the traces in cases/.

A trace's `origin` says whether it was recorded from SparseML 1.8.0, or computed because
SparseML gets it wrong. Each trainable weight has a fixed gradient, a hundredth of its value
in weights.json, so a pruned one grows back unless it is kept masked.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager

HERE = Path(__file__).parent
WEIGHTS = json.loads((HERE / "weights.json").read_text())
SETTINGS = ("lr", "weight_decay")


def traced_model():
    model = nn.ModuleDict(
        {
            "conv1": nn.Conv2d(4, 8, 3, bias=False),
            "bn1": nn.BatchNorm2d(8),
            "conv2": nn.Conv2d(8, 16, 3),
            "fc1": nn.Linear(16, 32),
            "fc2": nn.Linear(32, 12),
        }
    )
    for name, param in model.named_parameters():
        param.detach().view(-1).copy_(torch.tensor(WEIGHTS[name]))
    return model


class WitnessSGD(torch.optim.SGD):
    """Keeps the settings that its last step really used."""

    used = None

    def step(self, closure=None):
        self.used = {key: [group[key] for group in self.param_groups] for key in SETTINGS}
        return super().step(closure)


def replay(case):
    model = traced_model()
    params = dict(model.named_parameters())
    gradients = {name: param.detach() * 0.01 for name, param in params.items()}
    for name, places in case.get("zero_first", {}).items():
        params[name].detach().view(-1)[places] = 0
    groups = [g | {"params": [params[n] for n in g["params"]]} for g in case["optimizer"]["groups"]]
    manager = ScheduledModifierManager.from_yaml(
        case["recipe"], recipe_variables=case["recipe_variables"]
    )
    optimizer = manager.modify(
        model, WitnessSGD(groups), case["steps_per_epoch"], epoch=case["start_epoch"]
    )

    seen = {"zeros": defaultdict(list), "requires_grad": defaultdict(list)}
    for step in range(case["steps"]):
        for name, param in params.items():
            param.grad = gradients[name].clone() if param.requires_grad else None
        optimizer.used = dict.fromkeys(SETTINGS)
        (optimizer.emulated_step if step in case["emulated"] else optimizer.step)()
        for key, values in optimizer.used.items():
            seen.setdefault(key, []).append(values and pytest.approx(values, rel=1e-6, abs=1e-12))
        for name, param in params.items():
            seen["zeros"][name].append(int((param == 0).sum()))
            seen["requires_grad"][name].append(param.requires_grad)
    return seen | {
        "min_epochs": manager.min_epochs,
        "max_epochs": manager.max_epochs,
        "final_mask": {n: np.packbits(p != 0).tobytes().hex() for n, p in params.items()},
    }


@pytest.mark.parametrize("path", sorted(HERE.glob("cases/*.json")), ids=lambda path: path.stem)
def test_a_run_follows_its_trace(path):
    case = json.loads(path.read_text())
    seen = replay(case)
    for key, expected in case["expect"].items():
        found = {n: seen[key][n] for n in expected} if isinstance(expected, dict) else seen[key]
        assert found == expected, key

import logging

import torch
from torch import nn

from recipemgr import ScheduledModifierManager
from recipemgr.modifiers import GMPruningModifier, SparsificationLoggingModifier


def logged(caplog, steps, **fields):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 12))
    ramp = {"init_sparsity": 0, "final_sparsity": 0.75, "inter_func": "linear"}
    pruner = GMPruningModifier(
        params="0.weight", start_epoch=0, end_epoch=3, update_frequency=1, **ramp
    )
    manager = ScheduledModifierManager([pruner, SparsificationLoggingModifier(**fields)])
    optimizer = manager.modify(model, torch.optim.SGD(model.parameters()), steps_per_epoch=2)
    with caplog.at_level(logging.INFO, "recipemgr"):
        for _ in range(steps):
            optimizer.step()
        manager.finalize()
    return [(r.epoch, r.parameter, r.sparsity) for r in caplog.records]


def test_each_update_logs_what_that_step_pruned(caplog):
    assert logged(caplog, 8, start_epoch=1, end_epoch=2) == [
        *[(1, "0.weight", 0.25), (1, "1.weight", 0), (1, "total", 0.0625)],
        *[(2, "0.weight", 0.5), (2, "1.weight", 0), (2, "total", 0.125)],
    ]
    assert caplog.messages[0] == "epoch 1: 0.weight sparsity 0.2500"


def test_a_run_that_ends_at_an_update_logs_its_result(caplog):
    records = logged(caplog, 6, start_epoch=0, update_frequency=1.5)
    assert [(e, s) for e, name, s in records if name == "0.weight"] == [
        (0, 0),
        (1.5, 0.25),
        (3, 0.75),
    ]

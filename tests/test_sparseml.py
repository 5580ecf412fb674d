"""The helpers that scripts written for SparseML import."""

import logging
import sys

import onnx
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from recipemgr import (
    ScheduledModifierManager,
    ScheduledOptimizer,
    UserError,
    load_checkpoint,
)
from recipemgr.sparseml import (
    ModuleExporter,
    PythonLogger,
    SparsificationGroupLogger,
    TensorBoardLogger,
    get_prunable_layers,
    tensor_sparsity,
)

RECIPE = """
- !SetLearningRateModifier {learning_rate: 0.5, start_epoch: 1}
- !GMPruningModifier {params: [0.weight], init_sparsity: 0.25, final_sparsity: 0.75,
    start_epoch: 0, end_epoch: 2, update_frequency: 1, inter_func: linear}
"""


def parts():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 12))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    return model, optimizer, ScheduledModifierManager.from_yaml(RECIPE)


def run(loggers, steps_per_epoch=1, through="modify"):
    model, optimizer, manager = parts()
    if through == "ScheduledOptimizer":
        ScheduledOptimizer(optimizer, model, manager, steps_per_epoch, loggers=loggers)
    elif through == "modify":
        manager.modify(model, optimizer, steps_per_epoch, loggers=loggers)
    elif through == "initialize":
        manager.initialize(model, loggers=loggers)
        manager.modify(model, optimizer, steps_per_epoch)
    else:
        manager.modify(model, optimizer, steps_per_epoch)
        manager.initialize_loggers(loggers)
    for _ in range(2 * steps_per_epoch):
        optimizer.step()
    manager.finalize(model)
    return model, optimizer, manager


def recording(**options):
    seen = {}

    def record(tag, value, values, step, wall_time):
        seen.setdefault(tag, []).append((step, value))

    return seen, SparsificationGroupLogger(record, **options)


@pytest.mark.parametrize(
    "through", ["ScheduledOptimizer", "modify", "initialize", "initialize_loggers"]
)
def test_loggers_get_the_schedule_however_they_are_given(through):
    seen, logger = recording()
    run([logger], through=through)
    assert seen == {
        "epoch": [(0, 0), (1, 1), (2, 2)],
        "learning_rate/0": [(0, 0.125), (1, 0.5), (2, 0.5)],
        "sparsity/0.weight": [(0, 0.25), (1, 0.5), (2, 0.75)],
        "sparsity/total": [(0, 0.0625), (1, 0.125), (2, 0.1875)],
    }


def test_a_long_epoch_is_reported_ten_times():
    seen, logger = recording()
    run(logger, steps_per_epoch=50)
    assert [step for step, _ in seen["epoch"]] == list(range(0, 101, 5))


def test_one_shot_reports_its_result_and_finalizing_forgets_the_loggers():
    (seen, logger), (model, _, manager) = recording(), parts()
    manager.apply(model, loggers=[logger])
    manager.apply(model)
    assert [value for _, value in seen["sparsity/0.weight"]] == [0.75]


def test_a_disabled_logger_writes_nothing(tmp_path):
    seen, logger = recording(enabled=False)
    run([logger, TensorBoardLogger(tmp_path / "board", enabled=False)])
    assert not seen and not list(tmp_path.iterdir())


def test_what_cannot_log_is_named(monkeypatch):
    with pytest.warns(UserWarning, match="a Logger has no log_scalar"):
        run([logging.getLogger("plain")])
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.warns(UserWarning, match="wandb is not installed"):
        SparsificationGroupLogger(wandb_=True)


def test_a_function_gets_its_fields_by_name_or_else_in_order(capsys):
    seen = []
    functions = [
        lambda step, tag: seen.append((tag, step)),
        lambda **fields: seen.append((fields["tag"], fields["step"])),
        lambda name, number, numbers, step, time: seen.append((name, step)),
        lambda *fields: seen.append((fields[0], fields[3])),
    ]
    for function in (*functions, print):
        SparsificationGroupLogger(function).log_scalar("loss", 0.5, 7)
    assert seen == [("loss", 7)] * len(functions)
    assert capsys.readouterr().out.startswith("loss 0.5 None 7")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PythonLogger("name"), "must be a logging.Logger"),
        (lambda: PythonLogger(log_level="loud"), "such as logging.INFO"),
        (lambda: TensorBoardLogger(object()), "must be a folder"),
        (lambda: TensorBoardLogger(writer="runs"), "must be a SummaryWriter"),
        (lambda: SparsificationGroupLogger(True), "must be a function"),
        (lambda: SparsificationGroupLogger(lambda: None), "cannot be called with tag"),
    ],
)
def test_a_logger_that_could_not_write_is_refused_before_training(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_the_python_logger_needs_no_configuration_and_repeats_nothing(caplog):
    run([PythonLogger()])
    rates = [line for line in caplog.messages if "learning_rate" in line]
    assert rates == ["step 0: learning_rate/0 0.125", "step 1: learning_rate/0 0.5"]


@pytest.mark.parametrize(
    "make",
    [
        TensorBoardLogger,
        lambda folder: TensorBoardLogger(writer=SummaryWriter(folder)),
        lambda folder: SparsificationGroupLogger(tensorboard=SummaryWriter(folder)),
        lambda folder: SparsificationGroupLogger(tensorboard=str(folder)),
    ],
)
def test_tensorboard_can_read_the_run_once_it_is_finalized(make, tmp_path):
    run([make(tmp_path)])
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("sparsity/0.weight")
    assert [(event.step, event.value) for event in events] == [(0, 0.25), (1, 0.5), (2, 0.75)]


def test_prunable_layers_have_the_models_own_names():
    model = nn.DataParallel(nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Linear(2, 2)))
    assert get_prunable_layers(model) == [
        ("module.0", model.module[0]),
        ("module.2", model.module[2]),
    ]


def test_sparsity_keeps_the_axes_asked_for_in_their_order():
    tensor = torch.randn(2, 3, 4).relu()
    zeros = (tensor == 0).float()
    torch.testing.assert_close(tensor_sparsity(tensor), zeros.mean())
    torch.testing.assert_close(tensor_sparsity(tensor, -2), zeros.mean((0, 2)))
    torch.testing.assert_close(tensor_sparsity(tensor, (2, 0)), zeros.mean(1).T)
    torch.testing.assert_close(tensor_sparsity(tensor, [0, 1, 2]), zeros)
    with pytest.raises(UserError, match=r"dim=3 does not fit a tensor of shape \[2, 3, 4\]"):
        tensor_sparsity(tensor, 3)


@pytest.mark.parametrize("as_text", [False, True])
def test_the_exporters_checkpoint_loads_both_ways(as_text, tmp_path):
    model, optimizer, manager = run(None)
    exporter = ModuleExporter(model, tmp_path)
    path = exporter.export_pytorch(optimizer, RECIPE if as_text else manager, 2)
    saved, fresh = torch.load(tmp_path / "training/model.pth"), parts()[0]
    assert (saved["epoch"], saved["recipe"]) == (2, str(manager))
    assert saved["optimizer"] == optimizer.state_dict()
    load_checkpoint(path, fresh)
    torch.testing.assert_close(fresh.state_dict(), saved["state_dict"])
    assert tensor_sparsity(fresh[0].weight) == 0.75


def test_the_exporter_takes_an_old_scripts_arguments(tmp_path):
    exporter = ModuleExporter(run(None)[0], tmp_path / "new")
    with pytest.warns(UserWarning) as said:
        exporter.export_onnx(
            torch.randn(1, 4), "a.onnx", 11, output_names=["y"], verbose=False, training=True
        )
    assert [str(w.message) for w in said if w.category is UserWarning] == [
        "opset 11 is too old to write, so the file has opset 13",
        "export_onnx has no training=, so it is left out",
    ]
    graph = onnx.load(tmp_path / "new/a.onnx").graph
    assert (graph.input[0].name, graph.output[0].name) == ("input", "y")


def test_what_is_not_offered_says_what_replaces_it():
    with pytest.raises(ImportError, match="build_model"):
        from recipemgr.sparseml import ModelRegistry  # noqa: F401
    model, optimizer, manager = parts()
    for method in (manager.update, manager.optimizer_pre_step, manager.optimizer_post_step):
        with pytest.raises(UserError, match=r"call manager\.modify"):
            method(model, optimizer, 0.0, 10)


def test_initialized_holds_from_attaching_to_finalizing():
    model, _, manager = parts()
    assert not manager.initialized
    manager.initialize(model)
    assert manager.initialized
    manager.apply(model)
    assert not manager.initialized

import pytest
import torch

from recipemgr import (
    ScheduledModifierManager,
    load_checkpoint,
    load_compact,
    save_checkpoint,
    save_compact,
    shrink,
    sparsity_report,
)
from recipemgr.tasks.images import launch
from tests.tasks.images.runs import short
from tests.toys import ConvNet, batch, entry, one_shot, predict, pruning


def test_the_readmes_recipe_trains(device, monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "_choose_device", lambda name: device)  # it knows only real ones
    recipe = ScheduledModifierManager.from_yaml("prune-quantize").rescaled(4)
    result = short(recipe=recipe, batch_size=48, model_ema=True, output_dir=tmp_path, workers=0)
    report = sparsity_report(result.model)
    assert report.quantized
    assert report.sparsity == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("compact", [False, True], ids=["checkpoint", "compact"])
def test_a_file_goes_from_a_device_to_the_cpu_and_back(device, compact, tmp_path):
    model, file = ConvNet().to(device), tmp_path / "model"
    manager = ScheduledModifierManager.from_yaml(pruning(params=[]) + entry("QuantizationModifier"))
    manager.apply(model, calibration_dataloader=[batch(model, 0)])
    wanted = predict(model)
    for fresh in (ConvNet(), ConvNet().to(device)):
        if compact:
            save_compact(model, file)
            load_compact(fresh, file)
        else:
            save_checkpoint(file, model, manager)
            load_checkpoint(file, fresh)
        model = fresh
    torch.testing.assert_close(predict(model), wanted)


def test_channels_are_pruned_and_removed(device):
    pytest.importorskip("torch_pruning")
    model = ConvNet().to(device)
    one_shot(pruning("StructuredPruningModifier", params=[], param_groups="auto"), model)
    small = shrink(model, batch(model, 0)[0])
    assert small.conv.out_channels == 2
    torch.testing.assert_close(predict(small), predict(model))

"""A shrunk model is quantized, saved, loaded into a freshly built one, and exported."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import recipemgr
from recipemgr import ScheduledModifierManager, shrink
from recipemgr.adapters import torchvision as vision
from recipemgr.errors import UserError
from recipemgr.export.runtime import Session
from recipemgr.modifiers import LayerPruningModifier, QuantizationModifier
from recipemgr.quantization import is_quantized
from recipemgr.structure.shapes import restore_layout, shrunk_layout
from tests.structure.nets import IMAGES, Residual, assert_same_outputs, auto, pruned, size, train


def shrunk(model=None, **fields):
    return shrink(pruned(model or Residual(), **fields), IMAGES)


def quantized(model, **fields):
    manager = ScheduledModifierManager([QuantizationModifier(**fields)])
    manager.apply(model, calibration_dataloader=[IMAGES])
    return model


def trained_then_shrunk():
    model = Residual()
    manager = ScheduledModifierManager([auto(), QuantizationModifier(start_epoch=1)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(model, manager.modify(model, optimizer, 2, example_input=IMAGES), range(6))
    manager.finalize(model)
    small = shrink(model.eval(), IMAGES)
    assert_same_outputs(model, small)
    return small


MODELS = {
    "float": shrunk,
    "shrunk twice": lambda: shrunk(shrunk()),
    "quantized after": lambda: quantized(shrunk()),
    "quantized before": trained_then_shrunk,
}
FORMATS = {
    "checkpoint": (
        lambda model, path: recipemgr.save_checkpoint(path, model, None),
        lambda model, path: recipemgr.load_checkpoint(path, model),
    ),
    "compact": (
        lambda model, path: recipemgr.save_compact(model, path),
        lambda model, path: recipemgr.load_compact(model, path),
    ),
}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", MODELS)
def test_it_loads_into_a_fresh_model_which_saves_in_turn(name, kind, tmp_path):
    (save, load), small = FORMATS[kind], MODELS[name]()
    model = small
    for _ in range(2):
        save(model, tmp_path / "model")
        load(model := Residual().eval(), tmp_path / "model")
    assert size(model) == size(small) < size(Residual()) / 3
    assert is_quantized(model) == ("quantized" in name)
    assert_same_outputs(small, model)


@pytest.mark.parametrize("name", ["float", "quantized before"])
def test_it_runs_in_onnx_runtime(name, tmp_path):
    small = MODELS[name]()
    recipemgr.export_onnx(small, IMAGES, tmp_path / "model.onnx")
    got, wanted = Session(tmp_path / "model.onnx")(IMAGES), small(IMAGES).detach()
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-5 if name == "float" else 0.02)


@pytest.mark.parametrize(
    "scheme",
    [
        {"input_activations": {"strategy": "channel"}},
        {"weights": {"strategy": "group", "group_size": 4}},
    ],
)
def test_ranges_kept_by_channel_and_scales_by_group_are_refused(scheme):
    with pytest.raises(UserError, match="shrink first, then quantize"):
        shrink(quantized(pruned(Residual()), scheme=scheme), IMAGES)


def reloaded(model, fresh):
    restore_layout(fresh, json.loads(json.dumps(shrunk_layout(model))))
    fresh.load_state_dict(model.state_dict())
    return fresh.eval()


def test_a_new_head_on_a_shrunk_model_loads_too():
    small, fresh = shrunk(), Residual()
    small.fc, fresh.fc = nn.Linear(4, 7), nn.Linear(8, 7)
    assert_same_outputs(small, reloaded(small, fresh))


def test_groups_that_shrank_to_one_channel_and_then_went_load_too():
    def build():
        grouped = nn.Conv2d(8, 8, 3, groups=4)
        return nn.Sequential(nn.Conv2d(3, 8, 1), grouped, nn.Conv2d(8, 2, 1))

    small = build()
    for groups in (4, 2):
        small = shrunk(small)
        assert small[1].groups == small[1].in_channels == groups
        assert_same_outputs(small, reloaded(small, build()))


def test_a_removed_layer_is_removed_from_the_fresh_model():
    small = shrunk()
    ScheduledModifierManager([LayerPruningModifier(layers=["stem.1"])]).apply(small)
    assert_same_outputs(small, reloaded(small, Residual()))


def test_the_first_version_of_the_layout_opens():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    resized = {"0": {"in": 4, "out": 3}, "2": {"in": 3}}
    restore_layout(model, layout := {"version": 1, "resized": resized, "removed": ["1"]})
    assert [list(p.shape) for p in model.parameters()] == [[3, 4], [3], [2, 3], [2]]
    assert shrunk_layout(model) == layout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resized": {"inner.0": {"out": 6}, "head": {"in": 4}}}, "no layer 'head'"),
        ({"resized": {"inner.0": {"out": 6}, "fc": {"in": 64}}}, "its fc.* cannot narrow"),
        ({"resized": {"stem": {"out": 4}}}, "(?s)its stem.* cannot narrow"),
        ({"resized": [1]}, "damaged"),
        ({"version": 3}, "version 3.*upgrade"),
    ],
)
def test_a_layout_that_does_not_fit_changes_nothing(change, message):
    model = Residual()
    with pytest.raises(UserError, match=message):
        restore_layout(model, shrunk_layout(shrunk()) | change)
    assert size(model) == size(Residual()) and shrunk_layout(model) is None


@pytest.mark.slow
def test_the_bundled_recipe_trains_a_model_that_export_shrinks(tmp_path):
    flags = {"dataset": "digits", "arch_key": "small_cnn", "output_dir": tmp_path, "quiet": True}
    result = vision.train(recipe="shrink", recipe_args={"num_epochs": 4}, **flags)
    checkpoint = tmp_path / "checkpoint.pth"
    command = ["export", "--checkpoint-path", checkpoint, "--shrink", "--save-dir", tmp_path]
    subprocess.run([sys.executable, "-m", "recipemgr", *command], check=True)
    exported = tmp_path / "model.onnx"
    assert exported.stat().st_size < 4 * size(result.model) * 0.4
    score = vision.evaluate(Session(exported), vision.load_classifier(checkpoint).loader())
    assert score.top1 == pytest.approx(result.top1)
    assert result.top1 > 90

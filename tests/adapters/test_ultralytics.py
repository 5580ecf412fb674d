"""Recipes in Ultralytics' trainer, on a tiny detector built from a config, offline."""

import csv
import os
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
import yaml
from PIL import Image

from benchmarks.shapes import QUIET, offline_yolo, write_dataset
from recipemgr import UserError, sparsity_report
from recipemgr.adapters.ultralytics import RecipeCallback, export_yolo
from recipemgr.engine import Engine
from recipemgr.sparseml import get_prunable_layers, tensor_sparsity
from tests.toys import entry

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIZE, BATCHES, EPOCHS = 64, 4, 4
CONFIG = {
    "nc": 3,
    "backbone": [
        [-1, 1, "Conv", [8, 5, 4]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "C2f", [16, True]],
    ],
    "head": [[[2], 1, "Detect", ["nc"]]],
}
RAMP = {"start_epoch": 0, "end_epoch": 2, "update_frequency": 0.5}
PRUNE = entry(
    "GMPruningModifier",
    params="__ALL_PRUNABLE__",
    init_sparsity=0.25,
    final_sparsity=0.75,
    inter_func="linear",
    **RAMP,
)
RATE = entry("SetLearningRateModifier", learning_rate=0.003, start_epoch=1)
RECIPE = PRUNE + RATE + entry("QuantizationModifier", start_epoch=2)
IMAGES = torch.rand(1, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yolo")
    write_dataset(folder, SIZE, train=2 * BATCHES, val=2)
    (folder / "tiny.yaml").write_text(yaml.safe_dump(CONFIG))
    return folder


@pytest.fixture(scope="module")
def yolo(folder):
    """``YOLO``. What Ultralytics changes in the process is put back for the other tests."""
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(torch, "save", torch.save),
        mock.patch.object(Image, "open", Image.open),
        np.printoptions(),
        torch.backends.nnpack.flags(enabled=True),
    ):
        yield offline_yolo(folder)
    torch.set_printoptions(profile="default")
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def train(yolo, folder):
    def trained(callback, start="tiny.yaml", handlers=(), **flags):
        model = yolo(folder / start)
        callback.attach(model)
        for event, handler in dict(handlers).items():
            model.add_callback(event, handler)
        # The warm-up takes the accumulation from 1 batch to 3, which does not divide an epoch.
        flags = {"epochs": EPOCHS, "batch": 2, "nbs": 6, "warmup_epochs": 2, **QUIET, **flags}
        model.train(data=folder / "shapes.yaml", imgsz=SIZE, project=folder, device="cpu", **flags)
        return model

    return trained


@pytest.fixture(scope="module")
def unbroken(train, folder):
    callback, steps = RecipeCallback(RECIPE), []

    def watch_steps(trainer):
        def record(optimizer, *_):
            rates = {group["lr"] for group in optimizer.param_groups}
            steps.append((trainer.epoch, trainer.accumulate, rates))

        trainer.optimizer.register_step_post_hook(record)

    def keep_checkpoint(trainer):
        shutil.copy(trainer.last, folder / f"after-{trainer.epoch + 1}.pt")

    handlers = {"on_train_start": watch_steps, "on_model_save": keep_checkpoint}
    return train(callback, handlers=handlers), callback, steps


def assert_compressed(network):
    for name, layer in get_prunable_layers(network):
        assert tensor_sparsity(layer.weight) == pytest.approx(0.75, abs=0.005), name
    assert sparsity_report(network).layers[1].quantized
    assert network.model[-1].dfl.conv.weight.flatten().tolist() == list(range(16))


def test_the_average_and_both_saved_files_are_compressed(unbroken, yolo):
    trainer = unbroken[0].trainer
    assert_compressed(trainer.ema.ema)
    for path in (trainer.best, trainer.last):
        assert_compressed(network := yolo(path).model)
        assert not hasattr(network, "recipe_state")


def test_the_saved_files_hold_no_absolute_path_and_still_find_their_data(
    train, yolo, folder, monkeypatch
):
    monkeypatch.chdir(folder)
    model = train(RecipeCallback(RATE, export=False), epochs=1)
    for path in (model.trainer.best, model.trainer.last):
        assert folder.name.encode() not in path.read_bytes()
    assert yolo(model.trainer.best).val(plots=False, workers=0).nt_per_class.sum() > 0


def test_data_from_afar_is_only_named_and_a_class_is_no_path(train, yolo, folder, monkeypatch):
    def rename(trainer):
        trainer.model.names = {0: "/", 1: "/m/01", 2: "c"}

    monkeypatch.chdir(sys.base_prefix)
    model = train(RecipeCallback(RATE, export=False), handlers={"on_train_start": rename}, epochs=1)
    assert folder.name.encode() not in model.trainer.last.read_bytes()
    assert list(model.names.values()) == ["/", "/m/01", "c"]
    assert model.val(plots=False, workers=0, project=folder).nt_per_class.sum() > 0


def test_the_recipe_keeps_time_while_the_accumulation_changes(unbroken):
    model, callback, steps = unbroken
    assert {accumulation for _, accumulation, _ in steps} == {1, 2, 3}
    assert callback.manager.epoch == EPOCHS and not callback.manager.initialized
    with model.trainer.csv.open() as file:
        logged = [float(row["sparsity"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx([0.375, 0.625, 0.75, 0.75], abs=0.001)


def test_the_recipes_rate_wins_over_the_warm_up_once_it_is_set(unbroken):
    for epoch, _, rates in unbroken[2]:
        assert (rates == {0.003}) == (epoch >= 1)


def test_predicting_does_not_fuse_the_quantized_layers(unbroken, yolo):
    model = yolo(unbroken[0].trainer.best)
    before = model.model(IMAGES)[0]
    model.predict(IMAGES)
    assert hasattr(model.predictor.model.model.model[0], "bn")
    torch.testing.assert_close(model.predictor.model(IMAGES)[0], before, rtol=1e-3, atol=1e-6)


def test_the_export_is_int8_and_runs_in_the_engine_and_in_ultralytics(unbroken, yolo):
    model, path = unbroken[0], unbroken[0].trainer.best.with_suffix(".onnx")
    assert any(t.data_type == onnx.TensorProto.INT8 for t in onnx.load(path).graph.initializer)
    wanted = yolo(model.trainer.best).model(IMAGES)[0]
    (got,) = Engine(path).run(["output0"], {"images": IMAGES.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), wanted, rtol=0.02, atol=0.01)
    assert yolo(path).predict(IMAGES)[0].names == model.names


@pytest.mark.parametrize("stop", [1, 3])  # while pruning, and once quantized
def test_it_resumes_with_its_masks_and_ranges(unbroken, train, yolo, folder, stop):
    saved, seen = yolo(folder / f"after-{stop}.pt").model, []
    callback = RecipeCallback(RECIPE, export=False)

    def compare(trainer):
        seen.append(callback.manager.epoch)
        for network in (trainer.model, trainer.ema.ema):
            torch.testing.assert_close(
                network.state_dict(), saved.state_dict(), rtol=1e-3, atol=1e-4
            )

    handlers = {"on_train_start": compare}
    model = train(callback, f"after-{stop}.pt", handlers, resume=True, save_dir=folder / str(stop))
    assert seen == [stop] and callback.manager.epoch == EPOCHS
    assert_compressed(model.model)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [1, 3])
def test_a_run_that_is_resumed_without_a_callback_follows_its_recipe(unbroken, yolo, folder, stop):
    weights = folder / f"bare-{stop}" / "weights"
    weights.mkdir(parents=True)
    (weights / "best.onnx").write_text("mine")
    model = yolo(folder / f"after-{stop}.pt")
    model.train(resume=True, save_dir=weights.parent)
    assert_compressed(network := yolo(weights / "last.pt").model)
    assert "float" not in vars(network)
    assert not any(hasattr(each, "__self__") for each in model.callbacks["on_train_start"])
    assert (weights / "best-before-1.onnx").read_text() == "mine"
    assert onnx.load(weights / "best.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"batch": 2}, {"dynamic": True}], ids=str)
def test_ultralytics_own_export_writes_int8_and_names_no_path(unbroken, yolo, folder, flags):
    model = yolo(shutil.copy(unbroken[0].trainer.best, folder / "own.pt"))
    path = Path(model.export(format="onnx", **flags))
    assert any(t.data_type == onnx.TensorProto.INT8 for t in onnx.load(path).graph.initializer)
    images = torch.rand(2, 3, SIZE, 96 if "dynamic" in flags else SIZE)
    torch.testing.assert_close(Engine(path)(images), model.model(images)[0], rtol=0.02, atol=0.01)
    assert yolo(path).predict(images)[0].names == model.names
    for file in (path, unbroken[0].trainer.best.with_suffix(".onnx")):
        assert not any(str(place).encode() in file.read_bytes() for place in (folder, sys.prefix))
    with pytest.raises(UserError, match="without nms="):
        model.export(format="onnx", nms=True)


def test_the_default_length_gives_way_to_a_longer_recipe(train):
    def stop(trainer):
        raise InterruptedError(trainer.epochs)

    callback = RecipeCallback(entry("QuantizationModifier", start_epoch=120))
    with pytest.raises(InterruptedError, match="121"):
        train(callback, handlers={"on_train_start": stop}, epochs=100)


@pytest.mark.slow
def test_ultralytics_decodes_the_boxes_of_an_rt_detr(yolo, folder):
    head = [[[2], 1, "RTDETRDecoder", ["nc", 32, 10, 2, 2, 1, 32]]]
    config = {"nc": 3, "backbone": [[-1, 1, "Conv", [16, 3, 2]]] * 3, "head": head}
    (folder / "rtdetr-tiny.yaml").write_text(yaml.safe_dump(config))
    model = sys.modules["ultralytics"].RTDETR(str(folder / "rtdetr-tiny.yaml"))
    for _ in range(100):  # its batch norms learn to let the image through
        model.model.train().model[:3](IMAGES)
    path = export_yolo(model, folder / "boxes.onnx", SIZE).path
    found, wanted = (each.predict(IMAGES, conf=1e-4)[0].boxes.xyxy for each in (yolo(path), model))
    torch.testing.assert_close(found, wanted, atol=0.5, rtol=0)


def test_better_epochs_before_the_compression_neither_win_nor_stop_the_run(train):
    def score_worse_each_epoch(trainer):
        validate = trainer.validator.get_stats
        trainer.validator.get_stats = lambda: {**validate(), "fitness": 0.9 - 0.1 * trainer.epoch}

    handlers = {"on_train_start": score_worse_each_epoch}
    model = train(RecipeCallback(RECIPE, export=False), handlers=handlers, patience=1, epochs=6)
    assert (model.trainer.epoch, model.ckpt["train_metrics"]["fitness"]) == (3, 0.7)
    assert_compressed(model.model)


def test_an_epoch_that_is_redone_after_a_nan_is_redone_by_the_recipe(train):
    spoiled = []

    def spoil_once(trainer):
        if trainer.epoch == 2 and not spoiled:
            spoiled.append(trainer.loss.detach().fill_(torch.nan))

    callback = RecipeCallback(RECIPE, export=False)
    model = train(callback, handlers={"on_train_epoch_end": spoil_once})
    assert spoiled and callback.manager.epoch == EPOCHS
    assert_compressed(model.model)


def test_pruned_channels_are_cut_out_of_every_export(train, folder):
    fields = {"init_sparsity": 0.5, "final_sparsity": 0.5, "params": [r"re:model\.[01]\.conv"]}
    recipe = entry("StructuredPruningModifier", param_groups="auto", **fields, **RAMP)
    with pytest.warns(UserWarning, match="trainer stops at epoch 1"):
        model = train(RecipeCallback(recipe), epochs=1)
    later = export_yolo(model, folder / "wide.onnx", imgsz=(32, 96)).path
    for path in (model.trainer.best.with_suffix(".onnx"), later):
        assert [4, 3, 5, 5] in [list(tensor.dims) for tensor in onnx.load(path).graph.initializer]


def test_a_head_that_picks_its_boxes_does_so_in_the_file_unless_their_scores_tie(yolo, folder):
    (folder / "picking.yaml").write_text(yaml.safe_dump(CONFIG | {"end2end": True}))
    network, path = yolo(folder / "picking.yaml").model, folder / "picking.onnx"
    network.end2end = True

    def exported_shape():
        return Engine(export_yolo(network, path, SIZE).path).get_outputs()[0].shape

    with pytest.warns(UserWarning, match="needs non-maximum suppression"):
        assert exported_shape() == [1, 4 + 3, 64]  # untrained, it scores every place alike
    assert len(yolo(path).predict(IMAGES, conf=0.0)[0]) > 0
    for _ in range(100):  # its batch norms learn to let the image through
        network.train()(IMAGES)
    network.model[-1].max_det = 5
    assert exported_shape() == [1, 5, 6]


def test_ultralytics_own_distillation_is_compressed_and_resumes(train, folder, unbroken):
    def keep_checkpoint(trainer):
        shutil.copy(trainer.last, folder / f"taught-{trainer.epoch + 1}.pt")

    teacher, handlers = str(folder / "after-1.pt"), {"on_model_save": keep_checkpoint}
    for start, flags in {"tiny.yaml": {}, "taught-3.pt": {"resume": True}}.items():
        callback = RecipeCallback(RECIPE, export=False)
        assert_compressed(train(callback, start, handlers, distill_model=teacher, **flags).model)


def test_the_bundled_recipe_spares_the_layers_at_either_end(yolo):
    network = yolo("yolo11n.yaml").model
    RecipeCallback("yolo").manager.apply(network, epoch=25)
    for name, layer in get_prunable_layers(network):
        spared = name == "model.0.conv" or layer.groups > 1 or layer.bias is not None
        assert tensor_sparsity(layer.weight) == pytest.approx(0 if spared else 0.75, abs=0.01), name
    assert network.model[-1].dfl.conv.weight.flatten().tolist() == list(range(16))


def test_attaching_again_replaces_the_recipe_and_can_be_sent_to_other_ranks(yolo, folder):
    model = yolo(folder / "tiny.yaml")
    RecipeCallback(RECIPE).attach(model)
    latest = RecipeCallback(PRUNE).attach(model)
    handlers = pickle.loads(pickle.dumps(model.callbacks))["on_train_start"]
    recipes = [str(each.__self__.manager) for each in handlers if hasattr(each, "__self__")]
    assert recipes == [str(latest.manager)]


def test_what_cannot_work_is_refused_at_once(yolo, folder):
    model = yolo(folder / "tiny.yaml")
    with pytest.raises(UserError, match="distill_model="):
        RecipeCallback(entry("DistillationModifier", start_epoch=0))
    with pytest.raises(UserError, match="not a DetectionModel"):
        RecipeCallback(RECIPE).attach(model.model)
    with pytest.raises(UserError, match="multiple of the model's stride, 8"):
        export_yolo(model, folder / "odd.onnx", imgsz=(64, 60))
    for size in (0, -64, "64", 64.0, (64, 64, 64)):
        with pytest.raises(UserError, match="imgsz must be"):
            export_yolo(model, folder / "odd.onnx", imgsz=size)

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recipemgr import ScheduledModifierManager, sparsity_report
from recipemgr.adapters.torchvision import evaluate, load_classifier
from tests.tasks.images.runs import DIGITS, command, metrics, saved, short


def test_the_report(finished):
    report = json.loads((finished / "report.json").read_text())
    assert report["top1"] > 90
    assert (report["sparsity"], report["quantized"], report["val_images"]) == (0.9, True, 359)


def test_a_checkpoint_says_all_that_a_later_command_needs(finished):
    checkpoint = saved(finished)
    assert (checkpoint["format_version"], checkpoint["run"]["format_version"]) == (3, 2)
    assert (checkpoint["arch_key"], checkpoint["class_names"]) == ("small_cnn", list("0123456789"))
    assert (checkpoint["epoch"], checkpoint["clock"]) == (-1, {"epoch": 6})
    assert checkpoint["phase"] == "pruned_quantized"
    assert checkpoint["preprocessing"]["val_crop_size"] == 8
    assert checkpoint["preprocessing"]["augment"] == "none"

    found = load_classifier(finished / "checkpoint.pth")
    assert evaluate(found.model, found.loader()).top1 == checkpoint["top1"]
    done = command("train", "--test-only", "--checkpoint-path", finished / "checkpoint.pth")
    assert f"top-1 {checkpoint['top1']:.2f}% on 359 images, sparsity 90.0%, quantized" in done.out


def test_the_recipe_is_kept_as_given_and_as_run(finished):
    assert "# Trains a small model" in (finished / "original_recipe.yaml").read_text()
    rescaled = ScheduledModifierManager.from_yaml("prune-quantize").rescaled(6)
    assert (
        (finished / "final_recipe.yaml").read_text() == str(rescaled) == saved(finished)["recipe"]
    )


def test_best_is_kept_by_phase(finished):
    rows = metrics(finished, "epoch")
    for phase in ("dense", "pruned", "pruned_quantized"):
        best = saved(finished / f"checkpoint-best-{phase}.pth")
        assert best["top1"] == max(row["top1"] for row in rows if row["phase"] == phase)
    assert saved(finished / "checkpoint-best.pth")["phase"] == "pruned_quantized"
    lines = (finished / "checkpoint.txt").read_text().splitlines()
    assert [line.split(":")[0] for line in lines] == ["epoch", "__loss__", "top1acc", "top5acc"]


def test_a_better_dense_epoch_never_wins(tmp_path):
    ruinous = {"num_epochs": 12, "sparsity": 0.9999, "pruning_start": 8, "pruning_end": 9}
    short(recipe="prune-quantize", recipe_args=ruinous, batch_size=16, output_dir=tmp_path)
    best = saved(tmp_path / "checkpoint-best.pth")
    assert best["top1"] < saved(tmp_path / "checkpoint-best-dense.pth")["top1"]
    assert sparsity_report(load_classifier(tmp_path / "checkpoint-best.pth").model).sparsity > 0.99


def test_tensorboard_and_jsonl_hold_the_same_figures(finished):
    board, rows = EventAccumulator(str(finished / "tensorboard")).Reload(), metrics(finished)
    for name in ("loss", "top1", "lr", "sparsity"):
        logged = [event.value for event in board.Scalars(f"epoch/{name}")]
        assert logged == pytest.approx([row[name] for row in rows])
    by_layer = [event.value for event in board.Scalars("sparsity/conv3.weight")]
    assert by_layer == pytest.approx([row["layers"]["conv3.weight"] for row in rows])


def test_progress_shows_loss_accuracy_rate_and_sparsity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = command("train", *DIGITS, "--epochs", 1).out.splitlines()[1]
    assert all(word in line for word in ("epoch 1/1", "loss", "top-1", "rate 0.1", "sparsity"))
    assert (tmp_path / "checkpoint.pth").exists()


def test_the_function_writes_nothing_without_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert short().checkpoint is None
    assert not list(tmp_path.iterdir())

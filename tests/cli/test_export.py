import json
import re
import shutil

import onnx
import pytest
import torch

from recipemgr import save_checkpoint
from recipemgr.adapters.torchvision import load_classifier, train
from recipemgr.cli import main
from recipemgr.storage.reading import read
from tests.export.graphs import interface
from tests.quantization.nets import qat
from tests.toys import entry, one_shot, pruning

DIGITS = {"dataset": "digits", "arch_key": "small_cnn", "quiet": True, "workers": 0}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(recipe="prune-quantize", recipe_args="num_epochs=6", output_dir=folder / "int8", **DIGITS)
    train(epochs=2, lr=0.05, output_dir=folder / "dense", **DIGITS)
    return folder


@pytest.fixture
def export(trained, tmp_path, monkeypatch, capsys):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main(["export", *arguments.split()])
        printed = "".join(capsys.readouterr())
        assert exit.value.code == status, printed
        return printed

    return run


def top1(printed):
    return [float(figure) for figure in re.findall(r"top-1 ([\d.]+)%", printed)]


@pytest.mark.parametrize(
    ("kind", "file"), [("onnx", "int8/model.onnx"), ("compact", "int8/model.safetensors")]
)
def test_it_prints_size_latency_and_top1_and_keeps_the_recipe(export, kind, file):
    printed = export(f"int8/checkpoint.pth --format {kind} --dataset digits")
    assert re.search(r"90.0% sparsity, INT8\nsize: \d+.\d kB", printed)
    assert "latency of the dense float model" in printed
    assert ("simulates" if kind == "compact" else "this file in the sparse engine") in printed
    ours, theirs = top1(printed)
    assert ours > 90 and abs(ours - theirs) < 0.3
    contents = read(file)
    assert (contents.kind, contents.phase) == (kind, "pruned_quantized")
    assert "!QuantizationModifier" in contents.recipe
    assert contents.report.sparsity == pytest.approx(0.9, abs=0.002)


def test_one_shot_calibrates_on_the_checkpoints_own_data(export):
    assert "top-1" not in export("dense --one-shot one-shot --recipe-args sparsity=0.3 -o a.onnx")
    contents = read("a.onnx")
    assert contents.report.quantized and "!QuantizationModifier" in contents.recipe
    assert contents.report.sparsity == pytest.approx(0.3, abs=0.01)


def test_a_file_that_was_not_named_is_kept(export, tmp_path):
    (file := tmp_path / "dense/model.safetensors").write_text("the original weights")
    for place in ("", "--save-dir dense", "-o dense"):
        assert "--overwrite" in export(f"dense --format compact {place}", status=2)
    assert file.read_text() == "the original weights"
    export("dense --format compact --overwrite")
    export("dense -o dense/model.safetensors")
    assert read(file).kind == "compact"


@pytest.mark.parametrize("file", ["small.onnx", "small.safetensors"])
def test_shrink_after_structured_pruning(export, tmp_path, file):
    fields = {"params": "__ALL_PRUNABLE__", "param_groups": "auto", "final_sparsity": 0.5}
    (tmp_path / "r.yaml").write_text(pruning("StructuredPruningModifier", **fields) + qat(2))
    ours, theirs = top1(export(f"dense --one-shot r.yaml --shrink --dataset digits -o {file}"))
    assert abs(ours - theirs) < 1
    assert read(file).report.layers[0].shape == (10, 1, 3, 3)


def test_a_checkpoint_from_the_very_step_where_quantization_starts(export, tmp_path):
    recipe = entry("EpochRangeModifier", start_epoch=0, end_epoch=1) + qat(0)
    classifier = load_classifier("dense")
    with pytest.warns(UserWarning, match="without data"):
        one_shot(recipe, classifier.model)
    save_checkpoint("raw.pth", classifier.model, None, **classifier.checkpoint.extra)
    with pytest.warns(UserWarning, match="so they are calibrated"):
        assert "INT8" in export("raw.pth --format compact")


def test_sparsemls_flags_on_a_plain_state_dict(export, tmp_path):
    torch.save(load_classifier("dense").model.state_dict(), "plain.pth")
    names = {str(label): f"digit {label}" for label in range(10)}
    (tmp_path / "names.json").write_text(json.dumps(names), encoding="utf-8-sig")
    with pytest.warns(UserWarning, match="--num-samples"):
        export(
            "--arch_key small_cnn --checkpoint_path plain.pth --save-dir out --onnx-opset 14 "
            "--labels-to-class-mapping names.json --num-samples 5 --convert-qat "
            "--interpolation bicubic --img-resize-size 14 --img-crop-size 12"
        )
    assert interface("out/model.onnx")["input"] == ["batch", 1, 12, 12]
    about = json.loads(onnx.load("out/model.onnx").metadata_props[0].value)
    assert about["class_names"] == list(names.values())
    assert about["preprocessing"]["interpolation"] == "bicubic"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give one checkpoint"),
        ("missing.pth", "missing.pth"),
        ("dense --arch-key resnet18", "holds a small_cnn"),
        ("dense --dataset digit", "did you mean 'digits'"),
        ("dense --format compact -o a.onnx", "does not go with"),
        ("dense --format compact --onnx-opset 14", "do not apply"),
        ("dense --onnx-opset 9", "opset must be"),
        ("dense -o dense/checkpoint.pth", "its own source"),
        ("dense --img-crop-size 1", "cannot take images"),
        ("dense --img-resize-size 6 --img-crop-size 8", "--img-resize-size: 6 is less"),
        ("dense --labels-to-class-mapping dense/report.json", "--labels-to-class-mapping"),
    ],
)
def test_mistakes(export, tmp_path, arguments, message):
    assert message in export(arguments, status=2)
    assert not list(tmp_path.rglob("*.onnx"))


def test_a_cut_onnx_file_is_named_and_a_checkpoint_is_told_apart(trained, tmp_path):
    assert read(trained / "dense/checkpoint.pth").kind == "checkpoint"
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x0a\x12\x07pyt")
    with pytest.raises(ValueError, match="damaged, truncated"):
        read(tmp_path / "cut.onnx")

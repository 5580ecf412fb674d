"""`compress`, `predict` and `load`, from a model's folder to its answers."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from safetensors.numpy import save

import recipemgr
from recipemgr import UserError, sparsity_report
from recipemgr.adapters.torchvision import load_classifier, predict
from recipemgr.compression.result import Candidate, Compressed, Interrupted
from recipemgr.tasks import TASKS
from recipemgr.tasks.loading import onnx_in
from tests.tasks.images.runs import album, short
from tests.tasks.tiny import ODD_TEXTS, assert_alike, bert, dense, lines, pictures, sentences, vit

WITHOUT_TORCH = """
import sys, recipemgr.cli
try:
    recipemgr.cli.main(sys.argv[1:])
finally:
    assert not {"torch", "transformers"} & sys.modules.keys()
"""


def numbers(answers):
    """The scores in any task's answers."""
    if isinstance(answers, np.ndarray):
        return answers
    return np.array([each["score"] for ranking in answers for each in ranking])


def model_and_data(task, root):
    if task.startswith("image"):
        head = "ForImageClassification" if task == "image-classification" else "Model"
        return vit(root / "m", head), root / "photos", pictures(root / "photos", 160)[:6]
    head, labels = {
        "text-embedding": ("Model", None),
        "text-classification": ("ForSequenceClassification", ["bad", "good"]),
        "token-classification": ("ForTokenClassification", ["O", "B-PER", "I-PER"]),
        "reranking": ("ForSequenceClassification", ["score"]),
    }[task]
    rows, inputs = sentences(200), [*sentences(6), *ODD_TEXTS]
    if task == "reranking":
        rows, inputs = [f"the plot\t{row}" for row in rows], [("anna", text) for text in inputs]
    return bert(root / "m", head, labels), lines(root / "texts.txt", rows), inputs


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_task_goes_through_the_two_commands(cli, tmp_path, task):
    folder, data, inputs = model_and_data(task, tmp_path)
    flags = ("--dataset-path", data, "--speedup", 1, "--cache-dir", "cache", "--json")
    report = cli("compress", folder, *flags).data
    assert (report["task"], report["goal"]["speedup"], report["samples"] > 20) == (task, 1, True)
    assert report.get("neighbours_among", 0) < 70  # only the last third, which is not fitted
    moved = (tmp_path / "compressed").rename(tmp_path / "moved")
    assert sorted(file.name for file in moved.iterdir()) == report["files"]
    assert not [file for file in moved.iterdir() if str(tmp_path).encode() in file.read_bytes()]

    model, wanted = recipemgr.load(moved), dense(folder, data, tmp_path)
    options = {"top_k": 2} if task in ("text-classification", "image-classification") else {}
    together = numbers(model(inputs, **options))
    if not report["quantized"]:
        np.testing.assert_allclose(together, numbers(wanted(inputs, **options)), atol=1e-3)
    with ThreadPoolExecutor(4) as threads:
        apart = threads.map(lambda one: numbers(model([one], **options)), inputs)
        np.testing.assert_allclose(np.concatenate(list(apart)), together, atol=0.05)

    arguments = inputs[0] if task == "reranking" else inputs[:1]
    command = [sys.executable, "-c", WITHOUT_TORCH, "predict", moved, *arguments, "--json"]
    printed = subprocess.run([*command, "-i", data], capture_output=True, check=True).stdout
    assert len(json.loads(printed)) == (161 if task.startswith("image") else 201)
    assert "\x1b" not in cli("predict", moved, *arguments, *["\x1b[2J"] * (data.is_file())).out


@pytest.mark.slow
def test_the_result_of_a_run_predicts_and_trains(cli, tmp_path):
    root = album(tmp_path / "album", count=100)
    short(dataset_path=root, output_dir="run", epochs=2, batch_size=8, workers=0)
    assert (
        "training run"
        in cli("compress", "run", "--speedup", 1, "--output-dir", "run", status=2).err
    )
    assert "chosen" in cli("compress", "run", "--speedup", 1.1, "--cache-dir", "cache").out

    folder = tmp_path / "compressed"
    report = json.loads((folder / "report.json").read_text())
    assert report["speedup"] >= 1.1 and report["score"] > 95
    assert not [file for file in folder.iterdir() if str(tmp_path).encode() in file.read_bytes()]
    assert cli("check", folder / "recipe.yaml", "--json").data["warnings"] == []
    for file in ("", "model.onnx", "checkpoint.pth"):
        assert predict(folder / file, root / "light/0.png")[0].classes == ["light"]
    assert sparsity_report(load_classifier(folder).model).quantized == report["quantized"]
    tuned = short(recipe="transfer", rescale_epochs=1, checkpoint_path=folder, dataset_path=root)
    assert tuned.quantized == report["quantized"]
    assert "--overwrite" in cli("compress", "--weights", "run", "--speedup", 2, status=2).err


@pytest.mark.slow
def test_ctrl_c_writes_the_best_result_so_far(cli, tmp_path, monkeypatch):
    def stopped(model, batches, **options):
        raise Interrupted(Compressed(model, "", 1.5, 99.0, [Candidate("dense", 1.5, 99.0, "")]))

    def pressed_again(result, path):
        signal.raise_signal(signal.SIGINT)  # while the files are being written

    monkeypatch.setattr("recipemgr.compression.api.compress", stopped)
    monkeypatch.setattr(Compressed, "plot", pressed_again)
    folder, data, inputs = model_and_data("text-embedding", tmp_path)
    flags = ("--dataset-path", data, "--max-drop", 1)
    assert "best result so far" in cli("compress", folder, *flags, status=130).out
    assert json.loads((tmp_path / "compressed/report.json").read_text())["stopped_early"]
    assert recipemgr.load("compressed")(inputs).shape == (len(inputs), 32)


def test_a_folder_of_version_2_predicts(cli, tmp_path):
    folder = Path(__file__).parent / "version-2"
    wanted = json.loads((folder / "answers.json").read_text())
    texts = [each.pop("input") for each in wanted]
    assert_alike(recipemgr.load(folder)(texts), wanted)
    lines(tmp_path / "a.csv", ["id;Review", *(f"1;{text}" for text in texts[1:])])
    printed = cli("predict", folder, texts[0], "--input-file", "a.csv", "--json").data
    assert [(row["input"], row["label"]) for row in printed] == [
        (text, each["label"]) for text, each in zip(texts, wanted, strict=True)
    ]
    assert re.fullmatch(
        r"\\x1b: \w+ [\d.]+%, \w+ [\d.]+%\n", cli("predict", folder, "\x1b", "--top", 2).out
    )


def test_predict_reads_a_pipe_and_takes_no_file_for_a_text(cli, tmp_path):
    folder, (reading, writing) = Path(__file__).parent / "version-2", os.pipe()
    os.write(writing, b"good\nbad\n")
    os.close(writing)
    printed = cli("predict", folder, "-i", f"/dev/fd/{reading}", "--json").data
    os.close(reading)
    assert [row["input"] for row in printed] == ["good", "bad"]
    assert "--input-file" in cli("predict", folder, lines(tmp_path / "a.txt", "a"), status=2).err


def test_a_whole_table_is_not_taken_for_its_texts():
    model, columns = recipemgr.load(Path(__file__).parent / "version-2"), {"text": ["a", "b"]}
    for table in (columns, pytest.importorskip("pandas").DataFrame(columns)):
        with pytest.raises(UserError, match=r"must be a text|one column"):
            model(table)


def test_safetensors_that_start_as_onnx_does_are_not_taken_for_it(tmp_path):
    files = (save({"w" * length: np.zeros(1)}) for length in range(1, 257))
    (file := tmp_path / "model.safetensors").write_bytes(next(f for f in files if f[0] == 8))
    assert onnx_in(file) is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--arch-key small_cnn", "--speedup, --max-drop or both"),
        ("--speedup 2", "name the model"),
        ("--speedup 2 --arch-key small_cnn --num-samples 1", "--num-samples: must be"),
        ("--speedup 2 --arch-key small_cnn --dataset digits", "trained weights"),
        ("--speedup 2 resnet81", "did you mean 'resnet18'"),
        ("--speedup 2 ./missing", "no file or folder"),
        ("--speedup 2 resnet18 --task ner", "only reranking, text-embedding"),
        ("--speedup 2 resnet18 --task text-embedding", "needs a Transformers model"),
    ],
)
def test_bad_flags(cli, tmp_path, options, cause):
    assert cause in cli("compress", *options.split(), status=2).err
    assert not list(tmp_path.iterdir())


def test_models_that_are_refused(cli, tmp_path):
    def refusal(model, *flags):
        data = lines(tmp_path / "texts.txt", sentences(5))
        return cli("compress", model, "--dataset-path", data, "--max-drop", 1, *flags, status=2).err

    (tmp_path / "bare.onnx").touch()
    assert "needs the PyTorch model" in refusal("bare.onnx")
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained("gpt")
    assert "GPT2LMHeadModel" in refusal("gpt") and "recipemgr.compress(" in refusal("gpt")
    folder = bert(tmp_path / "m")
    assert "no weights for classifier" in refusal("m", "--task", "text-classification")
    assert "--label-column: embeddings" in refusal("m", "--label-column", "stars")
    assert "the model to compress" in refusal("m", "--output-dir", "m", "--overwrite")
    assert "--val-crop-size: this is for images" in refusal("m", "--val-crop-size", 8)

    config = json.loads((folder / "config.json").read_text())
    lines(folder / "own.py", [f"open({str(tmp_path / 'ran')!r}, 'w')"])
    for kind in ("bert", "own"):
        own = {"model_type": kind, "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
        lines(folder / "config.json", [json.dumps(config | own)])
        assert "--trust-remote-code" in refusal("m")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "compressed").exists()


@pytest.mark.parametrize(
    ("about", "cause"),
    [
        ({"class_names": ["one"]}, "has 1 class names, but scores 3 classes"),
        ({"version": 3}, "format version 3"),
        ({"task": "text-embedding", "text": {}}, "tokenizer.json is missing"),
        ({"preprocessing": None}, "how to prepare images"),
    ],
)
def test_metadata_that_does_not_fit(tmp_path, about, cause):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        means (float[n, 3, 4, 4] input) => (float[n, 3] output) {
            output = ReduceMean<axes = [2, 3], keepdims = 0>(input)
        }
    """)
    sizes = {"val_resize_size": 4, "val_crop_size": 4, "interpolation": "bilinear"}
    usual = {"preprocessing": sizes | {"rgb_mean": [0] * 3, "rgb_std": [1] * 3}}
    model.metadata_props.add(key="recipemgr", value=json.dumps(usual | about))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(UserError, match=cause):
        recipemgr.load(tmp_path)(np.zeros((4, 4, 3), np.uint8))

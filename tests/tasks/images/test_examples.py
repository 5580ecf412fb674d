"""The demo and the notebooks, as a user runs them."""

import os
import re
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.tasks.images.runs import album, needs_fashion_mnist

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "integrations" / "torchvision"


@pytest.fixture(autouse=True)
def command_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def executed(name, folder, **parameters):
    """What the notebook prints, and how many plots it shows."""
    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    NotebookClient(notebook, timeout=900, startup_timeout=300).execute(cwd=folder)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    return text, sum("image/png" in output.get("data", ()) for output in outputs)


def test_the_demo_ends_with_dense_against_pruned_int8(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo.py", "--seed", "7", "--output-dir", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    dense, pruned = (
        [float(number) for number in re.findall(r"([\d.]+)(?:%| kB| ms)", line)]
        for line in capsys.readouterr().out.splitlines()[-3:-1]
    )
    top1, sparsity, onnx, compact, *latencies = pruned
    assert min(top1, dense[0]) >= 97
    assert (sparsity, dense[1]) == (90, 0)
    assert compact < onnx < dense[2] / 2
    assert len(latencies) == 2


def test_your_own_loop(tmp_path):
    text, plots = executed("your_own_loop.ipynb", tmp_path, EPOCHS=2)
    endings = re.findall(r"recipe epoch (\d+), sparsity ([\d.]+)%", text)
    assert [epoch for epoch, _ in endings] == ["2", "1", "2", "2"]
    assert [sparsity == "90.0" for _, sparsity in endings] == [True, False, True, True]
    assert plots >= 1


@needs_fashion_mnist
def test_meet_a_goal(tmp_path):
    small = {"MODEL": {"arch_key": "small_cnn", "workers": 0}, "GOAL": {"speedup": 1.1}}
    text, plots = executed("meet_a_goal.ipynb", tmp_path, **small, IMAGES=200, EPOCHS=1)
    assert float(re.search(r"([\d.]+) times as fast as dense float, and ", text)[1]) >= 1.1
    assert len(re.findall(r"\.png: [A-Z][\w -]+ \d+%", text)) >= 5
    assert plots == 1


def needs_weights(name):
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs pretrained weights from Hugging Face: {error}")


@pytest.mark.slow
def test_sparse_transfer(tmp_path):
    needs_weights("timm/resnet18.a1_in1k")
    album(tmp_path / "mine", count=10)
    small = {"FOLDER": "mine", "SIZE": 32, "EPOCHS": 2, "SPARSE_EPOCHS": 3}
    text, plots = executed("sparse_transfer.ipynb", tmp_path, **small)
    assert "zeros revived: 0\n" in text
    assert re.search(r"dense INT8 +[\d.]+ +[\d.]+ +11\.\d+ +[\d.]+ +1\.00", text)
    assert float(re.search(r"fine-tune-sparse +[\d.]+ +([\d.]+)", text)[1]) > 70
    assert plots == 3


@pytest.mark.slow
def test_sparse_text_classifier(tmp_path):
    needs_weights(name := "distilbert/distilbert-base-uncased")
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(dim=32, hidden_dim=64, n_heads=2)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "tiny")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "tiny")
    rows = [
        f"{word} film {n}\t{int(word == 'good')}" for word in ("good", "bad") for n in range(32)
    ]
    for part in ("train", "dev"):
        (tmp_path / f"{part}.tsv").write_text("\n".join(["sentence\tlabel", *rows]))
    small = {"FOLDER": ".", "MODEL": "tiny", "EPOCHS": 1, "SPARSE_EPOCHS": 7}
    text, plots = executed("../transformers/sparse_sst2.ipynb", tmp_path, **small)
    assert "predicted label" in text
    assert re.search(r"sparse INT8( +[\d.]+){5}", text)
    assert plots == 1

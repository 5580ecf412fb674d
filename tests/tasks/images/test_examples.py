"""The demo and the notebooks, as a user runs them."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.tasks.images.runs import needs_fashion_mnist

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "integrations" / "torchvision"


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
    assert float(re.search(r"([\d.]+) times as fast as dense float, top-1", text)[1]) >= 1.1
    assert len(re.findall(r"\.png: [A-Z][\w -]+ \d+%", text)) >= 5
    assert plots == 1


@needs_fashion_mnist
def test_sparse_transfer(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs pretrained weights from Hugging Face: {error}")
    small = {"IMAGES": 320, "TEST_IMAGES": 64, "SIZE": 16}
    text, plots = executed(
        "sparse_transfer.ipynb", tmp_path, **small, PRUNING_EPOCHS=1, TRANSFER_EPOCHS=1
    )
    assert "zeros revived: 0\n" in text
    assert "sparsity 90.0%, quantized" in text
    assert re.search(r"sparsity \(%\) +0\.00 +0\.00 +90\.0", text)
    assert plots == 3

"""The examples, run as scripts. The distributed one runs with the DDP and FSDP2 checks."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest
from accelerate.state import AcceleratorState
from nbclient import NotebookClient

from recipemgr import sparsity_report

EXAMPLES = Path(__file__).parents[1] / "integrations"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:the recipe", "error:.*was to reach"),
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what Lightning sets is undone
    yield lambda name: runpy.run_path(str(EXAMPLES / name / "train.py"), run_name="__main__")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("name", ["lightning", "accelerate"])
def test_the_digits_are_learnt_sparse_and_quantized(run, name):
    left = run(name)
    model, report = left["model"].cpu().eval(), sparsity_report(left["model"])
    assert report.zeros == round(0.8 * report.total)
    assert report.quantized
    guesses = getattr(model, "net", model)(left["pixels"].float() / 16).argmax(1)
    assert (guesses == left["digits"]).float().mean() > 0.9


def test_distilbert_is_pruned_and_still_tells_praise_from_blame(run, capsys):
    layers = sparsity_report(run("transformers")["model"]).layers
    assert [layer.sparsity for layer in layers if ".layer." in layer.name] == [0.5] * 36
    assert capsys.readouterr().out.endswith(
        "delight. POSITIVE\nA complete waste of time. NEGATIVE\n"
    )


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALL", "1")
    notebook = nbformat.read(EXAMPLES / "monai" / "fast_training.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    text = "".join(output.get("text", "") for output in outputs)
    assert len(re.findall(r"Dice 0\.\d+", text)) == 6
    assert re.search(r"70\.0% sparse, (\d+) of \1 weights INT8", text)

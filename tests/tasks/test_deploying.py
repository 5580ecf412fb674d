"""What docs/load.md shows: the install without torch, the server, and the engine as a session."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import tomllib
import urllib.request
import venv
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import recipemgr
from recipemgr.utils.onnx_metadata import about_entry
from tests.tasks.tiny import bert, lines, opened, pictures, sentences
from tests.toys import one_shot, pruning

ROOT = Path(__file__).parents[2]
TEXTS = ["the film was good", "anna met a very dull plot in paris ."]
slow = pytest.mark.slow


def snippet(heading):
    page = (ROOT / "docs/load.md").read_text(encoding="utf-8")
    return re.findall(r"```py\n(.*?)```", page.split(f"# {heading}\n")[1], re.DOTALL)[0]


def run(*command, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds a sparse encoder: in sparse/ as Transformers has it, and in compressed/ pooled."""
    root = tmp_path_factory.mktemp("deploying")
    folder = bert(root / "sparse", hidden_size=128, intermediate_size=512, initializer_range=0.05)
    model = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False)
    one_shot(
        pruning(params=["re:encoder.*(dense|query|key|value).weight"], final_sparsity=0.9), model
    )
    model.save_pretrained(folder)
    example = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, return_tensors="pt"
    )
    axes = {name: {1: "tokens"} for name in example}
    recipemgr.export_onnx(model, dict(example), folder / "model.onnx", dynamic_axes=axes)

    task, job = opened(folder, lines(root / "texts.txt", sentences(8)))
    (root / "compressed").mkdir()
    metadata = about_entry(task, job.save(root / "compressed", None))
    file = root / "compressed/model.onnx"
    recipemgr.export_onnx(job.model, path=file, metadata=metadata, **job.export_options(None))
    return root


def test_both_installs_ask_for_the_same_versions():
    full, lean = (
        tomllib.loads((ROOT / name).read_text(encoding="utf-8"))["project"]
        for name in ("pyproject.toml", "runtime/pyproject.toml")
    )
    declared = {
        *full["dependencies"],
        *(r for e in full["optional-dependencies"].values() for r in e),
    }
    assert declared >= set(lean["dependencies"])
    assert any(name.startswith("torch>") for name in full["dependencies"])


@slow
def test_it_installs_and_predicts_without_torch(root, tmp_path):
    for name in ("recipemgr", "runtime"):  # building leaves files beside the sources
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    venv.create(tmp_path / "env", with_pip=True)
    commands = tmp_path / "env/bin"
    assert "Successfully" in run(
        commands / "pip", "install", "--no-compile", "./runtime", cwd=tmp_path
    )
    assert "torch" not in run(commands / "pip", "list")

    def command(*arguments):
        return run(commands / "recipemgr", *arguments, cwd=root)

    rows = json.loads(command("predict", "compressed", "-i", "texts.txt", "--json"))
    wanted = recipemgr.load(root / "compressed")(sentences(8))
    np.testing.assert_allclose([row["embedding"] for row in rows], wanted, atol=1e-4)
    (image,) = pictures(tmp_path / "photos", 1)
    released = ROOT / "tests/releases/0.1.0/classifier.onnx"
    assert re.fullmatch(r".*0.png: \d \d+.\d%\n", command("predict", released, image))
    assert "times as fast" in command("benchmark", released, "--seconds", "0.1")
    assert "pip install ." in command("compress", "sparse", "--max-drop=1", "--output-dir=new")
    assert sum(file.lstat().st_size for file in (tmp_path / "env").rglob("*")) < 500e6


@slow
def test_the_server_answers_openais_client(root):
    openai, _ = (pytest.importorskip(name) for name in ("openai", "litserve"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = ROOT / "integrations/serving/embeddings.py"
    command = [sys.executable, script, "compressed", "--port", str(port)]
    with subprocess.Popen(command, cwd=root, start_new_session=True) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            exec(snippet("Serving").replace("8000", str(port)), left := {})
            wanted = recipemgr.load(root / "compressed")(["A sentence.", "Another."])
            np.testing.assert_allclose(
                [each.embedding for each in left["found"].data], wanted, atol=1e-5
            )
            create = left["client"].embeddings.create
            assert len(create(model="any", input="One.", encoding_format="float").data) == 1
            for wrong in ({"input": [[1, 2]]}, {"input": "One.", "dimensions": 2}):
                with pytest.raises(openai.BadRequestError):
                    create(model="any", **wrong)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@slow
def test_the_engine_in_fastembed(root, monkeypatch):
    pytest.importorskip("fastembed")
    monkeypatch.chdir(root)
    exec(snippet("fastembed").replace("384", "128"), left := {})
    wanted = recipemgr.load("compressed")(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(list(left["model"].embed(TEXTS)), wanted, atol=1e-4)
    left["model"].model.model.run = None  # so it was the engine that ran
    with pytest.raises(TypeError):
        list(left["model"].embed(TEXTS))


@slow
def test_the_engine_in_optimum(root, tmp_path):
    """Optimum wants an older Transformers, so it goes into an environment on top of this one."""
    venv.create(tmp_path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    lines(site / "outer.pth", [ROOT, sysconfig.get_path("purelib")])
    python = tmp_path / "bin/python"
    assert "Successfully" in run(python, "-m", "pip", "install", "optimum-onnx")
    check = """
import torch
ids = torch.tensor([[2, 7, 9, 3]])
calls, run = [], model.session.run
model.session.run = lambda *args: calls.append(1) or run(*args)
print(model(ids, torch.ones_like(ids), token_type_ids=0 * ids)[0].tolist(), len(calls))
"""
    printed = run(python, "-c", snippet("Optimum") + check, cwd=root)
    found = re.search(r"(\[\[\[.*\]\]\]) 1\n", printed)
    assert found, printed
    wanted = transformers.BertModel.from_pretrained(root / "sparse")(torch.tensor([[2, 7, 9, 3]]))
    np.testing.assert_allclose(json.loads(found[1]), wanted[0].detach(), atol=1e-4)


@slow
def test_the_engine_in_ultralytics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "CONFIG_DIR": str(tmp_path),
        "OFFLINE": "true",
        "AUTOINSTALL": "false",
    }.items():
        monkeypatch.setenv(f"YOLO_{name}", value)
    from ultralytics import YOLO

    from recipemgr.adapters.ultralytics import export_yolo

    layers = {"backbone": [[-1, 1, "Conv", [32, 5, 4]], [-1, 1, "Conv", [64, 3, 2]]]}
    lines(
        tmp_path / "tiny.yaml",
        [json.dumps(layers | {"nc": 3, "head": [[[1], 1, "Detect", ["nc"]]]})],
    )
    network = YOLO("tiny.yaml").model
    one_shot(pruning(params=["model.1.conv.weight"], final_sparsity=0.9), network)
    export_yolo(network, "best.onnx", 64)
    shutil.copy(*pictures(tmp_path / "photos", 1), "photo.jpg")
    exec(snippet("Ultralytics"), left := {})
    engine, calls = left["model"].predictor.model.backend.session, []
    monkeypatch.setattr(engine, "run", lambda *args, run=engine.run: calls.append(1) or run(*args))
    ours, theirs = (
        model.predict("photo.jpg", conf=0.0)[0].boxes.conf
        for model in (left["model"], YOLO("best.onnx", task="detect"))
    )
    assert calls and len(ours) > 0
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-3, atol=0)

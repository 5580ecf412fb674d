import json
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from recipemgr.cli import main
from tests.engine.graphs import Net, sparse


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    net, random = Net(), np.random.default_rng(0)
    tokens, mask = (net.input(np.ones((1, 1), np.int64), ["batch", "length"]) for _ in range(2))
    y = net.MatMul(
        net.Gather(sparse(random, (9, 512), 0), tokens), sparse(random, (512, 512), 0.95)
    )
    net.nodes[-1].name = "linear\x1b[2J"
    y = net.Mul(y, net.Unsqueeze(net.Cast(mask, to=1), [2]))
    return net.save(tmp_path_factory.mktemp("benchmark") / "text.onnx", y)


def run(capsys, *args):
    with pytest.raises(SystemExit) as stopped:
        main(["benchmark", *map(str, args), "--seconds", "0"])
    shown = capsys.readouterr()
    return stopped.value.code, shown.out + shown.err


def test_it_does_not_measure_for_ever(capsys, path):
    with pytest.raises(SystemExit):
        main(["benchmark", str(path), "--seconds", "inf"])

    assert "must be a finite number" in capsys.readouterr().err


def test_it_times_openvino_only_where_that_is_installed(capsys, path, monkeypatch):
    is_installed = find_spec("openvino") is not None
    assert bool(json.loads(run(capsys, path, "--json")[1])["openvino_ms"]) == is_installed
    assert sys.modules["openvino_telemetry"] is None

    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "OpenVINO" not in run(capsys, path)[1]


def test_it_shows_both_times_and_the_layers(capsys, path):
    status, shown = run(capsys, path, "--batch-size", 2)

    assert status == 0
    assert "x0 [2, 128], x1 [2, 128]" in shown
    assert all(
        words in shown for words in ("ONNX Runtime:", "times as fast", "sparse float", "95.0%")
    )
    assert "\x1b" not in shown


@pytest.mark.parametrize("shapes", ["x1=3,70", "3x70", "[3,70],[3,70]"])
def test_a_shape_also_sets_the_axes_of_that_name_elsewhere(capsys, path, shapes):
    found = json.loads(run(capsys, path, "--input-shape", shapes, "--threads", 2, "--json")[1])

    assert found["inputs"] == {"x0": [3, 70], "x1": [3, 70]}
    assert found["speedup"] == pytest.approx(found["onnxruntime_ms"] / found["engine_ms"])
    assert found["relative_error"] < 1e-6
    assert "engine" in {layer["runs_in"] for layer in found["layers"]}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--input-shape", "1,a"], "expected sizes"),
        (["--input-shape", f"{2**40},{2**40}"], "cannot make up 'x0'"),
        (["--input-shape", "x=1,8"], "no input 'x'"),
        (["--input-shape", "1,2,3"], "must have the shape"),
        (["--input-shape", "[1,8],[1,8],[1,8]"], "only 2 inputs"),
        (["--input-shape", "[1,8],[1,9]"], "cannot run on these inputs"),
        (["--input-shape", "2,8", "--batch-size", 3], "a batch of 3 does not fit"),
    ],
)
def test_a_mistake_is_named(capsys, path, args, message):
    status, shown = run(capsys, path, *args)

    assert status == 2
    assert message in shown

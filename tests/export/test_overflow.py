"""An INT8 file is right on a CPU without VNNI, in ONNX Runtime and in the engine."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager, export_onnx
from recipemgr.engine.graph.reading import read_graph
from recipemgr.export.runtime import int8_overflows
from tests.export.graphs import optimized

ERRORS = """
import sys, numpy
from recipemgr.engine import Engine
from recipemgr.engine.graph.reading import read_graph
from recipemgr.utils.onnx_runtime import open_session
from pathlib import Path

for path in map(Path, sys.argv[1:]):
    x, right = (numpy.load(path.with_name(name)) for name in ("x.npy", "y.npy"))
    handed_over = open_session(read_graph(path).original().SerializeToString())
    for session in (open_session(path), Engine(path), handed_over):
        (y,) = session.run(None, {"input": x})
        print(numpy.linalg.norm(y - right) / numpy.linalg.norm(right))
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Large weights on bright images, by the value of ``portable``."""
    folder, x = tmp_path_factory.mktemp("overflow"), torch.rand(4, 16, 6, 6) / 10 + 0.9
    model = nn.Sequential(
        *(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)),
    ).eval()
    for weight in model.parameters():
        nn.init.uniform_(weight, 0.9, 1)
    ScheduledModifierManager.from_yaml("int8").apply(model, calibration_dataloader=[x])
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", model(x).detach())
    return {
        portable: export_onnx(model, x, folder / f"{portable}.onnx", portable=portable).path
        for portable in (None, True, False)
    }


@pytest.mark.parametrize("portable", [None, True])
def test_the_engine_reads_a_guarded_file_as_plain_int8(files, portable):
    graph, plain = read_graph(files[portable]), read_graph(files[False])

    assert [node.op for node in graph.nodes] == [node.op for node in plain.nodes]
    stored = [graph.constant(node.inputs[0]) for node in graph.quantized.values()]
    assert [codes.dtype for codes in stored if codes.ndim > 1] == [np.int8] * 4


def test_onnx_runtime_keeps_one_branch_of_the_default_file(files):
    assert optimized(files[None]) == optimized(files[int8_overflows()])


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64")
    or "cpuid_fault" not in Path("/proc/cpuinfo").read_text()
    or not shutil.which("cc"),
    reason="hiding VNNI takes a compiler, and a system that can trap CPUID",
)
def test_without_vnni_only_the_unguarded_file_is_wrong_and_not_in_the_engine(files, tmp_path):
    source, library = Path(__file__).parents[2] / "benchmarks/only_avx2.c", tmp_path / "avx2.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)

    command = ["env", f"LD_PRELOAD={library}", sys.executable, "-c", ERRORS, *files.values()]
    errors = np.array(subprocess.check_output(command).split(), float).reshape(3, 3)

    assert (errors > 0.01).tolist() == [[False] * 3, [False] * 3, [True, False, False]]

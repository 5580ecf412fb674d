"""Machine code on disk: it saves compiling, and nothing that happens to it changes a result."""

import runpy
import shutil

import numpy as np
import pytest

from recipemgr.engine.kernels import code_cache, jit
from tests.engine.graphs import Net, in_kernels


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a small model as a new process would, and counts the kernels that it compiles."""
    monkeypatch.setenv("RECIPEMGR_CACHE", str(tmp_path))
    compile_it, kernels = jit._object_file, []
    monkeypatch.setattr(jit, "_object_file", lambda *a: kernels.append(a) or compile_it(*a))

    def run_model(operator="Neg"):
        kernels.clear()
        jit.compiled.cache_clear()
        code_cache._own_folder.cache_clear()
        net, x = Net(), np.float32([-1, 2, 3])
        (y,) = in_kernels(net.model(getattr(net, operator)(net.input(x))), net.feeds)
        assert y.tolist() == {"Neg": [1, -2, -3], "Abs": [1, 2, 3]}[operator]
        return len(kernels)

    return run_model


def test_a_kernel_is_compiled_once(run):
    assert run() > 0
    assert run() == 0
    assert run("Abs") == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[100:]])
def test_a_damaged_entry_is_compiled_again(run, tmp_path, damage):
    count = run()
    for entry in tmp_path.glob("kernels/*/*"):
        entry.write_bytes(damage(entry.read_bytes()))

    assert [run(), run()] == [count, 0]


def test_an_entry_under_another_name_is_not_used(run, tmp_path):
    count = run()
    first, second, *_ = tmp_path.glob("kernels/*/*")
    second.write_bytes(first.read_bytes())

    assert 0 < run() < count


def test_a_folder_that_cannot_be_made_only_costs_time(run, tmp_path):
    (tmp_path / "kernels").touch()

    assert run() == run() > 0


def test_a_folder_that_others_can_write_to_is_not_used(run, tmp_path):
    count = run()
    (tmp_path / "kernels").chmod(0o777)

    assert run() == count


def test_only_the_latest_versions_are_kept(run, tmp_path):
    (tmp_path / "kernels").mkdir(0o700)
    for number in range(40):
        (tmp_path / "kernels" / str(number)).mkdir()

    assert run() > 0
    assert len(list(tmp_path.glob("kernels/*"))) == code_cache._KEPT_VERSIONS
    assert run() == 0


def test_the_version_is_that_of_the_imported_code(tmp_path):
    (module := tmp_path / "engine/kernels/code_cache.py").parent.mkdir(parents=True)
    shutil.copy(code_cache.__file__, module)
    running = runpy.run_path(str(module))
    (tmp_path / "engine/upgraded.py").write_text("TILE = 4")

    assert running["_version"]() != runpy.run_path(str(module))["_version"]()

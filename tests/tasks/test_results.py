"""The folder of `compress` is whole or absent, and the user's own files in it stay."""

import errno
import json
from pathlib import Path

import pytest

from recipemgr import UserError
from recipemgr.tasks.results import staging

OLD = {"model.onnx": "old", "tokenizer.json": "old", "notes.txt": "mine", "checkpoint.pth": "mine"}
OLD["report.json"] = json.dumps({"candidates": [], "files": ["model.onnx", "tokenizer.json"]})
NEW = dict.fromkeys(["model.onnx", "recipe.yaml", "report.json"], "new")


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def held(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_it_appears_at_once_and_a_second_run_is_turned_away(tmp_path):
    folder = tmp_path / "a" / "out"
    with staging(folder, overwrite=False) as staged:
        fill(staged, NEW)
        with pytest.raises(UserError, match="another run is writing"), staging(folder, True):
            pass
        assert not folder.exists()
    assert (held(folder), list(folder.parent.iterdir())) == (NEW, [folder])


def test_overwriting_replaces_the_earlier_result_and_nothing_else(tmp_path):
    with staging(fill(tmp_path, OLD), overwrite=True) as staged:
        fill(staged, NEW)
    assert held(tmp_path) == NEW | {"notes.txt": "mine", "checkpoint.pth": "mine"}


def test_a_file_that_has_come_meanwhile_is_kept(tmp_path):
    with pytest.raises(UserError, match="exists"), staging(tmp_path, overwrite=False) as staged:
        fill(staged, NEW)
        fill(tmp_path, {"recipe.yaml": "mine"})
    assert held(tmp_path) == {"recipe.yaml": "mine"}


@pytest.mark.parametrize("failing", range(6))
def test_a_full_disk_at_any_step_leaves_the_earlier_result(tmp_path, monkeypatch, failing):
    rename, steps = Path.rename, iter(range(99))

    def unlucky(source, target):
        if next(steps) == failing:
            raise OSError(errno.ENOSPC, "full")
        rename(source, target)
        model = tmp_path / "model.onnx"  # a kill may come here, and must leave no mix to load
        assert not model.exists() or (tmp_path / "tokenizer.json").exists()

    monkeypatch.setattr(Path, "rename", unlucky)
    with pytest.raises(OSError, match="No space"), staging(fill(tmp_path, OLD), True) as staged:
        fill(staged, NEW)
    assert held(tmp_path) == OLD

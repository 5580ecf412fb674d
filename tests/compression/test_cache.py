"""Measurements are used again only if they are whole, and of this format."""

import shutil
from pathlib import Path

import pytest
from torch import nn

from recipemgr.compression import cache
from recipemgr.compression.cache import Cache

MODEL = nn.ReLU()
STORED = Path(__file__).with_name("cache-format-1")


def remembered(folder, fresh):
    return Cache(folder, MODEL, "a subject").value("rounding", lambda: fresh)


def test_a_stored_file_serves_only_its_own_format(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED, tmp_path / "cache")
    monkeypatch.setattr(cache, "FORMAT", 1)
    assert remembered(folder, {}) == {"fc": 0.25}
    monkeypatch.setattr(cache, "FORMAT", 2)
    assert remembered(folder, {"fc": 1.0}) == remembered(folder, {}) == {"fc": 1.0}


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:40],
        lambda b: b"[]",
        lambda b: b"\xff" + b,
        lambda b: b.replace(b"0.25", b"0.75"),
    ],
    ids=["empty", "cut off", "other JSON", "not text", "one digit"],
)
def test_a_damaged_file_is_measured_again(tmp_path, damage):
    remembered(tmp_path, 0.25)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert remembered(tmp_path, 0.5) == remembered(tmp_path, None) == 0.5


def test_a_folder_that_takes_no_file_costs_only_a_warning(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.warns(UserWarning, match="cannot be kept in .*taken"):
        assert remembered(tmp_path / "taken", 1) == 1

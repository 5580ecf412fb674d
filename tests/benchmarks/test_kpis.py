import dataclasses
import json
import math
import shutil

import pytest

from benchmarks import kpis
from benchmarks.accuracy import reference_recipe

STORED = json.loads(kpis.BASELINE.read_text())


def use_recipes(monkeypatch, recipes, **flags):
    quick = kpis.SUITES["quick"]
    changed = dataclasses.replace(quick, recipes=recipes, flags={**quick.flags, **flags})
    monkeypatch.setitem(kpis.SUITES, "quick", changed)


@pytest.mark.slow
def test_the_quick_set_holds_its_baseline(tmp_path):
    output = tmp_path / "runs" / "kpis.json"

    assert kpis.main(["--quick", "--output", str(output)]) == 0

    written = json.loads(output.read_text())
    assert list(written) == ["dense", "90", "90-int8"]
    assert all(list(run) == ["loss", "top1", "sparsity", "bytes"] for run in written.values())
    assert written["90-int8"]["bytes"] < written["90"]["bytes"] < written["dense"]["bytes"]


@pytest.mark.slow
def test_broken_recipes_fail_and_are_named(tmp_path, monkeypatch, capsys):
    broken = {
        "dense": reference_recipe().replace("init_lr: 0.05", "init_lr: 0.001"),
        "90": reference_recipe(0.9) + "    leave_enabled: False\n",
        "90-int8": reference_recipe(0.9),
    }
    use_recipes(monkeypatch, broken)

    assert kpis.main(["--quick", "--output", str(tmp_path / "kpis.json")]) == 1

    named = capsys.readouterr().err.strip().removeprefix("Regressions: ").split("; ")
    assert named == ["dense: loss", "dense: top1", "90: sparsity", "90: bytes", "90-int8: bytes"]


def test_an_update_replaces_only_the_runs_of_its_set(tmp_path, monkeypatch):
    baseline, output = tmp_path / "baseline.json", tmp_path / "kpis.json"
    shutil.copy(kpis.BASELINE, baseline)
    monkeypatch.setattr(kpis, "BASELINE", baseline)
    use_recipes(monkeypatch, {"dense": reference_recipe()}, rescale_epochs=1)

    assert kpis.main(["--quick", "--update", "--output", str(output)]) == 0

    quick = STORED["quick"] | {"runs": json.loads(output.read_text())}
    assert json.loads(baseline.read_text()) == STORED | {"quick": quick}


def missed(measured):
    full = STORED["full"]
    checks = kpis.compare(measured, {"90": full["runs"]["90"]}, full["tolerances"])
    return [check.what for check in checks if not check.met]


@pytest.mark.parametrize(
    ("name", "harmless", "worse"),
    [
        ("loss", 0.5, 1.1),
        ("top1", 1.1, 0.99),
        ("sparsity", 1, 0.999),
        ("sparsity", 1, 1.001),
        ("bytes", 0.5, 1.05),
        ("time", 0.5, 1.5),
    ],
)
def test_a_kpi_fails_only_in_its_bad_direction_or_as_nan(name, harmless, worse):
    run = STORED["full"]["runs"]["90"]

    assert missed({"90": run | {name: run[name] * harmless}}) == []
    assert missed({"90": run | {name: run[name] * worse}}) == [f"90: {name}"]
    assert missed({"90": run | {name: math.nan}}) == [f"90: {name}"]


def test_what_only_one_side_has_fails():
    run = STORED["full"]["runs"]["90"]

    assert missed({}) == [f"90: {name}" for name in run]
    assert missed({"90": run, "new": {"top1": 99.0}}) == ["new: top1"]


@pytest.mark.parametrize("name", kpis.SUITES)
def test_the_baseline_has_each_run_of_a_set(name):
    assert list(STORED[name]["runs"]) == list(kpis.SUITES[name].recipes)

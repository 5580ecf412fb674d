"""Train fixed, seeded runs, write their KPIs as JSON, and fail if one is worse than its baseline.

The baseline, and the tolerance of each KPI, are in kpis_baseline.json.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import reference_recipe
from benchmarks.measure import parser, report
from recipemgr import save_compact
from recipemgr.adapters.torchvision import load_dataset, train

BASELINE = Path(__file__).with_name("kpis_baseline.json")

Kpis = dict[str, dict[str, float]]  # by run, then by KPI


@dataclass(frozen=True)
class Suite:
    dataset: str
    flags: Mapping[str, Any]
    recipes: Mapping[str, str]  # by run
    timed: bool


_REFERENCE = {
    "dense": reference_recipe(),
    "90": reference_recipe(0.9),
    "90-int8": reference_recipe(0.9, int8=True),
}
SUITES = {
    "full": Suite(
        "fashion-mnist",
        {"arch_key": "lenet_300_100", "batch_size": 128, "rescale_epochs": 5, "workers": 2},
        {**_REFERENCE, "lenet-98": "lenet-98"},
        timed=True,
    ),
    "quick": Suite(
        "digits", {"arch_key": "small_cnn", "rescale_epochs": 10}, _REFERENCE, timed=False
    ),
}


def measure(suite: Suite, device: torch.device) -> Kpis:
    data = load_dataset(suite.dataset)
    flags = {**suite.flags, "dataset": data, "seed": 0, "device": str(device), "quiet": True}
    if suite.timed:  # or the first run would pay for every lazy import
        train(**flags | {"recipe": reference_recipe(0.9, int8=True), "rescale_epochs": 1})
    kpis, seconds = {}, {}
    for run, recipe in suite.recipes.items():
        start = time.process_time()  # other load on the machine moves it less than wall time
        result = train(recipe=recipe, **flags)
        seconds[run] = time.process_time() - start
        kpis[run] = {
            "loss": round(result.history[-1]["val_loss"], 4),
            "top1": round(result.top1, 2),
            "sparsity": round(result.sparsity, 5),
            "bytes": _compact_size(result.model),
        }
        if suite.timed:
            kpis[run]["time"] = round(seconds[run] / seconds["dense"], 2)
    return kpis


def _compact_size(model: torch.nn.Module) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save_compact(model, path)
        return path.stat().st_size


@dataclass(frozen=True)
class Check:
    what: str
    figure: str
    target: str
    met: bool


def compare(
    kpis: Kpis, baseline: Kpis, tolerances: Mapping[str, Mapping[str, float]]
) -> Iterator[Check]:
    """A tolerance says how far a KPI may `fall`, `rise`, or `grow` as a part of its baseline."""
    for run in {**baseline, **kpis}:
        measured, expected = kpis.get(run, {}), baseline.get(run, {})
        for name in {**expected, **measured}:
            what = f"{run}: {name}"
            if name not in measured:
                yield Check(what, "not measured", str(expected[name]), False)
            elif name not in expected:
                yield Check(what, str(measured[name]), "no baseline", False)
            else:
                yield _check(what, measured[name], expected[name], **tolerances[name])


def _check(
    what: str,
    value: float,
    base: float,
    fall: float | None = None,
    rise: float | None = None,
    grow: float | None = None,
) -> Check:
    if grow is not None:
        rise = base * grow
    limits = {}
    if fall is not None:
        limits[f"at least {base - fall:.7g}"] = value >= base - fall
    if rise is not None:
        limits[f"at most {base + rise:.7g}"] = value <= base + rise
    return Check(what, f"{value} (was {base})", ", ".join(limits), all(limits.values()))


def _write(path: Path, data: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n")


def main(arguments: Sequence[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--quick", action="store_true", help="the digits, without the timings")
    flags.add_argument("--output", type=Path, default=Path("runs/kpis.json"))
    flags.add_argument("--update", action="store_true", help="make these KPIs the baseline")
    args = flags.parse_args(arguments)
    name = "quick" if args.quick else "full"
    stored = json.loads(BASELINE.read_text())
    args.output.parent.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)  # sums and time ratios depend on the number of threads
    kpis = measure(SUITES[name], args.device)
    _write(args.output, kpis)
    checks = list(compare(kpis, stored[name]["runs"], stored[name]["tolerances"]))
    for check in checks:
        report(check.what, check.figure, check.target, check.met)
    print(f"The KPIs are in {args.output}.")
    if args.update:
        stored[name]["runs"] = kpis
        _write(BASELINE, stored)
        print(f"They are now the baseline, in {BASELINE}.")
    elif missed := [check.what for check in checks if not check.met]:
        print(f"Regressions: {'; '.join(missed)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

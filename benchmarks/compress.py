"""Does `compress` reach the speed-up that is asked for, and what does it lose?

    python -m benchmarks.compress DATA --models resnet18 --speedups 2 3 4

benchmarks/pretrained.py describes DATA.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks import measure, pretrained
from recipemgr import compress


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, metavar="DATA")
    flags.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    flags.add_argument("--speedups", nargs="+", type=float, default=[2, 3, 4])
    args = flags.parse_args()
    for name in args.models:
        task = pretrained.resnet(args.data, name)
        for goal in args.speedups:
            result = compress(task.model, task.calibration, speedup=goal)
            figure = f"{pretrained.accuracy(result.model, task.test):.2f} at {result.speedup:.2f}"
            measure.report(name, figure, f"{goal:g} times", result.speedup >= goal)


if __name__ == "__main__":
    main()

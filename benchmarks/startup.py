"""What importing recipemgr adds to importing torch, each time in a new process."""

from __future__ import annotations

import os
import subprocess
import sys

from benchmarks.measure import Spread, parser, report

ROUNDS = 9
_TIMED = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def main() -> None:
    parser(__doc__).parse_args()
    # The package defers its imports, so the second is what a program really waits for.
    for statement in ("import recipemgr", "from recipemgr import ScheduledModifierManager"):
        runs = [_python("-c", _TIMED.format(statement)) for _ in range(1 + ROUNDS)]
        extra = Spread.of([float(run.stdout) for run in runs[1:]])
        report(f"`{statement}`", f"{extra} s after torch", "at most 0.3", extra.median <= 0.3)

    imports = _python("-X", "importtime", "-m", "recipemgr", "--help").stderr.splitlines()
    loads_torch = any(line.rpartition("|")[2].strip() == "torch" for line in imports)
    report(
        "`recipemgr --help` imports torch", "yes" if loads_torch else "no", "no", not loads_torch
    )


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *arguments]
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as an installed package is
    return subprocess.run(command, env=cached, capture_output=True, text=True, check=True)


if __name__ == "__main__":
    main()

"""Run the benchmarks of speed, memory and size, each in a process of its own.

Those of accuracy take longer, and are run by name: python -m benchmarks.accuracy
"""

from __future__ import annotations

import subprocess
import sys

from benchmarks.measure import parser

BENCHMARKS = (
    "masks",
    "steps",
    "qat_step",
    "train_parity",
    "lightning_parity",
    "scaling",
    "startup",
    "deployment",
    "int8_speed",
    "engine",
    "shrinking",
)


def main() -> int:
    flags = parser(__doc__)
    flags.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    args = flags.parse_args()
    print("| What | Median (quartiles) | Target | |\n|---|---|---|---|", flush=True)
    commands = (
        [sys.executable, "-m", f"benchmarks.{name}", "--device", str(args.device)]
        for name in args.only
    )
    return max(subprocess.run(command, check=False).returncode != 0 for command in commands)


if __name__ == "__main__":
    sys.exit(main())

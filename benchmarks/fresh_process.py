"""What only a new process shows: the time to load a file, its first pass, and its memory.

``benchmarks.engine`` runs this, with a runtime, an ONNX file and an .npz file of inputs.
"""

from __future__ import annotations

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

from recipemgr.export.runtime import best_runtime, open_file


def main(runtime: str, file: str, stream: str) -> None:
    with np.load(stream) as arrays:
        calls: dict[str, dict[str, np.ndarray]] = {}
        for key in arrays:
            number, name = key.split("/")
            calls.setdefault(number, {})[name] = arrays[key]
    if runtime == "engine":
        best_runtime()  # imports it, off the clock
    times = [time.process_time()]
    session = open_file(file, 1, runtime)
    times.append(time.process_time())
    for _ in range(2):
        for feeds in calls.values():
            session.run(None, feeds)
        times.append(time.process_time())
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    figures = dict(zip(("load", "first", "second"), np.diff(times), strict=True))
    inputs = sum(array.nbytes for feeds in calls.values() for array in feeds.values())
    print(json.dumps(figures | {"megabytes": (1024 * int(peak) - inputs) / 1e6}))


if __name__ == "__main__":
    main(*sys.argv[1:])

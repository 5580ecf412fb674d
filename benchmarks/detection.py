"""YOLOv8n on generated shapes: the mAP50 and the latency of its dense and sparse INT8 exports.

A model that is already in the folder is not trained again.
"""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from timeit import Timer

import numpy as np

from benchmarks.measure import parser, report
from benchmarks.shapes import QUIET, offline_yolo, write_dataset
from recipemgr import ScheduledModifierManager, sparsity_report
from recipemgr.adapters.ultralytics import RecipeCallback, export_yolo
from recipemgr.engine import Engine
from recipemgr.utils.onnx_runtime import open_session

SIZE, DENSE_EPOCHS, SPARSE_EPOCHS = 96, 24, 12
TIMED_SIZES, TURNS = (SIZE, 320), 20
TRAINING = {"imgsz": SIZE, "batch": 16, "nbs": 16, "mosaic": 0.0, "scale": 0.2, "val": False}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--folder", type=Path, default=Path("runs/detection"), help="for all files")
    args = flags.parse_args()
    folder = args.folder.resolve()
    yolo = offline_yolo(folder)
    data = write_dataset(folder / "data", SIZE, train=512, val=256)
    training = {"data": data, "project": folder, "exist_ok": True, "device": args.device}
    training |= TRAINING | QUIET

    weights = {name: folder / name / "weights/best.pt" for name in ("dense", "sparse")}
    if not weights["dense"].exists():
        yolo("yolov8n.yaml").train(name="dense", epochs=DENSE_EPOCHS, **training)
    if not weights["sparse"].exists():
        manager = ScheduledModifierManager.from_yaml("yolo").rescaled(SPARSE_EPOCHS)
        RecipeCallback(manager).attach(model := yolo(weights["dense"]))
        model.train(name="sparse", epochs=SPARSE_EPOCHS, **training)

    files = {
        (name, size): export_yolo(yolo(path), folder / f"{name}-{size}.onnx", size).path
        for name, path in weights.items()
        for size in TIMED_SIZES
    }
    scoring = {"data": data, "project": folder, "exist_ok": True, "plots": False, "device": "cpu"}
    dense, sparse = (yolo(files[name, SIZE]).val(**scoring).box for name in weights)
    share = sparsity_report(yolo(weights["sparse"]).model).sparsity
    drop = 100 * (dense.map50 - sparse.map50)
    figure = (
        f"{100 * sparse.map50:.1f} against {100 * dense.map50:.1f} dense "
        f"(mAP50-95 {100 * sparse.map:.1f} against {100 * dense.map:.1f})"
    )
    report(f"mAP50 at {share:.1%} sparsity with INT8", figure, "at most 3 lower", drop <= 3)
    for size in TIMED_SIZES:
        _report_latency(size, files["dense", size], files["sparse", size])


def _report_latency(size: int, dense: Path, sparse: Path) -> None:
    feeds = {"images": np.random.default_rng(0).random((1, 3, size, size), np.float32)}
    sessions = open_session(dense, 1), open_session(sparse, 1), Engine(sparse)
    timers = [Timer(partial(each.run, None, feeds), timer=time.process_time) for each in sessions]
    turns = [[min(timer.repeat(3, number=1)) for timer in timers] for _ in range(TURNS)]
    before, runtime, engine = np.min(turns, axis=0)
    figure = (
        f"{before / engine:.2f} times as fast in the engine, and {before / runtime:.2f} in ONNX "
        f"Runtime, where the dense model takes {1000 * before:.2f} ms"
    )
    report(
        f"Sparse INT8 at {size} px", figure, "faster in the engine", engine < min(before, runtime)
    )


if __name__ == "__main__":
    main()

"""The sparse engine against ONNX Runtime on the same file, and its speed against sparsity.

Only time is measured here, so the CNNs have random weights. Each layer is pruned by magnitude to
the same sparsity. The stem, depthwise layers and embeddings stay dense. INT8 files have no guard
against overflow, which only ONNX Runtime would need, and which would slow it down.

To measure AVX2 on a newer CPU, see only_avx2.c.
"""

from __future__ import annotations

import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torchvision import models
from transformers import AutoModelForSequenceClassification

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.workloads import as_if_trained, pruning
from recipemgr import ScheduledModifierManager, export_onnx
from recipemgr.engine import Engine
from recipemgr.engine.kernels.targets import host_targets
from recipemgr.utils.onnx_runtime import open_session

ROUNDS = 30
CPU = torch.device("cpu")
SPARSITIES = (0, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)
HAS_DOT_PRODUCT = host_targets()[0].dot != "pairs"
Inputs = dict[str, Tensor]


def cnn(build: Callable[[], nn.Module]) -> tuple[nn.Module, Inputs]:
    return as_if_trained(build()), {"x": torch.randn(1, 3, 224, 224)}


def distilbert() -> tuple[nn.Module, Inputs]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    mask = (torch.arange(128) < 100).long()[None]
    inputs = {"input_ids": torch.randint(1000, 20000, (1, 128)), "attention_mask": mask}
    return AutoModelForSequenceClassification.from_pretrained(name).eval(), inputs


def exported(
    model: nn.Module, inputs: Inputs, path: Path, sparsity: float, int8: bool, **pattern: str
) -> Path:
    if path.exists():
        return path
    model = copy.deepcopy(model)
    names = [
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.shape[1] > 3
    ]
    if sparsity:
        ScheduledModifierManager.from_yaml(pruning(sparsity, params=names, **pattern)).apply(model)
    if int8:
        ScheduledModifierManager.from_yaml("int8").apply(model, calibration_dataloader=[inputs])
    export_onnx(model, inputs, path, input_names=list(inputs), portable=False)
    return path


def race(inputs: Inputs, rounds: int = ROUNDS, **sessions: object) -> dict[str, list[float]]:
    """Each runs once off the clock before its turn, as the other has taken the caches."""
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    calls = {name: partial(session.run, None, feeds) for name, session in sessions.items()}
    return interleaved(calls, rounds, CPU, resets=calls)


def against_runtime(
    what: str, path: Path, inputs: Inputs, target: float, judged: bool = True
) -> None:
    seconds = race(inputs, ours=Engine(path), peer=open_session(path))
    faster = ratio(seconds["peer"], seconds["ours"])
    ours, peer = (1000 * Spread.of(seconds[name]).median for name in ("ours", "peer"))
    figure = f"{faster} times as fast: {ours:.1f} ms against {peer:.1f}"
    met = faster.median >= target if judged else None
    report(f"{what}, against ONNX Runtime", figure, f"at least {target}", met)


def loading(what: str, path: Path, inputs: Inputs) -> None:
    """In a new process, as kernels are compiled once in each."""
    script = f"""
import time, numpy
from recipemgr.engine import Engine
start = time.perf_counter()
Engine({str(path)!r})(numpy.zeros((1, 3, 224, 224), "float32"))
print(time.perf_counter() - start)
"""
    seconds = float(subprocess.check_output([sys.executable, "-c", script]))
    report(f"{what}: loading and a first call", f"{seconds:.1f} s", "at most 3", seconds <= 3)
    size = Engine(path).profile(**inputs).nbytes / 1e6
    report(f"{what}: packed weights and buffers", f"{size:.0f} MB", "at most 60", size <= 60)


def two_threads(what: str, path: Path, inputs: Inputs) -> None:
    engines = {"one": Engine(path), "two": Engine(path, threads=2)}
    for batch, target in ((1, 1.3), (8, 1.7)):
        stacked = {name: torch.cat([tensor] * batch) for name, tensor in inputs.items()}
        seconds = race(stacked, ROUNDS // batch + 5, **engines)
        faster = ratio(seconds["one"], seconds["two"])
        title = f"{what}: two threads against one, batch {batch}"
        report(title, faster, f"at least {target}", faster.median >= target)


def targets(folder: Path) -> None:
    """The INT8 targets are for CPUs with no dot product. On others, blocks of 4 have their own."""
    for name, (model, inputs), of_float, of_int8 in (
        ("ResNet-50", cnn(models.resnet50), 3.5, 3.2),
        ("DistilBERT", distilbert(), 3, 2.5),
        ("MobileNetV2", cnn(models.mobilenet_v2), 1.5, 1.8),
    ):
        for kind, target in (("float", of_float), ("INT8", of_int8)):
            path = exported(model, inputs, folder / f"{name}-90-{kind}.onnx", 0.9, kind == "INT8")
            judged = kind == "float" or not HAS_DOT_PRODUCT
            against_runtime(f"{name} at 90%, {kind}", path, inputs, target, judged)
            if name == "ResNet-50":
                loading(f"{name}, {kind}", path, inputs)
                two_threads(f"{name}, {kind}", path, inputs)
        path = folder / f"{name}-90-block4.onnx"
        exported(model, inputs, path, 0.9, True, mask_type="block4")

        against_runtime(f"{name} at 90% in blocks of 4, INT8", path, inputs, 2, HAS_DOT_PRODUCT)


def others(folder: Path) -> None:
    """Where zeros gain little or nothing, the engine must not lose."""
    for name, build in (
        ("ResNet-18", models.resnet18),
        ("EfficientNet-B0", models.efficientnet_b0),
    ):
        model, inputs = cnn(build)
        for kind in ("float", "INT8"):
            dense = exported(model, inputs, folder / f"{name}-{kind}.onnx", 0, kind == "INT8")
            for sparsity in (0, 0.5, 0.7):
                path = thinned(dense, sparsity)
                against_runtime(f"{name} at {sparsity:.0%}, {kind}", path, inputs, 0.95)


def thinned(path: Path, sparsity: float) -> Path:
    """The file with random zeros put in, which takes far less time than another export."""
    model, random = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1 and min(tensor.dims[:2]) > 3:
            weights = onnx.numpy_helper.to_array(tensor)
            kept = weights * (random.random(weights.shape) >= sparsity)
            tensor.CopyFrom(onnx.numpy_helper.from_array(kept, tensor.name))
    onnx.save(model, path.with_stem("thinned"))
    return path.with_stem("thinned")


def plot(folder: Path, output: Path) -> None:
    model, inputs = cnn(models.resnet50)
    files = {
        k: exported(model, inputs, folder / f"ResNet-50-{k}.onnx", 0, k == "INT8")
        for k in ("INT8", "float")
    }
    dense = open_session(files["float"])
    figure, axis = plt.subplots(figsize=(7, 3.8), layout="constrained")

    def speed_up(session: object) -> float:
        seconds = race(inputs, ROUNDS // 3, dense=dense, other=session)
        return ratio(seconds["dense"], seconds["other"]).median

    for (kind, path), color in zip(files.items(), ("C1", "C0"), strict=True):
        speeds = [speed_up(Engine(thinned(path, sparsity))) for sparsity in SPARSITIES]
        percents = [100 * sparsity for sparsity in SPARSITIES]
        axis.plot(percents, speeds, "o-", color=color, label=f"engine, {kind}")
        flat = speed_up(open_session(path))
        axis.axhline(flat, color=color, linestyle=":", label=f"ONNX Runtime, {kind}")
    axis.set(xlabel="sparsity (%)", ylabel="times as fast as dense float", ylim=(0, None))
    axis.set_title(f"ResNet-50, one image on one thread ({host_targets()[0].name})")
    axis.grid(alpha=0.3)
    axis.legend()
    figure.savefig(output, dpi=110)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--plot", type=Path, help="Only draw speed against sparsity, to this file.")
    flags.add_argument("--folder", type=Path, help="Keeps the exported files for another run.")
    args = flags.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        if args.plot:
            plot(folder, args.plot)
        else:
            targets(folder)
            others(folder)


if __name__ == "__main__":
    main()

"""The files that are deployed: their speed in ONNX Runtime, their agreement, and their size.

ONNX Runtime runs on one thread of the CPU. `--device` is where the models are trained.
"""

from __future__ import annotations

import copy
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torchvision.models import mobilenet_v2, resnet50

from benchmarks.int8 import quantize_static, quantized
from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.workloads import as_if_trained, pruning
from recipemgr import ScheduledModifierManager, export_onnx, save_compact
from recipemgr.adapters.torchvision import load_classifier, train
from recipemgr.export.runtime import Session, int8_overflows
from recipemgr.utils.onnx_runtime import onnxruntime

ROUNDS = 60
CPU = torch.device("cpu")
FLOAT_KERNELS = ("Conv", "FusedConv", "NhwcFusedConv", "Add")


def speed(model: nn.Module, images: Tensor, folder: Path) -> Path:
    """Returns the default export. Without VNNI that avoids an overflow, and the peer does not."""
    image, int8 = images[:1], quantized(model, [images])
    files = {name: folder / f"{name}.onnx" for name in ("float", "peer", "ours", "unguarded")}
    export_onnx(model, image, files["float"])
    export_onnx(int8, image, files["ours"])
    quantize_static(files["float"], files["peer"], [images])
    if guarded := int8_overflows():
        export_onnx(int8, image, files["unguarded"], portable=False)
    sessions = {name: Session(path) for name, path in files.items() if path.exists()}
    calls = {name: partial(session, image) for name, session in sessions.items()}
    seconds = interleaved(calls, ROUNDS, CPU, clock=time.process_time)

    faster, usual = ratio(seconds["float"], seconds["ours"]), Spread.of(seconds["float"]).median
    figure = f"{faster} times as fast as {usual * 1000:.0f} ms"
    met = None if guarded else faster.median >= 3
    report("INT8 ResNet-50 against our float export", figure, "at least 3, with VNNI", met)
    for name, export in (("ours", "the default export"), ("unguarded", "`portable=False`")):
        if name in sessions:
            cost = ratio(seconds[name], seconds["peer"])
            what = f"Latency of INT8 ResNet-50 with {export}, against `onnxruntime.quantization`"
            report(what, cost, "at most 1.05", cost.median <= 1.05)
    return files["ours"]


def fusion(name: str, path: Path) -> None:
    optimized = path.with_name("optimized.onnx")
    options = onnxruntime().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(optimized), 3
    onnxruntime().InferenceSession(path, options, ["CPUExecutionProvider"])
    kernels = Counter(node.op_type for node in onnx.load(optimized).graph.node)
    left = sum(kernels[kernel] for kernel in FLOAT_KERNELS)
    figure = f"{left}, beside {kernels['QLinearConv'] + kernels['QLinearAdd']} in integers"
    report(f"Float Conv and Add left in {name}", figure, "0", left == 0)


@torch.no_grad()
def agreement(checkpoint: Path, folder: Path) -> None:
    classifier, path = load_classifier(checkpoint), folder / "trained.onnx"
    export_onnx(classifier.model, classifier.example_input, path)
    session = Session(path)
    same = torch.cat(
        [classifier.model(x).argmax(1) == session(x).argmax(1) for x, _ in classifier.loader()]
    )
    share = 100 * same.double().mean().item()
    what = "Top-1 agreement with PyTorch, pruned INT8 `small_cnn` on Fashion-MNIST"
    report(what, f"{share:.2f}% of {len(same):,} images", "at least 99.5", share >= 99.5)


def sizes(model: nn.Module, images: Tensor, folder: Path) -> None:
    dense, compact = folder / "dense.pth", folder / "compact.safetensors"
    torch.save(model.state_dict(), dense)
    pruned = copy.deepcopy(model)
    ScheduledModifierManager.from_yaml(pruning(0.9, params="__ALL_PRUNABLE__")).apply(pruned)
    for kind, saved, limit in (("float", pruned, 15), ("INT8", quantized(pruned, [images]), 7)):
        save_compact(saved, compact)
        share = 100 * compact.stat().st_size / dense.stat().st_size
        figure = f"{share:.1f}% of {dense.stat().st_size / 1e6:.0f} MB"
        report(f"Compact ResNet-50 at 90%, {kind}", figure, f"at most {limit}", share <= limit)


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images, resnet = torch.randn(4, 3, 224, 224), as_if_trained(resnet50())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fusion("ResNet-50", speed(resnet, images, folder))
        mobile = quantized(as_if_trained(mobilenet_v2()), [images])
        fusion("MobileNetV2", export_onnx(mobile, images[:1], folder / "mobile.onnx").path)
        sizes(resnet, images, folder)
        flags = {"dataset": "fashion-mnist", "arch_key": "small_cnn", "batch_size": 128}
        flags |= {"device": str(device), "output_dir": folder, "quiet": True}
        agreement(train(recipe="prune-quantize", rescale_epochs=1, **flags).checkpoint, folder)


if __name__ == "__main__":
    main()

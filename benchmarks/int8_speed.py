"""The speed of default INT8 exports in ONNX Runtime, beside its own two quantizers.

One thread, a fixed batch of one, and CPU time. No file guards against overflow.
DistilBERT is downloaded, because its weights decide which ranges are dynamic.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.int8 import quantize_dynamic, quantize_static, quantized
from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.pretrained import DISTILBERT
from benchmarks.workloads import as_if_trained
from recipemgr import export_onnx
from recipemgr.export.runtime import Session

ROUNDS = 40
PEERS = ("quantize_static", "quantize_dynamic")

Workload = tuple[nn.Module, Tensor]


def on_images(build: Callable[[], nn.Module]) -> Workload:
    return as_if_trained(build()), torch.randn(4, 3, 224, 224)


def vit_small() -> nn.Module:
    model = models.VisionTransformer(224, 16, 12, 6, 384, 1536)
    model.heads.head.reset_parameters()  # it starts at zero
    return model


def distilbert() -> Workload:
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    cut = {"max_length": 128, "truncation": True, "return_overflowing_tokens": True}
    tokens = torch.tensor(AutoTokenizer.from_pretrained(DISTILBERT)(text, **cut)["input_ids"][:4])
    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval(), tokens


def yolo() -> Workload:
    from benchmarks.shapes import offline_yolo

    with tempfile.TemporaryDirectory() as folder:
        model = as_if_trained(offline_yolo(Path(folder))("yolov8n.yaml").model.train())
    model.model[-1].export = True  # it then returns only the decoded boxes
    return model, torch.rand(4, 3, 320, 320)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "MobileNetV3-Large": partial(on_images, models.mobilenet_v3_large),
    "EfficientNet-B0": partial(on_images, models.efficientnet_b0),
    "ConvNeXt-Tiny": partial(on_images, models.convnext_tiny),
    "ViT-S/16": partial(on_images, vit_small),
    "DistilBERT": distilbert,
    "YOLOv8n": yolo,
}


def write_files(model: nn.Module, inputs: Tensor, folder: Path) -> dict[str, Path]:
    files = {kind: folder / f"{kind}.onnx" for kind in ("float", *PEERS, "ours")}
    export_onnx(model, inputs[:1], files["float"], dynamic_batch=False)
    quantize_static(files["float"], files["quantize_static"], inputs.split(1))
    quantize_dynamic(files["float"], files["quantize_dynamic"])
    int8 = quantized(model, [inputs])
    export_onnx(int8, inputs[:1], files["ours"], dynamic_batch=False, portable=False)
    return files


def compare(name: str, inputs: Tensor, files: Mapping[str, Path]) -> None:
    calls = {kind: partial(Session(path), inputs[:1]) for kind, path in files.items()}
    seconds = interleaved(calls, ROUNDS, torch.device("cpu"), clock=time.process_time)
    usual = {kind: Spread.of(times).median for kind, times in seconds.items()}
    peer = min(PEERS, key=usual.__getitem__)
    speed, gain = (ratio(seconds[other], seconds["ours"]) for other in (peer, "float"))
    figure = f"{speed}; {gain.median:.2f} times float's {1000 * usual['float']:.1f} ms"
    report(f"Speed of INT8 {name} against `{peer}`", figure, "at least 0.95", speed.median >= 0.95)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--models", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    torch.set_num_threads(1)
    for name in flags.parse_args().models:
        torch.manual_seed(0)
        model, inputs = WORKLOADS[name]()
        with tempfile.TemporaryDirectory() as folder:
            compare(name, inputs, write_files(model, inputs, Path(folder)))


if __name__ == "__main__":
    main()

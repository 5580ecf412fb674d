"""The speed of default INT8 exports in ONNX Runtime, beside its own two quantizers.

One thread, a fixed batch of one, and CPU time. No file guards against overflow.
DistilBERT is downloaded, because its weights decide which ranges are dynamic.
"""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.workloads import as_if_trained
from recipemgr import ScheduledModifierManager, export_onnx
from recipemgr.export.runtime import Session
from recipemgr.utils.onnx_runtime import onnxruntime

ROUNDS = 20
INT8 = "- !QuantizationModifier {start_epoch: 0}\n"

Workload = tuple[nn.Module, Tensor]


def on_images(build: Callable[[], nn.Module]) -> Workload:
    return as_if_trained(build()), torch.randn(4, 3, 224, 224)


def vit_small() -> nn.Module:
    model = models.VisionTransformer(224, 16, 12, 6, 384, 1536)
    model.heads.head.reset_parameters()  # it starts at zero
    return model


def distilbert() -> Workload:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    cut = {"max_length": 128, "truncation": True, "return_overflowing_tokens": True}
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, **cut)["input_ids"][:4])
    return AutoModelForSequenceClassification.from_pretrained(name).eval(), tokens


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


def quantize_static(source: Path, target: Path, inputs: Tensor) -> None:
    onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"input": inputs.numpy()}])

        def get_next(self) -> dict | None:
            return next(self.batches, None)

    logging.disable(logging.WARNING)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, target, Reader(), per_channel=True, activation_type=unsigned
    )


def quantize_dynamic(source: Path, target: Path) -> None:
    """At its fastest: its convolutions would be several times slower than float ones."""
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target, ["MatMul", "Gemm"], per_channel=True)


def files_in(folder: Path) -> dict[str, Path]:
    names = ("float", "quantize_static", "quantize_dynamic", "ours")
    return {name: folder / f"{name}.onnx" for name in names}


def write_peers(model: nn.Module, inputs: Tensor, files: Mapping[str, Path]) -> None:
    export_onnx(model, inputs[:1], files["float"], dynamic_batch=False)
    quantize_static(files["float"], files["quantize_static"], inputs)
    quantize_dynamic(files["float"], files["quantize_dynamic"])


def write_ours(model: nn.Module, inputs: Tensor, files: Mapping[str, Path]) -> None:
    ScheduledModifierManager.from_yaml(INT8).apply(model, calibration_dataloader=[inputs])
    export_onnx(model, inputs[:1], files["ours"], dynamic_batch=False, portable=False)


def compare(name: str, inputs: Tensor, files: Mapping[str, Path]) -> None:
    calls = {kind: partial(Session(path), inputs[:1]) for kind, path in files.items()}
    seconds = interleaved(calls, ROUNDS, torch.device("cpu"), clock=time.process_time)
    usual = {kind: Spread.of(times).median for kind, times in seconds.items()}
    peer = min(("quantize_static", "quantize_dynamic"), key=usual.__getitem__)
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
            files = files_in(Path(folder))
            write_peers(model, inputs, files)
            write_ours(model, inputs, files)
            compare(name, inputs, files)


if __name__ == "__main__":
    main()

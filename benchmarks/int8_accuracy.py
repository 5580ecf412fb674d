"""The accuracy of the bundled recipe `int8`, beside onnxruntime.quantization, with no training.

The classifiers are exported, and scored in ONNX Runtime. pretrained.py says what DATA must hold.
The part `methods` compares the ways to set a range, on the calibration photos alone.
"""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor, nn

from benchmarks import pretrained
from benchmarks.int8 import by_name, quantize_dynamic, quantize_static, quantized
from benchmarks.measure import parser, report
from benchmarks.pretrained import Task
from recipemgr import export_onnx
from recipemgr.export.runtime import Session
from recipemgr.quantization.calibration import Method

RESNETS = ("resnet18", "resnet50")
LANGUAGE_MODELS = {"smollm2": (pretrained.SMOLLM2, 21), "distilgpt2": (pretrained.DISTILGPT2, None)}
PARTS = (*RESNETS, "distilbert", *LANGUAGE_MODELS, "methods")


def classifier(name: str, task: Task) -> None:
    """The peer is the quantizer that ONNX Runtime advises: dynamic for text, and else static."""
    batches = [inputs for inputs, _ in task.calibration]
    is_text = not isinstance(batches[0], Tensor)
    example = batches[-1] if is_text else batches[0][:1]
    axes = {key: {1: "tokens"} for key in example} if is_text else None
    with tempfile.TemporaryDirectory() as folder:
        files = {kind: Path(folder, f"{kind}.onnx") for kind in ("float", "ours", "peer")}
        export_onnx(task.model, example, files["float"], dynamic_axes=axes)
        export_onnx(quantized(task.model, batches), example, files["ours"], dynamic_axes=axes)
        if is_text:
            quantize_dynamic(files["float"], files["peer"])
        else:
            quantize_static(files["float"], files["peer"], batches)
        hits = {kind: _hits(Session(path), task) for kind, path in files.items()}
    dense, ours, theirs = (100 * hits[kind].double().mean().item() for kind in files)
    # Two standard errors of a paired difference, from the samples on which the two disagree.
    noise = 200 * math.sqrt((hits["ours"] != hits["peer"]).sum()) / len(hits["ours"])
    report(f"{name}, INT8 against float", f"{ours:.2f}, {dense:.2f}", "within 1", ours >= dense - 1)
    what = f"{name}, INT8 against `onnxruntime.quantization`"
    report(what, f"{ours:.2f}, {theirs:.2f}", f"within {noise:.2f}", ours >= theirs - noise)


def _hits(session: Session, task: Task) -> Tensor:
    return torch.cat([session(**by_name(x)).argmax(1) == labels for x, labels in task.test])


def language_model(name: str, task: Task, limit: float | None) -> None:
    models = (task.model, quantized(task.model, task.calibration))
    dense, ours = (pretrained.perplexity(model, task.test) for model in models)
    what, figure = f"Perplexity of {name}, INT8 against float", f"{ours:.2f}, {dense:.2f}"
    report(what, figure, f"at most {limit}" if limit else "", ours <= limit if limit else None)


def methods(name: str, task: Task) -> None:
    """How far the predictions move on half the calibration photos, calibrated on the others."""
    seen, held_out = task.calibration[::2], task.calibration[1::2]

    def predictions(model: nn.Module) -> Tensor:
        return torch.cat([model(images) for images, _ in held_out]).log_softmax(1)

    wanted, figures = predictions(task.model), []
    for method in get_args(Method):
        recipe = f"- !QuantizationModifier {{calibration_method: {method}}}\n"
        got = predictions(quantized(task.model, seen, recipe))
        divergence = nn.functional.kl_div(got, wanted, reduction="batchmean", log_target=True)
        figures.append(f"{method} {divergence:.4f}")
    report(f"KL divergence from float, {name}", ", ".join(figures), "", None)


@torch.no_grad()
def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("data", type=Path, metavar="DATA")
    flags.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = flags.parse_args()
    torch.set_num_threads(1)
    for part in args.only:
        if part in RESNETS:
            classifier(part, pretrained.resnet(args.data, part))
        elif part == "distilbert":
            classifier(part, pretrained.distilbert(args.data))
        elif part in LANGUAGE_MODELS:
            name, limit = LANGUAGE_MODELS[part]
            language_model(part, pretrained.language_model(args.data, name), limit)
        else:
            for name in RESNETS:
                methods(name, pretrained.resnet(args.data, name))


if __name__ == "__main__":
    main()

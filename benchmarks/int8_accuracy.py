"""The accuracy of the bundled recipe `int8`, beside onnxruntime.quantization, with no training.

The classifiers are exported, and scored in ONNX Runtime. `--data` is a folder that holds:

- photos/calibration and photos/test: 224 px crops of ImageNet photographs (Deng et al., 2009; from
  github.com/EliSchwartz/imagenet-sample-images), each named by its class index, as in 007.jpg;
- sst2/train.tsv and sst2/dev.tsv: GLUE's SST-2 (Socher et al., 2013);
- wikitext-2/valid.txt and wikitext-2/test.txt: the word-level release (Merity et al., 2016).

The models are downloaded from the Hugging Face Hub. `--only methods` compares the ways to set a
range, on the calibration photos alone.
"""

from __future__ import annotations

import copy
import csv
import logging
import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torchvision.io import decode_image
from torchvision.transforms.functional import normalize
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.measure import parser, report
from recipemgr import ScheduledModifierManager, export_onnx
from recipemgr.export.runtime import Session
from recipemgr.utils.onnx_runtime import onnxruntime

Batch = dict[str, Tensor]

PHOTO_MODELS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE_MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", 21),
    "distilgpt2": ("distilbert/distilgpt2", None),
}
PARTS = (*PHOTO_MODELS, "distilbert", *LANGUAGE_MODELS, "methods")


def quantized(model: nn.Module, batches: Iterable[object], recipe: str = "int8") -> nn.Module:
    model = copy.deepcopy(model)
    ScheduledModifierManager.from_yaml(recipe).apply(model, calibration_dataloader=batches)
    return model


def photos(folder: Path) -> tuple[list[Batch], Tensor]:
    files = sorted(folder.glob("*.jpg"))
    images = torch.stack([decode_image(str(file), "RGB") for file in files]) / 255
    images = normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return [{"x": part} for part in images.split(4)], torch.tensor([int(f.stem) for f in files])


def sentences(path: Path, count: int | None = None) -> tuple[list[Batch], Tensor]:
    """In order of length, so that there is little padding."""
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:count]
    rows.sort(key=lambda row: len(row["sentence"]))
    tokenizer, texts = AutoTokenizer.from_pretrained(DISTILBERT), [row["sentence"] for row in rows]
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batches = [dict(tokenizer(texts[i : i + 16], **options)) for i in range(0, len(texts), 16)]
    return batches, torch.tensor([int(row["label"]) for row in rows])


def quantize_statically(source: Path, target: Path, batches: list[Batch]) -> None:
    from onnxruntime import quantization

    feeds = iter([{name: value.numpy() for name, value in batch.items()} for batch in batches])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, target, Reader(), per_channel=True, activation_type=unsigned
    )


def quantize_dynamically(source: Path, target: Path, _: list[Batch]) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target, ["MatMul", "Gemm"], per_channel=True)


def classifier(
    name: str,
    model: nn.Module,
    calibration: list[Batch],
    test: tuple[list[Batch], Tensor],
    peer: Callable[[Path, Path, list[Batch]], None],
) -> None:
    (batches, labels), example = test, calibration[-1]
    axes = {key: {1: "tokens"} for key, value in example.items() if value.dim() == 2}
    options = {"input_names": list(example), "dynamic_axes": axes}
    with tempfile.TemporaryDirectory() as folder:
        files = {kind: Path(folder, f"{kind}.onnx") for kind in ("float", "ours", "peer")}
        export_onnx(model, example, files["float"], **options)
        export_onnx(quantized(model, calibration), example, files["ours"], **options)
        peer(files["float"], files["peer"], calibration)
        right = {}
        for kind, path in files.items():
            session = Session(path)
            right[kind] = torch.cat([session.run(b)[0].argmax(1) for b in batches]) == labels
    dense, ours, theirs = (100 * right[kind].double().mean().item() for kind in files)
    # Two standard errors of a paired difference, from the samples on which the two disagree.
    noise = 200 * math.sqrt((right["ours"] != right["peer"]).sum()) / len(labels)
    report(f"{name}, INT8 against float", f"{ours:.2f}, {dense:.2f}", "within 1", ours >= dense - 1)
    what = f"{name}, INT8 against `onnxruntime.quantization`"
    report(what, f"{ours:.2f}, {theirs:.2f}", f"within {noise:.2f}", ours >= theirs - noise)


def language_model(name: str, limit: float | None, folder: Path) -> None:
    """The first 8 windows of 512 tokens, after calibrating on 32 windows of 256."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    valid, test = (
        torch.tensor(tokenizer.encode(path.read_text("utf-8"), add_special_tokens=False))
        for path in (folder / "valid.txt", folder / "test.txt")
    )
    windows = torch.stack([valid[i * (len(valid) // 32) :][:256] for i in range(32)])

    def perplexity(model: nn.Module) -> float:
        losses = [model(ids, labels=ids).loss for ids in test[: 8 * 512].view(4, 2, 512)]
        return torch.stack(losses).mean().exp().item()

    dense, ours = perplexity(model), perplexity(quantized(model, windows.split(4)))
    what, figure = f"Perplexity of {name}, INT8 against float", f"{ours:.2f}, {dense:.2f}"
    report(what, figure, f"at most {limit}" if limit else "", ours <= limit if limit else None)


def methods(batches: list[Batch]) -> None:
    """How far the predictions move on 32 photos, after calibrating on 32 others."""
    for name in PHOTO_MODELS.values():
        model = timm.create_model(name, pretrained=True).eval()

        def predictions(model: nn.Module) -> Tensor:
            return torch.cat([model(**batch) for batch in batches[1::6][:8]]).log_softmax(1)

        wanted, figures = predictions(model), []
        for method in ("minmax", "percentile", "mse"):
            recipe = f"- !QuantizationModifier {{calibration_method: {method}}}\n"
            got = predictions(quantized(model, batches[::6][:8], recipe))
            divergence = nn.functional.kl_div(got, wanted, reduction="batchmean", log_target=True)
            figures.append(f"{method} {divergence:.4f}")
        report(f"KL divergence from float, {name}", ", ".join(figures), "", None)


@torch.no_grad()
def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--data", type=Path, required=True)
    flags.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = flags.parse_args()
    torch.set_num_threads(1)
    onnxruntime()
    logging.disable(logging.WARNING)
    for part in args.only:
        if part in LANGUAGE_MODELS:
            language_model(*LANGUAGE_MODELS[part], args.data / "wikitext-2")
        elif part == "distilbert":
            model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
            calibration, _ = sentences(args.data / "sst2/train.tsv", 256)
            test = sentences(args.data / "sst2/dev.tsv")
            classifier("DistilBERT", model, calibration, test, quantize_dynamically)
        elif part == "methods":
            methods(photos(args.data / "photos/calibration")[0])
        else:
            model = timm.create_model(PHOTO_MODELS[part], pretrained=True).eval()
            calibration, _ = photos(args.data / "photos/calibration")
            test = photos(args.data / "photos/test")
            classifier(PHOTO_MODELS[part], model, calibration, test, quantize_statically)


if __name__ == "__main__":
    main()

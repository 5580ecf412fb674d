"""What pretrained models keep of their accuracy, when they are compressed without training.

    python -m benchmarks.without_training DATA --only resnet-50 smollm-4-bit

DATA is a folder with:

- photos/calibration/ and photos/test/: 200 and 400 ImageNet photographs of 224 px, each named by
  its class index, from github.com/EliSchwartz/imagenet-sample-images.
- wikitext-2/valid.txt and test.txt: the word-level release (Merity et al., arXiv:1609.07843).
- sst2/train.tsv and dev.tsv: GLUE's SST-2 (Socher et al., 2013), with columns sentence and label.

The models come from the Hugging Face Hub. All rows take about 15 minutes of one core.
"""

from __future__ import annotations

import csv
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torchvision import io, models
from torchvision.transforms.functional import normalize

from benchmarks import measure
from recipemgr import ScheduledModifierManager, sparsity_report
from recipemgr.model.calling import to_device

Task = tuple[nn.Module, list[Any], Callable[[nn.Module], float]]  # with its batches and its score


def resnet(data: Path, device: torch.device) -> Task:
    def photos(part: str) -> tuple[torch.Tensor, torch.Tensor]:
        files = sorted((data / "photos" / part).glob("*.jpg"))
        pixels = torch.stack([io.decode_image(str(file), "RGB") for file in files]) / 255
        images = normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        return images.to(device), torch.tensor([int(file.stem) for file in files], device=device)

    def top1(model: nn.Module) -> float:
        images, labels = photos("test")
        predicted = torch.cat([model(batch).argmax(1) for batch in images.split(10)])
        return 100 * float((predicted == labels).float().mean())

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model, list(photos("calibration")[0].split(10)), top1


def distilbert(data: Path, device: torch.device) -> Task:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(part: str, most: int | None = None) -> list[Any]:
        with (data / "sst2" / f"{part}.tsv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:most]
        rows.sort(key=lambda row: len(row["sentence"]))  # for less padding
        found = []
        for chunk in (rows[start : start + 32] for start in range(0, len(rows), 32)):
            text = tokenizer([row["sentence"] for row in chunk], padding=True, return_tensors="pt")
            found.append({**text, "labels": torch.tensor([int(row["label"]) for row in chunk])})
        return to_device(found, device)

    def accuracy(model: nn.Module) -> float:
        right = [model(**batch).logits.argmax(1) == batch["labels"] for batch in batches("dev")]
        return 100 * float(torch.cat(right).float().mean())

    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, batches("train", 512), accuracy


def smollm(data: Path, device: torch.device) -> Task:
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def tokens(part: str) -> torch.Tensor:
        text = (data / "wikitext-2" / f"{part}.txt").read_text(encoding="utf-8")
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return torch.tensor(ids, device=device)

    def perplexity(model: nn.Module) -> float:
        windows = tokens("test")[: 8 * 512].view(8, 1, 512)
        return math.exp(sum(float(model(ids, labels=ids).loss) for ids in windows) / len(windows))

    ids = tokens("valid")
    windows = torch.stack([ids[i * (len(ids) // 32) :][:256] for i in range(32)])
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, [{"input_ids": batch} for batch in windows.split(2)], perplexity


@dataclass(frozen=True)
class Row:
    """A score must reach ``target``, and a perplexity stay below it."""

    task: Callable[[Path, torch.device], Task]
    recipe: str | None
    target: float | None = None
    seconds: float | None = None
    variables: dict[str, Any] = field(default_factory=dict)


def pruned(sparsity: float, tag: str = "SparseGPTModifier") -> str:
    return f"- !{tag} {{sparsity: {sparsity}}}\n"


ROWS = {
    "resnet-dense": Row(resnet, None),
    "resnet-50": Row(resnet, pruned(0.5), 77.5),
    "resnet-one-shot": Row(resnet, "one-shot", 77, variables={"calibration_batches": 20}),
    "resnet-70": Row(resnet, pruned(0.7), 74.5),
    "distilbert-dense": Row(distilbert, None),
    "distilbert-50": Row(distilbert, pruned(0.5), 90),
    "distilbert-2-4": Row(distilbert, "llm-2-4", 89),
    "smollm-dense": Row(smollm, None),
    "smollm-50": Row(smollm, pruned(0.5), 29.39),
    "smollm-50-wanda": Row(smollm, pruned(0.5, "WandaPruningModifier")),
    "smollm-2-4": Row(smollm, "llm-2-4", 45.42),
    # llm-compressor's GPTQ reached this perplexity in this time, on one core.
    "smollm-4-bit": Row(smollm, "llm-w4a16", 24.76, seconds=138),
    "smollm-w8a8": Row(smollm, "llm-w8a8"),
}


def run(name: str, row: Row, data: Path, device: torch.device) -> None:
    model, batches, score_of = row.task(data, device)
    model.to(device).eval()
    start = time.process_time()
    if row.recipe is not None:
        manager = ScheduledModifierManager.from_yaml(row.recipe, recipe_variables=row.variables)
        manager.apply(model, calibration_dataloader=batches)
    seconds = time.process_time() - start
    with torch.no_grad():
        score = score_of(model)
    figure = f"{score:.2f} with {sparsity_report(model).sparsity:.1%} zeros, in {seconds:.0f} s"
    if row.target is None:
        measure.report(name, figure, "none", None)
    elif row.task is smollm:
        measure.report(name, figure, f"perplexity below {row.target}", score < row.target)
    else:
        measure.report(name, figure, f"at least {row.target}", score >= row.target)
    if row.seconds is not None:
        met = seconds <= row.seconds if device.type == "cpu" else None
        measure.report(f"{name}, CPU time", f"{seconds:.0f} s", f"at most {row.seconds} s", met)


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("data", type=Path)
    flags.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    args = flags.parse_args()
    print("| What | Result | Target | |\n|---|---|---|---|", flush=True)
    for name in args.only:
        run(name, ROWS[name], args.data, args.device)


if __name__ == "__main__":
    main()

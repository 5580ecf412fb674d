"""The pretrained models that benchmarks compress, with their data and their scores.

The models come from the Hugging Face Hub. ``data`` is a folder with:

- photos/calibration/ and photos/test/: 200 and 400 ImageNet photographs (Deng et al., 2009) of
  224 px, from github.com/EliSchwartz/imagenet-sample-images. Each is named by its class index, as
  in 007.jpg.
- sst2/train.tsv and dev.tsv: GLUE's SST-2 (Socher et al., 2013), with columns sentence and label.
- wikitext-2/valid.txt and test.txt: the word-level release (Merity et al., arXiv:1609.07843).
"""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch import Tensor, nn
from torchvision.io import decode_image
from torchvision.transforms.functional import normalize

from recipemgr.model.calling import call_model, device_of, tensors_in, to_device

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
DISTILGPT2 = "distilbert/distilgpt2"

Batch = tuple[Any, Tensor]  # the model's inputs, and their labels


class Task(NamedTuple):
    """A model in eval mode, the batches to compress it with, and those to score it on."""

    model: nn.Module
    calibration: list[Batch]
    test: list[Batch]


def resnet(data: Path, name: str = "resnet18", batch_size: int = 10) -> Task:
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
    return Task(model, photos(data, "calibration", batch_size), photos(data, "test", batch_size))


def photos(data: Path, part: str, batch_size: int = 10) -> list[Batch]:
    files = sorted((data / "photos" / part).glob("*.jpg"))
    pixels = torch.stack([decode_image(str(file), "RGB") for file in files]) / 255
    images = normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    labels = torch.tensor([int(file.stem) for file in files])
    return list(zip(images.split(batch_size), labels.split(batch_size), strict=True))


def distilbert(data: Path, count: int = 256, least_words: int = 0, batch_size: int = 16) -> Task:
    """Calibrates on the first ``count`` lines of the training set that have ``least_words``.

    Most of its lines are fragments of a few words, where those of the test are whole sentences.
    """

    def rows(part: str) -> list[dict[str, str]]:
        with (data / "sst2" / f"{part}.tsv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    def batches(rows: list[dict[str, str]]) -> list[Batch]:
        rows = sorted(rows, key=lambda row: len(row["sentence"]))  # for less padding
        parts = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        return [
            (
                encoded(tokenizer, [row["sentence"] for row in part]),
                torch.tensor([int(row["label"]) for row in part]),
            )
            for part in parts
        ]

    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
    long = [row for row in rows("train") if len(row["sentence"].split()) >= least_words]
    return Task(model, batches(long[:count]), batches(rows("dev")))


def encoded(tokenizer: Any, texts: list[str], **options: Any) -> dict[str, Tensor]:
    tokens = tokenizer(texts, return_tensors="pt", **{"padding": True} | options)
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def language_model(data: Path, name: str = SMOLLM2, batch_size: int = 2) -> Task:
    """Calibrates on 32 spread windows of 256 tokens, and tests on the first 8 windows of 512."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def tokens(part: str) -> Tensor:
        text = (data / "wikitext-2" / f"{part}.txt").read_text(encoding="utf-8")
        return torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def batches(windows: Tensor) -> list[Batch]:
        return [({"input_ids": ids}, ids) for ids in windows.split(batch_size)]

    valid, test = tokens("valid"), tokens("test")
    spread = torch.stack([valid[i * (len(valid) // 32) :][:256] for i in range(32)])
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return Task(model, batches(spread), batches(test[: 8 * 512].view(8, 512)))


@torch.no_grad()
def accuracy(model: nn.Module, batches: Iterable[Batch]) -> float:
    """Top-1, in percent."""
    hits = [_logits(model, inputs).argmax(1).cpu() == labels for inputs, labels in batches]
    return 100 * torch.cat(hits).double().mean().item()


@torch.no_grad()
def perplexity(model: nn.Module, batches: Iterable[Batch]) -> float:
    losses = [
        nn.functional.cross_entropy(logits[:-1].cpu(), ids[1:]).item()
        for inputs, windows in batches
        for logits, ids in zip(_logits(model, inputs), windows, strict=True)
    ]
    return math.exp(sum(losses) / len(losses))


def _logits(model: nn.Module, inputs: Any) -> Tensor:
    return next(tensors_in(call_model(model, to_device(inputs, device_of(model)))))

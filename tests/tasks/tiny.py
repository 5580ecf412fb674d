"""Tiny models with random weights, saved as their libraries save them."""

import dataclasses
import json
import random
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

from recipemgr.tasks import task_named
from recipemgr.tasks.base import Source
from recipemgr.tasks.recognition import task_of, with_model

WORDS = "the a film plot was is not very good bad dull fine paris anna met in query : . ,".split()  # noqa: SIM905
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 64, "initializer_range": 0.3}
ODD_TEXTS = ["", "  ", "Anna met Zoë in PARIS.", "films 😀 [SEP] plots", "very good " * 40]


def sentences(count):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 14))) for _ in range(count)]


def lines(path, rows):
    path.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")
    return path


def bert(folder, head="Model", labels=None, **options):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]
    folder.mkdir(parents=True)
    lines(folder / "vocab.txt", vocabulary)
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder, model_max_length=24)
    tokenizer.save_pretrained(folder)
    if labels:
        options |= {"id2label": dict(enumerate(labels)), "num_labels": len(labels)}
    sizes = SIZES | {"vocab_size": len(vocabulary), "max_position_embeddings": 32}
    config = transformers.BertConfig(**sizes | options)
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    return folder


def vit(folder, head="Model", processor=None, **options):
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES, **options)
    getattr(transformers, f"ViT{head}")(config).save_pretrained(folder)
    processor = processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(folder)
    return folder


def pictures(folder, count):
    """Coloured blotches, in several shapes."""
    folder.mkdir(parents=True)
    draw = np.random.default_rng(count)
    for number in range(count):
        blotches = Image.fromarray(draw.integers(0, 256, (5, 5, 3), np.uint8))
        blotches.resize(draw.integers(40, 90, 2).tolist()).save(folder / f"{number}.png")
    return sorted(map(str, folder.iterdir()))


def opened(model, data, task=None, **flags):
    """Return the name of a model's task and its job, as `compress` finds them."""
    source = dataclasses.replace(with_model(Source(dataset_path=data), str(model), False), **flags)
    name = task or task_of(source)
    return name, task_named(name).open(source)


def dense(model, data, folder, task=None):
    """Return what `load` would, with the dense torch model in place of its slower export."""
    name, job = opened(model, data, task)
    about = json.loads(json.dumps(job.save(folder, SimpleNamespace(resolution=None))))

    @torch.no_grad()
    def run(names, feed):
        tensors = {key: torch.from_numpy(array) for key, array in feed.items()}
        output = job.model(tensors["input"]) if "input" in feed else job.model(**tensors)
        return [getattr(output, "logits", output).numpy()]

    return task_named(name)(SimpleNamespace(run=run), about, folder / "model.onnx")


def assert_alike(ours, theirs, tolerance=1e-4):
    """Compare two lists of dicts, whose scores may differ a little."""
    assert [{**each, "score": 0} for each in ours] == [{**each, "score": 0} for each in theirs]
    scores = ([each["score"] for each in side] for side in (ours, theirs))
    np.testing.assert_allclose(*scores, atol=tolerance)

"""A Transformers model and a user's texts, made ready for ``compress``."""

from __future__ import annotations

import inspect
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, require
from recipemgr.tasks.base import About, Job, Source
from recipemgr.tasks.hub import ModelFiles
from recipemgr.tasks.pretrained import load_part
from recipemgr.tasks.tables import DataFile
from recipemgr.tasks.text.data import Pairs, read_texts
from recipemgr.tasks.text.tokens import TOKENIZER, Text, TextEncoder, groups

_BATCH_SIZE, _WINDOW = 16, 64  # texts are sorted by length only within a window, to stay mixed
_TIMED = 8
_NO_LIMIT = 10**6  # a tokenizer that knows no longest length says 1e30
_PLAIN_SETTINGS = ("query_length", "document_length", "query_expansion", "processing_kwargs")

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class SampledTexts:
    """Distinct texts in a random but fixed order, and the row of the table that each is from."""

    files: ModelFiles
    texts: list[Text]
    rows: list[int]
    table: DataFile

    def of(self, column: Sequence[Any] | None) -> list[Any] | None:
        """Pick the cells of a column that go with the texts."""
        return None if column is None else [column[row] for row in self.rows]

    def where(self, kept: Sequence[bool]) -> SampledTexts:
        texts, rows = itertools.compress(self.texts, kept), itertools.compress(self.rows, kept)
        return SampledTexts(self.files, list(texts), list(rows), self.table)


def read_samples(source: Source, pairs: Pairs) -> SampledTexts:
    """Read the data, which comes first as it is quicker to refuse than the model is to load."""
    if source.files is None:
        raise UserError("a task for texts needs a Transformers model: give its folder or Hub id")
    if source.dataset_path is None or source.dataset is not None:
        raise UserError(
            "give a file of texts like those the model will get", setting="dataset_path"
        )
    if given := [name for name, value in source.preprocessing.items() if value is not None]:
        raise UserError("this is for images, and the model takes texts", setting=given[0])
    texts, table = read_texts(source.dataset_path, source.columns, pairs)
    # Copies would use up `num_samples`, and tell the search nothing new.
    rows = list({text: row for row, text in enumerate(texts) if any(text)}.values())
    if not rows:
        raise UserError(f"{table.path} holds only empty texts")
    rows = random.Random(0).sample(rows, min(len(rows), source.num_samples))
    return SampledTexts(source.files, [texts[row] for row in rows], rows, table)


def encoder_for(samples: SampledTexts, model: Any, *more_inputs: str) -> TextEncoder:
    """Set up the model's tokenizer so that it needs nothing of Transformers, and check it."""
    files, settings = samples.files, samples.files.sentence_config
    if "message" in settings.get("modality_config", ()) or any(map(settings.get, _PLAIN_SETTINGS)):
        raise UserError(f"{files.name} prepares its texts in a way that recipemgr does not have")
    own = load_part(files, "AutoTokenizer")
    if not hasattr(own, "backend_tokenizer") or len(own) <= len(own.all_special_ids):
        raise UserError(f"{files.name} has no tokenizer that the library `tokenizers` can run")
    tokenizers = require("tokenizers", "transformers")
    tokenizer = tokenizers.Tokenizer.from_str(own.backend_tokenizer.to_str())
    tokenizer.no_padding()
    longest = min(settings.get("max_seq_length") or own.model_max_length, _positions(model))
    tokenizer.enable_truncation(longest, direction=own.truncation_side)

    if getattr(model.config, "pad_token_id", None) is None:  # a decoder finds its last token by it
        pad_id = own.eos_token_id if own.pad_token_id is None else own.pad_token_id
        model.config.pad_token_id = pad_id or 0
    takes = inspect.signature(model.forward).parameters
    types = [name for name in ["token_type_ids"] if name in own.model_input_names and name in takes]
    encoder = TextEncoder(
        tokenizer,
        {
            "inputs": ["input_ids", "attention_mask", *types, *more_inputs],
            "pad_id": model.config.pad_token_id,
            "unknown_id": own.unk_token_id,
            "prompts": {name: text or "" for name, text in settings.get("prompts", {}).items()},
            "default_prompt": settings.get("default_prompt_name"),
        },
    )
    some = samples.texts[:_WINDOW]
    for text, ours in zip(some, encoder.encode(some), strict=True):
        parts = [[text]] if isinstance(text, str) else [[part] for part in text]
        if ours.ids != own(*parts, truncation=True, max_length=longest)["input_ids"][0]:
            raise UserError(f"the tokenizer of {files.name} needs Transformers for {text!r:.60}")
    if settings.get("do_lower_case"):
        steps = filter(None, [tokenizers.normalizers.Lowercase(), tokenizer.normalizer])
        tokenizer.normalizer = tokenizers.normalizers.Sequence(list(steps))
    return encoder


def _positions(model: Any) -> int:
    """Count the positions that a model has. RoBERTa's start after its index of padding."""
    count = getattr(model.config, "max_position_embeddings", -1)
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            count -= table.padding_idx + 1
    return count if count > 0 else _NO_LIMIT


def as_inputs(encoder: TextEncoder, encodings: Sequence[Any], prompt: str) -> Inputs:
    feed = encoder.feed(encodings, prompt)
    return {name: torch.from_numpy(array) for name, array in feed.items()}


def in_batches(
    encoder: TextEncoder, texts: Sequence[Text], prompts: Sequence[str] = (), window: int = _WINDOW
) -> Iterator[tuple[Inputs, list[int]]]:
    """Yield batches of like lengths, each with the places of its texts. Prompts take turns."""
    prompts = prompts or [encoder.prompt()]
    for turn, start in enumerate(range(0, len(texts), window)):
        prompt = prompts[turn % len(prompts)]
        encodings = encoder.encode(texts[start : start + window], prompt)
        batches = list(groups([len(each) for each in encodings], _BATCH_SIZE, pads_for_free=True))
        for group in random.Random(turn).sample(batches, len(batches)):
            inputs = as_inputs(encoder, [encodings[place] for place in group], prompt)
            yield inputs, [start + place for place in group]


@torch.no_grad()
def outputs_of(model: nn.Module, encoder: TextEncoder, texts: Sequence[Text]) -> list[Tensor]:
    """Run a torch model on texts, and return its output for each."""
    rows: dict[int, Tensor] = {}
    for inputs, places in in_batches(encoder, texts):
        output = model(**inputs)
        rows.update(zip(places, getattr(output, "logits", output), strict=True))
    return [rows[place] for place in range(len(texts))]


def text_job(
    source: Source,
    model: nn.Module,
    encoder: TextEncoder,
    texts: Sequence[Text],
    about: About,
    options: Mapping[str, Any],
    labels: Sequence[float] | None = None,
    window: int = _WINDOW,
) -> Job:
    """Put the parts together. The model is timed on real texts, and exported for any length.

    No batch mixes the texts of one ``window`` with those of the next.
    """
    if hasattr(config := getattr(model, "config", None), "use_cache"):
        config.use_cache = False  # type: ignore[union-attr]
    prompts = list(dict.fromkeys([encoder.prompt(), *encoder.settings["prompts"].values()]))
    batches = [
        (inputs, None if labels is None else torch.tensor([labels[place] for place in places]))
        for inputs, places in in_batches(encoder, texts, prompts, window)
    ]
    encodings = encoder.encode(texts[:1024], prompts[0])
    timed = [as_inputs(encoder, each, prompts[0]) for each in _timed(encodings, source.batch_size)]
    # Some models trace another graph for one text, or where nothing is padded.
    example = as_inputs(encoder, encoder.encode(["a", "a b c d e f"]), "")
    export_options = {"example_input": example, "dynamic_axes": {n: {1: "tokens"} for n in example}}

    def save(folder: Path, result: object) -> About:
        (folder / TOKENIZER).write_text(encoder.tokenizer.to_str(), encoding="utf-8")
        return {**about, "text": encoder.settings}

    options = {"example_input": example, "timing_inputs": timed, **options}
    return Job(model, batches, options, lambda result: export_options, save)


def _timed(encodings: Sequence[Any], batch_size: int) -> list[Sequence[Any]]:
    """Pick a few batches whose numbers of tokens are spread as those of all batches are."""
    starts = range(0, max(1, len(encodings) - batch_size + 1), batch_size)
    batches = [encodings[start : start + batch_size] for start in starts]
    batches.sort(key=lambda batch: sum(map(len, batch)))
    count = min(len(batches), max(2, _TIMED // batch_size))
    return [batches[(2 * place + 1) * len(batches) // (2 * count)] for place in range(count)]

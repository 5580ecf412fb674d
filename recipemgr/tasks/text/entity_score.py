"""The score of a token classifier: F1 over whole entities."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.compression.scoring import Score
from recipemgr.errors import UserError
from recipemgr.tasks.classes import ignore_labels
from recipemgr.tasks.text.entities import Entity, entities_in
from recipemgr.tasks.text.opening import SampledTexts, outputs_of
from recipemgr.tasks.text.tokens import TextEncoder
from recipemgr.utils.text import few

_TAGS = ("ner_tags", "tags", "ner", "labels", "label")
_COUNTED = 256  # the texts on which the usual number of entities is counted


def entity_score(
    model: nn.Module,
    encoder: TextEncoder,
    samples: SampledTexts,
    names: Sequence[str],
    column: str | None,
) -> Score:
    """Compare entities with the data's own if it has tags, and else with the dense model's.

    F1 is 1 less the entities that only one side has, over those of both. Each text is charged its
    share of that, so that the mean over texts is F1, and its noise can be estimated.
    """
    encodings = encoder.encode(samples.texts, encoder.prompt())
    tags = _tags(samples, names, column)
    # For the tokens of each text: which of them count, and its true entities if they are known.
    known: dict[tuple[int, ...], tuple[list[int], set[Entity] | None]] = {}
    for place, (text, encoding) in enumerate(zip(samples.texts, encodings, strict=True)):
        counted = [at for at, mark in enumerate(encoding.special_tokens_mask) if not mark]
        truth = None
        if tags is not None:
            firsts = _first_tokens(str(text), encoding.offsets, counted)
            counted = list(firsts.values())
            truth = set(entities_in([tags[place][word] for word in firsts]))
        known[tuple(encoding.ids)] = counted, truth

    def sides(ids: Sequence[int], dense: Tensor, logits: Tensor) -> list[set[Entity]]:
        counted, truth = known.get(tuple(ids), (list(range(len(ids))), None))
        theirs, ours = (
            set(entities_in([names[index] for index in each[counted].argmax(1).tolist()]))
            for each in (dense, logits)
        )
        return [theirs if truth is None else truth, ours]

    outputs = zip(encodings, outputs_of(model, encoder, samples.texts[:_COUNTED]), strict=False)
    counts = [sum(map(len, sides(each.ids, logits, logits))) for each, logits in outputs]
    if not any(counts):
        raise UserError(f"the model finds no entity in {samples.table.path}: give texts with some")
    usual = sum(counts) / len(counts)

    def points(batch: Any, dense: Any, output: Any) -> Tensor:
        ids, masks = batch[0]["input_ids"].tolist(), batch[0]["attention_mask"].sum(1).tolist()
        rows = zip(ids, masks, dense["logits"], output["logits"], strict=True)
        both = (sides(row[:length], theirs, ours) for row, length, theirs, ours in rows)
        return torch.tensor([100 * (1 - len(one ^ other) / usual) for one, other in both])

    return Score("F1" if tags is not None else "F1 against the dense model", points)


def _tags(
    samples: SampledTexts, names: Sequence[str], column: str | None
) -> list[list[str]] | None:
    """Return a tag for each word. Numbers are no tags, as datasets and models order them unlike."""
    if (cells := samples.of(samples.table.labels(column, _TAGS))) is None:
        return None
    tags = [list(map(str, cell if isinstance(cell, list) else str(cell).split())) for cell in cells]
    if unknown := sorted(set(itertools.chain(*tags)) - set(names)):
        problem = f"the data has the tags {few(unknown)}, and the model {few(names)}"
    elif any(
        len(own) != len(str(text).split()) for own, text in zip(tags, samples.texts, strict=True)
    ):
        problem = "the data does not have one tag for each word"
    else:
        return tags
    ignore_labels(problem, column is not None)
    return None


def _first_tokens(text: str, offsets: Sequence[Any], places: Sequence[int]) -> dict[int, int]:
    """Map the number of each word to the place of its first token."""
    starts = [
        at for at, c in enumerate(text) if not c.isspace() and (not at or text[at - 1].isspace())
    ]
    firsts: dict[int, int] = {}
    for place in places:
        firsts.setdefault(max(bisect_right(starts, offsets[place][1] - 1) - 1, 0), place)
    return firsts

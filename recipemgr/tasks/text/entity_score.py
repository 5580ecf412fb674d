"""The score of a token classifier: F1 over whole entities."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.compression.scoring import Score
from recipemgr.errors import UserError
from recipemgr.tasks.classes import ignore_labels
from recipemgr.tasks.text.entities import Entity, entities_in
from recipemgr.tasks.text.opening import SampledTexts, in_batches
from recipemgr.tasks.text.tokens import TextEncoder
from recipemgr.utils.text import few

_TAGS = ("ner_tags", "tags", "ner", "labels", "label")
_COUNTED = 256  # the texts on which the usual number of entities is counted
_SHARPNESS = 2  # on the logits, so that only close calls count
_NEGLIGIBLE = 1e-3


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

    def entities(tags: Sequence[int]) -> set[Entity]:
        return set(entities_in([names[index] for index in tags]))

    def by_text(batch: Any, *outputs: Any) -> Iterator[tuple[Any, ...]]:
        """Yield each text's true entities if they are known, and its logits in each output."""
        ids, lengths = batch[0]["input_ids"].tolist(), batch[0]["attention_mask"].sum(1).tolist()
        for row, length in enumerate(lengths):
            counted, truth = known.get(tuple(ids[row][:length]), (list(range(length)), None))
            yield truth, *(output["logits"][row, counted] for output in outputs)

    def sides(truth: set[Entity] | None, dense: Tensor, logits: Tensor) -> list[set[Entity]]:
        theirs, ours = (entities(each.argmax(1).tolist()) for each in (dense, logits))
        return [theirs if truth is None else truth, ours]

    counts = []
    for inputs, _ in in_batches(encoder, samples.texts[:_COUNTED]):
        with torch.no_grad():
            texts = by_text([inputs], output := model(**inputs), output)
        counts += [sum(map(len, sides(*text))) for text in texts]
    if not any(counts):
        raise UserError(f"the model finds no entity in {samples.table.path}: give texts with some")
    usual = sum(counts) / len(counts)

    def points(batch: Any, dense: Any, output: Any) -> Tensor:
        both = (sides(*text) for text in by_text(batch, dense, output))
        return torch.tensor([100 * (1 - len(one ^ other) / usual) for one, other in both])

    def expected_points(batch: Any, dense: Any, output: Any) -> Tensor:
        changes = (expected_changes(entities, *text[1:]) for text in by_text(batch, dense, output))
        return torch.tensor([100 * (1 - changed / usual) for changed in changes])

    if tags is not None:
        return Score("F1", points)
    return Score("expected F1 against the dense model", expected_points)


def expected_changes(
    entities: Callable[[Sequence[int]], set[Entity]], dense: Tensor, logits: Tensor
) -> float:
    """Estimate how many entities only one side has, from all the close calls of a text.

    Few tokens change their tag, so counting them is noisy. Where the leads of the best tags are
    spread evenly near zero, the probability that moves between tags has the same mean.
    """
    gains = (_SHARPNESS * logits).softmax(1) - (_SHARPNESS * dense).softmax(1)
    best, moved, total = dense.argmax(1).tolist(), gains.abs().sum(1) / 2, 0.0
    rivals = gains.abs().scatter(1, dense.argmax(1, keepdim=True), 0).argmax(1).tolist()
    for at in moved.nan_to_num_(1).gt(_NEGLIGIBLE).nonzero()[:, 0].tolist():
        changed = entities(best) ^ entities([*best[:at], rivals[at], *best[at + 1 :]])
        total += float(moved[at]) * len(changed)
    return total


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

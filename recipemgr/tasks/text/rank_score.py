"""The score of a reranker: how well it orders the passages of one query.

Across queries it would be too easy, as their scores lie far apart and nobody compares them.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from recipemgr.compression.scoring import Score
from recipemgr.model.outputs import SCORE_NAMES, rank_scores
from recipemgr.tasks.classes import ignore_labels, is_missing, spelled
from recipemgr.tasks.text.opening import SampledTexts
from recipemgr.tasks.text.tokens import Text

_LABELS = ("label", "labels", "relevance", "relevant", "is_selected")
_PASSAGES = 16  # in a list, which is then one batch


def _within_batch(batch: Any, dense: Any, output: Any) -> Tensor:
    return rank_scores(dense["logits"][:, 0], output["logits"][:, 0])


def _gains(batch: Any, dense: Any, output: Any) -> Tensor:
    """Give each passage its part of the list's nDCG, so that their mean is that times 100."""
    found, best = (
        batch[1] / (by.argsort(descending=True, stable=True).argsort() + 2).log2()
        for by in (output["logits"][:, 0], batch[1])
    )
    points: Tensor = 100 * len(found) * found / best.sum()
    return points.nan_to_num(100)  # a list with nothing relevant has no wrong order


RANK_CORRELATION = Score(SCORE_NAMES["ranking"], _within_batch)
NDCG = Score("nDCG", _gains, _within_batch)


def relevance_of(samples: SampledTexts, column: str | None) -> dict[Text, float] | None:
    """Read how relevant each pair is, if the data says so."""
    if (cells := samples.of(samples.table.labels(column, _LABELS))) is None:
        return None
    with suppress(ValueError):
        numbers = [0.0 if is_missing(cell) else float(_as_number(cell)) for cell in cells]
        if min(numbers) >= 0 and 0 < max(numbers) < math.inf:
            return dict(zip(samples.texts, numbers, strict=True))
    ignore_labels("relevance must be 0 or more, and above 0 for some pair", column is not None)
    return None


def _as_number(cell: Any) -> str:
    return {"true": "1", "false": "0"}.get(text := spelled(cell), text)


def lists_to_rank(pairs: Sequence[Text], most: int) -> list[list[Text]]:
    """Make lists of equal length, each of one query, with about ``most`` pairs in all.

    A query with too few passages also gets those of others that a search by words would find.
    """
    own: dict[str, list[str]] = defaultdict(list)
    for pair in pairs:
        own[pair[0]].append(pair[1])
    passages = list(dict.fromkeys(pair[1] for pair in pairs))
    with_word: dict[str, list[str]] = defaultdict(list)
    for passage in passages:
        for word in _words(passage):
            with_word[word].append(passage)
    size = min(_PASSAGES, len(passages))

    def filled(query: str, start: int) -> list[Text]:
        relevance: Counter[str] = Counter()
        for found in filter(None, map(with_word.get, _words(query))):
            relevance.update(dict.fromkeys(found, math.log(len(passages) / len(found))))
        found = [passage for passage, _ in relevance.most_common(size)]
        ranked = dict.fromkeys([*own[query][start : start + size], *found, *passages[:size]])
        return [(query, passage) for passage in list(ranked)[:size]]

    starts = [(query, start) for query in own for start in range(0, len(own[query]), size)]
    starts.sort(key=lambda each: each[1])  # every query has a list before any has a second
    return [filled(*each) for each in starts[: math.ceil(most / size)]]


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", text.casefold())))

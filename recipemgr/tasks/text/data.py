"""Finding the texts, or the pairs of texts, among the columns of a user's file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from recipemgr.errors import UserError
from recipemgr.tasks.tables import DataFile, read_table
from recipemgr.tasks.text.tokens import Text
from recipemgr.utils.text import abridged

Pairs = Literal["never", "maybe", "always"]  # whether a task takes pairs of texts

_QUERIES = ("query", "question", "anchor")
_DOCUMENTS = ("passage", "document", "doc", "answer", "context", "response", "positive")
_TEXTS = (
    *("text", "texts", "sentence", "sentences", "content", "body", "message", "comment"),
    *("review", "tweet", "utterance", "review_text", "comment_text", "tokens", "words"),
)
_PAIRS = (
    *(("premise", "hypothesis"), ("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2")),
    *(("sentence1", "sentence2"), ("sentence_a", "sentence_b"), ("question1", "question2")),
)
_USUAL = {*_QUERIES, *_DOCUMENTS, *_TEXTS, *(name for pair in _PAIRS for name in pair)}


def read_texts(path: Path, given: Sequence[str], pairs: Pairs) -> tuple[list[Text], DataFile]:
    """Read a sample from each row, from the ``given`` columns or those with the usual names."""
    if len(given) > (1 if pairs == "never" else 2):
        raise UserError(
            f"this task does not take {len(given)} texts at once", setting="text_column"
        )
    table = read_table(path, _USUAL, given)
    if given:
        columns = [table.column(name, "text_column") for name in given]
    else:
        columns = _usual_columns(table, pairs)
    if pairs == "always" and len(columns) == 1:
        columns = _split_at_tabs(table, columns[0])
    elif not given and not table.has_header:
        _refuse_tabs(table, columns[0])
    texts = [[_text(cell, table) for cell in column] for column in columns]
    return list(zip(*texts, strict=True)) if len(texts) == 2 else list(texts[0]), table


def _usual_columns(table: DataFile, pairs: Pairs) -> list[list[Any]]:
    if not table.has_header and len(table.columns) <= (1 if pairs == "never" else 2):
        return list(table.columns.values())
    usual = [] if pairs == "never" else [([first], [second]) for first, second in _PAIRS]
    if pairs == "always":  # for another task, a question beside a text may be mere context
        usual.append(([*_QUERIES], [*_DOCUMENTS, *_TEXTS]))
    for firsts, seconds in usual:
        first = table.usual(firsts, "text_column")
        if first and (second := table.usual(seconds, "text_column")):
            return [first, second]
    if column := table.usual(_USUAL, "text_column"):
        return [column]
    problem = "give the name of the column of texts, or its number if there is no header"
    raise table.ambiguous(problem, "text_column")


def _split_at_tabs(table: DataFile, lines: Sequence[Any]) -> list[list[Any]]:
    rows = [str(line).split("\t") for line in lines]
    if table.has_header or any(len(row) != 2 for row in rows):
        found = table.listed if table.has_header else "a line without exactly one tab"
        raise UserError(
            f"this task takes a query and a passage, and {table.path} has {found}. Give "
            "`text_column` twice, or for a model of single texts `task=text-classification`"
        )
    return [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]


def _refuse_tabs(table: DataFile, lines: Sequence[Any]) -> None:
    """Refuse lines that all have several cells, as the second may be a label or half a pair."""
    if len(lines) > 1 and all("\t" in str(line) for line in lines):
        cells = enumerate(str(lines[0]).split("\t"), 1)
        raise UserError(
            f"give the number of the column of texts. {table.path} has a tab in every line, and "
            f"so the columns {abridged([f'{number} ({cell[:40]!r})' for number, cell in cells])}",
            setting="text_column",
        )


def _text(cell: Any, table: DataFile) -> str:
    """Join a list of words, as datasets of entities have them."""
    if isinstance(cell, list) and all(isinstance(word, str) for word in cell):
        return " ".join(cell)
    if isinstance(cell, (list, dict, bytes)):
        raise table.ambiguous(f"{cell!r:.60} is not a text", "text_column")
    is_empty = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_empty else str(cell).strip()

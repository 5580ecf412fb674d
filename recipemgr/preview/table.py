"""Rows of text for a terminal or a notebook. Whatever a cell holds stays text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from recipemgr.errors import printable


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def _cells(self) -> list[list[str]]:
        """The header and the rows, without the columns that are empty."""
        used = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        return [[one_line(row[i]) for i in used] for row in (self.header, *self.rows)]

    def __str__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def html(self) -> str:
        header, *rows = self._cells()
        body = "".join(_row(row, "td") for row in rows)
        return f"<table><thead>{_row(header, 'th')}</thead><tbody>{body}</tbody></table>"


def _row(cells: Iterable[str], kind: str) -> str:
    shown = (f'<{kind} style="text-align: left">{html.escape(cell)}</{kind}>' for cell in cells)
    return f"<tr>{''.join(shown)}</tr>"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def few(names: Sequence[str], most: int = 3) -> str:
    """The first of ``names``, and how many more there are."""
    shown = ", ".join(name if len(name) <= 60 else f"{name[:57]}..." for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

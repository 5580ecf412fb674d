"""Rows of text for a terminal or a notebook. Whatever a cell holds stays text."""

from __future__ import annotations

import html
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recipemgr.utils.text import one_line


@dataclass(frozen=True)
class Table:
    """Columns in which every row is empty are left out."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right_aligned: Collection[str] = ()  # by heading

    def _cells(self) -> list[list[str]]:
        used = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        return [[one_line(row[i]) for i in used] for row in (self.header, *self.rows)]

    def __str__(self) -> str:
        columns = []
        for column in zip(*self._cells(), strict=True):
            pad = str.rjust if column[0] in self.right_aligned else str.ljust
            width = max(map(len, column))
            columns.append([pad(cell, width) for cell in column])
        return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))

    def html(self) -> str:
        header, *rows = self._cells()
        sides = ["right" if heading in self.right_aligned else "left" for heading in header]

        def line(row: Sequence[str], kind: str) -> str:
            cells = (
                f'<{kind} style="text-align: {side}">{html.escape(cell)}</{kind}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line(row, "td") for row in rows)
        return f"<table><thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"


def paragraph(text: str) -> str:
    return f"<p>{html.escape(one_line(text))}</p>"

"""Reading a user's samples from a file: lines of text, CSV, TSV, JSON, JSON Lines or Parquet."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError, nearest, require
from recipemgr.utils.text import abridged

_LABELS = ("label", "labels", "label_text", "class", "category", "target", "sentiment")
_ENCODINGS = ["utf_16", "utf_32", "cp1252"]
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}
_MOST_TITLE_ROWS = 10
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class DataFile:
    """The columns of a file, by name. Those of a file with no header are named 1, 2 and so on."""

    path: Path
    columns: dict[str, list[Any]]
    has_header: bool = True

    def column(self, name: str, setting: str) -> list[Any]:
        """Return the column that the user has named."""
        found = [name] if name in self.columns else self._named([_key(name)])
        if len(found) != 1:
            problem = f"{self.path} has no single column {name!r}, but {self.listed}"
            raise UserError(problem, suggestion=nearest(name, self.columns), setting=setting)
        return self.columns[found[0]]

    def usual(self, names: Collection[str], setting: str) -> list[Any] | None:
        """Return the column that has one of the usual ``names``, or refuse if several have."""
        if len(found := self._named(names)) > 1:
            raise self.ambiguous(f"could be any of {_quoted(found)}", setting)
        return self.columns[found[0]] if found else None

    def labels(self, given: str | None, usual: Sequence[str] = _LABELS) -> list[Any] | None:
        """Return the column that the user has named, or else the first with a usual name."""
        if given is not None:
            return self.column(given, "label_column")
        found = (self.usual([name], "label_column") for name in usual)
        return next(filter(None, found), None)

    def ambiguous(self, problem: str, setting: str) -> UserError:
        return UserError(f"{problem}. {self.path} has {self.listed}", setting=setting)

    @property
    def listed(self) -> str:
        return f"the columns {_quoted(list(self.columns))}"

    def _named(self, keys: Collection[str]) -> list[str]:
        return [name for name in self.columns if _key(name) in keys]


def read_table(path: Path, usual: Collection[str], given: Sequence[str] = ()) -> DataFile:
    """Read a file by its suffix, or by its start if it has none, as a pipe does.

    A header is known by a ``given`` name, or else a ``usual`` one. Numbers in ``given`` say that
    there is no header. Rows with nothing in them are left out.
    """
    if path.is_dir() or not path.exists():  # it may be a pipe, such as /dev/stdin
        raise UserError(f"{path} is not a file")
    suffix, contents = path.suffix.lower(), path.read_bytes()
    if suffix in (".parquet", ".pq") or (contents[:4], contents[-4:]) == (b"PAR1", b"PAR1"):
        table = _parquet(path, contents)
    else:
        text = _text(path, contents)
        if suffix in (".jsonl", ".ndjson", ".json") or (not suffix and _JSON_OBJECTS.match(text)):
            table = _records(path, _json_values(path, text))
        else:
            table = _delimited(path, text, {*map(_key, given)} or usual, given)
    if not any(table.columns.values()):
        raise UserError(f"{path} holds no samples")
    return table


def _key(name: str) -> str:
    """Spell ``Review Text``, ``review-text`` and ``reviewText`` alike."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.strip().rstrip(":*"))
    return re.sub(r"[\s_-]+(\d?)", lambda gap: gap[1] or "_", words.strip()).casefold()


def _quoted(names: Sequence[str]) -> str:
    return abridged([f"{name[:40]!r}" for name in names], 30)


def _text(path: Path, contents: bytes) -> str:
    try:
        text = contents.decode()  # a detector may take valid UTF-8 for something else
    except UnicodeDecodeError as error:
        if not contents[: error.start].isascii():  # another encoding would garble all accents
            line = contents.count(b"\n", 0, error.start) + 1
            raise UserError(f"{path}:{line} is not in UTF-8, unlike what comes before") from None
        library = require("charset_normalizer", "transformers")
        text = library.from_bytes(contents, cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None or "\0" in str(text):
        raise UserError(
            f"{path} is binary, or in an unknown encoding: save it as CSV or text, in UTF-8"
        )
    return io.StringIO(str(text).lstrip("\ufeff").rstrip("\x1a"), newline=None).read()


def _parquet(path: Path, contents: bytes) -> DataFile:
    parquet = require("pyarrow.parquet")  # the extra that has it would also bring torch
    try:
        table = parquet.ParquetFile(io.BytesIO(contents)).read(use_threads=False)
        return DataFile(path, table.to_pydict())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged, or not Parquet: {error}") from error


def _json_values(path: Path, text: str) -> Iterator[Any]:
    """Yield each value of the file, or the items of a list. In JSON Lines that may be a pair."""
    decoder, gap = json.JSONDecoder(), re.compile(r"\s*")
    end, is_json = 0, path.suffix.lower() == ".json"
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}") from error
        if is_json and not text[:start].strip() and not text[end:].strip():
            value = _by_rows(value)
        is_list = isinstance(value, list) and (is_json or all(isinstance(v, dict) for v in value))
        yield from value if is_list else [value]


def _by_rows(value: Any) -> Any:
    """Find the rows of an object that holds them, or that holds columns as pandas writes them."""
    columns = list(value.values()) if isinstance(value, dict) else []
    lists = [each for each in columns if isinstance(each, list)]
    if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):  # {"data": [{...}]}
        return lists[0]
    if all(isinstance(each, dict) and "".join(each).isdecimal() for each in columns):
        rows = dict.fromkeys(row for each in columns for row in each)  # {"text": {"0": "a"}}
        columns = [[each.get(row) for row in rows] for each in columns]
    if all(isinstance(each, list) for each in columns) and len({*map(len, columns)}) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return value


def _records(path: Path, values: Iterator[Any]) -> DataFile:
    rows = list(values)
    has_header = any(isinstance(row, dict) for row in rows)
    records = [
        row if isinstance(row, dict) else _numbered(row if isinstance(row, list) else [row])
        for row in rows
        if row is not None and row != {}
    ]
    names = dict.fromkeys(name for record in records for name in record)
    return DataFile(path, {name: [row.get(name) for row in records] for name in names}, has_header)


def _numbered(cells: Sequence[Any]) -> dict[str, Any]:
    return {str(number): cell for number, cell in enumerate(cells, 1)}


def _delimited(path: Path, text: str, names: Collection[str], given: Sequence[str]) -> DataFile:
    is_table = path.suffix.lower() in _DELIMITERS
    delimiters = _DELIMITERS.get(path.suffix.lower(), "\t,;|")
    lines = text.split("\n")
    headers = [
        (len(cells) > 1 and _goes_on(lines, number, delimiter), -number, len(cells), delimiter)
        for number, line in enumerate(lines[: _MOST_TITLE_ROWS if is_table or given else 1])
        for delimiter in delimiters
        if len(cells := _cells(line, delimiter)) > 1 or is_table or given
        if any(_key(cell) in names for cell in cells)
        if given or _is_under_title(lines, number, delimiter, names)
        if is_table or given or delimiter == "\t" or _is_even(text, delimiter)
    ]
    is_numbered = bool(given) and all(name.isdecimal() for name in given)
    if not is_table and (is_numbered or not headers):
        rows = (line.split("\t") if given else [line] for line in lines if line.strip())
        return _records(path, ([cell.strip() for cell in row] for row in rows))
    if is_numbered or not headers:
        first, delimiter = 0, max(delimiters, key=lambda each: len(_cells(lines[0], each)))
    else:
        _, above, width, delimiter = max(headers, key=lambda header: header[:3])
        first, delimiter = -above, delimiter if width > 1 else "\x1f"  # which no text holds
    numbered = _rows(path, "\n".join(lines[first:]), delimiter, first)
    if is_numbered or not numbered:
        return _records(path, (row for _, row in numbered))
    (_, header), *body = numbered
    last = max(place for place, name in enumerate(header) if name)
    for line, row in body:
        if any(row[last + 1 :]):
            raise UserError(
                f"{path}:{line} has more cells than the header: put a text that holds "
                f"{delimiter!r} in quotes"
            )
    columns: dict[str, list[Any]] = {}
    for place, name in enumerate(header):
        name += " " * sum(other.rstrip() == name for other in columns)  # namesakes stay apart
        if name.strip():
            columns[name] = [row[place] if place < len(row) else "" for _, row in body]
    return DataFile(path, columns)


def _goes_on(lines: Sequence[str], number: int, delimiter: str) -> bool:
    """Tell a header from a text that happens to hold the delimiter, by the lines below it."""
    below = [line for line in lines[number + 1 : number + 1 + _MOST_TITLE_ROWS] if line.strip()]
    return 2 * sum(delimiter in line for line in below) > len(below)


def _is_under_title(
    lines: Sequence[str], number: int, delimiter: str, names: Collection[str]
) -> bool:
    """Tell a header from a sample that is spelled like one, as all rows above it would be lost.

    A title has fewer cells or a gap below it, or else the header has two of the usual names.
    """
    *above, own = ([*filter(None, _cells(line, delimiter))] for line in lines[: number + 1])
    if all(len(row) < len(own) for row in above) or not above[-1]:
        return True
    return sum(_key(cell) in (*names, *_LABELS, "id") for cell in own) > 1


def _is_even(text: str, delimiter: str) -> bool:
    """Tell a table from lines of prose: its leading rows all have the same number of cells."""
    rows = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
    widths = [len(row) for row in itertools.islice(filter(None, rows), _MOST_TITLE_ROWS)]
    return len(widths) > 1 and len(set(widths)) == 1


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _rows(path: Path, text: str, delimiter: str, above: int) -> list[tuple[int, list[str]]]:
    """Parse the rows that hold something, each with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    # TSV proper, as in GLUE, gives no meaning to quotes.
    plain = [
        (line, cells.split(delimiter)) for line, cells in enumerate(text.split("\n"), above + 1)
    ]
    usual_limit = csv.field_size_limit(2**31 - 1)
    try:
        rows = [(above + reader.line_num, row) for row in reader]
    except csv.Error as error:
        if delimiter not in "\t\x1f":
            raise UserError(f"{path}:{above + reader.line_num} is not CSV: {error}") from error
        rows = plain
    finally:
        csv.field_size_limit(usual_limit)
    if delimiter == "\t" and any("\n" in cell for _, row in rows for cell in row):
        widths = {len(row) for _, row in plain if any(row)}
        rows = plain if len(widths) == 1 else rows  # two stray quotes would join whole rows
    stripped = ((line, [cell.strip() for cell in row]) for line, row in rows)
    return [(line, row) for line, row in stripped if any(row)]

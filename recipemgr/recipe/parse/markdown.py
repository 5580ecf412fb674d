"""Finding the YAML in what a user saved: plain, as front matter, or in a fenced block."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

from markdown_it import MarkdownIt

from recipemgr.recipe.parse.faults import Faults
from recipemgr.recipe.parse.yaml_tree import SECOND_DOCUMENT

_PREAMBLE = re.compile(r"(?:\s*+<!--.*?-->)*+(?:[ \t]*+\n)*+", re.DOTALL)
_OPENING = re.compile(r"([ \t]*+)(?:---|\+\+\+)[ \t]*+\n")
_MODIFIER = re.compile(
    r"^[ \t]*+(?:-[ \t]++|\w++:[ \t]*+\[?[ \t]*+)?(?:&\S++[ \t]++)?![A-Z]\w*+(?!\S)"
    r"|^[ \t]*+\w*modifiers\w*+:[ \t]*+(?:#.*+)?\n(?:[ \t]*+(?:#.*+)?\n)*+[ \t]++[A-Z]\w*Modifier:",
    re.MULTILINE,
)
_PROSE = re.compile(r"^(?![\s#]|$|- |---|\.\.\.|\w++:(?:\s|$))", re.MULTILINE)
# Indented by four after a sentence, Markdown shows lines as code: an example, not the recipe.
_EXAMPLE = re.compile(r"^[A-Za-z][^\s:]*+ [^\n]*+\n\n++(?:(?: {4}|\t)[^\n]*+\n++)++", re.MULTILINE)
_TABBED_BLANK = re.compile(r"^ *+\t[ \t]*+(?=#|$)", re.MULTILINE)
_KEY = re.compile(r"^\w++:", re.MULTILINE)
_OTHER_FILES = {
    r"\s*+(?:<\?xml|<!doctype|<html|<head|<body|<meta|<script)": (
        "this is an HTML page, not a recipe; save the raw file instead"
    ),
    r"\{\\rtf": "this is rich text (RTF); save the recipe as plain text",
    r"version https://git-lfs": "this is a Git LFS pointer; fetch the recipe with `git lfs pull`",
    r"[^\0]*+\0": "this is a binary file, not a recipe",
}


class _Span(NamedTuple):
    start: int
    end: int


def yaml_in(text: str, faults: Faults) -> str:
    """The YAML in ``text``, padded with empty lines so that its line numbers stay the same."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    text = _TABBED_BLANK.sub("", text) if "\t" in text else text
    preamble = _PREAMBLE.match(text)
    start = preamble.end() if preamble else 0
    for signature, problem in _OTHER_FILES.items():
        if re.compile(signature, re.IGNORECASE).match(text, start):
            faults.stop(problem, 1)
    if not text[start:].strip():
        faults.stop("the recipe is empty", 1)
    span = _recipe_span(text, start, faults)
    return "\n" * text.count("\n", 0, span.start) + text[span.start : span.end]


def _recipe_span(text: str, start: int, faults: Faults) -> _Span:
    is_page = (faults.file or "").lower().endswith(".md")
    front = _front_matter(text, start)
    body = front.end if front else start
    blocks, loose = _modifiers_in(_without_examples(text, body) if front else text, body)
    if front:
        if loose is not None:
            problem = "modifiers are left below the front matter; move its closing line under them"
            faults.stop(problem, _line(text, loose))
        if not is_page and (key := _KEY.search(text, body)) and not _PROSE.search(text, body):
            faults.stop(SECOND_DOCUMENT, _line(text, key.start()))
        if not blocks or _MODIFIER.search(text, *front):
            return front
    elif not is_page and (loose is not None or not blocks):
        return _Span(start, len(text))
    elif loose is not None or not blocks:
        problem = (
            "the front matter is never closed by a second --- line"
            if _OPENING.match(text, start)
            else "a Markdown recipe belongs in the front matter, between two --- lines at the top "
            "of the page, or in one fenced block"
        )
        faults.stop(problem, _line(text, start if loose is None else loose))
    if len(blocks) > 1:
        problem = f"{len(blocks)} fenced blocks hold modifiers; keep the recipe in one"
        faults.stop(problem, _line(text, blocks[1].start))
    return _front_matter(text[: blocks[0].end], blocks[0].start, alone=True) or blocks[0]


def _front_matter(text: str, start: int, alone: bool = False) -> _Span | None:
    """The front matter at ``start``, if any. With ``alone``, None if a modifier follows it."""
    opening = _OPENING.match(text, start)
    if not opening or _OPENING.match(text, opening.end()):  # an empty one is only a YAML marker
        return None
    closer = rf"^(?:[ \t]{{{len(opening[1])}}})?(?:---|\+\+\+|\.\.\.)[ \t]*+$"
    closing = re.compile(closer, re.MULTILINE).search(text, opening.end())
    if not closing or (alone and _MODIFIER.search(text, closing.end())):
        return None
    return _Span(opening.end(), closing.start())


def _modifiers_in(text: str, start: int) -> tuple[list[_Span], int | None]:
    """The fenced blocks that hold modifiers, and the first modifier outside any block."""
    blocks = list(_fenced_blocks(text, start))
    edges = [start, *chain.from_iterable(blocks), len(text)]
    outside = zip(edges[::2], edges[1::2], strict=True)
    loose = (found.start() for span in outside if (found := _MODIFIER.search(text, *span)))
    return [span for span in blocks if _MODIFIER.search(text, *span)], next(loose, None)


def _fenced_blocks(text: str, start: int) -> Iterator[_Span]:
    if "```" not in text and "~~~" not in text:  # spares plain YAML a second parse
        return
    lines = text[start:].split("\n")
    offsets = list(accumulate((len(line) + 1 for line in lines), initial=start))
    unindented = "".join(f"{line.lstrip()}\n" for line in lines)  # a fence counts at any depth
    for token in MarkdownIt("zero").enable("fence").parse(unindented):
        if token.type == "fence" and token.map:
            first = token.map[0] + 1
            yield _Span(offsets[first], offsets[first + token.content.count("\n")])


def _without_examples(text: str, start: int) -> str:
    return text[:start] + _EXAMPLE.sub(lambda code: code[0].replace("!", " "), text[start:])


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1

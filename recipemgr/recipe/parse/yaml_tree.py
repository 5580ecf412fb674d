"""YAML as a tree that remembers its lines, built within limits and without running anything."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml

from recipemgr.errors import nearest
from recipemgr.recipe.parse import limits
from recipemgr.recipe.parse.faults import Faults

BROKEN = object()  # replaces a value whose fault has been reported
MERGE = object()  # the key <<
SECOND_DOCUMENT = "a second YAML document follows the first; a recipe is one document"

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, **yaml.SafeLoader.bool_values}
_WORDS |= {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_CONSTANTS = {case(w): value for w, value in _WORDS.items() for case in (str, str.title, str.upper)}
_CONSTANTS[".NaN"] = math.nan
_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]*+(\.[0-9_]*+)?|(\.[0-9]++))([eE][-+]?[0-9]++)?")
_UNPRINTABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_ODD_SPACE = re.compile("^[ \t-]*+(?:\\w++:)?[\xa0\u2000-\u200b\u202f\u3000]", re.MULTILINE)


class Pairs(list[tuple["Node", "Node"]]):
    """A mapping as written: repeated keys and merges are still there."""


@dataclass(slots=True)
class Node:
    """``value`` is a scalar, a list of nodes, ``Pairs``, or for an alias the anchored node."""

    value: Any
    line: int | None
    tag: str | None = None
    size: int = 1  # values, with aliases expanded
    height: int = 0

    @property
    def target(self) -> Node:
        return self.value if type(self.value) is Node else self

    def __eq__(self, other: Any) -> bool:
        """Whether both say the same, wherever they are written."""
        return (self.target.tag, self.target.value) == (other.target.tag, other.target.value)


def scalar(text: str) -> Any:
    """What unquoted ``text`` means: 1e-3 is a number; 2:4 and dates are strings; 010 is ten."""
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    number = _NUMBER.fullmatch(text) if len(text) <= limits.MAX_DIGITS else None
    if not number:
        return text
    value = (float if number.lastindex else int)(text.replace("_", ""))
    return value if math.isfinite(value) else text


def node_of(data: Any, line: int | None) -> Node:
    """Plain data as a tree."""
    if isinstance(data, dict):
        return Node(Pairs((node_of(k, line), node_of(v, line)) for k, v in data.items()), line)
    return Node([node_of(item, line) for item in data] if isinstance(data, list) else data, line)


def entries(mapping: Node, faults: Faults) -> dict[Any, tuple[Node, Node]]:
    """Return the key and value nodes by key, with merges made.

    Of a repeated key the last wins, unless that would lose modifiers or a sparsity's parameters.
    """
    merged: dict[Any, tuple[Node, Node]] = {}
    own: dict[Any, tuple[Node, Node]] = {}
    for key, value in mapping.target.value:
        name = key.target.value
        if name is MERGE:
            sources = value.target.value if type(value.target.value) is list else [value]
            for source in reversed(sources):
                if type(source.target.value) is Pairs:
                    merged.update(entries(source, faults))
                elif source.target.value is not BROKEN:
                    faults.add("only mappings can be merged", key.line, "<<")
        elif isinstance(name, list) or key.target.tag:
            faults.add("a key must be a name or a number", key.line)
        elif name is not BROKEN:
            if name in own:
                value = _repeated(key, value, *own[name], faults)
            own[name] = (key, value)
    return merged | own if merged else own


def _repeated(key: Node, value: Node, first_key: Node, first: Node, faults: Faults) -> Node:
    """Return the value of a key that a mapping has twice."""
    name, repeats = key.target.value, f"repeats the key of line {first_key.line}"
    if _names_modifier(key) or _holds_modifiers(first):
        problem = f"{repeats}, whose modifiers would be lost; join the two, or rename one"
        faults.add(problem, key.line, str(name))
    elif first != value and _is_quantization_group(first):
        faults.add(f"{repeats}, whose group would be lost; rename one", key.line, str(name))
    elif first != value:
        if (both := joined(name, first.target.value, value.target.value)) is not None:
            return Node(both, value.line, size=first.size + value.size, height=value.height)
        faults.warn(f"{repeats}, whose value is dropped", key.line, str(name))
    return value


def joined(key: Any, first: Any, second: Any) -> list[Any] | None:
    """Join two lists that stand under one sparsity. Return None for any other repeated key."""
    is_sparsity = type(key) in (int, float) or str(key).startswith("eval(")
    return first + second if is_sparsity and type(first) is type(second) is list else None


def _is_quantization_group(node: Node) -> bool:
    value = node.target.value
    return type(value) is Pairs and any(key.target.value == "targets" for key, _ in value)


def _holds_modifiers(node: Node) -> bool:
    """Tell whether a modifier is written in ``node``, by its tag or by its name as a key."""
    value = node.target.value
    if node.target.tag:
        return True
    if type(value) is Pairs:
        return any(_names_modifier(key) or _holds_modifiers(inner) for key, inner in value)
    return type(value) is list and any(map(_holds_modifiers, value))


def _names_modifier(key: Node) -> bool:
    return str(key.target.value).endswith("Modifier")


def parse(text: str, faults: Faults) -> Node:
    """Parse ``text``, which must hold one YAML document."""
    if odd := _UNPRINTABLE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        faults.stop(f"the character {odd[0]!a} is not allowed in YAML", line)
    parser = _Parser(text)
    try:
        return _Builder(parser, faults).document()
    except yaml.MarkedYAMLError as error:
        _explain(error, text, faults)
    except UnicodeDecodeError:
        faults.stop("not valid YAML: a tag holds a % escape that is not UTF-8")
    finally:
        parser.dispose()


def check_spaces(text: str, faults: Faults) -> None:
    """Text copied from a web page often holds spaces that YAML takes for letters."""
    if odd := _ODD_SPACE.search(text):
        problem = f"this line has a non-breaking space ({odd[0][-1]!a}); use ordinary spaces"
        faults.stop(problem, text.count("\n", 0, odd.start()) + 1)


def _explain(error: yaml.MarkedYAMLError, text: str, faults: Faults) -> NoReturn:
    lines = text.rstrip("\n").split("\n")
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    if "\t" in lines[index].partition("#")[0].rstrip(" "):
        faults.stop("YAML does not allow tabs here; indent with spaces", index + 1)
    check_spaces(text, faults)
    if lines[index].startswith(("<<<<<<<", "=======", ">>>>>>>")) or "\n<<<<<<< " in text:
        faults.stop("a merge conflict is not resolved", index + 1)
    if "nesting" in str(error.problem):
        faults.stop(limits.TOO_DEEP, index + 1)
    problem = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    if "escape" in problem:
        problem += "; put text with a backslash in single quotes"
    faults.stop(problem, index + 1)


class _Builder:
    """Builds from the parser's events, so that a limit stops the reading where it is passed."""

    def __init__(self, parser: Any, faults: Faults) -> None:
        self.next_event = parser.get_event
        self.faults = faults
        self.anchors: dict[str, Node] = {}
        self.budget = limits.Budget(faults)

    def document(self) -> Node:
        root = Node(None, 1)
        while (event := self.next_event()) is not None:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if root.value is None and root.tag is None:
                    root = node
                elif node.value is not None:
                    self.faults.stop(SECOND_DOCUMENT, node.line)
            elif isinstance(event, yaml.DocumentStartEvent):
                self.budget.size += 2  # for its two markers
        return root

    def _node(self, event: Any, depth: int) -> Node:
        line, kind, before = event.start_mark.line + 1, type(event), self.budget.size
        if kind is yaml.ScalarEvent:
            node = self._scalar(event, line)
            self.budget.spend(limits.size_of(event.value), depth, line)
        elif kind is yaml.AliasEvent:
            node = self._alias(event.anchor, line)
            self.budget.spend(node.size, depth + node.height, line)
        else:
            self.budget.spend(1, depth + 1, line)
            node = self._collection(event, line, depth)
        node.size = self.budget.size - before
        if event.anchor and kind is not yaml.AliasEvent:
            self.anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, line: int) -> Node:
        text, tag = event.value, event.tag
        if tag is None and not event.style:
            return Node(MERGE if text == "<<" else scalar(text), line)
        if tag in (None, "!", f"{_STANDARD}str"):
            return Node(text, line)
        return Node(scalar(text), line, _own_tag(tag, "int", "float", "bool", "null"))

    def _alias(self, name: str, line: int) -> Node:
        if anchored := self.anchors.get(name):
            return Node(anchored, line, size=anchored.size, height=anchored.height)
        problem = f"the alias *{name} is undefined: no complete value above has the anchor &{name}"
        self.faults.add(problem, line, suggestion=nearest(name, list(self.anchors)[-200:]))
        return Node(BROKEN, line)

    def _collection(self, start: Any, line: int, depth: int) -> Node:
        items = []
        while not isinstance(event := self.next_event(), yaml.CollectionEndEvent):
            items.append(self._node(event, depth + 1))
        height = 1 + max((item.height for item in items), default=0)
        is_mapping = type(start) is yaml.MappingStartEvent
        value = Pairs(zip(items[::2], items[1::2], strict=True)) if is_mapping else items
        return Node(value, line, _own_tag(start.tag, "map", "seq"), height=height)


def _own_tag(tag: str | None, *standard: str) -> str | None:
    """The tag as it was written, unless it is one of YAML's ``standard`` ones."""
    if tag is None or tag.removeprefix(_STANDARD) in standard:
        return None
    return tag.replace(_STANDARD, "!!")

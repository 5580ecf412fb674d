"""From nodes to plain values: variables are looked up and ``eval(...)`` is evaluated."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any, NamedTuple

from recipemgr.errors import RecipeError, nearest
from recipemgr.recipe.parse import limits
from recipemgr.recipe.parse.arithmetic import parse_expression
from recipemgr.recipe.parse.faults import Faults
from recipemgr.recipe.parse.yaml_tree import BROKEN, MERGE, Node, Pairs, entries, joined, scalar

_EVAL = "eval("


class _Variable(NamedTuple):
    value: Any
    size: int = 1
    height: int = 0


class Scope:
    """The variables of the root, or of one stage, which also sees the root's."""

    def __init__(self, faults: Faults, root: Scope | None = None) -> None:
        self._faults = faults
        self._budget: limits.Budget = root._budget if root else limits.Budget(faults)
        self._variables: ChainMap[str, _Variable] = (
            root._variables.new_child() if root else ChainMap()
        )
        self._results: dict[str, float] = {}

    def __getitem__(self, name: str) -> Any:
        return self._variables[name].value

    def define(self, nodes: Mapping[str, Node]) -> None:
        """Evaluate each variable after those that it uses."""
        self._variables.update(dict.fromkeys(nodes, _Variable(BROKEN)))
        for name in self._in_dependency_order(nodes):
            self._variables[name] = self._variable(nodes[name], name)

    def _in_dependency_order(self, nodes: Mapping[str, Node]) -> list[str]:
        """Each cycle is reported and then cut, so that the other variables are still checked."""
        uses = {name: dict.fromkeys(self._uses(node)) for name, node in nodes.items()}
        cycles = 0
        while True:
            try:
                return [name for name in TopologicalSorter(uses).static_order() if name in nodes]
            except CycleError as error:
                cycle, cycles = error.args[1][::-1], cycles + 1
            if cycles > limits.MAX_CYCLES:  # each costs another sort
                self._faults.stop(f"stopped reading after {limits.MAX_CYCLES} cycles of variables")
            name = cycle[-2]
            del uses[name][cycle[-1]]
            shown = " -> ".join(cycle if len(cycle) <= 10 else [*cycle[:5], "...", *cycle[-4:]])
            self._faults.add(f"the variables form a cycle: {shown}", nodes[name].line, name)

    def value(self, node: Node, field: str, depth: int = 0, literal: bool = False) -> Any:
        """Plain data, or BROKEN once the fault is reported. ``literal`` leaves eval() as text."""
        line, tag, value = node.line, node.target.tag, node.target.value
        self._budget.spend(limits.size_of(value), depth, line, field)
        if tag:
            return self._misplaced(tag, line, field)
        if type(value) is Pairs:
            return self._mapping(node, field, depth + 1, literal)
        if type(value) is list:
            items = [self.value(item, field, depth + 1, literal) for item in value]
            return BROKEN if any(item is BROKEN for item in items) else items
        if literal or not (isinstance(value, str) and value.startswith(_EVAL)):
            return "<<" if value is MERGE else value
        try:
            result = self._evaluated(value)
        except RecipeError as error:
            shown = value if len(value) <= 80 else f"{value[:77]}..."
            self._faults.add(f"{shown}: {error.problem}", line, field, error.suggestion)
            return BROKEN
        self._budget.spend(result.size, depth + result.height, line, field)
        return result.value

    def _variable(self, node: Node, name: str) -> _Variable:
        before, self._budget.depth = self._budget.size, 0
        value = self.value(node, name)
        size = self._budget.size - before if isinstance(value, (str, list, dict)) else 1
        return _Variable(value, size, self._budget.depth)

    def _mapping(self, node: Node, field: str, depth: int, literal: bool) -> Any:
        mapping: dict[Any, Any] = {}
        broken = False
        for name, (key_node, value_node) in entries(node, self._faults).items():
            key = self.value(key_node, field, depth, literal)
            value = self.value(value_node, f"{field}.{name}", depth, literal)
            if isinstance(key, (list, dict)):
                self._faults.add("a key must be a name or a number", key_node.line, field)
                key = BROKEN
            if key is BROKEN or value is BROKEN:
                broken = True
            elif key in mapping and mapping[key] != value:
                if (both := joined(key, mapping[key], value)) is None:
                    problem = f"two keys come to {key!r}, so the value of the first would be lost"
                    self._faults.add(problem, key_node.line, field)
                value = both
            mapping[key] = value
        return BROKEN if broken else mapping

    def _misplaced(self, tag: str, line: int | None, field: str) -> object:
        if tag.startswith("!!") or not tag.startswith("!"):
            self._faults.add(f"the tag {tag} is not allowed: a recipe is plain data", line, field)
            return BROKEN
        key = field.rpartition(".")[2]
        words = re.split(r"(?<=[_ -])", key)
        slip = nearest("modifiers", words)
        guess = key.replace(slip.rstrip("_ -"), "modifiers") if slip else f"{key}_modifiers"
        problem = (
            f"{tag} is outside any group: modifiers belong under a key "
            "that contains 'modifiers', at the root or in a stage"
        )
        self._faults.add(problem, line, field, None if "modifiers" in key else guess)
        return BROKEN

    def _evaluated(self, text: str) -> _Variable:
        if not text.rstrip().endswith(")"):
            raise RecipeError("must end with its ')'; inside [...] or {...}, put it in quotes")
        inner = _inside(text)
        if inner in self._variables:
            return self._variables[inner]
        if inner not in self._results:
            expression = parse_expression(inner)
            numbers = {name: self._number(name) for name in expression.names}
            if BROKEN in numbers.values():
                return _Variable(BROKEN)
            self._results[inner] = expression.value(numbers)
        return _Variable(self._results[inner])

    def _number(self, name: str) -> Any:
        if name not in self._variables:
            names = (known for scope in self._variables.maps for known in scope)
            guess = nearest(name, islice(names, 200))
            raise RecipeError(f"unknown variable {name!r}", suggestion=guess)
        value = self[name]
        return BROKEN if value is BROKEN else number_in(value, name)

    def _uses(self, node: Node) -> Iterator[str]:
        value = node.target.value
        if isinstance(value, list):
            for item in value:
                for part in item if isinstance(item, tuple) else (item,):
                    yield from self._uses(part)
        elif isinstance(value, str) and value.startswith(_EVAL):
            if _inside(value) in self._variables:
                yield _inside(value)
            else:
                with suppress(RecipeError):  # reported when it is evaluated
                    yield from parse_expression(_inside(value)).names


def number_in(value: Any, name: str) -> float:
    """The number that a variable holds, even in quotes or as a list of one."""
    number = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(number, str):
        number = scalar(number.strip())
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        problem = f"{name} is not a number, but {value!r:.60}"
        if isinstance(number, str) and re.fullmatch(r"[-\d., ]++%?", number):
            slip = "a percentage" if "%" in number else "a decimal comma"
            problem += f"; write 0.9 and the like, not {slip}"
        raise RecipeError(problem)
    if not abs(number) <= 10**limits.MAX_DIGITS:
        raise RecipeError(f"{name} must be a finite number, at most 1e{limits.MAX_DIGITS}")
    return number


def _inside(text: str) -> str:
    return text.rstrip()[len(_EVAL) : -1].strip()

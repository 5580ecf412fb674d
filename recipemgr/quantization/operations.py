"""The adds, gates, cats and pools that a ``forward`` writes as functions.

A trace and a running ``forward`` are both read with these definitions, so they agree.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_POOLS = [f"{a}{p}_pool{n}d" for a in ("", "adaptive_") for p in ("avg", "max") for n in (1, 2, 3)]
_BY_NAME = {
    **dict.fromkeys(("add", "add_", "iadd", "__add__", "__iadd__"), "add"),
    **dict.fromkeys(("mul", "mul_", "imul", "__mul__", "__imul__"), "mul"),
    **dict.fromkeys(("cat", "concat", "concatenate"), "cat"),
    **dict.fromkeys(_POOLS, "pool"),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), "max"),
}
_ARGUMENTS = {
    "add": ("input", "other"),
    "mul": ("input", "other"),
    "cat": ("tensors",),
    "pool": ("input",),
    "max": ("input",),
}
IN_PLACE = ("add_", "__iadd__", "mul_", "__imul__")


def operation_named(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """``add``, ``mul``, ``cat``, ``pool`` or ``max``. None for any other function."""
    if name != "mean":
        return _BY_NAME.get(name)
    axes = kwargs.get("dim", args[1] if len(args) > 1 else None)
    numbers = isinstance(axes, (list, tuple)) and all(type(axis) is int for axis in axes)
    return "pool" if numbers and sorted(axes) in ([2, 3], [-2, -1]) else None


def operands_in(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The data among the arguments. A list that a trace did not see item by item is one."""
    names = _ARGUMENTS.get(operation, ())
    given = [args[i] if i < len(args) else kwargs.get(name) for i, name in enumerate(names)]
    return list(given[0]) if operation == "cat" and isinstance(given[0], (list, tuple)) else given


def with_operands(
    operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with other operands."""
    args, kwargs = list(args), dict(kwargs)
    values = [operands] if operation == "cat" else operands
    for index, name in enumerate(_ARGUMENTS[operation]):
        if index < len(args):
            args[index] = values[index]
        else:
            kwargs[name] = values[index]
    return args, kwargs


class Position:
    """Where a ``forward`` has got to: "the second add since the child ``bn2`` was called".

    Unlike a count from the start, that survives a branch which the trace did not take.
    """

    def __init__(self, training: bool) -> None:
        self.child = ""
        self._mode = "train" if training else "eval"
        self._counts: dict[str, int] = {}

    def next(self, operation: str, operands: list[Any], is_tensor: Callable[[Any], bool]) -> str:
        """The key of this call. Arithmetic with a number has none."""
        if not all([is_tensor(operand) for operand in operands]):  # noqa: C419 (compiles better)
            return ""
        key = f"{self._mode} {self.child} {operation}"
        self._counts[key] = self._counts.get(key, 0) + 1
        return f"{key} {self._counts[key]}"

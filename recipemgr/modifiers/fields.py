"""The types of recipe fields, with their bounds and the lenient forms of hand-written YAML."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from recipemgr.model.names import REGEX
from recipemgr.utils.clock import MAX_EPOCH, UNSET
from recipemgr.utils.regexes import matcher

T = TypeVar("T")


def as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, (list, tuple)) else [value]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    if isinstance(value, str):
        if re.fullmatch(r"\s*-?\d+,\d+\s*", value):
            raise ValueError(f"{value!r} has a decimal comma; write {value.replace(',', '.')}")
        if percent := re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", value):
            raise ValueError(f"{value!r} is a percentage; write {float(percent[1]) / 100:g}")
    return value


def _epoch(value: float) -> float:
    if value < 0 and value != UNSET:
        raise ValueError(f"must be 0 or more, or -1 for none, not {value:g}")
    return value


def _fraction(value: float) -> float:
    if not 0 <= value <= 1:
        hint = f"; for {value:g}% write {value / 100:g}" if 1 < value <= 100 else ""
        raise ValueError(f"must be a fraction from 0 to 1, not {value:g}{hint}")
    return value


def _name_or_pattern(entry: str) -> str:
    if entry.startswith(REGEX):
        try:
            matcher(entry.removeprefix(REGEX))
        except ValueError as error:
            raise ValueError(f"'{entry}' {error}") from None
    return entry


def _name(value: Any) -> Any:
    # The children of a Sequential are called 0, 1, ..., which YAML reads as numbers.
    return str(value) if type(value) is int else value


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Fraction = Annotated[
    Number,
    AfterValidator(_fraction),
    WithJsonSchema({"type": "number", "minimum": 0, "maximum": 1}),
]
Epoch = Annotated[
    float,
    Field(le=MAX_EPOCH, allow_inf_nan=False),
    BeforeValidator(_number),
    AfterValidator(_epoch),
]
Frequency = Epoch  # in epochs; -1 is every step
Many = Annotated[tuple[T, ...], BeforeValidator(as_list)]
Name = Annotated[str, BeforeValidator(_name)]
NameOrPattern = Annotated[Name, AfterValidator(_name_or_pattern)]
Params = Many[NameOrPattern]
Ramp = Literal["linear", "cubic", "inverse_cubic"]

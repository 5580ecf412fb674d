"""How a recipe writes a quantization scheme."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from recipemgr.errors import RecipeError, nearest
from recipemgr.modifiers.base import Spec
from recipemgr.quantization.policy import Format, Scheme

Bits = Annotated[int, Field(ge=2, le=8)]
Hardware = Literal["deepsparse", "tensorrt"]

_PRESETS = ("default", "deepsparse", "tensorrt")


def make_format(
    bits: int, symmetric: bool, per_channel: bool, kwargs: dict[str, Any] | None, field: str
) -> Format:
    """Of the observer's ``kwargs``, only reduce_range and averaging_constant have an effect."""
    reduce_range = (kwargs or {}).get("reduce_range", False)
    averaging = (kwargs or {}).get("averaging_constant", Format.averaging)
    if reduce_range not in (True, False):
        raise RecipeError(
            f"must be true or false, not {reduce_range!r}", field=f"{field}.reduce_range"
        )
    if not isinstance(averaging, (int, float)) or not 0 < averaging <= 1:
        problem = f"must be above 0 and at most 1, not {averaging!r}"
        raise RecipeError(problem, field=f"{field}.averaging_constant")
    if reduce_range and bits == 2:
        raise RecipeError("reduce_range would leave 1 bit of 2", field=field)
    return Format(bits - int(reduce_range), symmetric, per_channel, float(averaging))


class FormatSpec(Spec):
    """The integer format of one kind of tensor."""

    num_bits: Bits = Field(8, description="The number of bits, from 2 to 8.")
    symmetric: bool = Field(False, description="Whether the range is centred on zero.")
    strategy: Literal["tensor", "channel"] | None = Field(
        None, description="A scale per tensor (default for activations) or channel (for weights)."
    )
    kwargs: dict[str, Any] | None = Field(
        None, description="`reduce_range` takes one bit off; `averaging_constant` is 0.01."
    )

    @model_validator(mode="after")
    def _kwargs_are_usable(self) -> Self:
        self.resolved("tensor")
        return self

    def resolved(self, default_strategy: str) -> Format:
        per_channel = (self.strategy or default_strategy) == "channel"
        return make_format(self.num_bits, self.symmetric, per_channel, self.kwargs, "kwargs")


class SchemeSpec(Spec):
    """The formats around a layer. Null leaves that tensor in float."""

    input_activations: FormatSpec | None = Field(
        default_factory=lambda: FormatSpec.model_validate({}),
        description="By default 8-bit and asymmetric.",
    )
    weights: FormatSpec | None = Field(
        default_factory=lambda: FormatSpec.model_validate({"symmetric": True}),
        description="By default 8-bit and symmetric, per channel.",
    )
    output_activations: FormatSpec | None = Field(None, description="By default in float.")
    target_hardware: Hardware | None = Field(None, description="`tensorrt` turns fusing off.")

    def resolved(self) -> Scheme:
        return Scheme(
            self.input_activations.resolved("tensor") if self.input_activations else None,
            self.weights.resolved("channel") if self.weights else None,
            self.output_activations.resolved("tensor") if self.output_activations else None,
        )


def _expand_preset(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value not in _PRESETS:
        problem = f"must be a mapping or one of {', '.join(_PRESETS)}, not {value!r:.80}"
        raise RecipeError(problem, suggestion=nearest(value, _PRESETS))
    if value == "tensorrt":
        return {"input_activations": {"symmetric": True}, "target_hardware": value}
    return None if value == "default" else {"target_hardware": value}


SchemeField = Annotated[
    SchemeSpec | None,
    BeforeValidator(
        _expand_preset,
        json_schema_input_type=SchemeSpec | Literal["default", "deepsparse", "tensorrt"] | None,
    ),
]

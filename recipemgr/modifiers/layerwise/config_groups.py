"""Quantization schemes as the compressed-tensors format writes them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from recipemgr.errors import RecipeError, nearest
from recipemgr.modifiers.base import Spec, reworded_faults
from recipemgr.modifiers.fields import Params
from recipemgr.modifiers.quantization.schemes import Bits, SchemeSpec

_TENSORS = ("weights", "input_activations", "output_activations")
_BY_CHANNEL = {"strategy": "channel"}
_FOUR_BITS = {"num_bits": 4, "group_size": 128}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
PRESETS: dict[str, dict[str, Any]] = {
    "W8A16": {"weights": _BY_CHANNEL},
    "W8A8": {"weights": _BY_CHANNEL, "input_activations": _BY_TOKEN},
    "W4A16": {"weights": _FOUR_BITS},
    "W4A16_ASYM": {"weights": {**_FOUR_BITS, "symmetric": False}},
    "W4A8": {"weights": _FOUR_BITS, "input_activations": _BY_TOKEN},
}


class GroupFormat(Spec):
    """The integer format of one kind of tensor, with the defaults of compressed-tensors."""

    num_bits: Bits = 8
    """The number of bits, from 2 to 8."""
    type: Literal["int"] = "int"
    """Floating-point formats are not implemented."""
    symmetric: bool = True
    """Whether the range is centred on zero."""
    strategy: Literal["tensor", "channel", "group", "token"] | None = None
    """What has a scale of its own. By default the tensor, unless `group_size` is given."""
    group_size: int | None = None
    """The inputs that share a weight's scale. -1 is all of a channel's."""
    dynamic: bool = False
    """Whether an activation's range is taken anew at each call."""

    def translated(self) -> dict[str, Any]:
        implied = {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        return self.model_dump(exclude={"type"}) | {
            "strategy": self.strategy or implied,
            "group_size": None if self.group_size == -1 else self.group_size,
            "dynamic": self.dynamic or self.strategy == "token",
        }


class ConfigGroup(Spec):
    """The formats around some layers. A tensor that has none stays in float."""

    targets: Params | None = None
    """Layers by name, class or `re:PATTERN`. By default, the modifier's `targets`."""
    weights: GroupFormat | None = None
    """The format of their weights."""
    input_activations: GroupFormat | None = None
    """The format of their inputs."""
    output_activations: GroupFormat | None = None
    """The format of their outputs."""

    @model_validator(mode="after")
    def _is_possible(self) -> ConfigGroup:
        with reworded_faults(SchemeSpec):
            SchemeSpec.model_validate(self.translated())
        return self

    def translated(self) -> dict[str, Any]:
        """The scheme as ``QuantizationModifier`` takes it."""
        formats = {name: getattr(self, name) for name in _TENSORS}
        return {name: form and form.translated() for name, form in formats.items()}


def _expand_preset(given: Any) -> Any:
    """A preset's name, alone or as the key of its targets."""
    targets = None
    if isinstance(given, dict) and len(given) == 1 and given.keys() <= PRESETS.keys():
        ((given, targets),) = given.items()
    if not isinstance(given, str):
        return given
    if given.upper() not in PRESETS:
        problem = f"must be a mapping or one of {', '.join(PRESETS)}, not {given!r:.80}"
        raise RecipeError(problem, suggestion=nearest(given, PRESETS))
    return {**PRESETS[given.upper()], "targets": targets}


GroupField = Annotated[
    ConfigGroup, BeforeValidator(_expand_preset, json_schema_input_type=ConfigGroup | str)
]


class _Groups(Spec):
    config_groups: dict[str, GroupField]


def as_scheme_fields(config_groups: Any) -> dict[str, Any]:
    """The fields of ``QuantizationModifier`` that say what ``config_groups`` does."""
    with reworded_faults(_Groups):
        groups = _Groups(config_groups=config_groups).config_groups.values()
    overrides = {t: group.translated() for group in groups for t in group.targets or ["Linear"]}
    return {"scheme": dict.fromkeys(_TENSORS), "scheme_overrides": overrides}

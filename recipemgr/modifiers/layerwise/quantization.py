"""The tag that quantizes weights from calibration data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from recipemgr.errors import RecipeError, warn
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.rounding import gptq
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.calibration import Calibration
from recipemgr.model.layers import output_axis
from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, register
from recipemgr.modifiers.fields import Params
from recipemgr.modifiers.forecast import Effect
from recipemgr.modifiers.layerwise.base import LayerwiseModifier, Step
from recipemgr.modifiers.layerwise.config_groups import ConfigGroup, GroupField
from recipemgr.modifiers.layerwise.fields import Sequential, Solver
from recipemgr.modifiers.layerwise.selection import Selection
from recipemgr.modifiers.quantization.action import Quantize
from recipemgr.modifiers.quantization.modifier import QuantizationModifier
from recipemgr.quantization import control
from recipemgr.quantization.coverage import Use, weight_uses
from recipemgr.quantization.grid import Grid, weight_grid
from recipemgr.quantization.install import install, pin
from recipemgr.quantization.layers import gain_of
from recipemgr.utils.clock import reached


@register
class GPTQModifier(Solver, Sequential, LayerwiseModifier):
    """Rounds weights so that each layer gives the dense model's outputs, and keeps their zeros.

    This is GPTQ (arXiv:2210.17323), with ordered columns and a search for each range. The scales
    that it chooses are then fixed. With neither `scheme` nor `config_groups`, it takes the formats
    of the recipe's `QuantizationModifier`.

    Raises:
        RecipeError: If a field is unknown or invalid.

    Example:
        >>> modifier = GPTQModifier(scheme={"weights": {"num_bits": 4, "group_size": 64}})
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("quantization", "structured")

    targets: Params | None = None
    """Blocks or layers, by name, class or `re:PATTERN`. By default, the body of the model."""
    scheme: GroupField | None = None
    """`W4A16`, `W4A16_ASYM`, `W4A8`, `W8A16`, `W8A8`, or a mapping of formats."""
    config_groups: dict[str, GroupField] | None = None
    """Several schemes under any names, each with its `targets`, as in compressed-tensors."""

    @model_validator(mode="after")
    def _has_one_source_of_formats(self) -> Self:
        if self.scheme and self.config_groups:
            raise RecipeError("cannot be combined with config_groups", field="scheme")
        return self

    @property
    def _groups(self) -> list[ConfigGroup]:
        return [self.scheme] if self.scheme else list((self.config_groups or {}).values())

    def attach(self, context: Context) -> Action[Any]:
        return _QuantizeAndRound(self, context) if self._groups else _Round(self, context)


class _Round(Step[GPTQModifier]):
    """Chooses the grids and the values of weights that another modifier quantizes."""

    order = 2
    needs_gram = True

    @property
    def takes_rough_statistics(self) -> bool:
        return all(use.format.bits == 8 for uses in self._uses.values() for use in uses)

    def __init__(self, spec: GPTQModifier, context: Context) -> None:
        super().__init__(spec, context)
        self._selection = Selection(context.targets, spec.ignore)
        self._entries = spec.targets or (ALL_PRUNABLE,)
        self._uses: dict[Tensor, list[Use]] = {}
        self._selection.check(self._entries)
        layers, self._quantization = self._plan()
        if not layers:
            raise RecipeError(f"{spec.tag} finds no layer to quantize", field="targets")
        self.enrol(layers)

    def _layers_in(self, entries: tuple[str, ...]) -> dict[str, Layer]:
        return {n: layer for e in entries for n, layer in self._selection.layers(e).items()}

    def _plan(self) -> tuple[dict[str, Layer], QuantizationModifier | None]:
        """The layers, and the modifier that has their formats unless they are quantized already."""
        started = [
            modifier
            for modifier in self.context.modifiers
            if isinstance(modifier, QuantizationModifier)
            and reached(self.window.start, modifier.window.start)
        ]
        if not started and not control.is_quantized(self.context.model):
            raise RecipeError(
                f"{self.spec.tag} needs this, config_groups, or a QuantizationModifier that "
                "starts no later than it does",
                field="scheme",
            )
        latest = max(reversed(started), key=lambda modifier: modifier.window.start, default=None)
        return self._layers_in(self._entries), latest

    def effect(self) -> Effect:
        return Effect(list(self.layers))

    def prepare(self, calibration: Calibration) -> list[Layer]:
        model = self.context.model
        self._selection.warn_of_other_weights(self.spec.tag, self._entries)
        if self._quantization is not None:
            members = install(model, policy := self._quantization._policy())
            off = [q for q in members if not (q.active and q.active.policy == policy)]
            control.switch_on(off, policy)
        self._uses = weight_uses(model)
        layers = [layer for layer in self.layers.values() if layer.weight in self._uses]
        if not layers:
            warn(f"{self.spec.tag} has no effect: none of its layers has quantized weights")
        return layers

    def compress(
        self, layer: Layer, statistics: Statistics, dense: Tensor, weight: Tensor
    ) -> Tensor:
        uses = self._uses[layer.weight]
        form, setup = uses[0].format, uses[0].setup

        def spanning_grid(stored: Tensor) -> Grid:
            norm = setup.plan.norm
            gain = None if norm is None else gain_of(setup.links[norm]).to(stored.device)
            return weight_grid(stored, form, output_axis(layer.module), gain)

        dampening = self.spec.dampening
        rounded, grid = gptq(layer, statistics, dense, weight, form, spanning_grid, dampening)
        for use in uses:
            if use.format == form:
                pin(use.quantizer, use.path, grid)
        return rounded


class _QuantizeAndRound(_Round):
    """With formats of its own, it also does all that a ``QuantizationModifier`` would."""

    structural = True

    def _plan(self) -> tuple[dict[str, Layer], QuantizationModifier]:
        layers: dict[str, Layer] = {}
        schemes: dict[str, Any] = {}
        within = self._layers_in(self._entries) if self.spec.targets else None
        for group in self.spec._groups:
            self._selection.check(group.targets or ())
            for name, layer in self._layers_in(group.targets or self._entries).items():
                if within is None or name in within:
                    layers[name], schemes[layer.path] = layer, group.translated()
        fields: dict[str, Any] = {"scheme": ConfigGroup().translated(), "scheme_overrides": schemes}
        spec = QuantizationModifier(start_epoch=self.spec.start_epoch, **fields)
        self._quantize = Quantize(spec, self.context)
        return layers, spec

    def install(self) -> None:
        self._quantize.install()

    def conclude(self) -> None:
        self._quantize.last_update = self.window.start

    def see_gradients(self) -> None:
        self._quantize.see_gradients()

    def after_step(self) -> None:
        self._quantize.after_step()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._quantize.last_update = self.last_update

    def withdraw(self) -> None:
        self._quantize.withdraw()

    def finalize(self) -> None:
        super().finalize()
        self.withdraw()

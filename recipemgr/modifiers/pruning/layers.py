"""Taking whole layers out of a network."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import nn

from recipemgr.errors import RecipeError, UserError, nearest, raise_together
from recipemgr.model.devices import ModelMoves, move_optimizer_state
from recipemgr.model.hooks import Hooks
from recipemgr.model.names import without_peft, without_prefixes
from recipemgr.modifiers.action import Action, Context, check_fit
from recipemgr.modifiers.base import Kind, Modifier, register
from recipemgr.modifiers.fields import Frequency, Many, Name
from recipemgr.modifiers.forecast import Effect
from recipemgr.quantization.install import quantizers
from recipemgr.structure.removed import RemovedLayer
from recipemgr.utils.clock import UNSET


def resolve_layers(modules: Mapping[str, nn.Module], names: Iterable[str], field: str) -> list[str]:
    """``names`` as the keys of ``modules`` spell them."""
    spelled = {without_peft(name): name for name in reversed(list(modules))}  # outermost wins
    found = [n if n in modules else spelled.get(p := without_prefixes(n), p) for n in names]
    raise_together(
        RecipeError(f"no layer is called '{name}'", field=field, suggestion=nearest(name, modules))
        for name in found
        if not name or name not in modules
    )
    return found


@register
class LayerPruningModifier(Modifier):
    """Replaces each of `layers` by one that returns its first input, until `end_epoch`.

    Raises:
        RecipeError: If a field is missing or unknown, or `layers` is empty.

    Example:
        >>> modifier = LayerPruningModifier(layers=["layer1.1"], start_epoch=2)
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("pruning", "structured")
    outlives_stage: ClassVar[bool] = True
    freezes_parameters: ClassVar[bool] = True

    layers: Annotated[Many[Name], Field(min_length=1)]
    """The names of the modules to remove."""
    update_frequency: Frequency = UNSET
    """Accepted, with no effect."""

    def attach(self, context: Context) -> Action[Any]:
        return _LayerRemoval(self, context)


class _LayerRemoval(Action[LayerPruningModifier]):
    acts_at_attach = True
    structural = True

    def __init__(self, spec: LayerPruningModifier, context: Context) -> None:
        super().__init__(spec, context)
        modules = context.targets.modules
        names = resolve_layers(modules, spec.layers, "layers")
        self._layers = {name: modules[name] for name in names}
        self._removed = False
        self._moves = ModelMoves(context.model)
        self._not_loaded: list[str] = []
        self._hooks = Hooks()

    def install(self) -> None:
        self._hooks.remove()
        self._hooks.add(self.context.model, "_load_state_dict_pre_hooks", self._before_load)

    def next_update(self) -> int | None:
        return self.at([self.window.start, self.window.end])

    def update(self, epoch: float) -> None:
        self._set_removed(self.window.holds(epoch))

    def after_step(self) -> None:
        # Loading weights, or the end of another modifier, may have moved a layer.
        self._set_removed(self.window.holds(self.context.clock.epoch))
        if self._not_loaded and not self._removed:
            raise UserError(
                f"the weights that were loaded held none for {', '.join(self._not_loaded)}. "
                "To resume a run, give modify its epoch or load the manager's state"
            )
        self._not_loaded = []

    def effect(self) -> Effect:
        layers = tuple(f"{name}." for name in self._layers)
        tensors = [name for name in self.context.targets.parameters if name.startswith(layers)]
        return Effect(tensors, removes=self.spec.end_epoch == UNSET)

    def one_shot(self) -> None:
        self._set_removed(True)

    def finalize(self) -> None:
        self._hooks.remove()
        if self.spec.end_epoch != UNSET:
            self._set_removed(False)

    def withdraw(self) -> None:
        self._hooks.remove()
        self._set_removed(False)

    def state_dict(self) -> dict[str, Any]:
        # A removed layer is in no other state, yet may come back, and pruners still rank it.
        return {name: copy.deepcopy(dict(m.state_dict())) for name, m in self._layers.items()}

    def check_state(self, state: Mapping[str, Any]) -> None:
        for name, layer in self._layers.items():
            check_fit(state.get(name, {}), dict(layer.named_parameters()), f"the layer {name}")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        removed = self.last_update is not None and self.window.holds(self.last_update)
        if removed:
            for name, layer in self._layers.items():
                layer.load_state_dict(state.get(name, {}))
        self._set_removed(removed)
        self._not_loaded = []

    def _set_removed(self, removed: bool) -> None:
        if removed or self._removed:
            self._follow_model()
            for name in self._layers:
                (self._take_out if removed else self._put_back)(name)
        self._removed = removed

    def _follow_model(self) -> None:
        """Give the layers that are out the device and type that the model has had since."""
        absent = [layer for name, layer in self._layers.items() if self._is_out(name)]
        if self._moves.repeat_on(*absent):
            for param in nn.ModuleList(absent).parameters():
                move_optimizer_state(self.context.optimizer, param)

    def _place(self, name: str) -> tuple[dict[str, Any], str]:
        parent, _, child = name.rpartition(".")
        return self.context.targets.modules[parent]._modules, child

    def _is_out(self, name: str) -> bool:
        siblings, child = self._place(name)
        return isinstance(siblings[child], RemovedLayer)

    def _take_out(self, name: str) -> None:
        if self._is_out(name):
            return
        siblings, child = self._place(name)
        siblings[child] = RemovedLayer(siblings[child])
        self._moves = ModelMoves(self.context.model)
        # model.zero_grad() no longer reaches these, but the optimizer still does.
        for param in set(self._layers[name].parameters()) - set(self.context.model.parameters()):
            param.grad = None

    def _put_back(self, name: str) -> None:
        if not self._is_out(name):
            return
        siblings, child = self._place(name)
        layer, training = self._layers[name], siblings[child].training
        siblings[child] = layer if layer.training == training else layer.train(training)
        for _, quantizer in quantizers(layer):  # they missed any load since it left
            quantizer.refresh(force=True)

    def _before_load(self, weights: dict[str, Any], prefix: str, *_: Any) -> None:
        """Let weights load whether or not the layers were in the model that saved them."""
        self._follow_model()
        clock, window = self.context.clock, self.window
        # Weights saved just before the start step, or the end step, show the model before it.
        before_start = 0 < clock.step == clock.first_step(window.start)
        before_end = self.spec.end_epoch != UNSET and clock.step == clock.first_step(window.end)
        for name, layer in self._layers.items():
            path = f"{prefix}{name}."
            saved = [key for key in weights if key.startswith(path)]
            if saved and before_start:
                self._put_back(name)
            elif saved and self._is_out(name):
                own = {key.removeprefix(path): weights.pop(key) for key in saved}
                layer.load_state_dict(own, strict=False)
            elif not saved and not self._is_out(name) and (own := layer.state_dict(prefix=path)):
                if before_end:
                    self._take_out(name)
                    self._removed = True
                else:
                    weights.update(own)
                    self._not_loaded.append(name)

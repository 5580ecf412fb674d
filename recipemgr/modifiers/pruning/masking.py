"""Holding masks: on weights, on gradients, and in a saved state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from recipemgr.errors import warn
from recipemgr.model.devices import refuse_offloaded
from recipemgr.modifiers.action import Action, Context, M, check_fit
from recipemgr.pruning.masks import keep_all, zero_moments, zero_pruned
from recipemgr.utils.text import few


class MaskHolder(Action[M]):
    """An action that holds a mask for each of its ``params``, some of the time."""

    def __init__(self, spec: M, context: Context, params: dict[str, nn.Parameter]) -> None:
        super().__init__(spec, context)
        if context.purpose != "structure":
            refuse_offloaded(params, "prune")
        self.params = params

    @property
    def masks_gradients(self) -> bool:
        return True

    def release_step(self) -> float:
        """The step at which the masks that are held now will be released."""
        end = self.window.end
        return end if math.isinf(end) else self.context.clock.first_step(end)

    def mask(self, name: str) -> Tensor | None:
        return self.context.masks.get(self, name)

    def hold(self, name: str, keep: Tensor) -> None:
        """Keep ``keep`` applied from this step's optimizer call on."""
        clock, last = self.context.clock, self.release_step()
        # The releasing step's gradient arrives before the release, and must not be masked.
        gradients = (lambda: clock.step < last) if self.masks_gradients else None
        self.context.masks.hold(self, name, self.params[name], keep, gradients)

    def enforce(self, name: str, keep: Tensor) -> None:
        """Hold a new mask, and apply it at once."""
        self.hold(name, keep)
        param = self.params[name]
        zero_pruned(param, keep)
        if self.masks_gradients and self.context.clock.step < self.release_step():
            self.reset_moments(param, keep)
            if param.grad is not None:
                zero_pruned(param.grad, keep)

    def reset_moments(self, param: nn.Parameter, keep: Tensor) -> None:
        zero_moments(self.context.optimizer, param, keep)

    def release(self) -> None:
        for name in self.params:
            self.context.masks.release(self, name)

    def state_dict(self) -> dict[str, Any]:
        masks = {name: self.mask(name) for name in self.params}
        return {
            "held": any(keep is not None for keep in masks.values()),
            "masks": {
                name: keep_all(self.params[name]) if keep is None else keep.clone()
                for name, keep in masks.items()
            },
        }

    def check_state(self, state: Mapping[str, Any]) -> None:
        dropped = self._dropped_adapters(state)
        masks = {name: keep for name, keep in state["masks"].items() if name not in dropped}
        check_fit(masks, self.params, self.spec.tag, exact=True)

    def _dropped_adapters(self, state: Mapping[str, Any]) -> list[str]:
        """The first release pruned peft's adapters too, so its states have masks for them."""
        adapters = self.context.targets.adapters
        return [name for name in state["masks"] if name in adapters and name not in self.params]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if dropped := self._dropped_adapters(state):
            warn(
                f"{self.spec.tag} resumes without its masks of {few(dropped)}: adapters are "
                "pruned only where a pattern says lora"
            )
        self.release()
        if state["held"]:
            for name, param in self.params.items():
                self.hold(name, keep_all(param).copy_(state["masks"][name]))

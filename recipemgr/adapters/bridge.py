"""What the callbacks share: a recipe's run inside a loop that someone else wrote."""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from recipemgr.errors import UserError, warn
from recipemgr.model.devices import move_optimizer_state
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.quantization.install import is_quantizer_key, load_buffers
from recipemgr.recipe.manager import ScheduledModifierManager, checked_steps_per_epoch
from recipemgr.recipe.run.attachment import Run, epochs_needed
from recipemgr.recipe.run.optimizer_hooks import innermost
from recipemgr.report import sparsity_report
from recipemgr.utils.clock import Window, reached
from recipemgr.utils.files import StrPath
from recipemgr.utils.version import check_version

_FORMAT_VERSION = 2  # a reader of 1 would put the tokens of its quantizers on other grids


class TrainerBridge:
    """Keeps a recipe in step with a trainer, whose steps may be skipped or vary in number."""

    run: Run
    _hook: RemovableHandle

    def __init__(
        self, recipe: ScheduledModifierManager | StrPath, options: Mapping[str, Any]
    ) -> None:
        if not isinstance(recipe, ScheduledModifierManager):
            recipe = ScheduledModifierManager.from_yaml(recipe)
        self.manager = recipe
        self.options = dict(options)  # for modify
        self.module: nn.Module | None = self.options.pop("module", None)
        self.stated_steps: float | None = self.options.pop("steps_per_epoch", None)
        self._goal = 0
        self._lead: int | None = None  # how far the clock is ahead of the trainer's count
        self._added_places = slice(0)  # in the optimizer's first group

    @property
    def has_begun(self) -> bool:
        return hasattr(self, "run")

    @property
    def _added(self) -> list[Tensor]:
        """The parameters that the recipe gave the optimizer. It replaces those that move."""
        return list(self.run.context.groups[0]["params"][self._added_places])

    def steps_per_epoch(self, batches: float, accumulation: int, max_steps: float) -> float:
        """From the keyword, the loader's length, the recipe, or else ``max_steps``."""
        if self.stated_steps is not None:
            return checked_steps_per_epoch(self.stated_steps)
        if math.isfinite(batches):
            return math.ceil(batches / accumulation)
        if self.manager.recipe.steps_per_epoch is not None:
            return self.manager.recipe.steps_per_epoch
        if 0 < max_steps < math.inf:
            return max_steps / max(self.manager.max_epochs, 1)
        raise UserError(
            "the training data has no length: pass RecipeCallback(recipe, steps_per_epoch=...)"
        )

    def attach(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        steps_per_epoch: float,
        steps_done: int,
        saved: Mapping[str, Any] | None,
    ) -> None:
        """Start after ``steps_done`` steps, from ``saved`` if there is such a state."""
        manager, inner = self.manager, innermost(optimizer)
        model = unwrap(model if self.module is None else self.module)
        if any(map(is_sharded, model.parameters())):
            raise UserError(
                "RecipeCallback does not support a sharded model: "
                "call manager.modify in a loop of your own"
            )
        if self.has_begun:  # an interrupted run has left its hook
            self._hook.remove()
        options = dict(self.options)
        if saved is not None:
            check_version("the callback's state", saved["format_version"], _FORMAT_VERSION)
            manager.load_state_dict(saved["manager"])
            options["epoch"] = manager.epoch
        elif steps_done:
            start = options.get("epoch") or manager.start_epoch
            options["epoch"] = start + steps_done / steps_per_epoch
            warn(
                "the checkpoint holds no state of the recipe, which therefore joins at epoch "
                f"{options['epoch']:g} with new masks and ranges"
            )
        own = {param for group in inner.param_groups for param in group["params"]}
        manager.modify(model, optimizer, steps_per_epoch, **options)

        assert manager.run is not None
        self.run, self._lead, self._goal = manager.run, None, manager.run.clock.step
        self.end(last=False)  # holds the clock until the first begin
        first = inner.param_groups[0]["params"]
        self._added_places = slice(sum(param in own for param in first), len(first))
        self._hook = inner.register_state_dict_post_hook(self._leave_out_added)
        if saved is not None:
            # Attaching may have switched them on a step too early.
            load_buffers(model, saved["quantizers"])
            for param, moments in zip(self._added, saved["moments"], strict=False):
                inner.state[param] = dict(moments)
                move_optimizer_state(inner, param)

    def epochs_instead_of(self, default: float) -> float:
        """Return a trainer's default number of epochs, or the recipe's if that is more."""
        manager = self.manager
        start = self.options.get("epoch") or manager.start_epoch
        return max(default, epochs_needed(manager.iter_modifiers(), manager.max_epochs) - start)

    def warn_if_cut_short(self, steps_left: float) -> None:
        clock = self.run.clock
        last = (clock.step + steps_left) / clock.steps_per_epoch
        if not reached(last, self._end):
            warn(
                f"the recipe runs to epoch {self._end:g}, but the trainer stops at epoch "
                f"{last:g}: train for longer, or pass manager.rescaled({last:g})"
            )

    @property
    def _end(self) -> float:
        return max((_last_change(m.window) for m in self.manager.iter_modifiers()), default=0.0)

    @property
    def was_fully_compressed(self) -> bool:
        """Whether the model had all of the recipe's compression already before the next step.

        Until then, no score so far may count as the best, or stop the run early.
        """
        last, clock = self.run.last_compression, self.run.clock
        return last < 0 or clock.step > clock.first_step(last)

    def begin(self, before: int, after: int) -> None:
        """Announce work that takes the trainer's count of steps from ``before`` to ``after``."""
        if self._lead is None:
            self._lead = self.run.clock.step - before
        self._goal = after + self._lead
        self.run.advance_to(before + self._lead, limit=self._goal)

    def end(self, last: bool) -> None:
        """Make up the steps that were skipped."""
        self.run.advance_to(self._goal, limit=self._goal)
        # So that the last evaluation and checkpoint see a ramp that ends with the run.
        if last and reached(self.run.clock.epoch, self._end):
            self.run.complete()

    def sparsity(self) -> float:
        return sparsity_report(self.run.context.model).sparsity

    def finalize(self) -> None:
        self._hook.remove()
        self.manager.finalize()

    def state_dict(self) -> dict[str, Any]:
        context = self.run.context
        buffers = dict(context.model.named_buffers(remove_duplicate=False))
        assert context.optimizer is not None
        return {
            "format_version": _FORMAT_VERSION,
            "manager": self.manager.state_dict(),
            "quantizers": {k: v.clone() for k, v in buffers.items() if is_quantizer_key(k)},
            "moments": [context.optimizer.state.get(param, {}) for param in self._added],
        }

    def _leave_out_added(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Drop the recipe's own parameters: the trainer loads this before they are added."""
        added, group = set(self._added), state["param_groups"][0]
        params = optimizer.param_groups[0]["params"]
        for place in reversed([i for i, param in enumerate(params) if param in added]):
            state["state"].pop(group["params"].pop(place), None)
            if "param_names" in group:
                group["param_names"] = group["param_names"][: len(group["params"])]


def calling(kind: type | str) -> Any:
    """Find the nearest object of this class, or of one of this name, whose method is running.

    Some trainers pass a callback nothing that leads to them. Return None if there is none.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if any(kind in (ancestor, ancestor.__name__) for ancestor in type(caller).__mro__):
            return caller
    return None


def _last_change(window: Window) -> float:
    return window.start if math.isinf(window.end) else window.end

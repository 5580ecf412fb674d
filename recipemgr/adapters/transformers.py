"""A recipe in the ``Trainer`` of Transformers."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from recipemgr.adapters.bridge import TrainerBridge
from recipemgr.errors import UserError, require, warn
from recipemgr.manager import ScheduledModifierManager
from recipemgr.run.optimizer_hooks import RIVAL_RATE, innermost, stack
from recipemgr.utils.files import StrPath

if TYPE_CHECKING:
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
else:
    TrainerCallback = require("transformers", "transformers").TrainerCallback

__all__ = ["RecipeCallback"]

# A callback is never told which checkpoint is resumed, and its own state has to be JSON. So
# ours is saved in the optimizer's first group, which the Trainer loads with whatever it holds.
_KEY = "recipemgr"


class RecipeCallback(TrainerCallback):
    """Makes ``trainer.train`` follow a recipe, given as a manager or as ``from_yaml`` takes it.

    The keywords go to ``modify``. The sparsity is logged as ``sparsity``. Once the recipe has
    set a rate, the Trainer's scheduler no longer does.
    """

    def __init__(self, recipe: ScheduledModifierManager | StrPath, **attach_kwargs: Any) -> None:
        self._follower = TrainerBridge(recipe, attach_kwargs)
        self._rate: float | None = None  # of the latest step

    @property
    def manager(self) -> ScheduledModifierManager:
        return self._follower.manager

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.deepspeed:
            raise UserError("RecipeCallback does not support DeepSpeed")
        follower, optimizer, done = self._follower, kwargs["optimizer"], state.global_step
        batches = _length(kwargs["train_dataloader"])
        steps = follower.steps_per_epoch(batches, args.gradient_accumulation_steps, state.max_steps)
        saved = optimizer.param_groups[0].pop(_KEY, None)
        with warnings.catch_warnings():
            if args.lr_scheduler_type in ("linear", "constant") and not args.warmup_steps:
                warnings.filterwarnings("ignore", RIVAL_RATE)  # the user asked for no schedule
            follower.attach(kwargs["model"], optimizer, steps, done, saved if done else None)
        follower.warn_if_cut_short(state.max_steps - done)
        self._hook = innermost(optimizer).register_state_dict_post_hook(self._add_state)
        self._rate = None
        self._go_first()

    def _go_first(self) -> None:
        """The loggers are callbacks too, and see only what earlier ones add to the logs."""
        from transformers.trainer_callback import CallbackHandler

        callers = (frame.f_locals.get("self") for frame in stack())
        handler = next((c for c in callers if isinstance(c, CallbackHandler)), None)
        if handler is not None:
            handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)

    def _add_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        state["param_groups"][0][_KEY] = self._follower.state_dict()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._follower.begin(state.global_step, state.global_step + 1)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._follower.run.context.settings.rewrite()  # over what the scheduler has set

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._follower.end(last=state.global_step + 1 >= state.max_steps)
        rate = kwargs["optimizer"].param_groups[0].get("lr")
        self._rate = rate.clone() if hasattr(rate, "clone") else rate

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs")
        if logs is None or not self._follower.has_begun:
            return
        ours = {"sparsity": self._follower.sparsity()}
        if "learning_rate" in logs and self._rate is not None:
            ours["learning_rate"] = float(self._rate)
        for entry in (logs, *state.log_history[-1:]):
            entry.update(ours)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._hook.remove()
        best = state.best_global_step
        if args.load_best_model_at_end and best not in (None, state.global_step):
            self._keep_best(state)
        self._follower.finalize()

    def _keep_best(self, state: TrainerState) -> None:
        """The Trainer has loaded earlier weights, which the last masks must not touch."""
        self._follower.run.finalize()
        last = next((e["sparsity"] for e in reversed(state.log_history) if "sparsity" in e), 0.0)
        if (sparsity := self._follower.sparsity()) < last - 5e-4:
            warn(
                f"load_best_model_at_end has gone back to step {state.best_global_step}, "
                f"with {sparsity:.1%} sparsity where the run reached {last:.1%}"
            )


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except TypeError:
        return math.inf

"""A recipe in the ``Trainer`` of Transformers."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipemgr.adapters.bridge import TrainerBridge, calling
from recipemgr.adapters.transformers.distilling import Distilling
from recipemgr.adapters.transformers.lora import BaseWeights
from recipemgr.adapters.transformers.methods import SavingTrainer
from recipemgr.errors import UserError
from recipemgr.model.calling import tensors_in
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.recipe.run.optimizer_hooks import RIVAL_RATE, innermost
from recipemgr.utils.files import StrPath

# A callback is never told which checkpoint is resumed, and its own state has to be JSON. So
# ours is saved in the optimizer's first group, which the Trainer loads with whatever it holds.
_KEY = "recipemgr"
_JOINED = "_recipe_callbacks"
_DEFAULT_EPOCHS = TrainingArguments.num_train_epochs


class RecipeCallback(TrainerCallback):
    """Makes the ``Trainer`` of Transformers follow a recipe.

    It works out ``steps_per_epoch``, logs ``sparsity``, saves its state with the optimizer's,
    and finalizes when training ends. Once the recipe has set a learning rate, that wins over
    the Trainer's scheduler. Given a ``distillation_teacher``, it distills while training.
    A longer recipe replaces the default of 3 epochs, and only a model that has all of its
    compression can be the best. Each folder that the Trainer saves can be read by
    ``load_pretrained``.

    Args:
        recipe: A manager, or the path, text or bundled name of a recipe.
        **attach_kwargs: Keywords for ``ScheduledModifierManager.modify``, such as
            ``steps_per_epoch`` or ``distillation_teacher``. ``module`` is the part of the
            model whose parameter names the recipe uses, if not the whole.

    Raises:
        RecipeError: The recipe is faulty or, when training starts, does not fit the model.
        UserError: When training starts, the model is sharded or DeepSpeed is on.

    Example:
        >>> recipe = RecipeCallback("prune-quantize")
        >>> Trainer(model, args, train_dataset=data, callbacks=[recipe]).train()  # doctest: +SKIP
    """

    def __init__(self, recipe: ScheduledModifierManager | StrPath, **attach_kwargs: Any) -> None:
        self._bridge = TrainerBridge(recipe, attach_kwargs)
        self._rate: float | None = None  # of the latest step
        self._hook: RemovableHandle | None = None

    @property
    def manager(self) -> ScheduledModifierManager:
        """The manager that runs the recipe, for ``max_epochs`` or ``loss_update``."""
        return self._bridge.manager

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if _has_default_length(args):
            args.num_train_epochs = self._bridge.epochs_instead_of(args.num_train_epochs)
        self._join(calling(Trainer))

    def _join(self, trainer: Trainer | None) -> None:
        """Take part where the Trainer has no event for callbacks: in its loss and its saving."""
        if trainer is not None and self not in (joined := vars(trainer).setdefault(_JOINED, [])):
            joined.append(self)
            SavingTrainer(trainer)
            trainer._determine_best_metric = partial(  # type: ignore[method-assign]
                self._is_new_best, trainer._determine_best_metric
            )
            if self.manager.distillation_modifiers:
                Distilling(trainer, self.manager)

    def _is_new_best(self, compare: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """Keep no best score until the model is compressed, so early stopping waits too.

        The answer decides only whether ``save_strategy="best"`` writes a checkpoint.
        """
        return not self._bridge.run.is_fully_compressed or compare(*args, **kwargs)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.deepspeed:
            raise UserError("RecipeCallback does not support DeepSpeed")
        bridge, optimizer, done = self._bridge, kwargs["optimizer"], state.global_step
        if _has_default_length(args) and (epochs := bridge.epochs_instead_of(0)) > _DEFAULT_EPOCHS:
            raise UserError(
                "the Trainer's default length would cut the recipe short: pass "
                f"num_train_epochs={epochs:g}, or give the callback to the Trainer's constructor"
            )
        batches = _length(kwargs["train_dataloader"])
        steps = bridge.steps_per_epoch(batches, args.gradient_accumulation_steps, state.max_steps)
        saved = optimizer.param_groups[0].pop(_KEY, None)
        saved = _unpacked(saved) if saved and done else None
        self._base = BaseWeights(kwargs["model"])
        with warnings.catch_warnings():
            if args.lr_scheduler_type in ("linear", "constant") and not args.warmup_steps:
                warnings.filterwarnings("ignore", RIVAL_RATE)  # the user asked for no schedule
            bridge.attach(kwargs["model"], optimizer, steps, done, saved)
        if saved is not None:
            self._base.load(saved.get("base_weights", {}))
        if not bridge.was_fully_compressed:  # a checkpoint may name an earlier best
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        bridge.warn_if_cut_short(state.max_steps - done)
        self._stop_saving()  # an interrupted run has left its hook
        self._hook = innermost(optimizer).register_state_dict_post_hook(self._add_state)
        self._rate = None
        self._join(trainer := calling(Trainer))  # if the callback was added later
        if trainer is not None:
            # Ahead of the loggers, which see only what earlier callbacks add to the logs.
            handler = trainer.callback_handler
            handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)

    def _add_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        ours = {**self._bridge.state_dict(), "base_weights": self._base.changed()}
        state["param_groups"][0][_KEY] = _packed(ours)

    def _stop_saving(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._bridge.begin(state.global_step, state.global_step + 1)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._bridge.run.context.settings.rewrite()  # over what the scheduler has set

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._bridge.end(last=state.global_step + 1 >= state.max_steps)
        rate = kwargs["optimizer"].param_groups[0].get("lr")
        self._rate = rate.clone() if hasattr(rate, "clone") else rate

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs")
        if logs is None or not self._bridge.has_begun:
            return
        ours = {"sparsity": self._bridge.sparsity()}
        if "learning_rate" in logs and self._rate is not None:
            ours["learning_rate"] = float(self._rate)
        for entry in (logs, *state.log_history[-1:]):
            entry.update(ours)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._stop_saving()
        best = state.best_global_step
        if args.load_best_model_at_end and best not in (None, state.global_step):
            self._bridge.run.finalize()  # the last masks must not touch the weights just loaded
        self._bridge.finalize()


def _has_default_length(args: TrainingArguments) -> bool:
    return args.max_steps <= 0 and args.num_train_epochs == _DEFAULT_EPOCHS


def _packed(state: dict[str, Any]) -> dict[str, Any]:
    """Loading deep-copies the optimizer's groups, which torchao's 8-bit moments do not allow."""
    if all(type(moment) is torch.Tensor for moment in tensors_in(state["moments"])):
        return state
    torch.save(state["moments"], file := io.BytesIO())
    return state | {"moments": file.getvalue()}


def _unpacked(state: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(packed := state["moments"], bytes):
        return state
    return state | {"moments": torch.load(io.BytesIO(packed), "cpu", weights_only=True)}


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except TypeError:
        return math.inf

"""A recipe in the ``Trainer`` of Transformers."""

from __future__ import annotations

import inspect
import io
import math
import traceback
import warnings
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipemgr.adapters.bridge import TrainerBridge
from recipemgr.adapters.transformers.distilling import Distilling
from recipemgr.adapters.transformers.folders import SavingTrainer
from recipemgr.adapters.transformers.lora import BaseWeights
from recipemgr.errors import UserError, warn
from recipemgr.model.calling import tensors_in
from recipemgr.quantization import is_quantized
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.recipe.run.optimizer_hooks import RIVAL_RATE, innermost
from recipemgr.utils.files import StrPath

# A callback is never told which checkpoint is resumed, and its own state has to be JSON. So
# ours is saved in the optimizer's first group, which the Trainer loads with whatever it holds.
_KEY = "recipemgr"
_JOINED = "_recipe_callbacks"


class RecipeCallback(TrainerCallback):
    """Makes the ``Trainer`` of Transformers follow a recipe.

    It works out ``steps_per_epoch``, logs ``sparsity``, saves its state with the optimizer's,
    and finalizes when training ends. Once the recipe has set a learning rate, that wins over
    the Trainer's scheduler. Given a ``distillation_teacher``, it distills while training.
    Each folder that the Trainer saves can be read by ``load_pretrained``.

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
        self._was_quantized = False
        self._hook: RemovableHandle | None = None

    @property
    def manager(self) -> ScheduledModifierManager:
        """The manager that runs the recipe, for ``max_epochs`` or ``loss_update``."""
        return self._bridge.manager

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._join(_calling_trainer())

    def _join(self, trainer: Trainer | None) -> None:
        """Take part where the Trainer has no event for callbacks: in its loss and its saving."""
        if trainer is not None and self not in (joined := vars(trainer).setdefault(_JOINED, [])):
            joined.append(self)
            SavingTrainer(trainer)
            if self.manager.distillation_modifiers:
                Distilling(trainer, self.manager)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.deepspeed:
            raise UserError("RecipeCallback does not support DeepSpeed")
        bridge, optimizer, done = self._bridge, kwargs["optimizer"], state.global_step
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
        bridge.warn_if_cut_short(state.max_steps - done)
        self._stop_saving()  # an interrupted run has left its hook
        self._hook = innermost(optimizer).register_state_dict_post_hook(self._add_state)
        self._rate = None
        self._join(trainer := _calling_trainer())  # if the callback was added later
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

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._was_quantized = is_quantized(kwargs["model"])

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
            self._keep_best(state)
        self._bridge.finalize()

    def _keep_best(self, state: TrainerState) -> None:
        """The Trainer has loaded earlier weights, which the last masks must not touch."""
        run = self._bridge.run
        went_back = f"load_best_model_at_end has gone back to step {state.best_global_step}"
        with warnings.catch_warnings():
            if self._was_quantized:  # the loaded flags say that quantization never began
                warnings.filterwarnings("ignore", "QuantizationModifier was to start")
            run.finalize()
        if self._was_quantized and not is_quantized(run.context.model):
            warn(f"{went_back}, before quantization began, so the model is in float")
        # Not the last entry, which Transformers 4 logs after it has gone back.
        most = max((entry.get("sparsity", 0.0) for entry in state.log_history), default=0.0)
        if (sparsity := self._bridge.sparsity()) < most - 5e-4:
            warn(f"{went_back}, with {sparsity:.1%} sparsity where the run reached {most:.1%}")


def _calling_trainer() -> Trainer | None:
    """No argument of a callback leads to its Trainer, so it is looked for on the stack."""
    frames = traceback.walk_stack(inspect.currentframe())
    callers = (frame.f_locals.get("self") for frame, _ in frames)
    return next((caller for caller in callers if isinstance(caller, Trainer)), None)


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

"""A recipe in the trainer of Ultralytics, which is used only through the objects it passes."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from recipemgr.adapters.bridge import TrainerBridge, calling
from recipemgr.adapters.ultralytics.export import SHRINKS, example_for, export_yolo, unfused
from recipemgr.errors import UserError, require, warn
from recipemgr.model.names import unwrap
from recipemgr.quantization import describe
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.recipe.run.optimizer_hooks import RIVAL_RATE
from recipemgr.utils.clock import Position
from recipemgr.utils.files import StrPath, is_absolute, replacing

# A checkpoint has no room for a callback's state, so ours is an attribute of its pickled model.
_STATE = "recipe_state"
_DEFAULT_EPOCHS = 100


class RecipeCallback:
    """Makes ``YOLO.train`` follow a recipe.

    The moving average that Ultralytics validates and saves gets the zeros and the quantizers.
    ``best.pt`` is chosen among the epochs that have all of the recipe's compression, and is
    exported to ``best.onnx`` beside it. Once the recipe has set a learning rate, that wins over
    the trainer's schedule. A longer recipe replaces the default of 100 epochs. A resumed run
    follows the recipe in its checkpoint, even if no callback is attached.

    Args:
        recipe: A manager, or the path, text or bundled name of a recipe.
        export: Whether to write ``best.onnx``, which needs the ``onnx`` extra.
        **attach_kwargs: Keywords for ``ScheduledModifierManager.modify``, such as ``loggers``.

    Raises:
        RecipeError: The recipe is faulty or, when training starts, does not fit the model.
        UserError: The recipe distills.

    Example:
        >>> model = YOLO("dense.pt")  # doctest: +SKIP
        >>> recipe = RecipeCallback("yolo").attach(model)  # doctest: +SKIP
        >>> model.train(data="data.yaml", epochs=recipe.manager.max_epochs)  # doctest: +SKIP
    """

    def __init__(
        self,
        recipe: ScheduledModifierManager | StrPath,
        *,
        export: bool = True,
        **attach_kwargs: Any,
    ) -> None:
        self._bridge = TrainerBridge(recipe, attach_kwargs)
        self._export = export
        self._batches_done = 0  # in this epoch
        self._scores_count = False  # those of the epochs before it
        if self.manager.distillation_modifiers:
            raise UserError(
                "Ultralytics' trainer lets no callback change the loss, so the recipe cannot "
                "distill: pass distill_model= to train instead"
            )
        if "module" in attach_kwargs:
            raise UserError("module= cannot be given, as the trainer builds a model of its own")
        if export:
            require("onnxscript", "onnx")

    @property
    def manager(self) -> ScheduledModifierManager:
        """The manager that runs the recipe, for ``max_epochs``."""
        return self._bridge.manager

    def attach(self, model: Any) -> Self:
        """Follow the recipe whenever ``model`` trains, in place of any recipe attached before.

        Args:
            model: A ``YOLO``, or a trainer that has not started.

        Returns:
            This callback.

        Raises:
            UserError: ``model`` is neither.
        """
        if not hasattr(model, "add_callback"):
            raise UserError(f"expected a YOLO or its trainer, not a {type(model).__name__}")
        handlers = {
            "on_pretrain_routine_start": self._prepare,
            "on_train_start": self._start,
            "on_train_epoch_start": self._start_epoch,
            "on_train_batch_start": self._start_batch,
            "on_train_batch_end": self._end_batch,
            "on_train_epoch_end": self._end_epoch,
            "on_train_end": self._write_results,
            "teardown": self._finalize,
        }
        for event, handler in handlers.items():
            others = [other for other in model.callbacks[event] if not _is_ours(other)]
            model.callbacks[event] = [handler, *others]  # first, so that they see its work
        if hasattr(model, "resume_training"):  # a trainer has passed the first event when built
            self._prepare(model)
        return self

    def _prepare(self, trainer: Any) -> None:
        if trainer.args.epochs == _DEFAULT_EPOCHS and not trainer.resume:
            epochs = math.ceil(self._bridge.epochs_instead_of(_DEFAULT_EPOCHS))
            trainer.epochs = trainer.args.epochs = epochs
        if trainer.resume and trainer.world_size > 1 and self.manager.quantization_modifiers:
            raise UserError("a run that quantizes can resume on one device only")
        trainer.resume_training = functools.partial(_resume, trainer, trainer.resume_training)

    def _start(self, trainer: Any) -> None:
        bridge, model, done = self._bridge, _student(trainer.model), trainer.start_epoch
        # The clock counts batches, so it does not matter how many of them make a step.
        steps = bridge.steps_per_epoch(len(trainer.train_loader), 1, math.inf)
        saved = _saved_state(trainer.args.resume) if done else None
        bridge.options.setdefault("example_input", example_for(model, (trainer.args.imgsz,) * 2))
        # Ahead of the recipe's own hook, as the warm-up sets its rates just before each step.
        self._hook = trainer.optimizer.register_step_pre_hook(self._restore_rates)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", RIVAL_RATE)  # the trainer always has a scheduler
            bridge.attach(model, trainer.optimizer, steps, math.floor(done * steps), saved)
        if not trainer.args.time:
            bridge.warn_if_cut_short((trainer.epochs - done) * steps)
        self._compress_average(trainer)

    def _restore_rates(self, *_: Any) -> None:
        self._bridge.run.context.settings.rewrite()

    def _start_epoch(self, trainer: Any) -> None:
        self._batches_done = 0
        self._scores_count = self._bridge.was_fully_compressed
        # After a NaN loss, the trainer goes back to its last checkpoint.
        if trainer.nan_recovery_attempts and (saved := _saved_state(trainer.last)):
            self.manager.load_state_dict(saved["manager"])

    def _start_batch(self, trainer: Any) -> None:
        run, done, batches = self._bridge.run, self._batches_done, len(trainer.train_loader)
        before, after = (
            Position(trainer.epoch, count, batches).step(run.clock.steps_per_epoch)
            for count in (done, done + 1)
        )
        self._bridge.begin(before, after)
        if after > before:
            run.make_due_updates()
        if run.may_remove_layers:  # the average must have the model's layers at each update
            self._compress_average(trainer)

    def _end_batch(self, trainer: Any) -> None:
        self._batches_done += 1
        ends_epoch = self._batches_done == len(trainer.train_loader)
        self._restore_rates()
        self._bridge.end(last=ends_epoch and trainer.epoch + 1 >= trainer.epochs)

    def _end_epoch(self, trainer: Any) -> None:
        self._compress_average(trainer)
        settings = {"export": self._export, "steps_per_epoch": self._bridge.stated_steps}
        setattr(average := trainer.ema.ema, _STATE, self._bridge.state_dict() | {"with": settings})
        vars(average)["float"] = functools.partial(_float_and_rejoin, average)
        trainer.lr["sparsity"] = self._bridge.sparsity()  # which goes to results.csv and loggers
        if not self._scores_count:
            # Earlier epochs were less compressed. They must not win, or stop the run early.
            trainer.best_fitness = None
            trainer.stopper.best_fitness, trainer.stopper.best_epoch = 0.0, trainer.epoch

    def _compress_average(self, trainer: Any) -> None:
        average = _student(trainer.ema.ema)
        self.manager.apply_masks(average)
        trainer.ema._pairs = None  # the tensors to average, which it lists again
        if describe(average) is not None:
            vars(average)["fuse"] = functools.partial(unfused, average)
        if any(modifier.prunes_channels for modifier in self.manager.iter_modifiers()):
            setattr(average, SHRINKS, True)

    def _write_results(self, trainer: Any) -> None:
        for path in filter(Path.exists, (trainer.last, trainer.best)):
            checkpoint = _read(path)
            for attribute in (_STATE, "float"):
                vars(checkpoint["model"]).pop(attribute, None)
            _hide_paths(checkpoint, vars(checkpoint["model"]))
            with replacing(path) as partial:
                torch.save(checkpoint, partial)
        _keep_data(calling("Model"), trainer.args.data)
        if self._export:
            path = trainer.best if trainer.best.exists() else trainer.last
            exported, task = path.with_suffix(".onnx"), {"task": trainer.args.task}
            _move_aside(exported)  # an earlier file must not pass for this run's
            try:
                export_yolo(_read(path)["model"], exported, trainer.args.imgsz, metadata=task)
            except UserError as error:  # raising would lose what train returns
                warn(f"{path} is saved, but was not exported: {error}")

    def _finalize(self, trainer: Any) -> None:
        """Only this event reaches every rank at the end. It also follows an exception."""
        if self._bridge.has_begun and getattr(trainer, "stop", False):
            self._hook.remove()
            self._bridge.finalize()


def _student(model: nn.Module) -> nn.Module:
    """The network itself. With ``distill_model=``, the trainer wraps it with its teacher."""
    return getattr(unwrap(model), "student_model", unwrap(model))


def _is_ours(handler: object) -> bool:
    return isinstance(getattr(handler, "__self__", None), RecipeCallback)


def _resume(trainer: Any, resume: Callable[[Any], None], checkpoint: Any) -> None:
    """Resume with a float average: a strict load would stop at the saved one's quantizers.

    The trainer's model holds the saved average's weights already.
    """
    if checkpoint is not None and hasattr(checkpoint.get("ema"), _STATE):
        checkpoint = {**checkpoint, "ema": trainer.ema.ema}
    resume(checkpoint)


def _float_and_rejoin(network: nn.Module) -> nn.Module:
    """Stand in for ``float``, which Ultralytics calls on each checkpoint that it loads.

    A trainer that resumes without a callback gets one for the stored recipe. The checkpoints of
    unfinished runs refer to this function by name.
    """
    trainer = calling("BaseTrainer")
    has_no_recipe = getattr(trainer, "resume", False) and not any(
        map(_is_ours, trainer.callbacks["on_train_start"])
    )
    if has_no_recipe and (saved := _saved_state(trainer.args.resume)):
        trainer.callbacks = copy.copy(trainer.callbacks)  # a YOLO shares them with its later runs
        RecipeCallback(saved["manager"]["recipe"], **saved.get("with", {})).attach(trainer)
    return type(network).float(network)


def _hide_paths(*mappings: dict[Any, Any]) -> None:
    """Shorten the absolute paths in a finished checkpoint, which is made to be shared."""
    for mapping in mappings:
        for key, value in mapping.items():
            if isinstance(value, dict) and key not in ("names", "kpt_names"):  # a class may be "/"
                _hide_paths(value)
            elif is_absolute(value) and key == "data":
                # `val` finds the data by this. A way through /home would spell out all the rest.
                is_near = Path(value).is_relative_to(Path(*Path.cwd().parts[:3]))
                mapping[key] = os.path.relpath(value) if is_near else Path(value).name
            elif is_absolute(value):
                mapping[key] = Path(value).name if Path(value).suffix else None


def _keep_data(yolo: Any, data: Any) -> None:
    """Let the ``YOLO`` that is training still know its data, once it has loaded the checkpoint."""

    def reset(args: dict[str, Any]) -> Any:
        del yolo._reset_ckpt_args
        return yolo._reset_ckpt_args(args | {"data": data})

    if hasattr(yolo, "_reset_ckpt_args"):
        yolo._reset_ckpt_args = reset


def _move_aside(path: Path) -> None:
    if path.exists():
        names = (path.with_stem(f"{path.stem}-before-{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def _read(path: StrPath) -> Any:
    # A pickle, which the trainer has itself just written or loaded.
    return torch.load(path, map_location="cpu", weights_only=False)


def _saved_state(path: StrPath) -> Any:
    return getattr(_read(path)["ema"], _STATE, None)

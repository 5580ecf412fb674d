"""A recipe in the trainer of Ultralytics, which is used only through the objects it passes."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from recipemgr.adapters.bridge import TrainerBridge
from recipemgr.errors import UserError, require, warn
from recipemgr.export.failures import MismatchError
from recipemgr.export.onnx import Exported, export_onnx
from recipemgr.model.calling import copy_model, tensors_in
from recipemgr.model.names import unwrap
from recipemgr.quantization import describe
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.recipe.run.optimizer_hooks import RIVAL_RATE
from recipemgr.structure.shrink import shrink
from recipemgr.utils.clock import Position
from recipemgr.utils.files import StrPath, replacing

__all__ = ["RecipeCallback", "export_yolo"]

# A checkpoint has no room for a callback's state, so ours is an attribute of its pickled model.
_STATE = "recipe_state"
_SHRINKS = "has_pruned_channels"  # an attribute too, which tells an export to cut them out


class RecipeCallback:
    """Makes ``YOLO.train`` follow a recipe.

    The moving average that Ultralytics validates and saves gets the zeros and the quantizers.
    ``best.pt`` is chosen among the epochs that have all of the recipe's compression, and is
    exported to ``best.onnx`` beside it. Once the recipe has set a learning rate, that wins over
    the trainer's schedule.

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
            "on_pretrain_routine_start": self._allow_resuming,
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
            self._allow_resuming(model)
        return self

    def _allow_resuming(self, trainer: Any) -> None:
        if trainer.resume and trainer.world_size > 1 and self.manager.quantization_modifiers:
            raise UserError("a run that quantizes can resume on one device only")
        trainer.resume_training = functools.partial(_resume, trainer, trainer.resume_training)

    def _start(self, trainer: Any) -> None:
        bridge, model, done = self._bridge, _student(trainer.model), trainer.start_epoch
        # The clock counts batches, so it does not matter how many of them make a step.
        steps = bridge.steps_per_epoch(len(trainer.train_loader), 1, math.inf)
        saved = _saved_state(trainer.args.resume) if done else None
        bridge.options.setdefault("example_input", _example(model, (trainer.args.imgsz,) * 2))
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
        setattr(trainer.ema.ema, _STATE, self._bridge.state_dict())
        trainer.lr["sparsity"] = self._bridge.sparsity()  # which goes to results.csv and loggers
        if trainer.epoch <= self._bridge.last_compression:
            # Earlier epochs were less compressed. They must not win, or stop the run early.
            trainer.best_fitness = None
            trainer.stopper.best_fitness, trainer.stopper.best_epoch = 0.0, trainer.epoch

    def _compress_average(self, trainer: Any) -> None:
        average = _student(trainer.ema.ema)
        self.manager.apply_masks(average)
        trainer.ema._pairs = None  # the tensors to average, which it lists again
        if describe(average) is not None:
            vars(average)["fuse"] = functools.partial(_unfused, average)
        if any(modifier.prunes_channels for modifier in self.manager.iter_modifiers()):
            setattr(average, _SHRINKS, True)

    def _write_results(self, trainer: Any) -> None:
        for path in filter(Path.exists, (trainer.last, trainer.best)):
            checkpoint = _read(path)
            vars(checkpoint["model"]).pop(_STATE, None)
            with replacing(path) as partial:
                torch.save(checkpoint, partial)
        if self._export:
            path = trainer.best if trainer.best.exists() else trainer.last
            exported, task = path.with_suffix(".onnx"), {"task": trainer.args.task}
            exported.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
            try:
                export_yolo(_read(path)["model"], exported, trainer.args.imgsz, metadata=task)
            except UserError as error:  # raising would lose what train returns
                warn(f"{path} is saved, but was not exported: {error}")

    def _finalize(self, trainer: Any) -> None:
        """Only this event reaches every rank at the end. It also follows an exception."""
        if self._bridge.has_begun and getattr(trainer, "stop", False):
            self._hook.remove()
            self._bridge.finalize()


def export_yolo(
    model: Any, path: StrPath, imgsz: int | tuple[int, int] | None = None, **options: Any
) -> Exported:
    """Write an Ultralytics model to a checked ONNX file, in INT8 where it is quantized.

    The file has the input, outputs and metadata that ``YOLO("model.onnx")`` expects. Channels
    that were pruned under ``RecipeCallback`` are cut out.

    Args:
        model: A ``YOLO``, or the network inside it. It is left unchanged.
        path: The file to write or replace.
        imgsz: The images' side, or their height and width. By default, the size it trained at.
        **options: Keywords for ``export_onnx``.

    Returns:
        The file's path and size, and the measured error.

    Raises:
        UserError: The size is unknown or no multiple of the model's stride, or the export fails.

    Example:
        >>> export_yolo(YOLO("best.pt"), "best.onnx", imgsz=320)  # doctest: +SKIP
    """
    network = model.model if hasattr(model, "add_callback") else model
    if not isinstance(network, nn.Module) or not hasattr(network, "yaml"):
        raise UserError(f"expected a YOLO with PyTorch weights, not a {type(network).__name__}")
    network = _for_inference(network)
    images = _example(network, _sides(network, imgsz))
    if getattr(network, _SHRINKS, False):
        network = shrink(network, images)
    try:
        return _export(network, images, path, options)
    except MismatchError:
        if not getattr(network, "end2end", False):
            raise
        network.end2end = False
        if network.end2end:  # fusing has taken the other branch away
            raise
    exported = _export(network, images, path, options)
    warn(
        "the head's own choice of boxes differs in ONNX Runtime, as it does among equal scores, "
        f"so {path} has the branch that needs non-maximum suppression"
    )
    return exported


def _sides(network: Any, imgsz: Any) -> tuple[int, int]:
    """The height and width that ``imgsz`` stands for."""
    size = dict(getattr(network, "args", {})).get("imgsz") if imgsz is None else imgsz
    if size is None:
        raise UserError("the model does not say what size its images have: pass imgsz=")
    sides, stride = size if isinstance(size, (list, tuple)) else [size], int(network.stride.max())
    if len(sides) not in (1, 2) or not all(isinstance(side, Integral) for side in sides):
        raise UserError(f"imgsz must be one whole number or two, not {size!r:.80}")
    if any(side <= 0 or side % stride for side in sides):
        raise UserError(
            f"imgsz must be a positive multiple of the model's stride, {stride}, not {size}"
        )
    return int(sides[0]), int(sides[-1])


def _export(network: Any, images: Tensor, path: StrPath, options: dict[str, Any]) -> Exported:
    _, channels, *sides = images.shape
    about = {"imgsz": sides, "channels": channels, "batch": 1, "stride": int(network.stride.max())}
    for key in ("task", "names", "end2end", "kpt_shape"):
        if hasattr(network, key):
            about[key] = getattr(network, key)
    metadata = {key: str(value) for key, value in about.items()} | (options.get("metadata") or {})
    with torch.no_grad():
        outputs = [f"output{index}" for index, _ in enumerate(tensors_in(network(images)))]
    defaults = {"input_names": ["images"], "output_names": outputs, "dynamic_batch": False}
    options = {**defaults, **options, "metadata": metadata}
    return export_onnx(network, images, path, **options)


def _for_inference(network: nn.Module) -> Any:
    """A copy whose head returns its predictions alone, without what the loss needs."""
    twin = copy_model(network, "exporting").cpu().float().eval()
    for module in twin.modules():
        if isinstance(getattr(module, "export", None), bool):
            vars(module).update(export=True, format="onnx")
    return twin


def _example(network: Any, sides: tuple[int, int]) -> Tensor:
    shape = (1, network.yaml.get("channels", 3), *sides)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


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


def _read(path: StrPath) -> Any:
    # A pickle, which the trainer has itself just written or loaded.
    return torch.load(path, map_location="cpu", weights_only=False)


def _saved_state(path: StrPath) -> Any:
    return getattr(_read(path)["ema"], _STATE, None)


def _unfused(network: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Stands in for ``fuse``, which would move batch norms from under their quantizers.

    Saved checkpoints refer to it by this name.
    """
    return network

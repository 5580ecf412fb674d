"""A recipe in Lightning's ``Trainer``."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import nn

from recipemgr import quantization
from recipemgr.adapters import averages
from recipemgr.adapters.bridge import TrainerBridge
from recipemgr.errors import UserError, require
from recipemgr.modifiers.pruning.layers import LayerPruningModifier
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.recipe.run.copies import compress_copy
from recipemgr.storage.checkpoint import contents
from recipemgr.storage.saved import CHECKPOINT_VERSION
from recipemgr.storage.structure import Structure
from recipemgr.storage.weights import NAMES
from recipemgr.structure.shapes import restore_layout
from recipemgr.utils.clock import Position
from recipemgr.utils.files import StrPath
from recipemgr.utils.version import check_version

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = require("lightning.pytorch", "lightning").Callback

__all__ = ["RecipeCallback"]

_DEFAULT_EPOCHS = 1000
_OWN_KEYS = ("format_version", *Structure._fields, NAMES)


class RecipeCallback(Callback):
    """Makes Lightning's ``trainer.fit`` follow a recipe.

    It works out ``steps_per_epoch``, logs ``sparsity``, saves its state in the trainer's
    checkpoints, and finalizes when training ends. Lightning's weight averaging, and any
    ``AveragedModel`` that the module or a callback holds, get the zeros and the quantizers.
    ``ModelCheckpoint`` and ``EarlyStopping`` count only the scores of a fully compressed model.

    Args:
        recipe: A manager, or the path, text or bundled name of a recipe.
        **attach_kwargs: Keywords for ``ScheduledModifierManager.modify``, such as
            ``steps_per_epoch`` or ``distillation_teacher``. ``module`` is the part of the
            LightningModule whose parameter names the recipe uses, if not the whole.

    Raises:
        RecipeError: The recipe is faulty or, when training starts, does not fit the model.
        UserError: When training starts, the model is sharded or has several optimizers, or
            the strategy would not hand the compressed model back to the main process.

    Example:
        >>> recipe = RecipeCallback("prune-quantize")
        >>> Trainer(callbacks=[recipe], max_epochs=recipe.manager.max_epochs)  # doctest: +SKIP
    """

    def __init__(self, recipe: ScheduledModifierManager | StrPath, **attach_kwargs: Any) -> None:
        self._bridge = TrainerBridge(recipe, attach_kwargs)
        self._saved: dict[str, Any] | None = None  # loaded, and not yet resumed from
        self._layout: Any = None  # of the same checkpoint
        self._thresholds: dict[Any, float | None] = {}  # of early stopping, while they must wait

    @property
    def manager(self) -> ScheduledModifierManager:
        """The manager that runs the recipe, for ``max_epochs`` or ``loss_update``."""
        return self._bridge.manager

    # Training

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _stop_intercepting(pl_module)
        if len(trainer.optimizers) != 1:
            raise UserError(f"a recipe follows one optimizer, not {len(trainer.optimizers)}")
        if trainer.max_epochs == _DEFAULT_EPOCHS and trainer.max_steps < 0:
            trainer.fit_loop.max_epochs = math.ceil(self._bridge.epochs_instead_of(_DEFAULT_EPOCHS))
        if getattr(trainer.strategy, "_start_method", "popen") != "popen":
            self._refuse_what_spawning_loses(pl_module)

    def _refuse_what_spawning_loses(self, pl_module: LightningModule) -> None:
        """The main process gets only a state dict back, and no callback runs there."""
        modifiers, problem = list(self.manager.iter_modifiers()), None
        if any(isinstance(modifier, LayerPruningModifier) for modifier in modifiers):
            problem = "would keep the layers that the recipe removes"
        elif self.manager.quantization_modifiers and not quantization.describe(pl_module):
            problem = (
                "would be left in float. Before fit, give it its quantizers with "
                "ScheduledModifierManager.from_yaml(recipe).apply_structure(module, 0)"
            )
        if problem:
            raise UserError(
                f"this strategy hands back only the weights, so the module {problem}. "
                'With strategy="ddp" there is no such limit'
            )

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A step that training and validation share may call loss_update before training starts.
        bridge, manager = self._bridge, self.manager
        if manager.distillation_modifiers and manager.run is None:
            model = pl_module if bridge.module is None else bridge.module
            with averages.left_out(model):
                manager.apply_structure(model, manager.start_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        bridge, done = self._bridge, trainer.global_step
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        steps = bridge.steps_per_epoch(batches, accumulation, trainer.max_steps)
        saved = self.state_dict() if done else None
        arguments = pl_module, trainer.optimizers[0], steps, done, saved or None
        try:
            with averages.left_out(pl_module):
                bridge.attach(*arguments)
        except UserError:
            if not averages.held_by_module(pl_module):
                raise
            bridge.attach(*arguments)  # the recipe, or an older checkpoint, may name their layers
        self._saved = None
        self._compress_averages(trainer, pl_module)
        if not getattr(trainer, "fast_dev_run", False) and pl_module.automatic_optimization:
            total = trainer.estimated_stepping_batches
            bridge.warn_if_cut_short(total - done if total > 0 else math.inf)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._bridge.was_fully_compressed:
            _forget_scores(trainer)
            for stopper in cast(list[Any], trainer.early_stopping_callbacks):
                self._thresholds.setdefault(stopper, stopper.stopping_threshold)
                stopper.stopping_threshold = None
        else:
            self._restore_thresholds()
        before, after = (
            self._clock_step(trainer, batch_idx, 0),
            self._clock_step(trainer, batch_idx, 1),
        )
        self._bridge.begin(before, after)
        if after > before:  # Lightning's closure would do it too, but after rates are logged
            self._bridge.run.make_due_updates()
        if self._bridge.run.may_remove_layers:  # averages pair their tensors up by position
            self._compress_averages(trainer, pl_module)

    def _restore_thresholds(self) -> None:
        while self._thresholds:
            stopper, threshold = self._thresholds.popitem()
            stopper.stopping_threshold = threshold

    def _clock_step(self, trainer: Trainer, batch_idx: int, more: int) -> int:
        """Where the clock belongs ``more`` batches after the start of this one."""
        bridge, accumulation = self._bridge, trainer.accumulate_grad_batches
        batches, finished = trainer.num_training_batches, batch_idx + more
        if bridge.stated_steps is not None or math.isinf(batches):
            steps = finished % accumulation == 0 or trainer.is_last_batch
            return bridge.run.clock.step + int(more and steps)
        length = math.ceil(batches / accumulation)
        done = length if finished >= batches else finished // accumulation
        return Position(trainer.current_epoch, done, length).step(bridge.run.clock.steps_per_epoch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        out_of_epochs = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        self._bridge.end(last=out_of_epochs or 0 < trainer.max_steps == trainer.global_step)
        if trainer.loggers and trainer._logger_connector.should_update_logs:
            pl_module.log("sparsity", self._bridge.sparsity(), batch_size=1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.manager.initialized:
            self._compress_averages(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compress_averages(trainer, pl_module)
        pl_module.log("sparsity", self._bridge.sparsity(), sync_dist=trainer.world_size > 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_thresholds()
        self._bridge.run.context.masks.apply()  # hooks may have written weights since the last step
        _replace_forgotten_best(trainer)
        self._bridge.finalize()
        self._compress_averages(trainer, pl_module)

    def _compress_averages(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self.manager.run
        assert run is not None
        model = run.context.model
        place = next((name for name, part in pl_module.named_modules() if part is model), "")
        for copy in (*averages.held_by_module(pl_module), *_held_by_callbacks(trainer)):
            if isinstance(copy, type(pl_module)):
                compress_copy(run, copy.get_submodule(place))
            elif (path := averages.path_of_original(copy, model)) is not None:
                compress_copy(run, copy, path)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved is not None:  # the checkpoint left nothing to train
            restore_layout(pl_module, self._layout)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return self._saved or (self._bridge.state_dict() if self._bridge.has_begun else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def _dump_checkpoint(self, trainer: Trainer, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Stand in for the trainer's method, which calls no callback if it saves only weights."""
        connector = trainer._checkpoint_connector
        checkpoint = type(connector).dump_checkpoint(connector, *args, **kwargs)
        if "format_version" not in checkpoint:
            self.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
        return checkpoint

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add what lets ``recipemgr.load_checkpoint`` read the file too."""
        if self.manager.initialized:  # the checkpoint shares their tensors
            self._compress_averages(trainer, pl_module)
        ours = contents(pl_module, None, None)
        checkpoint.update({key: ours[key] for key in _OWN_KEYS}, recipe=str(self.manager))
        averaged = _whole_averages(trainer, pl_module)
        if not averaged and not quantization.is_quantized(pl_module):  # a plain module can load it
            checkpoint["quantization"] = None
            for key in filter(quantization.is_quantizer_key, list(checkpoint["state_dict"])):
                del checkpoint["state_dict"][key]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        dump = functools.partial(self._dump_checkpoint, trainer)
        vars(trainer._checkpoint_connector)["dump_checkpoint"] = dump
        # Only the module itself sees a checkpoint before its weights are loaded, strictly.
        self._saved = None
        _stop_intercepting(pl_module)
        hook = _Interception(self._prepare_for, trainer, pl_module, stage == "fit")
        vars(pl_module)["on_load_checkpoint"] = hook

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _stop_intercepting(pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        _stop_intercepting(pl_module)

    def _prepare_for(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        resuming: bool,
        checkpoint: dict[str, Any],
    ) -> None:
        _stop_intercepting(pl_module)
        pl_module.on_load_checkpoint(checkpoint)
        if "quantization" not in checkpoint:
            return
        check_version("the checkpoint", checkpoint.get("format_version", 1), CHECKPOINT_VERSION)
        structure = Structure.from_dict(checkpoint)
        self._layout = structure.layout
        for module in (pl_module, *_whole_averages(trainer, pl_module)):
            (structure._replace(layout=None) if resuming else structure).apply(module)
        # The optimizer must be built with the removed layers, whose weights the manager has.
        removed = tuple(f"{name}." for name in (self._layout or {}).get("removed", ()))
        for key, value in pl_module.state_dict().items():
            if key.startswith(removed):
                checkpoint["state_dict"].setdefault(key, value)
                checkpoint.get("current_model_state", {}).setdefault(key, value)  # of averaging


def _forget_scores(trainer: Trainer) -> None:
    """Let the next score beat all so far. Their checkpoints stay until better ones replace them."""
    for stopper in cast(list[Any], trainer.early_stopping_callbacks):
        stopper.wait_count, stopper.best_score = 0, _worst_score(stopper.mode)
    for saver in cast(list[Any], trainer.checkpoint_callbacks):
        if getattr(saver, "monitor", None) is not None and saver.best_model_path:
            saver.kth_value = _worst_score(saver.mode)
            saver.best_k_models = dict.fromkeys(saver.best_k_models, saver.kth_value)
            saver.best_model_path, saver.best_model_score = "", None


def _replace_forgotten_best(trainer: Trainer) -> None:
    """Make the last model the best, if only less compressed ones were scored."""
    for saver in cast(list[Any], trainer.checkpoint_callbacks):
        if getattr(saver, "best_k_models", None) and not saver.best_model_path:
            candidates = saver._monitor_candidates(trainer)
            saver._update_best_and_save(_worst_score(saver.mode), trainer, candidates)
            saver.best_model_path, saver.best_model_score = [*saver.best_k_models][-1], None


def _worst_score(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)


def _held_by_callbacks(trainer: Trainer) -> list[nn.Module]:
    return list(averages.held_by_callbacks(trainer.callbacks))  # type: ignore[attr-defined]


def _whole_averages(trainer: Trainer, pl_module: LightningModule) -> list[nn.Module]:
    """The copies of the whole module that callbacks hold, and that checkpoints therefore do."""
    return [copy for copy in _held_by_callbacks(trainer) if isinstance(copy, type(pl_module))]


class _Interception(functools.partial[None]):
    """Tells our stand-in for a module's ``on_load_checkpoint`` from the user's."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # averaging copies the module, and must not copy the trainer with it


def _stop_intercepting(pl_module: LightningModule) -> None:
    if isinstance(vars(pl_module).get("on_load_checkpoint"), _Interception):
        del vars(pl_module)["on_load_checkpoint"]

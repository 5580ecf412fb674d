"""The model, data, optimizer and recipe of a run, built and checked before any file is written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.factories import is_factory
from recipemgr.model.multiplications import count_multiplications
from recipemgr.model.precision import has_fast_bfloat16
from recipemgr.recipe.run.attachment import epochs_needed
from recipemgr.storage.saved import SavedModel
from recipemgr.storage.structure import Structure
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import read_model
from recipemgr.tasks.images.data import folders, layout
from recipemgr.tasks.images.flags import Flags
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.modifier_inputs import modifier_inputs
from recipemgr.tasks.images.preprocessing import Preprocessing
from recipemgr.tasks.images.request import Request
from recipemgr.tasks.images.training import adapting, head, start
from recipemgr.tasks.images.training.data import TrainingData
from recipemgr.tasks.images.training.defaults import with_defaults
from recipemgr.tasks.images.training.ema import Average
from recipemgr.tasks.images.training.optimizers import build_optimizer
from recipemgr.tasks.images.training.precision import MixedPrecision
from recipemgr.tasks.images.training.schedule import adapted, flag_warnings, load_schedule
from recipemgr.tasks.images.training.splits import find_images
from recipemgr.tasks.images.training.teacher import load_teacher
from recipemgr.utils.text import counted

_WORTH_AMP = 10**9  # multiplications in a batch; below that, converting costs what it saves
_CALIBRATION_BATCHES = 8  # fewer than for an export, as training goes on to refine the ranges


@dataclass
class Progress:
    """How far a run has come, as plain data."""

    epoch: int  # the number of finished epochs
    finalized: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)  # top-1 by phase
    sums: list[float] = field(default_factory=lambda: [0.0] * 3)  # this epoch's loss, hits, images
    logged_bytes: int = 0
    is_compressed: bool = False  # whether an epoch has ended with all of the recipe's compression


class Trainer:
    """Everything that the training loop works on."""

    def __init__(self, request: Request, ranks: Ranks) -> None:
        self.request, self.ranks = request, ranks
        self.progress = Progress(self.flags.start_epoch)
        source = self._read_source()
        self._load_recipe(source)
        self.images = find_images(self.request, source, ranks)
        self.request, self.splits = self.images.request, self.images.splits
        preprocessing, has_new_head = self._build_model(source)
        self._prepare_data(preprocessing)
        self._check_model()
        self.precision = MixedPrecision.choose(self.flags.amp, self.model, self.data.example)
        self._teacher = load_teacher(self.manager, self.data)
        if request.resumed is None:
            self._fit_to_task(source, has_new_head)
        self._attach_recipe()
        if request.resumed is not None:
            self._resume(request.resumed)
        if len(set(ranks.gather(self.step))) > 1:
            raise UserError("the machines do not all see the same checkpoint", setting="resume")
        some_unused = any(m.freezes_parameters for m in self.manager.iter_modifiers())
        # Last, because DDP must see the buffers of the quantizers.
        self.network: Any = ranks.parallel(self.model, some_unused)

    @property
    def flags(self) -> Flags:
        return self.request.flags

    @property
    def step(self) -> int:
        return int(self.stepper.wrapped_steps)

    @property
    def epoch(self) -> float:
        return self.step / self.data.steps_per_epoch

    @property
    def summary(self) -> str:
        data, ranks = self.data, self.ranks
        where = (
            f"{ranks.count} processes on {ranks.device.type}" if ranks.count > 1 else ranks.device
        )
        since = f", from epoch {self.epoch:.4g}" if self.step else ""
        found = ""
        if isinstance(self.splits.train, folders.Files):
            found = (
                f"training: {self.splits.train}\nvalidation: {self.splits.val}\n"
                f"classes: {layout.quote_names(data.class_names, 20)}\n"
            )
        speed = ""
        if self.flags.amp:
            speed = f" in {self.precision}"
        elif ranks.device.type == "cpu" and has_fast_bfloat16(ranks.device) and self._is_large:
            speed = "; this CPU has bfloat16, so --amp would make it about twice as fast"
        return (
            f"{found}{self.arch_key}, {len(data.class_names)} classes, {data.size:,} images at "
            f"{data.preprocessing.train_crop_size} px, {counted(self.epochs, 'epoch')} of "
            f"{counted(data.steps_per_epoch, 'step')}, {where}{since}{speed}"
        )

    @property
    def _is_large(self) -> bool:
        counts = count_multiplications(
            self.model, self.data.example, dict(self.model.named_parameters())
        )
        return counts.total() * self.flags.batch_size > _WORTH_AMP

    def for_teacher(self, images: Tensor) -> Tensor:
        return self._teacher.convert(images)

    def _position(self) -> tuple[int, int]:
        return self.step, self.ranks.rank

    def _read_source(self) -> SavedModel | None:
        """The file of weights that a new run starts from, if any."""
        if self.request.resumed:  # it needs no source, which may be long gone
            return None
        if self.flags.checkpoint_path:
            return read_model(self.flags.checkpoint_path)
        if self.flags.arch_key is None:
            raise UserError("give `arch_key`, such as resnet18, or `model` or `checkpoint_path`")
        models.known(self.flags.arch_key)
        return None

    def _load_recipe(self, source: SavedModel | None) -> None:
        self.manager, self.schedule = load_schedule(self.request, source)
        self.request = with_defaults(self.request, self.manager, source)
        length = self.manager.max_epochs
        self.epochs = length if length > 0 else self.flags.epochs
        if self.flags.start_epoch >= self.epochs:
            raise UserError(f"the run has only {self.epochs} epochs", setting="start_epoch")
        for text in flag_warnings(self.request, self.manager, self.schedule.original):
            self.ranks.warn(text)

    def _build_model(self, source: SavedModel | None) -> tuple[Preprocessing, bool]:
        """Return its preprocessing, and whether it has trained features under a new head."""
        flags, ranks, splits = self.flags, self.ranks, self.splits
        if flags.sync_bn and (ranks.device.type != "cuda" or ranks.count == 1):
            raise UserError("`sync_bn` needs several GPUs, each with a process from torchrun")
        torch.manual_seed(flags.seed)
        if resumed := self.request.resumed:
            found = start.rebuild_model(resumed, flags, splits)
        elif source is not None:
            found = start.transfer_model(source, flags, splits)
        else:
            found = start.build_model(flags, splits)
        model, self.arch_key, preprocessing, has_new_head = found
        if ranks.rank:  # the same weights on each rank, but different dropout
            torch.manual_seed(flags.seed + ranks.rank)
        if flags.sync_bn:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model = model.to(ranks.device)
        self.structure = Structure.of(model).to_dict()
        return preprocessing, has_new_head

    def _prepare_data(self, preprocessing: Preprocessing) -> None:
        if self.images.white_level and not self.flags.white_level:
            preprocessing = replace(preprocessing, white_level=self.images.white_level)
        self.data = TrainingData(self.splits, preprocessing, self.flags, self.ranks)
        modifiers, length = self.manager.iter_modifiers(), self.manager.max_epochs
        if length > 0:
            self.epochs = epochs_needed(modifiers, length, self.data.steps_per_epoch)

    def _check_model(self) -> None:
        example, size = self.data.example, self.data.preprocessing.train_crop_size
        crops = example.new_zeros(min(2, self.flags.batch_size), example.shape[1], size, size)
        for images in (example, crops):
            models.check_input(self.model, images, self.arch_key)
        if self.flags.batch_size == 1:
            models.check_trains_alone(self.model, crops)

    def _fit_to_task(self, source: SavedModel | None, has_new_head: bool) -> None:
        """Fit a new head to the data, and the recipe to the model."""
        flags, data = self.flags, self.data
        if has_new_head and flags.opt == "relative_adamw":
            count = head.batches_for_head(len(data.class_names))
            batches = data.sample(flags.seed, head.BATCH_SIZE, count)
            with self.precision.autocast():
                head.fit_head(self.model, ((self.precision.laid_out(x), y) for x, y in batches))
        manager = self.manager
        if flags.allocate_sparsity:
            manager = adapting.allocated(manager, self.model, data)
        if flags.distill_features:
            manager = adapting.distilling_features(manager, self.model, data.example)
        if flags.starts_trained or is_factory(self.arch_key):
            manager = adapting.keeping_zeros(manager, self.model)
        if manager is not self.manager:
            self.manager, self.schedule = adapted(self.schedule, manager, source)

    def _attach_recipe(self) -> None:
        flags, data = self.flags, self.data
        self.optimizer = build_optimizer(self.model, flags)
        scaled = self.precision.dtype == torch.float16
        self.scaler = torch.amp.GradScaler() if scaled else None
        inputs = modifier_inputs(
            self.manager, data.sample, data.example, flags, _CALIBRATION_BATCHES, self._position
        )
        if self._teacher.model is not None:
            inputs["distillation_teacher"] = self._teacher.model
        # The optimizer itself, or a wrapper of the scaler that also counts skipped steps.
        self.stepper: Any = self.manager.modify(
            self.model.train(),
            self.optimizer,
            data.steps_per_epoch,
            wrap_optim=self.scaler,
            epoch=flags.start_epoch,
            **inputs,
        )
        # torchvision's rule, which makes the decay independent of batch size and run length.
        batch = flags.batch_size * flags.gradient_accum_steps * self.ranks.count
        share = (1 - flags.model_ema_decay) * batch * flags.model_ema_steps / self.epochs
        self.average = Average(min(1.0, share)) if flags.model_ema else None

    def _resume(self, checkpoint: SavedModel) -> None:
        saved = checkpoint.extra["run"]
        self.progress = Progress(**saved["progress"])
        if self.progress.epoch > self.epochs:
            raise UserError(f"the run has already had {self.progress.epoch}", setting="epochs")
        self.progress.finalized = over = self.progress.epoch == self.epochs
        checkpoint.restore(self.model, self.manager, None if over else self.optimizer)
        if over:
            self.manager.finalize(self.model)
        if self.scaler is not None and "scaler" in checkpoint.extra:
            self.scaler.load_state_dict(checkpoint.extra["scaler"])
        if self.average is not None:
            self.average = Average(**saved["average"])
        if self.ranks.rank < len(saved["random"]):
            self.ranks.restore_random_state(saved["random"][self.ranks.rank])

"""The model, data, optimizer and recipe of a run, built and checked before any file is written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.report import sparsity_report
from recipemgr.storage.saved import SavedModel
from recipemgr.storage.structure import Structure
from recipemgr.tasks.images import models
from recipemgr.tasks.images.classifier import read_model
from recipemgr.tasks.images.data import folders, layout
from recipemgr.tasks.images.data.datasets import load_dataset
from recipemgr.tasks.images.data.images import Splits
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.modifier_inputs import modifier_inputs
from recipemgr.tasks.images.preprocessing import Preprocessing
from recipemgr.tasks.images.request import Request
from recipemgr.tasks.images.training import start
from recipemgr.tasks.images.training.data import TrainingData
from recipemgr.tasks.images.training.ema import Average
from recipemgr.tasks.images.training.optimizers import build_optimizer
from recipemgr.tasks.images.training.schedule import flag_warnings, load_schedule
from recipemgr.tasks.images.training.survey import survey_images
from recipemgr.tasks.images.training.teacher import load_teacher
from recipemgr.utils.text import counted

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


class Trainer:
    """Everything that the training loop works on."""

    def __init__(self, request: Request, ranks: Ranks) -> None:
        self.request, self.flags, self.ranks = request, request.flags, ranks
        self.progress = Progress(self.flags.start_epoch)
        source = self._read_source()
        self._load_recipe(source)
        # The digests of the images that the starting weights were trained on.
        self.seen_before: Tensor | None = source.extra.get("seen_images") if source else None
        if request.resumed is not None:
            self.seen_before = request.resumed.extra["run"].get("seen_before")
        self.splits = splits = self._load_splits()
        self._prepare_data(splits, self._build_model(source, splits))
        self._check_model(source)
        self._attach_recipe()
        if request.resumed is not None:
            self._resume(request.resumed)
        if len(set(ranks.gather(self.step))) > 1:
            raise UserError("the machines do not all see the same checkpoint", setting="resume")
        some_unused = any(m.freezes_parameters for m in self.manager.iter_modifiers())
        # Last, because DDP must see the buffers of the quantizers.
        self.network: Any = ranks.parallel(self.model, some_unused)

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
        return (
            f"{found}{self.arch_key}, {len(data.class_names)} classes, {data.size:,} images at "
            f"{data.preprocessing.train_crop_size} px, {counted(self.epochs, 'epoch')} of "
            f"{counted(data.steps_per_epoch, 'step')}, {where}{since}"
        )

    def autocast(self) -> torch.autocast:
        kind = self.ranks.device.type
        dtype = torch.float16 if kind == "cuda" else torch.bfloat16
        return torch.autocast(kind, dtype)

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
        self.epochs = self.manager.max_epochs if self.manager.max_epochs > 0 else self.flags.epochs
        if self.flags.start_epoch >= self.epochs:
            raise UserError(f"the run has only {self.epochs} epochs", setting="start_epoch")
        for text in flag_warnings(self.request, self.manager, self.schedule.original):
            self.ranks.warn(text)

    def _load_splits(self) -> Splits:
        flags, own = self.flags, self.request.data
        if own is not None:
            return own.holding_out(flags.val_fraction, flags.seed) if flags.val_fraction else own
        if flags.dataset is None and flags.dataset_path is not None:
            root = flags.dataset_path.expanduser()
            out = flags.output_dir and flags.output_dir.expanduser()
            return folders.read_folders(root, flags.seed, flags.val_fraction, self.seen_before, out)
        return load_dataset(
            flags.dataset, flags.dataset_path, val_fraction=flags.val_fraction, seed=flags.seed
        )

    def _build_model(self, source: SavedModel | None, splits: Splits) -> Preprocessing:
        flags, ranks = self.flags, self.ranks
        if flags.sync_bn and (ranks.device.type != "cuda" or ranks.count == 1):
            raise UserError("`sync_bn` needs several GPUs, each with a process from torchrun")
        torch.manual_seed(flags.seed)
        if resumed := self.request.resumed:
            model, self.arch_key, preprocessing = start.rebuild_model(resumed, flags, splits)
        elif source is not None:
            model, self.arch_key, preprocessing = start.transfer_model(source, flags, splits)
        else:
            model, self.arch_key, preprocessing = start.build_model(flags, splits)
        if ranks.rank:  # the same weights on each rank, but different dropout
            torch.manual_seed(flags.seed + ranks.rank)
        if flags.sync_bn:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model = model.to(ranks.device)
        self.structure = Structure.of(model).to_dict()
        return preprocessing

    def _prepare_data(self, splits: Splits, preprocessing: Preprocessing) -> None:
        resumed, train = self.request.resumed, splits.train
        self.seen: Tensor | None = resumed.extra.get("seen_images") if resumed else self.seen_before
        if resumed is None:
            files = [part for part in (train, splits.val) if isinstance(part, folders.Files)]
            level = survey_images([path for part in files for path in part.paths], self.ranks)
            if level and not self.flags.white_level:
                preprocessing = replace(preprocessing, white_level=level)
            if isinstance(train, folders.Files) and train.is_part:
                earlier = [] if self.seen is None else [self.seen]
                self.seen = torch.cat([train.digests(), *earlier]).unique()
        self.data = TrainingData(splits, preprocessing, self.flags, self.ranks)
        if resumed is not None and (
            resumed.extra["data_fingerprint"] != self.data.fingerprint
            or not folders.all_seen(train, self.seen)
        ):
            raise UserError(
                f"the images or their classes have changed since {resumed.path} was saved: "
                "start a new run from it with `checkpoint_path`"
            )

    def _check_model(self, source: SavedModel | None) -> None:
        example, size = self.data.example, self.data.preprocessing.train_crop_size
        crops = example.new_zeros(min(2, self.flags.batch_size), example.shape[1], size, size)
        for images in (example, crops):
            models.check_input(self.model, images, self.arch_key)
        if self.flags.batch_size == 1:
            models.check_trains_alone(self.model, crops)
        sparsity = sparsity_report(self.model).sparsity
        if source is not None and sparsity > 0.05 and not self.manager.pruning_modifiers:
            self.ranks.warn(
                f"{source.path} is {sparsity:.0%} sparse, and no recipe holds its zeros, "
                "so they will grow back: use `recipe='transfer'` to keep them"
            )

    def _attach_recipe(self) -> None:
        flags, data = self.flags, self.data
        self.optimizer = build_optimizer(self.model, flags)
        scaled = flags.amp and self.ranks.device.type == "cuda"
        self.scaler = torch.amp.GradScaler() if scaled else None
        inputs = modifier_inputs(
            self.manager, data.sample, data.example, flags, _CALIBRATION_BATCHES, self._position
        )
        if (teacher := load_teacher(self.manager, data)) is not None:
            inputs["distillation_teacher"] = teacher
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

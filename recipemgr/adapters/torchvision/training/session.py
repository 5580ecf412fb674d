"""All that one run works with, put together and checked before anything is written."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from recipemgr import quantization
from recipemgr.adapters.torchvision import models
from recipemgr.adapters.torchvision.classifier import read_model
from recipemgr.adapters.torchvision.data import folders
from recipemgr.adapters.torchvision.data.datasets import load_dataset
from recipemgr.adapters.torchvision.data.images import Splits
from recipemgr.adapters.torchvision.request import Request
from recipemgr.adapters.torchvision.training import start
from recipemgr.adapters.torchvision.training.data import TrainingData
from recipemgr.adapters.torchvision.training.ema import Average
from recipemgr.adapters.torchvision.training.launch import Ranks
from recipemgr.adapters.torchvision.training.modifier_inputs import supplies
from recipemgr.adapters.torchvision.training.optimizers import build_optimizer
from recipemgr.adapters.torchvision.training.schedule import load_schedule, overruled
from recipemgr.errors import UserError, warn
from recipemgr.report import sparsity_report
from recipemgr.storage.checkpoint import Checkpoint
from recipemgr.structure.shapes import shrunk_layout
from recipemgr.utils.table import counted


@dataclass
class Progress:
    """How far a run has come, as plain data."""

    epoch: int  # those that are finished, and so the present one
    finalized: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)  # top-1 by phase
    sums: list[float] = field(default_factory=lambda: [0.0] * 3)  # this epoch's loss, hits, images
    logged_bytes: int = 0


class Session:
    def __init__(self, request: Request, ranks: Ranks) -> None:
        self.request, self.ranks = request, ranks
        self.flags = flags = request.flags
        path = None if request.resumed else flags.checkpoint_path  # it may be long gone
        self.source = read_model(path) if path else None
        if not (request.resumed or self.source):
            if flags.arch_key is None:
                raise UserError("give --arch-key, such as resnet18, or --checkpoint-path")
            models.known(flags.arch_key)
        self.manager, self.schedule = load_schedule(request, self.source)
        self.epochs = self.manager.max_epochs if self.manager.max_epochs > 0 else flags.epochs
        if flags.start_epoch >= self.epochs:
            raise UserError(f"--start-epoch: the run has only {self.epochs} epochs")
        if flags.sync_bn and (ranks.device.type != "cuda" or ranks.count == 1):
            raise UserError(
                "--sync-bn needs several GPUs, and torchrun to start a process for each"
            )
        for text in overruled(request, self.manager, self.schedule.original):
            self._warn(text)

        self._build(self._data())
        self._attach()
        self.progress = Progress(flags.start_epoch)
        if request.resumed is not None:
            self._resume(request.resumed)
        if len(set(ranks.gather(self.step))) > 1:
            raise UserError("--resume: the machines do not all see the same checkpoint")
        changing = {"TrainableParamsModifier", "LayerPruningModifier"}
        some_unused = any(m.tag in changing for m in self.manager.iter_modifiers())
        self.network: Any = ranks.parallel(self.model, some_unused)  # after the quantizers' buffers

    @property
    def step(self) -> int:
        return int(self.stepper.wrapped_steps)

    @property
    def summary(self) -> str:
        feed, ranks = self.feed, self.ranks
        where = (
            f"{ranks.count} processes on {ranks.device.type}" if ranks.count > 1 else ranks.device
        )
        since = f", from epoch {self.step / feed.steps_per_epoch:.4g}" if self.step else ""
        return (
            f"{self.arch_key}, {len(feed.class_names)} classes, {feed.size:,} images at "
            f"{feed.preprocessing.train_crop_size} px, {counted(self.epochs, 'epoch')} of "
            f"{counted(feed.steps_per_epoch, 'step')}, {where}{since}"
        )

    def autocast(self) -> torch.autocast:
        kind = self.ranks.device.type
        dtype = torch.float16 if kind == "cuda" else torch.bfloat16
        return torch.autocast(kind, dtype)

    def _data(self) -> Splits:
        flags, own = self.flags, self.request.data
        if own is not None:
            return own.holding_out(flags.val_fraction, flags.seed) if flags.val_fraction else own
        return load_dataset(
            flags.dataset, flags.dataset_path, val_fraction=flags.val_fraction, seed=flags.seed
        )

    def _build(self, data: Splits) -> None:
        flags, ranks, resumed = self.flags, self.ranks, self.request.resumed
        torch.manual_seed(flags.seed)
        if resumed is not None:
            begun = start.resumed(resumed, data)
        elif self.source is not None:
            begun = start.transferred(self.source, flags, data)
        else:
            begun = start.fresh(flags, data)
        if ranks.rank:  # the same weights, but other dropout
            torch.manual_seed(flags.seed + ranks.rank)
        model = (
            nn.SyncBatchNorm.convert_sync_batchnorm(begun.model) if flags.sync_bn else begun.model
        )
        self.model, self.arch_key = model.to(ranks.device), begun.arch_key
        self.structure = {
            "layout": shrunk_layout(model),
            "quantization": quantization.describe(model),
        }

        if resumed is None:  # a bad file should stop the run now, not hours in
            folders.check_readable([data.train, data.val], ranks)
        self.feed = TrainingData(data, begun.preprocessing, flags, ranks)
        if resumed is not None and resumed.extra["data_fingerprint"] != self.feed.fingerprint:
            raise UserError(
                f"the images or their classes have changed since {resumed.path} was saved: "
                "start a new run from it with --checkpoint-path"
            )
        example, size = self.feed.example, begun.preprocessing.train_crop_size
        models.check_input(self.model, example, self.arch_key)
        crops = example.new_zeros(min(2, flags.batch_size), example.shape[1], size, size)
        models.check_input(self.model, crops, self.arch_key)
        if flags.batch_size == 1:
            models.check_trains_alone(self.model, crops)
        sparsity = sparsity_report(self.model).sparsity
        if self.source is not None and sparsity > 0.05 and not self.manager.pruning_modifiers:
            self._warn(
                f"{self.source.path} is {sparsity:.0%} sparse, and no recipe holds its zeros, "
                "so they will grow back: use --recipe transfer to keep them"
            )

    def _attach(self) -> None:
        flags = self.flags
        self.optimizer = build_optimizer(self.model, flags)
        scaled = flags.amp and self.ranks.device.type == "cuda"
        self.scaler = torch.amp.GradScaler() if scaled else None
        # The optimizer itself, or the scaler with its skipped steps counted.
        self.stepper: Any = self.manager.modify(
            self.model.train(),
            self.optimizer,
            self.feed.steps_per_epoch,
            wrap_optim=self.scaler,
            epoch=flags.start_epoch,
            **supplies(self.manager, self.feed, flags, lambda: self.step),
        )
        # torchvision's rule, which makes the decay independent of batch size and run length.
        batch = flags.batch_size * flags.gradient_accum_steps * self.ranks.count
        share = (1 - flags.model_ema_decay) * batch * flags.model_ema_steps / self.epochs
        self.average = Average(min(1.0, share)) if flags.model_ema else None

    def _resume(self, checkpoint: Checkpoint) -> None:
        run = checkpoint.extra["run"]
        self.progress = Progress(**run["progress"])
        if self.progress.epoch > self.epochs:
            raise UserError(f"--epochs: the run has already had {self.progress.epoch} epochs")
        self.progress.finalized = over = self.progress.epoch == self.epochs
        checkpoint.restore(self.model, self.manager, None if over else self.optimizer)
        if over:
            self.manager.finalize(self.model)
        if self.scaler is not None and "scaler" in checkpoint.extra:
            self.scaler.load_state_dict(checkpoint.extra["scaler"])
        if self.average is not None:
            self.average = Average(**run["average"])
        if self.ranks.rank < len(run["random"]):
            self.ranks.restore_random_state(run["random"][self.ranks.rank])

    def _warn(self, text: str) -> None:
        if self.ranks.leads:
            warn(text)

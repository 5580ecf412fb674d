"""The training loop."""

from __future__ import annotations

import time
from contextlib import closing, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.quantization import is_quantized
from recipemgr.report import sparsity_report
from recipemgr.tasks.images.evaluation import Scores, totals
from recipemgr.tasks.images.outputs import Outputs
from recipemgr.tasks.images.training import saving
from recipemgr.tasks.images.training.metrics import MetricsLog
from recipemgr.tasks.images.training.optimizers import rate_at
from recipemgr.tasks.images.training.stopping import Stop
from recipemgr.tasks.images.training.trainer import Trainer


class Loop:
    """Trains, validates, logs and saves, epoch by epoch."""

    def __init__(
        self, trainer: Trainer, outputs: Outputs | None, metrics: MetricsLog, stop: Stop
    ) -> None:
        self.trainer, self.outputs, self.metrics, self.stop = trainer, outputs, metrics, stop
        self.losses: list[float] = []
        # Loss, predictions and labels of each batch, kept on the device until they are logged.
        self._unlogged: list[tuple[Tensor, Tensor, Tensor]] = []
        self._distills = bool(trainer.manager.distillation_modifiers)
        self._sets_rate = not trainer.manager.learning_rate_modifiers
        self._sparsity = sparsity_report(trainer.model).sparsity

    def fit(self) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        while progress.epoch < trainer.epochs:
            started = time.perf_counter()
            self._train_epoch(progress.epoch)
            progress.epoch += 1
            if progress.epoch == trainer.epochs:
                saving.check_finite(trainer, weights=True)
                trainer.manager.finalize(trainer.model)
                progress.finalized = True
            row = self._epoch_row() | {"seconds": time.perf_counter() - started}
            saving.check_finite(trainer, [row["val_loss"]], weights=True)
            progress.history.append({k: v for k, v in row.items() if k != "layers"})
            self.metrics.log(row)
            self._save(row)
            self.metrics.show_epoch(row, trainer.epochs)
            if not progress.finalized and self.stop.is_wanted():
                self._leave()
        if self.outputs is not None and self.outputs.working != self.outputs.folder:
            self.outputs.sweep()
            raise UserError(
                f"the run has finished already, so nothing replaces that in {self.outputs.folder}",
                setting="overwrite",
            )

    def _train_epoch(self, epoch: int) -> None:
        trainer, flags = self.trainer, self.trainer.flags
        loader = trainer.data.train(
            epoch, first_step=trainer.step - epoch * trainer.data.steps_per_epoch
        )
        accumulated, count = flags.gradient_accum_steps, len(loader)
        with closing(iter(loader)) as batches:
            for place, (images, labels) in enumerate(batches):
                # Gradients accumulate over a group of batches. The last group may be smaller.
                group_size = min(accumulated, count - place + place % accumulated)
                ends_group = place % accumulated == group_size - 1
                syncs = ends_group or trainer.ranks.count == 1
                with nullcontext() if syncs else trainer.network.no_sync():
                    self._backward(images, labels, group_size)
                if ends_group:
                    self._step()
                    self._between_steps()

    def _backward(self, images: Tensor, labels: Tensor, group_size: int) -> None:
        trainer = self.trainer
        images = trainer.precision.laid_out(images)
        with trainer.precision.autocast():
            logits = trainer.network(images)
            smoothing = trainer.flags.label_smoothing
            loss = nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
            if self._distills:
                inputs = {"student_inputs": images, "teacher_inputs": trainer.for_teacher(images)}
                loss = trainer.stepper.loss_update(loss, student_outputs=logits, **inputs)
        part = loss if group_size == 1 else loss / group_size
        (part if trainer.scaler is None else trainer.scaler.scale(part)).backward()
        targets = labels if labels.dim() == 1 else labels.argmax(1)  # of mixed labels, the main one
        self._unlogged.append((loss.detach(), logits.argmax(1), targets))

    def _step(self) -> None:
        trainer, flags = self.trainer, self.trainer.flags
        if self._sets_rate:
            rate = rate_at(trainer.step, trainer.data.steps_per_epoch, trainer.epochs, flags)
            for group in trainer.optimizer.param_groups:
                group["lr"] = rate
        if flags.clip_grad_norm:
            if trainer.scaler is not None:
                trainer.scaler.unscale_(trainer.optimizer)
            nn.utils.clip_grad_norm_(trainer.model.parameters(), flags.clip_grad_norm)
        try:
            if trainer.scaler is None:
                trainer.optimizer.step()
            else:
                trainer.stepper.step(trainer.optimizer)
                trainer.scaler.update()
        except UserError:  # a pruner may be the first to meet weights that have diverged
            saving.check_finite(trainer, weights=True)
            raise
        trainer.optimizer.zero_grad()
        if trainer.average is not None and trainer.step % flags.model_ema_steps == 0:
            trainer.average.update(trainer.model)

    def _between_steps(self) -> None:
        trainer, flags, step = self.trainer, self.trainer.flags, self.trainer.step
        if self.metrics.wants_refresh():
            loss, predictions, labels = self._unlogged[-1]
            top1 = (predictions == labels).float().mean()
            self.metrics.refresh(self._now(), trainer.epochs, loss, top1, self._sparsity)
        if step % flags.logging_steps == 0:
            loss_sum, hit_count, count = self._tally()
            self._sparsity = sparsity_report(trainer.model).sparsity
            row = {"loss": loss_sum / count, "top1": 100 * hit_count / count}
            self.metrics.log({"kind": "train", **self._now(), **row, "sparsity": self._sparsity})
        if flags.eval_steps and step % flags.eval_steps == 0:
            self.metrics.log({"kind": "val", **self._now(), **vars(self._validate())})
        if self.stop.is_wanted():
            self._tally()
            saving.check_finite(trainer, weights=True)
            self._save()
            self._leave()

    def _now(self) -> dict[str, Any]:
        trainer = self.trainer
        rate = float(trainer.optimizer.param_groups[0]["lr"])
        return {"step": trainer.step, "epoch": trainer.epoch, "lr": rate}

    def _tally(self) -> list[float]:
        """Loss, hits and images since the last call, of all ranks. Also added to the epoch's."""
        sums = torch.zeros(3, dtype=torch.float64)
        if self._unlogged:
            losses, predictions, labels = zip(*self._unlogged, strict=True)
            hits, sizes = torch.cat(predictions) == torch.cat(labels), [t.numel() for t in labels]
            values = torch.stack(losses).tolist()
            self.losses += values
            self._unlogged.clear()
            weighted = sum(loss * size for loss, size in zip(values, sizes, strict=True))
            sums += sums.new_tensor([weighted, int(hits.sum()), sum(sizes)])
        new: list[float] = self.trainer.ranks.total(sums).tolist()
        if self.trainer.scaler is None:  # a scaler skips the step of a loss that overflows
            saving.check_finite(self.trainer, new)
        progress = self.trainer.progress
        progress.sums = [old + more for old, more in zip(progress.sums, new, strict=True)]
        return new

    def _validate(self) -> Scores:
        trainer = self.trainer
        trainer.ranks.share_buffers(trainer.model)
        batches = ((trainer.precision.laid_out(x), labels) for x, labels in trainer.data.val)
        # The last score, and that of a model which rounds, is that of the model as it is saved.
        is_exact = trainer.progress.finalized or is_quantized(trainer.model)
        with nullcontext() if is_exact else trainer.precision.autocast():
            return Scores.of(trainer.ranks.total(totals(trainer.model, batches)))

    def _epoch_row(self) -> dict[str, Any]:
        trainer, progress = self.trainer, self.trainer.progress
        self._tally()
        (loss_sum, hits, count), progress.sums = progress.sums, [0.0] * 3
        scores, report = self._validate(), sparsity_report(trainer.model)
        self._sparsity = report.sparsity
        row = {
            "kind": "epoch",
            **self._now(),
            "epoch": progress.epoch,
            "phase": saving.phase(trainer),
            "loss": loss_sum / max(count, 1),
            "train_top1": 100 * hits / max(count, 1),
            "val_loss": scores.loss,
            "top1": scores.top1,
            "top5": scores.top5,
            "val_images": scores.count,
            "sparsity": report.sparsity,
            "quantized": report.quantized,
            "layers": {layer.name: layer.sparsity for layer in report.layers},
        }
        if trainer.average is not None:
            with trainer.average.applied(trainer.model):
                row["ema_top1"] = self._validate().top1
        return row

    def _save(self, row: dict[str, Any] | None = None) -> None:
        self.trainer.progress.logged_bytes = self.metrics.size
        outputs = self.outputs
        saving.save(self.trainer, outputs, row)
        if outputs is not None and outputs.working != outputs.folder:
            with self.metrics.moving_to(outputs.folder):
                outputs.replace_earlier_run()

    def _leave(self) -> None:
        self.trainer.ranks.gather(None)  # a launcher kills the first rank as soon as another ends
        if self.outputs is not None:
            self.metrics.say(
                f"stopped and saved at epoch {self.trainer.epoch:.4g}; to continue: "
                f"recipemgr train --resume {self.outputs.folder}"
            )
        self.stop.leave()

"""The training loop."""

from __future__ import annotations

import time
from contextlib import closing, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.adapters.torchvision.evaluation import Scores, totals
from recipemgr.adapters.torchvision.training import saving
from recipemgr.adapters.torchvision.training.metrics import MetricsLog
from recipemgr.adapters.torchvision.training.optimizers import rate_at
from recipemgr.adapters.torchvision.training.outputs import Outputs
from recipemgr.adapters.torchvision.training.session import Session
from recipemgr.adapters.torchvision.training.stopping import Stop
from recipemgr.report import sparsity_report


class Loop:
    def __init__(
        self, run: Session, outputs: Outputs | None, journal: MetricsLog, stop: Stop
    ) -> None:
        self.run, self.outputs, self.journal, self.stop = run, outputs, journal, stop
        self.losses: list[float] = []
        # Loss, guesses and labels of each batch. They stay on the device until they are logged.
        self._unlogged: list[tuple[Tensor, Tensor, Tensor]] = []
        self._distills = bool(run.manager.distillation_modifiers)
        self._sparsity = sparsity_report(run.model).sparsity

    def fit(self) -> None:
        run, progress = self.run, self.run.progress
        while progress.epoch < run.epochs:
            started = time.perf_counter()
            self._train_epoch(progress.epoch)
            progress.epoch += 1
            if progress.epoch == run.epochs:
                run.manager.finalize(run.model)
                progress.finalized = True
            row = self._epoch_row() | {"seconds": time.perf_counter() - started}
            progress.history.append({k: v for k, v in row.items() if k != "layers"})
            self.journal.log(row)
            self._save(row)
            self.journal.show_epoch(row, run.epochs)
            if not progress.finalized and self.stop.is_wanted():
                self._leave()

    def _train_epoch(self, epoch: int) -> None:
        run, flags = self.run, self.run.flags
        if not run.manager.learning_rate_modifiers:
            for group in run.optimizer.param_groups:
                group["lr"] = rate_at(epoch, run.epochs, flags)

        loader = run.feed.train(epoch, first_step=run.step - epoch * run.feed.steps_per_epoch)
        accumulated, count = flags.gradient_accum_steps, len(loader)
        with closing(iter(loader)) as batches:
            for place, (images, labels) in enumerate(batches):
                share = min(accumulated, count - place + place % accumulated)  # fewer at the end
                steps_now = place % accumulated == share - 1
                with nullcontext() if steps_now or run.ranks.count == 1 else run.network.no_sync():
                    self._backward(images, labels, share)
                if steps_now:
                    self._step()
                    self._between_steps()

    def _backward(self, images: Tensor, labels: Tensor, share: int) -> None:
        run = self.run
        with run.autocast() if run.flags.amp else nullcontext():
            logits = run.network(images)
            smoothing = run.flags.label_smoothing
            loss = nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
            if self._distills:
                loss = run.stepper.loss_update(loss, student_outputs=logits, student_inputs=images)
        part = loss if share == 1 else loss / share
        (part if run.scaler is None else run.scaler.scale(part)).backward()
        wanted = labels if labels.dim() == 1 else labels.argmax(1)  # of a mix, the greater part
        self._unlogged.append((loss.detach(), logits.argmax(1), wanted))

    def _step(self) -> None:
        run, flags = self.run, self.run.flags
        if flags.clip_grad_norm:
            if run.scaler is not None:
                run.scaler.unscale_(run.optimizer)
            nn.utils.clip_grad_norm_(run.model.parameters(), flags.clip_grad_norm)
        if run.scaler is None:
            run.optimizer.step()
        else:
            run.stepper.step(run.optimizer)
            run.scaler.update()
        run.optimizer.zero_grad()
        if run.average is not None and run.step % flags.model_ema_steps == 0:
            run.average.update(run.model)

    def _between_steps(self) -> None:
        run, flags, step = self.run, self.run.flags, self.run.step
        if self.journal.wants_refresh():
            loss, guesses, labels = self._unlogged[-1]
            top1 = (guesses == labels).float().mean()
            self.journal.refresh(self._now(), run.epochs, loss, top1, self._sparsity)
        if step % flags.logging_steps == 0:
            loss_sum, hit_count, count = self._tally()
            self._sparsity = sparsity_report(run.model).sparsity
            row = {"loss": loss_sum / count, "top1": 100 * hit_count / count}
            self.journal.log({"kind": "train", **self._now(), **row, "sparsity": self._sparsity})
        if flags.eval_steps and step % flags.eval_steps == 0:
            self.journal.log({"kind": "val", **self._now(), **vars(self._validate())})
        if self.stop.is_wanted():
            self._tally()
            self._save()
            self._leave()

    def _now(self) -> dict[str, Any]:
        run = self.run
        rate = float(run.optimizer.param_groups[0]["lr"])
        return {"step": run.step, "epoch": run.step / run.feed.steps_per_epoch, "lr": rate}

    def _tally(self) -> list[float]:
        """Loss, hits and images since the last call, of all ranks. They join the epoch's sums."""
        sums = torch.zeros(3, dtype=torch.float64)
        if self._unlogged:
            losses, guesses, labels = zip(*self._unlogged, strict=True)
            hits, sizes = torch.cat(guesses) == torch.cat(labels), [t.numel() for t in labels]
            values = torch.stack(losses).tolist()
            self.losses += values
            self._unlogged.clear()
            weighted = sum(loss * size for loss, size in zip(values, sizes, strict=True))
            sums += sums.new_tensor([weighted, int(hits.sum()), sum(sizes)])
        new: list[float] = self.run.ranks.total(sums).tolist()
        progress = self.run.progress
        progress.sums = [old + more for old, more in zip(progress.sums, new, strict=True)]
        return new

    def _validate(self) -> Scores:
        run = self.run
        run.ranks.share_buffers(run.model)
        return Scores.of(run.ranks.total(totals(run.model, run.feed.val)))

    def _epoch_row(self) -> dict[str, Any]:
        run, progress = self.run, self.run.progress
        self._tally()
        (loss_sum, hits, count), progress.sums = progress.sums, [0.0] * 3
        scores, report = self._validate(), sparsity_report(run.model)
        self._sparsity = report.sparsity
        row = {
            "kind": "epoch",
            **self._now(),
            "epoch": progress.epoch,
            "phase": saving.phase(run),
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
        if run.average is not None:
            with run.average.applied(run.model):
                row["ema_top1"] = self._validate().top1
        return row

    def _save(self, row: dict[str, Any] | None = None) -> None:
        self.run.progress.logged_bytes = self.journal.size
        saving.save(self.run, self.outputs, row)

    def _leave(self) -> None:
        self.run.ranks.gather(None)  # a launcher kills the first rank as soon as another ends
        if self.outputs is not None:
            self.journal.say(
                f"stopped and saved at epoch {self._now()['epoch']:.4g}; to continue: "
                f"recipemgr train --resume {self.outputs.folder}"
            )
        self.stop.leave()

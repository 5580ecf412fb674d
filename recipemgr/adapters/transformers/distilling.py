"""Distillation inside the Trainer's own ``compute_loss``, whatever the accumulation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.adapters.transformers.settings import setting
from recipemgr.errors import UserError
from recipemgr.model.calibration import predicted_tokens
from recipemgr.model.calling import tensors_in
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.recipe.run.attachment import Run


class Distilling:
    """Stands in for a Trainer's ``compute_loss``, and passes the loss through the recipe.

    Each batch's loss is taken as a mean over that batch, and is then weighted by the batch's
    share of the step. Evaluation gets the loss of the task alone.
    """

    def __init__(self, trainer: Any, manager: ScheduledModifierManager) -> None:
        self._trainer, self._manager = trainer, manager
        self.__wrapped__ = trainer.compute_loss
        self._get_batch_samples = trainer.get_batch_samples
        self._batches: list[Any] = []  # of the present step
        trainer.compute_loss, trainer.get_batch_samples = self, self._note_batches

    def _note_batches(self, *args: Any) -> Any:
        self._batches, items = self._get_batch_samples(*args)
        return self._batches, items

    def __call__(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        run = self._manager.run
        if model.training and run is not None and not run.ended:
            loss, outputs = self._distilled(run, model, inputs, num_items_in_batch)
            return (loss, outputs) if return_outputs else loss
        with setting("loss_update", _unchanged, self._manager, run):
            return self.__wrapped__(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )

    def _distilled(self, run: Run, model: nn.Module, inputs: Any, items: Any) -> tuple[Tensor, Any]:
        batch = dict(inputs)  # label smoothing takes the labels out of inputs
        loss_update, shares = run.loss_update, []

        def blend(loss: Tensor, *args: Any, **given: Any) -> Tensor:
            """The blend is linear in ``loss``, so the task can keep its own share of the step."""
            count = _prediction_counter(run.context.model, batch, given.get("student_outputs"))
            shares.append(self._share(batch, count))
            if items is not None:
                loss = loss.mean() * (self._share(batch, self._count_labels) / shares[-1])
            return loss_update(loss, *args, **given)

        # Some models divide by the count that they are given, and others take their own mean.
        # Given the count of this batch on this device, both give the same.
        with (
            setting("average_tokens_across_devices", False, self._trainer.args),
            setting("loss_update", blend, run),  # a subclass may call it itself
        ):
            labels = None if items is None else self._count_labels(batch)
            result = self.__wrapped__(model, inputs, return_outputs=True, num_items_in_batch=labels)
            loss, outputs = (result, None) if isinstance(result, Tensor) else result
            if not shares and outputs is None:
                raise UserError("to distill, compute_loss must return (loss, outputs) if asked to")
            if not shares:
                loss = blend(loss, student_outputs=outputs, student_inputs=batch)
        return loss * shares[-1] * self._divisor(items), outputs

    def _count_labels(self, batch: Any) -> Tensor:
        items: Tensor = self._get_batch_samples(iter([batch]), 1, self._trainer.args.device)[1]
        return items.clamp(min=1)

    def _share(self, batch: Any, count: Callable[[Any], Tensor]) -> Tensor:
        """The batch's count, over that of the whole step on an average rank."""
        total = sum(count(other).float().mean() for other in self._batches or [batch])
        average: Tensor = self._trainer.accelerator.reduce(total, "mean")
        return count(batch).float().mean() / average

    def _divisor(self, items: Any) -> int:
        """What the Trainer is about to divide the loss by."""
        trainer = self._trainer
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            counts_items = trainer.model_accepts_loss_kwargs and items is not None
            is_scaled = counts_items or trainer.compute_loss_func is not None
        return 1 if is_scaled else max(len(self._batches), 1)


def _unchanged(loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return loss


def _prediction_counter(model: nn.Module, batch: Any, outputs: Any) -> Callable[[Any], Tensor]:
    """Counts a batch's tokens if ``outputs`` has logits for each token, or else its examples."""
    logits = getattr(outputs, "logits", None)
    if logits is None:
        logits = next((tensor for tensor in tensors_in(outputs) if tensor.dim()), None)
    by_token = logits is not None and predicted_tokens(model, batch, logits) is not None

    def count(batch: Any) -> Tensor:
        if by_token and (real := predicted_tokens(model, batch)) is not None:
            return real.sum().clamp(min=1)
        first = next(tensor for tensor in tensors_in(batch) if tensor.dim())
        return torch.full((), len(first), device=first.device)

    return count

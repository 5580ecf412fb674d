"""Distillation on logits (Hinton et al., arXiv:1503.02531)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import AfterValidator
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calibration import predicted_tokens
from recipemgr.model.calling import children_of, tensors_in
from recipemgr.model.outputs import INNER_STATE, OVER_TOKENS, divergence
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, Modifier, register
from recipemgr.modifiers.distillation.teacher import Distiller, attach_distiller, entry, run_teacher
from recipemgr.modifiers.fields import Fraction, Frequency, Many, Positive
from recipemgr.utils.clock import UNSET


def _key(key: Any) -> Any:
    if type(key) not in (str, int):
        raise ValueError(f"must be names or indices, not {key!r:.80}")
    return key


Keys = Many[Annotated[Any, AfterValidator(_key)]]


@register
class DistillationModifier(Modifier):
    """Blend the loss with the KL divergence of the student's logits from a teacher's.

    Example:
        >>> modifier = DistillationModifier(hardness=0.9, temperature=4.0)
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("distillation",)
    distills_outputs: ClassVar[bool] = True

    hardness: Fraction = 0.5
    """The share of the loss that comes from the teacher."""
    temperature: Positive = 2.0
    """What the logits of both models are divided by before the softmax."""
    distill_output_keys: Keys | None = None
    """The keys or indices of the outputs to compare. Null is all that hold logits."""
    teacher_input_keys: Keys | None = None
    """The keys or indices of the inputs that the teacher gets. Null is all."""
    update_frequency: Frequency = UNSET
    """Accepted, with no effect."""

    def attach(self, context: Context) -> Action[Any]:
        return attach_distiller(self, context, _OnLogits)


class _OnLogits(Distiller[DistillationModifier]):
    def distill(self, loss: Tensor, teacher: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        spec = self.spec
        outputs = self.needed(inputs, "student_outputs")
        batch = self.needed(inputs, "teacher_inputs", "student_inputs")
        teacher_outputs = run_teacher(teacher, batch, spec.teacher_input_keys or None)
        model, own_batch = self.context.model, inputs.get("student_inputs", batch)
        divergences = []
        for key, student, wanted in _logits(outputs, teacher_outputs, spec.distill_output_keys):
            if key in OVER_TOKENS:
                student, wanted = (_without_padding(t, model, own_batch) for t in (student, wanted))
            each = divergence(wanted, student, spec.temperature)
            divergences.append(masked_mean(each, predicted_tokens(model, own_batch, student)))
        if not divergences:
            raise UserError("student_outputs holds no logits to distill")
        soft_loss = spec.temperature**2 * torch.stack(divergences).mean()
        return (1 - spec.hardness) * loss + spec.hardness * soft_loss


def _without_padding(logits: Tensor, model: nn.Module, batch: Any) -> Tensor:
    """For logits whose classes are the positions: padding cannot be chosen."""
    real = predicted_tokens(model, batch, logits.unsqueeze(-1))
    return logits if real is None else logits.masked_fill(~real.to(logits.device), -torch.inf)


def masked_mean(values: Tensor, counted: Tensor | None) -> Tensor:
    if counted is None:
        return values.mean()
    counted = counted.to(values.device)
    return torch.where(counted, values, 0.0).sum() / counted.sum().clamp(min=1)


def _logits(
    student: Any, teacher: Any, keys: Sequence[str | int] | None = None, name: Any = None
) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Each of the student's logits that ``keys`` name, with its key and the teacher's logits."""
    if isinstance(student, Tensor) and isinstance(teacher, Tensor):
        if student.shape != teacher.shape:
            raise UserError(
                f"the student's logits have shape {list(student.shape)}, "
                f"but the teacher's have {list(teacher.shape)}"
            )
        yield name, student, teacher
        return
    # One side may be a bare tensor, as when the loop passes outputs.logits.
    container = teacher if isinstance(student, Tensor) else student
    field = "distill_output_keys"
    chosen = keys or _default_keys(container)
    if len(chosen) != 1 and (isinstance(student, Tensor) or isinstance(teacher, Tensor)):
        raise UserError(f"{field} must name the one of {chosen} that matches the other's tensor")
    for key in chosen:
        own, target = (
            side if isinstance(side, Tensor) else entry(side, key, field, f"the {who}'s outputs")
            for who, side in (("student", student), ("teacher", teacher))
        )
        if not (_has_logits(own) and _has_logits(target)):
            raise UserError(f"{field}: {key!r} holds no logits")
        yield from _logits(own, target, name=key)


def _default_keys(outputs: Any) -> list[Any]:
    """Those of the predictions. A model with no head has only its inner states to teach."""
    keys = [key for key, value in (children_of(outputs) or {}).items() if _has_logits(value)]
    return [key for key in keys if not INNER_STATE.search(str(key))] or keys


def _has_logits(value: Any) -> bool:
    """Whether it holds a float tensor with an axis, unlike a loss or a label."""
    return any(tensor.is_floating_point() and tensor.dim() > 0 for tensor in tensors_in(value))

"""Distillation on the outputs of inner layers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from recipemgr.errors import RecipeError, UserError, warn
from recipemgr.model.calibration import input_tokens, predicted_tokens
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.names import named_modules, unwrap
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, Modifier, register
from recipemgr.modifiers.distillation.logits import masked_mean
from recipemgr.modifiers.distillation.projections import Projections, channels_last, output_width
from recipemgr.modifiers.distillation.recording import Recorder
from recipemgr.modifiers.distillation.teacher import Distiller, attach_distiller, run_teacher
from recipemgr.modifiers.fields import Frequency, Many, Name, NonNegative
from recipemgr.modifiers.pruning.layers import resolve_layers
from recipemgr.utils.clock import UNSET
from recipemgr.utils.text import few

_NO_OUTPUT = "gave no tensor to distill: it must run before loss_update"
# The layers of an encoder, and those that make keys and values of its output for a decoder.
_READS_INPUT_TOKENS = re.compile(r"\b(encoder\b|(EncDecAttention|encoder_attn)\.[kv])")


@register
class PerLayerDistillationModifier(Modifier):
    """Add to the loss the mean squared error between the student's layer outputs and a teacher's.

    Example:
        >>> modifier = PerLayerDistillationModifier(student_layer_names=["layer2", "layer4"])
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("distillation",)

    gain: NonNegative = 1.5
    """The weight of the layers' errors in the loss."""
    normalize: bool = True
    """Whether each layer's error is divided by the mean square of the teacher's output."""
    student_layer_names: Many[Name] | None = None
    """Paired in order with the teacher's. With neither list, every Conv2d and Linear."""
    teacher_layer_names: Many[Name] | None = None
    """The teacher's layers. If only one list is given, it names the layers of both."""
    project_features: bool = True
    """Whether a trained linear map turns the student's channels into the teacher's."""
    epsilon: NonNegative = 1e-6
    """Added to the divisor of `normalize`."""
    update_frequency: Frequency = UNSET
    """Accepted, with no effect."""

    @model_validator(mode="after")
    def _names_pair_up(self) -> Self:
        own, taught = self.student_layer_names, self.teacher_layer_names
        if own and taught and len(own) != len(taught):
            problem = f"has {len(taught)} names, but student_layer_names has {len(own)}"
            raise RecipeError(problem, field="teacher_layer_names")
        return self

    def attach(self, context: Context) -> Action[Any]:
        _student_layers(self, context.targets.modules)  # checked even with no teacher
        return attach_distiller(self, context, _OnLayers)


def _student_layers(spec: PerLayerDistillationModifier, modules: Mapping[str, Any]) -> list[str]:
    return _layers(spec, modules, "student_layer_names", "teacher_layer_names")


def _layers(spec: Modifier, modules: Mapping[str, nn.Module], *fields: str) -> list[str]:
    """The layers in the first of ``fields`` that is given, else every Conv2d and Linear."""
    for field in fields:
        if names := getattr(spec, field):
            return resolve_layers(modules, names, field)
    return [name for name, layer in modules.items() if isinstance(layer, (nn.Conv2d, nn.Linear))]


class _OnLayers(Distiller[PerLayerDistillationModifier]):
    def __init__(self, spec: PerLayerDistillationModifier, context: Context) -> None:
        super().__init__(spec, context)
        student, given = context.targets.modules, context.options["distillation_teacher"]
        teacher = dict(named_modules(given)) if isinstance(given, nn.Module) else student
        self._student_names = _student_layers(spec, student)
        self._teacher_names = _layers(spec, teacher, "teacher_layer_names", "student_layer_names")
        if len(self._student_names) != len(self._teacher_names) or not self._student_names:
            raise RecipeError(
                f"the student has {len(self._student_names)} Conv2d and Linear layers and the "
                f"teacher has {len(self._teacher_names)}, so name the layers to pair",
                field="student_layer_names",
            )
        self._widths = [
            (output_width(student, own), output_width(teacher, taught))
            for own, taught in zip(self._student_names, self._teacher_names, strict=True)
        ]
        shapes = [(taught.channels, own.channels) for own, taught in self._widths]
        self._projections = Projections(context, shapes if spec.project_features else [])
        self._recorder = Recorder()
        self._warned = False

    def install(self) -> None:
        self._projections.add_to_optimizer()
        if self.context.optimizer is not None:
            torch.compiler.reset()  # code that was compiled without the hooks would skip them
        self._watch()

    def _watch(self) -> None:
        self._recorder.stop()
        if not self.window.is_over(self.context.clock.epoch):
            self._recorder.watch(self.context.targets.modules, self._student_names)

    def distill(self, loss: Tensor, teacher: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        batch = self.needed(inputs, "teacher_inputs", "student_inputs")
        recorder = Recorder()
        try:
            recorder.watch(dict(named_modules(teacher)), self._teacher_names)
            run_teacher(unwrap(teacher), batch)  # once compiled, it would skip new hooks
            with torch.no_grad():
                taught = {n: recorder.output(n) for n in self._teacher_names if n in recorder}
        finally:
            recorder.stop()
        self._projections.follow_zero_grad()
        own, errors = self._recorder, []
        for place, (mine, theirs) in enumerate(
            zip(self._student_names, self._teacher_names, strict=True)
        ):
            if mine in own and theirs in taught:
                output = own.output(mine, batch_size=len(torch.atleast_1d(taught[theirs])))
                error = self._error(place, output, taught[theirs], inputs.get("student_inputs"))
                errors.append(error.to(loss.device))
            elif self.spec.student_layer_names or self.spec.teacher_layer_names:
                who, name = ("teacher", theirs) if mine in own else ("student", mine)
                raise UserError(f"the {who}'s layer {name} {_NO_OUTPUT}")
        if not errors:
            raise UserError(f"every Conv2d and Linear layer {_NO_OUTPUT}")
        return loss + self.spec.gain * torch.stack(errors).sum()

    def _error(self, place: int, own: Tensor, taught: Tensor, batch: Any) -> Tensor:
        dtype = accumulation_dtype(own.dtype)
        s, t = own.to(dtype), taught.to(own.device, dtype)
        if self.spec.project_features:
            mine, theirs = self._widths[place]
            s, t = channels_last(s, mine), channels_last(t, theirs)
            if s.shape[:-1] == t.shape[:-1]:
                s = F.linear(s, self._projections.between(place, s, t)).to(dtype)
        if s.shape != t.shape:
            free = "but the channels " if self.spec.project_features else ""
            raise UserError(
                f"the student's {self._student_names[place]} gives {list(own.shape)} and the "
                f"teacher's {self._teacher_names[place]} gives {list(taught.shape)}: "
                f"all sizes {free}must agree"
            )
        real = self._real_tokens(place, batch, t)
        error = _mean_square(s - t, real)
        return error / (_mean_square(t, real) + self.spec.epsilon) if self.spec.normalize else error

    def _real_tokens(self, place: int, batch: Any, output: Tensor) -> Tensor | None:
        if _READS_INPUT_TOKENS.search(self._student_names[place]):
            return input_tokens(batch, output)
        return predicted_tokens(self.context.model, batch, output)

    def before_optimizer(self) -> None:
        super().before_optimizer()
        self._projections.stepping = True
        if self._recorder.unreached and not self._warned:
            self._warned = True
            warn(
                f"{self.spec.tag} cannot teach {few(self._recorder.unreached, 5)}, which ran "
                "without gradients: name other layers, or checkpoint with use_reentrant=False"
            )

    def after_step(self) -> None:
        super().after_step()
        self._projections.drop_used_gradients()
        self._recorder.clear()
        if self.window.is_over(self.context.clock.epoch):
            self._recorder.stop()

    def withdraw(self) -> None:
        self._recorder.stop()
        self._projections.remove_from_optimizer()

    finalize = withdraw

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.spec.project_features:
            state["projections"] = self._projections.state_dict()
        return state

    def check_state(self, state: Mapping[str, Any]) -> None:
        super().check_state(state)
        self._projections.check_state(state.get("projections", {}))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._projections.load_state_dict(state.get("projections", {}))
        self._watch()


def _mean_square(values: Tensor, real: Tensor | None) -> Tensor:
    squares = values.square()
    return squares.mean() if real is None else masked_mean(squares.mean(-1), real)

"""The teacher of a distillation: one that is given, or a frozen copy of the student."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError, nearest, warn
from recipemgr.model.calling import (
    call_model,
    children_of,
    copy_model,
    device_of,
    evaluating,
    map_tensors,
    to_device,
)
from recipemgr.model.devices import CPU, ModelMoves, Placement, move_module
from recipemgr.model.layers import RunningNorm
from recipemgr.model.names import named_modules, unwrap
from recipemgr.model.ranks import average_, is_sharded
from recipemgr.modifiers.action import Action, Context, check_fit
from recipemgr.modifiers.base import Modifier
from recipemgr.quantization import is_quantizer_key
from recipemgr.structure.removed import RemovedLayer

M = TypeVar("M", bound=Modifier)

_OTHER_TEACHER = (
    "this state was saved with another distillation_teacher: "
    'resume with the same one (a module, "self" or "disable")'
)


def attach_distiller(spec: M, context: Context, action: type[Distiller[M]]) -> Action[M]:
    """``action`` if this run has a teacher, else one that does nothing."""
    if context.purpose != "training":
        return Action(spec, context)
    teacher = context.options.get("distillation_teacher")
    if teacher is None and context.optimizer is not None:
        raise UserError(
            f'{spec.tag} needs a teacher: a model, "self", or "disable" to train without it',
            setting="distillation_teacher",
        )
    if teacher is None or teacher == "disable":
        return _Disabled(spec, context)
    if not isinstance(teacher, nn.Module) and teacher != "self":
        given = repr(teacher) if isinstance(teacher, str) else f"a {type(teacher).__name__}"
        raise UserError(
            f'distillation_teacher must be a torch module, "self" or "disable", not {given}'
        )
    if isinstance(teacher, nn.Module) and unwrap(teacher) is context.model:
        raise UserError(
            'distillation_teacher is the student itself; pass "self" to learn from a frozen copy'
        )
    if teacher == "self" and any(map(is_sharded, context.model.parameters())):
        raise UserError(
            'a sharded model cannot be copied, so distillation_teacher cannot be "self"'
        )
    return action(spec, context)


class _Disabled(Action[M]):
    def check_state(self, state: Mapping[str, Any]) -> None:
        if state:
            raise UserError(_OTHER_TEACHER)


class Distiller(Action[M]):
    """What both kinds of distillation share: keeping the teacher, and running it."""

    def __init__(self, spec: M, context: Context) -> None:
        super().__init__(spec, context)
        teacher = context.options["distillation_teacher"]
        is_given = isinstance(teacher, nn.Module)
        self._given = _GivenTeacher(teacher, context.model) if is_given else None
        self._copy = None if is_given else _StudentCopy(context)
        self._loss_update_called = False

    def distill(self, loss: Tensor, teacher: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        raise NotImplementedError

    def loss_update(self, loss: Tensor, epoch: float, **inputs: Any) -> Tensor:
        self._loss_update_called = True
        if not self.window.holds(epoch):
            return loss
        if self._copy is not None:
            return self.distill(loss, self._copy.teacher(), inputs)
        assert self._given is not None
        batches = {key: inputs.get(key) for key in ("student_inputs", "teacher_inputs")}
        return self.distill(loss, self._given.module, inputs | self._given.prepare(batches))

    def needed(self, inputs: Mapping[str, Any], *names: str) -> Any:
        """The value of the first of the keywords ``names`` that loss_update was given."""
        for name in names:
            if inputs.get(name) is not None:
                return inputs[name]
        raise UserError(f"{self.spec.tag} needs loss_update(loss, {names[-1]}=...)")

    def before_optimizer(self) -> None:
        if not self._loss_update_called and self.window.holds(self.context.clock.epoch):
            raise UserError(
                f"{self.spec.tag} has a teacher, but the loop never calls loss_update. Before "
                "backward(), add `loss = optimizer.loss_update(loss, student_outputs=outputs, "
                'student_inputs=inputs)`, or pass distillation_teacher="disable"'
            )

    def after_step(self) -> None:
        clock = self.context.clock
        # Copy now, before the next forward pass changes the batch-norm statistics.
        if self._copy is not None and clock.step + 1 == clock.first_step(self.window.start):
            self._copy.take()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._copy is None else {"teacher": self._copy.state_dict()}

    def check_state(self, state: Mapping[str, Any]) -> None:
        if ("teacher" in state) != (self._copy is not None):
            raise UserError(_OTHER_TEACHER)
        if self._copy is not None:
            check_fit(state["teacher"]["weights"], self.context.targets.parameters, "its teacher")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._copy is not None:
            self._copy.load_state_dict(state["teacher"])


class _GivenTeacher:
    """The user's teacher, which a trainer leaves behind when it moves or converts the student."""

    def __init__(self, module: nn.Module, student: nn.Module) -> None:
        self.module, self._student = module, student
        self._student_device = device_of(student)  # when last seen
        # Accelerate's hooks send the inputs to where they have put each layer.
        self._stays = any(hasattr(layer, "_hf_hook") for layer in module.modules())
        self._stays |= any(map(is_sharded, module.parameters()))

    def prepare(self, batch: Any) -> Any:
        """Bring the teacher to the student, and return ``batch`` in the teacher's type.

        The teacher itself is never converted, as that would round the user's weights.
        """
        own = Placement.of(self.module)
        self._follow_student(own.device)
        first = next((p for p in self._student.parameters() if p.is_floating_point()), None)
        if first is None or own.dtype in (None, first.dtype):
            return batch
        if torch.is_autocast_enabled(first.device.type) and own.dtype != torch.float64:
            return batch
        return map_tensors(batch, lambda t: t.to(own.dtype) if t.dtype == first.dtype else t)

    def _follow_student(self, present: torch.device | None) -> None:
        """A teacher on another accelerator than the student's, or on several, was put there."""
        before, now = self._student_device, device_of(self._student)
        self._student_device = now
        if self._stays or present == now or present not in (CPU, before):
            return
        if now is not None and now.type == "meta":  # the student's first layer is offloaded
            return
        try:
            move_module(self.module, now, None)
        except torch.OutOfMemoryError:
            move_module(self.module, present, None)
            self._stays = True
            warn(f"distillation_teacher does not fit on {now}, so it runs on {present}")


class _StudentCopy:
    """The "self" teacher. Its state has every layer, even those removed when it was taken."""

    def __init__(self, context: Context) -> None:
        self._student, self._layers = context.model, context.targets.modules
        self._teacher: nn.Module | None = None
        self._copies: dict[str, nn.Module] = {}
        self._moves = ModelMoves(self._student)
        self._removed = [False] * len(self._layers)
        self._at_attach = self._versions(), copy.deepcopy(self._statistics(self._layers))

    def teacher(self) -> nn.Module:
        if self._teacher is not None:
            self._moves.repeat_on(self._teacher)
            return self._teacher
        teacher = self.take()
        versions, statistics = self._at_attach
        # A copy due at the first step waits for loss_update, in case weights are loaded.
        # If none were, undo what the student's first forward pass did to the statistics.
        if versions == self._versions():
            buffers = self._statistics(self._copies)
            for name, earlier in statistics.items():
                buffers[name].copy_(earlier)
            self._agree_on_statistics()
        return teacher

    def _versions(self) -> list[int]:
        return [p._version for m in self._layers.values() for p in m.parameters(recurse=False)]

    def _statistics(self, layers: Mapping[str, nn.Module]) -> dict[str, Tensor]:
        return {
            name: buffer
            for path, layer in layers.items()
            if isinstance(layer, RunningNorm)
            for name, buffer in layer.named_buffers(path, recurse=False)
            if not is_quantizer_key(name)
        }

    def take(self) -> nn.Module:
        present = dict(named_modules(self._student))
        teacher = self._build([isinstance(present.get(n), RemovedLayer) for n in self._layers])
        self._agree_on_statistics()
        return teacher

    def _agree_on_statistics(self) -> None:
        """Average the batch-norm statistics, as a resumed run gives every rank the same teacher."""
        average_([b for b in self._statistics(self._copies).values() if b.is_floating_point()])

    def _build(self, removed: Sequence[bool]) -> nn.Module:
        layers = copy_model(nn.ModuleList(self._layers.values()), 'distillation_teacher="self"')
        self._copies = dict(zip(self._layers, layers, strict=True))
        for (name, layer), out in zip(self._copies.items(), removed, strict=True):
            parent, _, child = name.rpartition(".")
            if name:
                self._copies[parent]._modules[child] = RemovedLayer(layer) if out else layer
            layer.eval().requires_grad_(False)
        self._removed = list(removed)
        self._teacher, self._moves = self._copies[""], ModelMoves(self._student)
        return self._teacher

    def _tensors(self, layers: Mapping[str, nn.Module]) -> dict[str, Tensor]:
        """Every layer's tensors, with those of any quantizer in it."""
        found: dict[str, Any] = {}
        for name, layer in layers.items():
            layer.state_dict(destination=found, prefix=f"{name}." if name else "")
        return {key: value for key, value in found.items() if isinstance(value, Tensor)}

    def state_dict(self) -> dict[str, Any]:
        taken = self._teacher is not None
        tensors = self._tensors(self._copies if taken else self._layers)
        keep = torch.clone if taken else torch.zeros_like
        return {
            "taken": taken,
            "removed": torch.tensor(self._removed),
            "weights": {key: keep(tensor) for key, tensor in tensors.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._teacher, self._copies, self._removed = None, {}, [False] * len(self._layers)
        if not state["taken"]:
            return
        self._build(state["removed"].tolist())
        for (name, layer), out in zip(self._copies.items(), self._removed, strict=True):
            if out or not name:
                prefix = f"{name}." if name else ""
                layer.load_state_dict(
                    {key: state["weights"][prefix + key] for key in layer.state_dict()}
                )


def run_teacher(teacher: nn.Module, inputs: Any, keys: Sequence[str | int] | None = None) -> Any:
    """The teacher's outputs, in eval mode and without gradients. Its mode is left as it was."""
    if keys is not None and isinstance(inputs, Mapping):
        inputs = {key: entry(inputs, key, "teacher_input_keys", "the inputs") for key in keys}
    elif keys is not None and isinstance(inputs, (list, tuple)):
        inputs = tuple(entry(inputs, key, "teacher_input_keys", "the inputs") for key in keys)
    with evaluating(teacher):
        return call_model(teacher, to_device(inputs, device_of(teacher)))


def entry(values: Any, key: str | int, field: str, where: str) -> Any:
    """``values[key]``, of a mapping, a sequence, a named tuple or a dataclass."""
    try:
        named = isinstance(key, str) and not isinstance(values, Mapping)
        return getattr(values, str(key)) if named else values[key]
    except (LookupError, AttributeError, TypeError):
        known = list(children_of(values) or ())
        problem = f"{field}: {where} have no {key!r}, only {known}"
        raise UserError(problem, suggestion=nearest(key, map(str, known))) from None

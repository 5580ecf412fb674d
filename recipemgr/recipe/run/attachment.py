"""One attachment of a recipe to a model: its actions, and the step in which they act."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from recipemgr.errors import RecipeError, raise_together
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.forecast import Effect
from recipemgr.pruning.masks import gradient_maskers
from recipemgr.utils.clock import TOLERANCE, Position, reached
from recipemgr.utils.text import few


class Run:
    """The actions of a recipe's modifiers, on one model and one clock.

    Building a run checks the modifiers against the model. Nothing changes before ``install``.
    """

    def __init__(self, modifiers: Iterable[Modifier], context: Context) -> None:
        self.context = context
        self.clock = context.clock
        self.actions, self.pruning_effects = _attach_all(modifiers, context)
        self.ended = False
        self.withdrawn = False  # whether it ended because another attach replaced it
        self.position: Position | None = None  # the finished batches, under reconcile
        self.open_batch: Position | None = None  # the position that the next step reaches
        self.step_is_open = False  # it stays true if the optimizer raises
        self.on_clock_change: Callable[[], None] = lambda: None
        self.on_step: Callable[[Context], None] = lambda context: None  # before the clock moves
        self._limit = math.inf  # the step at which the clock waits
        self._due: list[tuple[int, int]] = []  # a heap of (step, index in self.actions)
        # So that a step costs nothing for the actions that have no part in it.
        self._see_gradients = self._overriding("see_gradients")
        self._before_optimizer = self._overriding("before_optimizer")
        self._after_step = self._overriding("after_step")
        self._loss_updates = self._overriding("loss_update")
        self.needs_gradients = bool(self._see_gradients or self._before_optimizer)

    def _overriding(self, method: str) -> list[Callable[..., Any]]:
        plain = getattr(Action, method)
        return [getattr(a, method) for a in self.actions if getattr(type(a), method) is not plain]

    @property
    def installed(self) -> list[Action[Any]]:
        return [a for a in self.actions if a.structural or self.context.purpose != "structure"]

    @property
    def may_remove_layers(self) -> bool:
        return any(action.structural and "pruning" in action.spec.kinds for action in self.actions)

    @cached_property
    def pruned(self) -> dict[str, nn.Parameter]:
        """The parameters that the recipe prunes, or keeps sparse."""
        known = self.context.targets.parameters
        effects = (effect for _, effect in self.pruning_effects if not effect.removes)
        return {name: known[name] for effect in effects for name in effect.tensors if name in known}

    @cached_property
    def _compression_ends(self) -> dict[Action[Any], float]:
        """For each action that compresses the model, the epoch at which it last does."""
        ramps = [modifier for modifier, effect in self.pruning_effects if effect.sparsities]
        return {
            action: action.window.start
            if action.structural or math.isinf(action.window.end)
            else action.window.end
            for action in self.actions
            if action.structural or any(action.spec is ramp for ramp in ramps)
        }

    @property
    def last_compression(self) -> float:
        """The epoch at which the recipe makes the model smaller for the last time. -1 for never."""
        return max(self._compression_ends.values(), default=-1)

    @property
    def is_fully_compressed(self) -> bool:
        """Whether the model now has all the zeros, removed layers and quantizers of the recipe.

        Only such a model may count as the best of a run.
        """
        return all(
            self.clock.step > self.clock.first_step(end)
            or (action.last_update is not None and reached(action.last_update, end))
            for action, end in self._compression_ends.items()
        )

    # Starting

    def install(self) -> None:
        """Let the actions change the model."""
        # A notebook cell that runs again makes a new optimizer, and never finalized the old run.
        params = (param for group in self.context.groups for param in group.get("params", ()))
        own = set(params)
        for owner in {owner for param in own for owner in gradient_maskers(param)}:
            if isinstance(owner, Action) and owner.context.optimizer is not None:
                theirs = (param for group in owner.context.groups for param in group["params"])
                if self.pruned or not own.isdisjoint(theirs):
                    owner.context.masks.unhook()
        for action in self.installed:
            action.install()

    def start(self) -> None:
        """Install the actions, and make the updates that must precede the first forward pass."""
        self.install()
        self.schedule([action for action in self.installed if action.acts_at_attach])
        self.make_due_updates()
        self.schedule(self.installed)

    def schedule(self, actions: Iterable[Action[Any]]) -> None:
        """Ask ``actions`` afresh when they are due."""
        chosen = set(actions)
        steps = ((a.next_update(), index) for index, a in enumerate(self.actions) if a in chosen)
        self._due = sorted((step, index) for step, index in steps if step is not None)

    # Stepping

    def step(self, *, emulated: bool = False, closure: bool = False) -> Iterator[None]:
        """One whole step. It pauses at each ``yield``, where the optimizer does its part."""
        context = self.context
        if not emulated and not closure:
            _call(self._see_gradients)
        self.make_due_updates()
        if closure:
            yield  # the closure computes the gradients
            _call(self._see_gradients)
        if not emulated:
            _call(self._before_optimizer)
            context.masks.before_step(context.optimizer)
            self.step_is_open = True
            yield  # the optimizer updates the weights
        self.step_is_open = False
        context.masks.apply()
        _call(self._after_step)
        while context.deferred:
            context.deferred.pop(0)()
        if self.clock.step < self._limit:
            self.on_step(context)
            self.clock.step += 1
            self.on_clock_change()
        # The batch counts as finished at once, so that a checkpoint made now skips it.
        if batch := self.open_batch:
            self.advance_to(batch.step(self.clock.steps_per_epoch), limit=self._limit, batch=batch)
            self.position = batch

    def emulate_step(self) -> None:
        """One step without gradients or optimizer."""
        next(self.step(emulated=True), None)

    def advance_to(
        self, step: int, *, limit: float = math.inf, batch: Position | None = None
    ) -> None:
        """Bring the clock level with a loop that has its own count of progress.

        Args:
            step: Steps are emulated until the clock has reached this one.
            limit: Until the next call, steps move the clock no further than this. Beyond
                it they still apply the masks.
            batch: The position in the loader that the next step completes.
        """
        self._limit, self.open_batch = math.inf, None
        while self.clock.step < step and not self.ended:
            self.emulate_step()
        self._limit, self.open_batch = limit, batch

    def make_due_updates(self) -> None:
        """Update the actions that are due. After a late start, that replays the past in order."""
        due, clock = self._due, self.clock
        self.context.settings.cover_new_groups()
        while due and due[0][0] <= clock.step:
            step, index = due[0]
            action, epoch = self.actions[index], clock.epoch_of(step)
            action.update(epoch)
            action.last_update = epoch
            following = action.next_update()
            if following is None:
                heapq.heappop(due)
            else:
                heapq.heapreplace(due, (following, index))

    def set_due_hyperparameters(self) -> None:
        """The part of ``make_due_updates`` that an optimizer needs if it steps before the first."""
        others = [entry for entry in self._due if not self.actions[entry[1]].spec.hyperparameter]
        self._due = sorted(set(self._due).difference(others))
        self.make_due_updates()
        self._due = sorted(self._due + others)

    def loss_update(self, loss: Tensor, epoch: float | None = None, **inputs: Any) -> Tensor:
        """The loss with each action's term added, unless the run has ended."""
        for loss_update in () if self.ended else self._loss_updates:
            loss = loss_update(loss, self.clock.epoch if epoch is None else epoch, **inputs)
        return loss

    # Ending

    def complete(self) -> None:
        """Finish the ramps that end at the step reached, and apply the masks once more."""
        if self.context.optimizer is not None:
            for action in self.actions:
                action.complete()
        self.context.masks.apply()

    def finalize(self) -> None:
        for action in self._close():
            action.finalize()

    def withdraw(self) -> None:
        self.withdrawn = not self.ended
        for action in self._close():
            action.withdraw()

    def _close(self) -> list[Action[Any]]:
        """End the run. Return the actions to undo, the most recently updated first."""
        if self.ended:
            return []
        self.ended = True
        self.context.masks.unhook()
        self.on_clock_change()
        return sorted(self.installed, key=lambda action: action.last_update or 0.0)[::-1]


def epochs_needed(
    modifiers: Iterable[Modifier], max_epochs: int, steps_per_epoch: float = math.inf
) -> int:
    """Count the epochs that a recipe takes, which is ``max_epochs`` itself if it has no length.

    It is one more if the recipe starts to compress only after the last step has begun.
    """
    compressing = (m for m in modifiers if {"pruning", "quantization"} & set(m.kinds))
    start = max((m.start_epoch for m in compressing if math.isinf(m.window.end)), default=0)
    last_step = max_epochs - max(1 / steps_per_epoch - TOLERANCE, TOLERANCE)
    return max_epochs + (max_epochs > 0 and start > last_step)


def _call(methods: Iterable[Callable[[], None]]) -> None:
    for method in methods:
        method()


def _attach_all(
    modifiers: Iterable[Modifier], context: Context
) -> tuple[list[Action[Any]], list[tuple[Modifier, Effect]]]:
    """The actions, and the effect of each that prunes."""
    actions: list[Action[Any]] = []
    faults: list[RecipeError] = []
    context.modifiers[:] = modifiers
    for modifier in context.modifiers:
        try:
            actions.append(modifier.attach(context))
        except RecipeError as error:
            faults.extend(modifier.origin.locate(error))
    effects = [(a.spec, a.effect()) for a in actions if "pruning" in a.spec.kinds]
    raise_together([*faults, *overlaps((m, e.tensors) for m, e in effects if e.sparsities)])
    return actions, effects


def overlaps(pruners: Iterable[tuple[Modifier, Sequence[str]]]) -> Iterator[RecipeError]:
    """A fault for each pruner that would change one of its masks while another pruner does."""
    latest: dict[str, Modifier] = {}  # by name, the pruner so far that ends last
    for pruner, names in sorted(pruners, key=lambda p: (p[0].window.start, p[0].window.end)):
        window = pruner.window
        if shared := [n for n in names if n in latest and window.overlaps(latest[n].window)]:
            rival = latest[shared[0]]
            epochs = f"epochs {rival.start_epoch:g} to {rival.end_epoch:g}"
            where = f"line {rival.origin.line}" if rival.origin.line else epochs
            problem = (
                f"{pruner.tag} and the {rival.tag} of {where} would both prune "
                f"{few(shared, 5)} at the same time"
            )
            yield from pruner.origin.locate(RecipeError(problem, field="params"))
        latest |= {
            n: pruner for n in names if n not in latest or window.end >= latest[n].window.end
        }

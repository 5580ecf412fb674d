"""One attachment of a recipe to a model: its actions, and the order in which they act."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from recipemgr.errors import RecipeError, raise_together
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier
from recipemgr.modifiers.pruning.pruner import Pruner, overlaps
from recipemgr.pruning.masks import gradient_maskers
from recipemgr.schedule.clock import Position, reached

_Attach = Callable[[Modifier, Context], Action[Any]]


class Run:
    """Building one checks the modifiers against the model. Only ``start`` changes anything."""

    def __init__(
        self,
        modifiers: Iterable[Modifier],
        context: Context,
        attach: _Attach = lambda modifier, context: modifier.attach(context),
    ) -> None:
        self.context = context
        self.clock = context.clock
        self.actions = _attached(modifiers, context, attach)
        self.ended = False
        self.position: Position | None = None  # in the loader, under reconcile
        self.advance: Callable[[], None] = self.tick  # reconcile puts its own rule here
        self.on_clock_change: Callable[[], None] = lambda: None
        # So that a step costs nothing for the actions that have no part in it.
        self.see_gradients = self._overriding("see_gradients")
        self.before_optimizer = self._overriding("before_optimizer")
        self._after_step = self._overriding("after_step")
        self._loss_updates = self._overriding("loss_update")
        self._due: list[tuple[int, int]] = []  # a heap of (step, place in self.actions)

    def _overriding(self, method: str) -> list[Callable[..., Any]]:
        plain = getattr(Action, method)
        return [getattr(a, method) for a in self.actions if getattr(type(a), method) is not plain]

    @property
    def installed(self) -> list[Action[Any]]:
        return [a for a in self.actions if a.structural or self.context.purpose != "structure"]

    @property
    def may_remove_layers(self) -> bool:
        return any(action.structural and "pruning" in action.spec.kinds for action in self.actions)

    def start(self) -> None:
        self._unhook_abandoned_runs()
        for action in self.installed:
            action.install()
        if self.context.purpose == "one_shot":
            for action in self.actions:
                if reached(self.clock.epoch, action.window.start):
                    action.one_shot()
            return
        self.schedule([action for action in self.installed if action.acts_at_attach])
        self.begin_step()
        self.schedule(self.installed)

    def _unhook_abandoned_runs(self) -> None:
        """A notebook cell that runs again makes a new optimizer, and never finalized the old."""
        params = (param for group in self.context.groups for param in group.get("params", ()))
        owners = {owner for param in params for owner in gradient_maskers(param)}
        for owner in owners:
            if isinstance(owner, Action) and owner.context.optimizer is not None:
                owner.context.masks.unhook()

    def schedule(self, actions: Iterable[Action[Any]]) -> None:
        """Ask ``actions`` afresh when they are due."""
        chosen = set(actions)
        steps = ((a.next_update(), place) for place, a in enumerate(self.actions) if a in chosen)
        self._due = sorted((step, place) for step, place in steps if step is not None)

    def begin_step(self) -> None:
        """Make the updates that are due. After a late start, that replays the past in order."""
        due, clock = self._due, self.clock
        while due and due[0][0] <= clock.step:
            step, place = due[0]
            action, epoch = self.actions[place], clock.epoch_of(step)
            action.update(epoch)
            action.last_update = epoch
            following = action.next_update()
            if following is None:
                heapq.heappop(due)
            else:
                heapq.heapreplace(due, (following, place))

    def settle(self) -> None:
        """What follows the optimizer's call, short of moving the clock."""
        context = self.context
        context.masks.apply()
        for after_step in self._after_step:
            after_step()
        while context.deferred:
            context.deferred.pop(0)()

    def tick(self) -> None:
        self.clock.step += 1
        self.on_clock_change()

    def emulate_until(self, step: int) -> None:
        while self.clock.step < step:
            self.begin_step()
            self.settle()
            self.tick()

    def loss_update(self, loss: Tensor, epoch: float, **inputs: Any) -> Tensor:
        for loss_update in self._loss_updates:
            loss = loss_update(loss, epoch, **inputs)
        return loss

    def complete(self) -> None:
        """Finish the ramps that end at the step reached, and apply the masks once more."""
        if self.context.optimizer is not None:
            for action in self.actions:
                if isinstance(action, Pruner):
                    action.complete()
        self.context.masks.apply()

    def finalize(self) -> None:
        for action in self._close():
            action.finalize()

    def withdraw(self) -> None:
        for action in self._close():
            action.withdraw()

    def _close(self) -> list[Action[Any]]:
        """End the run. Return the actions to undo, the one that acted last first."""
        if self.ended:
            return []
        self.ended = True
        self.context.masks.unhook()
        self.on_clock_change()
        return sorted(self.installed, key=lambda action: action.last_update or 0.0)[::-1]


def _attached(
    modifiers: Iterable[Modifier], context: Context, attach: _Attach
) -> list[Action[Any]]:
    actions: list[Action[Any]] = []
    faults: list[RecipeError] = []
    for modifier in modifiers:
        try:
            actions.append(attach(modifier, context))
        except RecipeError as error:
            faults.extend(modifier._origin.locate(error))
    raise_together([*faults, *overlaps(actions)])
    return actions

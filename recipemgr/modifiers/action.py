"""What a modifier does in one run, and the state that it keeps there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr.errors import UserError
from recipemgr.model.names import Targets
from recipemgr.modifiers.forecast import SPARSITY, Effect
from recipemgr.modifiers.hyperparameters import Settings
from recipemgr.pruning.masks import Masks
from recipemgr.utils.clock import UNSET, Clock, reached

if TYPE_CHECKING:
    from recipemgr.modifiers.base import Modifier

M = TypeVar("M", bound="Modifier")

Purpose = Literal["training", "one_shot", "structure"]


@dataclass
class Context:
    """What the actions of one run share. The manager builds it, and passes it to ``attach``.

    Attributes:
        model: The model, without any DDP or ``torch.compile`` wrapper.
        targets: Its parameters and modules by name, as they were before any layer was removed.
            ``targets.select(params)`` resolves the entries of a ``params`` field.
        clock: The run's ``step``, ``epoch`` and ``steps_per_epoch``.
        purpose: ``"training"`` under ``modify`` and ``initialize``, ``"one_shot"`` under ``apply``,
            and ``"structure"`` under ``apply_structure`` and ``check``, which have no data.
        options: The keywords that were given to those methods.
        optimizer: The optimizer under ``modify``, and otherwise None.
        masks: The pruning masks, which are applied after each step.
        deferred: Functions to call once, at the end of the present step.

    Example:
        >>> class Report(Action):
        ...     def after_step(self):
        ...         print(self.context.clock.epoch, self.context.groups[0]["lr"])
    """

    model: nn.Module
    targets: Targets
    clock: Clock
    purpose: Purpose
    options: Mapping[str, Any]
    optimizer: Optimizer | None = None
    masks: Masks = field(default_factory=Masks)
    deferred: list[Callable[[], None]] = field(default_factory=list)

    @cached_property
    def modifiers(self) -> list[Modifier]:
        """All of the recipe's modifiers, in order.

        :meta private:
        """
        return []

    @cached_property
    def layerwise(self) -> list[Any]:
        """The actions that share one pass over the calibration data.

        :meta private:
        """
        return []

    @cached_property
    def settings(self) -> Settings:
        """Sets learning rates and weight decays, and remembers them.

        :meta private:
        """
        return Settings(self.optimizer)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups, if any. Do not keep them: loading its state replaces them."""
        return self.settings.groups


class Action(Generic[M]):
    """What one modifier does in one run, and the state that it keeps. Override what you need.

    The methods are called in this order:

    1. The constructor, from ``Modifier.attach``. It may refuse the model, but not change it.
    2. ``install``, once every modifier has accepted the model.
    3. At each step: ``see_gradients``, ``update`` if ``next_update`` says that it is due,
       ``before_optimizer``, the optimizer itself, the masks, and ``after_step``. Without
       training, ``one_shot`` is called once instead.
    4. ``complete`` and ``finalize`` at the end, or ``withdraw`` if another attach replaces it.

    Args:
        spec: The modifier, with the recipe's fields.
        context: The model, the clock and all else that the run's actions share.

    Attributes:
        window: The modifier's ``start`` and ``end`` epochs. An end of -1 is infinite.
        last_update: The epoch of the latest ``update``, or None before the first.
        acts_at_attach: Whether updates that are due are made at attach, before any forward pass.
        structural: Whether it changes the keys of the model's state dict, and so also acts
            under ``apply_structure``.
        replays: Whether repeating its past updates restores its state, as for a learning rate.
            Such an action starts afresh when the state of a changed recipe is loaded.

    Example:
        >>> class Clamp(Action):
        ...     def after_step(self):
        ...         if self.window.holds(self.context.clock.epoch):
        ...             for param in self.context.model.parameters():
        ...                 param.detach().clamp_(-1, 1)
    """

    acts_at_attach: ClassVar[bool] = False
    structural: ClassVar[bool] = False
    replays: ClassVar[bool] = False

    def __init__(self, spec: M, context: Context) -> None:
        self.spec = spec
        self.context = context
        self.window = spec.window
        self.last_update: float | None = None  # an epoch, so it outlives steps_per_epoch

    def install(self) -> None:
        """Change the model as the run needs. Called once every modifier has attached."""

    def next_update(self) -> int | None:
        """Say when ``update`` is due next. ``every`` and ``at`` cover the usual schedules.

        Returns:
            A step, or None for never. An update that is overdue is made at once.
        """
        return None

    def update(self, epoch: float) -> None:
        """Make the update that ``next_update`` named.

        Args:
            epoch: The epoch of that step. After a late start, it is earlier than the clock's.
        """

    def see_gradients(self) -> None:
        """Read the gradients of a real step: before its updates, or after its closure if any."""

    def before_optimizer(self) -> None:
        """Act just before the optimizer changes the weights. Emulated steps skip this."""

    def after_step(self) -> None:
        """Act at the end of each step, real or emulated, before the clock moves."""

    def loss_update(self, loss: Tensor, epoch: float, **inputs: Any) -> Tensor:
        """Add a term to the loss.

        Args:
            loss: The loss so far.
            epoch: The present epoch.
            **inputs: The keywords given to the manager's ``loss_update``.

        Returns:
            The new loss.
        """
        return loss

    def one_shot(self) -> None:
        """Reach the effect of the clock's epoch without training."""

    def effect(self) -> Effect:
        """What the run will do to the model, for ``check``.

        By default that follows from the sparsities that the modifier has ``planned``, or else
        from its ``params`` field.

        :meta private:
        """
        select = partial(self.context.targets.select, strict=False)
        planned = (ramp for ramp in self.spec.planned() if ramp.quantity == SPARSITY)
        if not (ramps := {name: ramp.value_at for ramp in planned for name in select(ramp.params)}):
            return Effect(list(select(getattr(self.spec, "params", ()))))
        return Effect(list(ramps), lambda epoch: {n: at(epoch) or 0.0 for n, at in ramps.items()})

    def complete(self) -> None:
        """Make a last update that is due at the step where training has stopped."""

    def finalize(self) -> None:
        """Complete the run: remove hooks, keep results, warn of a missed target."""

    def withdraw(self) -> None:
        """Undo the attach, to make way for another: remove hooks, restore flags and layers."""

    def state_dict(self) -> dict[str, Any]:
        """Capture what a resumed run needs, beyond ``last_update``.

        Returns:
            Copies of tensors and plain data. Keys and shapes must be the same at every step,
            because ``torch.distributed.checkpoint`` loads into the state of a fresh run.
        """
        return {}

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Check a saved state before anything is loaded.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            UserError: It does not fit the model.
        """

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state. The clock and ``last_update`` are already restored.

        Args:
            state: What ``state_dict`` returned.
        """

    def every(self, frequency: float = UNSET) -> int | None:
        """Schedule updates at the window's start, at its end, and regularly between.

        Args:
            frequency: The epochs between updates. -1 is every step.

        Returns:
            The result for ``next_update``.
        """
        return self.window.next_update(self.context.clock, frequency, self.last_update)

    def at(self, epochs: Sequence[float]) -> int | None:
        """Schedule one update at each of some epochs.

        Args:
            epochs: The epochs. An infinite one never comes.

        Returns:
            The result for ``next_update``.
        """
        last = self.last_update
        ahead = [e for e in epochs if e < float("inf") and (last is None or not reached(last, e))]
        return self.context.clock.first_step(min(ahead)) if ahead else None


def check_fit(
    saved: Mapping[str, Tensor], params: Mapping[str, Tensor], owner: str, exact: bool = False
) -> None:
    """Refuse ``saved`` unless it has the shapes of ``params`` and, if ``exact``, nothing else."""
    for name in {**params, **saved} if exact else params:
        there, here = (list(t[name].shape) if name in t else "absent" for t in (saved, params))
        if there != here:
            found = f"{owner} finds {name} {there} there, and {here} here"
            raise UserError(f"the state is of another model: {found}")

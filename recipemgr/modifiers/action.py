"""What a modifier does in one run, and the state that it keeps there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr.model.names import Targets
from recipemgr.modifiers.forecast import Effect
from recipemgr.modifiers.hyperparameters import Settings
from recipemgr.pruning.masks import Masks
from recipemgr.schedule.clock import UNSET, Clock, reached

if TYPE_CHECKING:
    from recipemgr.modifiers.base import Modifier

M = TypeVar("M", bound="Modifier")

Purpose = Literal["training", "one_shot", "structure"]


@dataclass
class Context:
    """What the actions of one run share."""

    model: nn.Module  # without DDP or compile wrappers
    targets: Targets  # indexed before any layer was removed
    clock: Clock
    # "structure" (apply_structure, or a check of the recipe) needs no data and no teacher.
    purpose: Purpose
    options: Mapping[str, Any]  # the keywords given to modify, initialize or apply
    optimizer: Optimizer | None = None  # only under modify
    masks: Masks = field(default_factory=Masks)
    # Called once, when the present step's optimizer call is done.
    deferred: list[Callable[[], None]] = field(default_factory=list)

    @cached_property
    def settings(self) -> Settings:
        return Settings(self.optimizer)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Never keep these: loading an optimizer's state replaces them."""
        return [] if self.optimizer is None else self.optimizer.param_groups


class Action(Generic[M]):
    """The run state of one modifier. Override only the moments that matter to it.

    The constructor may refuse the model but must not change it. A step goes: ``update``
    if due, ``before_optimizer``, the optimizer, masks, ``after_step``. The last two
    methods cost nothing unless they are overridden.
    """

    # Updates that are already due are made at attach, not at the first step.
    acts_at_attach: ClassVar[bool] = False
    # It shapes the model's state dict, so apply_structure installs and updates it too.
    structural: ClassVar[bool] = False
    # Making up its past updates gives the state of an unbroken run, with no model involved.
    replays: ClassVar[bool] = False

    def __init__(self, spec: M, context: Context) -> None:
        self.spec = spec
        self.context = context
        self.window = spec.window
        self.last_update: float | None = None  # an epoch, so it outlives steps_per_epoch

    def install(self) -> None:
        """Change the model as the run needs. Called once every modifier has attached."""

    def next_update(self) -> int | None:
        """The step of the next update, or None. One in the past is made up at once."""
        return None

    def update(self, epoch: float) -> None:
        """Act for the step that ``next_update`` named, which runs at ``epoch``."""

    def see_gradients(self) -> None:
        """Called on each real step before its updates, or after them if it has a closure."""

    def before_optimizer(self) -> None:
        """Called on each real step once its gradients exist, so after any closure."""

    def after_step(self) -> None:
        """Called on each step, emulated ones too, before the clock moves."""

    def loss_update(self, loss: Tensor, epoch: float, **inputs: Any) -> Tensor:
        return loss

    def one_shot(self) -> None:
        """Reach the final effect without training."""

    def effect(self) -> Effect:
        """What the run will do to the model, for ``check``. By default, it names ``params``."""
        entries = getattr(self.spec, "params", ())
        return Effect(list(self.context.targets.select(entries, strict=False)))

    def complete(self) -> None:
        """Make a last update that is due at the step where training has stopped."""

    def finalize(self) -> None:
        """Complete the run: remove hooks, keep results, warn of a missed target."""

    def withdraw(self) -> None:
        """Make way for another attach: remove hooks, put back flags and layers."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data, by copy.

        Keys and shapes must be the same at every step, because
        ``torch.distributed.checkpoint`` loads into the state of a fresh run.
        """
        return {}

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raise a ``UserError`` if a saved state does not fit the model. Nothing is loaded yet."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up a saved state. The clock and ``last_update`` are already restored."""

    def every(self, frequency: float = UNSET) -> int | None:
        """For ``next_update``: the start, the end, and every ``frequency`` epochs between."""
        return self.window.next_update(self.context.clock, frequency, self.last_update)

    def at(self, epochs: Sequence[float]) -> int | None:
        """For ``next_update``: once at each of ``epochs``. An infinite one never comes."""
        last = self.last_update
        ahead = [e for e in epochs if e < float("inf") and (last is None or not reached(last, e))]
        return self.context.clock.first_step(min(ahead)) if ahead else None

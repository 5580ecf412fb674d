"""The facade: a recipe, and the one run that it is attached to."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr.errors import RecipeError, UserError, nearest, warn
from recipemgr.model.names import Targets, unwrap, without_prefixes
from recipemgr.model.ranks import reshard
from recipemgr.model.torch_compat import uncompiled
from recipemgr.modifiers.action import Context, Purpose
from recipemgr.modifiers.base import Kind, Modifier
from recipemgr.pruning.masks import zero_pruned
from recipemgr.recipe import Recipe, compose, dump, load, rescale
from recipemgr.run import state
from recipemgr.run.attachment import Run
from recipemgr.run.optimizer_hooks import ScalerWrapper, Stepper, innermost, stepper_of
from recipemgr.run.reconcile import reconciled
from recipemgr.schedule.clock import UNSET, Clock
from recipemgr.utils.files import StrPath, replacing

T = TypeVar("T")

_OPTIONS = (
    "calibration_dataloader",
    "calibration_function",
    "distillation_teacher",
    "example_input",
    "grad_sampler",
    "loggers",
)


def _of_kind(kind: Kind) -> Any:
    def modifiers(manager: ScheduledModifierManager) -> list[Modifier]:
        return list(manager._recipe.of_kind(kind))

    return property(modifiers, doc=f"The {kind.replace('_', ' ')} modifiers, as a list.")


class ScheduledModifierManager:
    """Makes a model and its optimizer follow a recipe.

    Build one with ``from_yaml``, or from a list of modifiers, or a dict of such lists by
    stage. The keywords of ``modify``, ``initialize`` and ``apply`` carry what some modifiers
    need: ``calibration_dataloader``, ``calibration_function``, ``distillation_teacher``,
    ``example_input`` and ``grad_sampler``. ``loggers`` never affects training.
    """

    def __init__(
        self,
        modifiers: Sequence[Modifier] | Mapping[str, Sequence[Modifier]] | Recipe,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._recipe = (
            modifiers if isinstance(modifiers, Recipe) else Recipe.of(modifiers, metadata)
        )
        self._run: Run | None = None
        # What initialize or apply_structure was given, which modify inherits.
        self._start_epoch = 0.0
        self._options: dict[str, Any] = {}
        self._to_resume: Mapping[str, Any] | None = None  # loaded before modify
        self._final_state: dict[str, Any] | None = None

    @classmethod
    def from_yaml(
        cls,
        file_path: StrPath,
        add_modifiers: Sequence[Modifier] | None = None,
        recipe_variables: Mapping[str, Any] | str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load a recipe from its path, its text, or the name of a bundled one."""
        return cls(load(file_path, recipe_variables, metadata, add_modifiers))

    @classmethod
    def compose_staged(
        cls,
        base_recipe: ScheduledModifierManager | StrPath,
        additional_recipe: ScheduledModifierManager | StrPath,
        keep_original_epochs: bool = False,
        save_path: StrPath | None = None,
    ) -> Self:
        """A staged recipe that runs one after the other."""
        base, addition = (
            given._recipe if isinstance(given, ScheduledModifierManager) else load(given)
            for given in (base_recipe, additional_recipe)
        )
        manager = cls(compose(base, addition, keep_original_epochs))
        if save_path is not None:
            manager.save(save_path)
        return manager

    def rescaled(self, epochs: float) -> Self:
        """A new manager whose recipe takes ``epochs`` epochs, with the same targets."""
        return type(self)(rescale(self._recipe, epochs))

    # The recipe

    @property
    def recipe(self) -> Recipe:
        """The validated recipe: its modifiers by stage, and its metadata."""
        return self._recipe

    @property
    def run(self) -> Run | None:
        """The latest attachment to a model, which may have ended. None before the first."""
        return self._run

    @property
    def modifiers(self) -> list[Modifier] | dict[str, list[Modifier]]:
        """A list, or a dict of lists by stage."""
        if not self._recipe.staged:
            return list(self._recipe.stages[None])
        return {str(name): list(stage) for name, stage in self._recipe.stages.items()}

    epoch_modifiers = _of_kind("epoch")
    learning_rate_modifiers = _of_kind("learning_rate")
    pruning_modifiers = _of_kind("pruning")
    quantization_modifiers = _of_kind("quantization")
    distillation_modifiers = _of_kind("distillation")
    structured_modifiers = _of_kind("structured")

    def iter_modifiers(self) -> Iterator[Modifier]:
        """All modifiers, in the order in which they act within a step."""
        return iter(self._recipe.ordered)

    def num_stages(self) -> int:
        return len(self._recipe.stages)

    @property
    def metadata(self) -> Any:
        return self._recipe.metadata

    @property
    def min_epochs(self) -> int:
        return self._recipe.min_epochs

    @property
    def max_epochs(self) -> int:
        return self._recipe.max_epochs

    def phase(self, epoch: float) -> str | None:
        """``dense``, ``pruned``, ``pruned_quantized`` and so on. None while that is changing."""
        return self._recipe.phase(epoch)

    def qat_active(self, epoch: float) -> bool:
        """Whether quantization is on for some part of the epoch that starts at ``epoch``."""
        return any(m.start_epoch < epoch + 1 for m in self._recipe.of_kind("quantization"))

    def save(self, file_path: StrPath, include_metadata: bool = True) -> None:
        """Write the recipe as it prints."""
        with replacing(file_path) as partial:
            partial.write_text(dump(self._recipe, include_metadata), encoding="utf-8")

    def __str__(self) -> str:
        return dump(self._recipe)

    def _repr_html_(self) -> str:
        from recipemgr.preview.notebook import recipe_html

        return recipe_html(self._recipe)

    # Attaching

    def modify(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        steps_per_epoch: float | None = None,
        wrap_optim: Any = None,
        epoch: float | None = None,
        allow_parallel_module: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Return ``optimizer``, each of whose steps now follows the recipe.

        It gains ``emulated_step``, ``loss_update`` and the ``wrapped_*`` attributes. With
        ``wrap_optim=scaler``, a stand-in for the scaler is returned instead.
        """
        inner = innermost(optimizer)
        wrapped = optimizer if wrap_optim is None else wrap_optim
        if isinstance(wrapped, ScalerWrapper):
            wrapped = wrapped.wrapped
        if not hasattr(wrapped, "step"):
            raise UserError(
                f"wrap_optim needs a step method, and {type(wrapped).__name__} has none"
            )
        clock = Clock(self._steps_per_epoch(steps_per_epoch))
        start = self._start_epoch if epoch is None else _checked_epoch(epoch)
        clock.step = clock.whole_steps(max(self.max_epochs, 0) if math.isinf(start) else start)

        run = self._attach(module, clock, "training", {**self._options, **kwargs}, inner)
        stepper = Stepper(run, inner)
        face = wrapped if isinstance(wrapped, Optimizer) else ScalerWrapper(wrapped, stepper)
        about = {"wrapped_optimizer": optimizer, "wrapped_module": module, "wrapped_manager": self}
        for shown in {id(shown): shown for shown in (inner, optimizer, face)}.values():
            stepper.show_on(shown, wrapped=wrapped, **about)
        return face

    def initialize(
        self, module: nn.Module, epoch: float = 0, loggers: Any = None, **kwargs: Any
    ) -> None:
        """Check the recipe against the model and build its structure, ahead of ``modify``."""
        start = _checked_epoch(epoch)
        self._attach(module, Clock.standing_at(start), "training", kwargs)
        self._start_epoch, self._options = start, kwargs

    def apply(
        self,
        module: nn.Module,
        epoch: float = math.inf,
        loggers: Any = None,
        finalize: bool = True,
        **kwargs: Any,
    ) -> None:
        """One-shot: prune, remove layers and quantize as far as ``epoch``, without training."""
        self._attach(module, Clock.standing_at(_checked_epoch(epoch)), "one_shot", kwargs)
        if finalize:
            self.finalize(module)

    def apply_structure(
        self,
        module: nn.Module,
        epoch: float = 0.0,
        loggers: Any = None,
        finalize: bool = False,
        **kwargs: Any,
    ) -> None:
        """Prune nothing, but shape the model so that a state dict saved at ``epoch`` loads."""
        start = _checked_epoch(epoch)
        self._attach(module, Clock.standing_at(start), "structure", kwargs)
        self._start_epoch, self._options = start, kwargs
        if finalize:
            self.finalize(module)

    def finalize(self, module: nn.Module | None = None, reset_loggers: bool = True) -> None:
        """End the run and remove every hook. Zeros and quantization stay."""
        run = self._attached("finalize", ended_too=True)
        if module is not None and unwrap(module) is not run.context.model:
            raise UserError("finalize got another model than the one the recipe is attached to")
        if not run.ended:
            reshard(run.context.model)
            run.complete()
            self._final_state = state.capture(self._recipe, run)
            self._start_epoch, self._options = 0.0, {}
            run.finalize()

    def _steps_per_epoch(self, given: object) -> float:
        steps = self._recipe.steps_per_epoch if given is None else given
        if steps is None:
            raise UserError("steps_per_epoch is needed, as an argument or a variable of the recipe")
        if (
            isinstance(steps, bool)
            or not isinstance(steps, numbers.Real)
            or not 0 < float(steps) < math.inf
        ):
            raise UserError(f"steps_per_epoch must be a positive number, not {steps!r:.80}")
        return int(steps) if isinstance(steps, numbers.Integral) else float(steps)

    def _attach(
        self,
        module: nn.Module,
        clock: Clock,
        purpose: Purpose,
        options: Mapping[str, Any],
        optimizer: Optimizer | None = None,
    ) -> Run:
        """Replace this manager's run, and any that ``optimizer`` follows, by a new one."""
        if not isinstance(module, nn.Module):
            raise UserError(f"expected a torch.nn.Module, not a {type(module).__name__}")
        self._warn_of_unknown(options)
        reshard(module)
        resumed = self._to_resume if optimizer is not None else None

        def checked() -> Run:
            model = unwrap(module)
            context = Context(model, Targets(model), clock, purpose, options, optimizer)
            run = Run(self._recipe.ordered, context)
            state.matched(resumed or {}, self._recipe, run)
            return run

        rival = optimizer and stepper_of(optimizer)
        earlier = [run for run in (self._run, rival and rival.run) if run and not run.ended]
        # A fault must leave the earlier runs going, unless they hide layers from the check.
        if earlier and not any(old.may_remove_layers for old in earlier):
            checked()
        for old in earlier:
            old.withdraw()
        run = checked()
        run.start()
        self._run, self._final_state = run, None
        if resumed is not None:
            state.restore(resumed, self._recipe, run)
            self._to_resume = None
        return run

    def _warn_of_unknown(self, options: Mapping[str, Any]) -> None:
        if all(type(m).__module__.startswith("recipemgr.") for m in self._recipe.ordered):
            for name in sorted(options.keys() - _OPTIONS):
                fault = RecipeError(f"no modifier uses {name}=", suggestion=nearest(name, _OPTIONS))
                warn(str(fault))

    def _attached(self, method: str, ended_too: bool = False) -> Run:
        if self._run is None or (self._run.ended and not ended_too):
            raise UserError(f"{method} needs an attached recipe: call modify first")
        return self._run

    # Training

    def reconcile(self, loader: Iterable[T]) -> Iterator[T]:
        """One epoch's batches, with the clock kept level however many steps they lead to.

        In mid-epoch, after a resume or a ``break``, the batches already seen are skipped.
        """
        run = self._attached("reconcile")
        if run.context.optimizer is None:
            raise UserError("reconcile needs an optimizer: call modify first")
        return reconciled(run, loader)

    @uncompiled
    def loss_update(
        self,
        loss: Tensor,
        module: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        epoch: float | None = None,
        steps_per_epoch: float | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The loss with any distillation added. ``epoch`` defaults to the clock's."""
        if self._run is None and not self.distillation_modifiers:
            return loss
        run = self._attached("loss_update", ended_too=True)
        if run.ended:
            return loss
        return run.loss_update(loss, run.clock.epoch if epoch is None else epoch, **kwargs)

    def apply_masks(self, other_model: nn.Module) -> None:
        """Give a copy of the model, such as its moving average, the zeros of the masks."""
        masks = list(self._attached("apply_masks", ended_too=True).context.masks.items())
        params = {without_prefixes(n): p for n, p in Targets(other_model).parameters.items()}
        for name, keep in masks:
            param = params.get(without_prefixes(name))
            if param is None or param.shape != keep.shape:
                raise UserError(f"the other model has no {name} of shape {list(keep.shape)}")
        for name, keep in masks:
            zero_pruned(params[without_prefixes(name)], keep)

    def state_dict(self) -> dict[str, Any]:
        """The clock, the masks and all else that the recipe alone does not determine."""
        kept = self._to_resume or self._final_state
        return dict(kept) if kept else state.capture(self._recipe, self._run)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Resume, now or at the coming ``modify``, from the same epoch at any step size."""
        state.check(state_dict, self._recipe, strict)
        run = self._run
        live = run is not None and not run.ended
        if run is not None and live:
            state.restore(state_dict, self._recipe, run)
        if run is None or not live or run.context.optimizer is None:
            self._to_resume = state_dict

    @property
    def epoch(self) -> float:
        """Where the clock stands: infinite after a whole one-shot ``apply``."""
        if self._to_resume is not None:
            return state.clock_of(self._to_resume).epoch_or_infinity
        return 0.0 if self._run is None else self._run.clock.epoch_or_infinity


def _checked_epoch(epoch: object) -> float:
    if not isinstance(epoch, numbers.Real) or not (float(epoch) >= 0 or epoch == UNSET):
        raise UserError(f"epoch must be a number of 0 or more, not {epoch!r:.80}")
    return max(float(epoch), 0.0)

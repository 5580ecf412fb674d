"""The manager: a recipe, and the one run that it is attached to."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr.errors import RecipeError, UserError, nearest, warn
from recipemgr.model.history import remember_recipes
from recipemgr.model.names import Targets, unwrap
from recipemgr.model.ranks import reshard
from recipemgr.model.torch_compat import uncompiled
from recipemgr.modifiers.action import Context, Purpose
from recipemgr.modifiers.base import Kind, Modifier
from recipemgr.modifiers.recovery import RecoveryModifier
from recipemgr.recipe import Recipe, compose, dump, load, rescale
from recipemgr.recipe.run import audit, one_shot, progress, state
from recipemgr.recipe.run.attachment import Run
from recipemgr.recipe.run.copies import compress_copy
from recipemgr.recipe.run.optimizer_hooks import ScalerWrapper, Stepper, innermost, stepper_of
from recipemgr.recipe.run.reconcile import reconciled
from recipemgr.recipe.run.recovery import Recovery
from recipemgr.recipe.run.succession import succeed
from recipemgr.structure.saving import guard_methods
from recipemgr.structure.shapes import shrunk_layout
from recipemgr.utils.clock import UNSET, Clock
from recipemgr.utils.files import StrPath, replacing
from recipemgr.utils.loggers import flush_all
from recipemgr.utils.text import few

T = TypeVar("T")

_OPTIONS = (
    "calibration_dataloader",
    "calibration_function",
    "device",
    "distillation_teacher",
    "example_input",
    "grad_sampler",
    "loggers",
    "quiet",
)
_LOADED_LATE = "a state was loaded after finalize: call modify again to resume from it"


def _of_kind(kind: Kind) -> Any:
    def modifiers(manager: ScheduledModifierManager) -> list[Modifier]:
        return list(manager._recipe.of_kind(kind))

    return property(modifiers, doc=f"The {kind.replace('_', ' ')} modifiers, as a list.")


class ScheduledModifierManager:
    """Makes a model and its optimizer follow a recipe.

    Most programs build one with ``from_yaml``, call ``modify`` before training and ``finalize``
    after it. Some modifiers need inputs, given as keywords of ``modify``, ``initialize`` or
    ``apply``:

    - ``calibration_dataloader``: the batches that set the activation ranges of quantization,
      and that the methods without training fit each layer to.
    - ``calibration_function``: called as ``function(batch, module=model)`` to run such a batch.
    - ``device``: where those methods compute, layer by layer, if not where the model is.
    - ``distillation_teacher``: the teacher model, ``"self"`` or ``"disable"``.
    - ``example_input``: traces the model, to find which channels are pruned together.
    - ``grad_sampler``: the data and loss of the pruners that sample gradients.
    - ``loggers``: where to report progress, as for ``initialize_loggers``.
    - ``quiet``: whether to show no progress bars and print nothing. Warnings are still given.

    Unless the recipe has a modifier class of your own, ``apply`` refuses any other keyword. The
    other methods refuse a misspelling of one of these, and warn of the rest.

    Args:
        modifiers: A list of modifiers, or a dict of such lists by stage.
        metadata: Plain data that is saved with the recipe.

    Raises:
        RecipeError: There are no modifiers, or an item is not one.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(8, 2)
        >>> recipe = "- !SetLearningRateModifier {learning_rate: 0.5}"
        >>> manager = ScheduledModifierManager.from_yaml(recipe)
        >>> optimizer = manager.modify(model, torch.optim.SGD(model.parameters()), 10)
        >>> optimizer.step()
        >>> optimizer.param_groups[0]["lr"], manager.epoch
        (0.5, 0.1)
        >>> manager.finalize(model)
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
        self._loggers: list[Any] = []
        # What initialize or apply_structure was given, which modify inherits.
        self.start_epoch = 0.0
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
        """Load a recipe.

        Args:
            file_path: The path of a YAML or Markdown file, a recipe's text, or the name of a
                bundled recipe.
            add_modifiers: Modifiers to add to those of the recipe.
            recipe_variables: New values for the recipe's variables, as a mapping or as text.
            metadata: Plain data that is saved with the recipe.

        Returns:
            A manager that is not attached yet.

        Raises:
            RecipeError: The recipe cannot be read or is faulty. It holds every fault found.
        """
        return cls(load(file_path, recipe_variables, metadata, add_modifiers))

    @classmethod
    def compose_staged(
        cls,
        base_recipe: ScheduledModifierManager | StrPath,
        additional_recipe: ScheduledModifierManager | StrPath,
        keep_original_epochs: bool = False,
        save_path: StrPath | None = None,
    ) -> Self:
        """Join two recipes into one, whose stages run one after the other.

        Args:
            base_recipe: The first, as a manager or in any form that ``from_yaml`` takes.
            additional_recipe: The one that follows it.
            keep_original_epochs: Whether the second keeps its epochs, instead of being moved to
                the end of the first.
            save_path: Where to write the result, if anywhere.

        Returns:
            A new manager.

        Raises:
            RecipeError: A recipe is faulty, or the two cannot be joined.
        """
        base, addition = (
            given._recipe if isinstance(given, ScheduledModifierManager) else load(given)
            for given in (base_recipe, additional_recipe)
        )
        manager = cls(compose(base, addition, keep_original_epochs))
        if save_path is not None:
            manager.save(save_path)
        return manager

    def rescaled(self, epochs: float) -> Self:
        """Stretch or shorten the schedule, and keep its targets.

        Args:
            epochs: How many epochs the recipe should take.

        Returns:
            A new manager.

        Raises:
            UserError: ``epochs`` is not a positive number, or the recipe has no length.
        """
        return type(self)(rescale(self._recipe, epochs))

    # The recipe

    @property
    def recipe(self) -> Recipe:
        """The validated recipe: its modifiers by stage, and its metadata.

        :meta private:
        """
        return self._recipe

    @property
    def run(self) -> Run | None:
        """The latest attachment to a model, which may have ended. None before the first.

        :meta private:
        """
        return self._run

    @property
    def modifiers(self) -> list[Modifier] | dict[str, list[Modifier]]:
        """The modifiers as they were written: a list, or a dict of lists by stage."""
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
        """Go through the modifiers of all stages.

        Returns:
            The modifiers, in the order in which they act within a step.
        """
        return iter(self._recipe.ordered)

    def num_stages(self) -> int:
        """Count the recipe's stages.

        Returns:
            Their number, which is 1 for a recipe without stages.
        """
        return len(self._recipe.stages)

    @property
    def metadata(self) -> Any:
        """The recipe's metadata. That of a stage is under the stage's name."""
        return self._recipe.metadata

    @property
    def min_epochs(self) -> int:
        """The earliest start epoch, rounded down, or -1 if the recipe names none."""
        return self._recipe.min_epochs

    @property
    def max_epochs(self) -> int:
        """How many epochs to train: the last start or end, rounded up, or -1 if there is none."""
        return self._recipe.max_epochs

    def phase(self, epoch: float) -> str | None:
        """Say what state the recipe has brought the model into.

        Args:
            epoch: The epoch to ask about.

        Returns:
            ``dense``, ``pruned``, ``dense_quantized``, ``pruned_quantized`` or
            ``quantized_pruned``. None while pruning is under way or quantization is starting.
        """
        return self._recipe.phase(epoch)

    def qat_active(self, epoch: float) -> bool:
        """Say whether an epoch has quantization-aware training.

        Args:
            epoch: The start of the epoch.

        Returns:
            Whether quantization is on for some part of it.
        """
        return any(m.start_epoch < epoch + 1 for m in self._recipe.of_kind("quantization"))

    def save(self, file_path: StrPath, include_metadata: bool = True) -> None:
        """Write the recipe as YAML, with its variables filled in.

        Args:
            file_path: The file to write or replace.
            include_metadata: Whether to write the metadata too.
        """
        with replacing(file_path) as partial:
            partial.write_text(dump(self._recipe, include_metadata), encoding="utf-8")

    def __str__(self) -> str:
        return dump(self._recipe)

    def _repr_html_(self) -> str:
        from recipemgr.recipe.preview.notebook import recipe_html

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
        """Attach the recipe, so that each step of ``optimizer`` follows it.

        It replaces any earlier attachment of this manager, or to this optimizer. A model with
        several optimizers is the exception: call it with each before training. The first moves
        the clock, and all get the recipe's learning rate. The likely mistakes that
        ``recipemgr check`` finds get a warning here too.

        Args:
            module: The model, with or without a DDP or ``torch.compile`` wrapper.
            optimizer: Its optimizer.
            steps_per_epoch: The optimizer steps in an epoch, which may be a fraction. By default,
                the recipe's variable of that name.
            wrap_optim: A ``GradScaler``, so that the steps that it skips are counted too.
            epoch: The epoch to start at. By default, the one given to ``initialize``, or 0.
            allow_parallel_module: Accepted, with no effect.
            **kwargs: The modifiers' inputs, such as ``grad_sampler``. The class lists them.

        Returns:
            ``optimizer`` itself or, with ``wrap_optim``, a stand-in for the scaler. It gains
            ``emulated_step()``, which moves the schedule one step without training;
            ``loss_update(loss, ...)``; the clock, as ``wrapped_steps``, ``wrapped_epoch`` and
            ``wrapped_steps_per_epoch``; and what it was given, as ``wrapped``,
            ``wrapped_optimizer``, ``wrapped_module`` and ``wrapped_manager``.

        Raises:
            RecipeError: The recipe does not fit the model or the optimizer.
            UserError: An argument is invalid, or an input that a modifier needs is missing.
        """
        inner = innermost(optimizer)
        wrapped = optimizer if wrap_optim is None else wrap_optim
        if isinstance(wrapped, ScalerWrapper):
            wrapped = wrapped.wrapped
        if not hasattr(wrapped, "step"):
            raise UserError(
                f"wrap_optim needs a step method, and {type(wrapped).__name__} has none"
            )
        steps = self._recipe.steps_per_epoch if steps_per_epoch is None else steps_per_epoch
        clock = Clock(checked_steps_per_epoch(steps))
        start = self.start_epoch if epoch is None else _checked_epoch(epoch)
        clock.step = clock.whole_steps(max(self.max_epochs, 0) if math.isinf(start) else start)

        stepper = self._stepper
        if stepper and stepper.run.context.model is unwrap(module) and stepper.admits(inner):
            if late := sorted(kwargs.keys() - stepper.run.context.options.keys()):
                raise UserError(f"give {late[0]}= to the first modify, whose optimizer leads")
            stepper.lead(inner)
        else:
            run = self._attach(module, clock, "training", {**self._options, **kwargs}, inner)
            self.initialize_loggers(kwargs.get("loggers"))
            run.on_step = self._report_if_due
            stepper = Stepper(run, inner)
        result = wrapped if isinstance(wrapped, Optimizer) else ScalerWrapper(wrapped, stepper)
        about = {"wrapped_optimizer": optimizer, "wrapped_module": module, "wrapped_manager": self}
        for holder in {id(holder): holder for holder in (inner, optimizer, result)}.values():
            stepper.expose_on(holder, wrapped=wrapped, **about)
        return result

    def initialize(
        self, module: nn.Module, epoch: float = 0, loggers: Any = None, **kwargs: Any
    ) -> None:
        """Check the recipe against the model and build its structure, ahead of ``modify``.

        Args:
            module: The model.
            epoch: The epoch at which ``modify`` will start.
            loggers: Loggers for ``initialize_loggers``.
            **kwargs: The modifiers' inputs, which ``modify`` inherits.

        Raises:
            RecipeError: The recipe does not fit the model.
            UserError: An argument is invalid, or an input that a modifier needs is missing.
        """
        start = _checked_epoch(epoch)
        self._attach(module, Clock.standing_at(start), "training", kwargs)
        self.start_epoch, self._options = start, kwargs
        self.initialize_loggers(loggers)

    @property
    def initialized(self) -> bool:
        """Whether the recipe is attached to a model, and has not been finalized."""
        return self._run is not None and not self._run.ended

    def initialize_loggers(self, loggers: Any) -> None:
        """Report the epoch, learning rates and sparsities ten times an epoch, and at the end.

        Args:
            loggers: A logger of ``recipemgr.sparseml``, any object with a method
                ``log_scalar(tag, value, step)``, or a list of them. They replace any earlier
                loggers, which None keeps.
        """
        if loggers is not None:
            self._loggers = progress.usable_loggers(loggers)

    def _report_if_due(self, context: Context) -> None:
        if self._loggers and progress.is_due(context):
            progress.report(context, self._loggers)

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        """SparseML's way to step by hand, which is refused.

        :meta private:
        """
        raise UserError(
            "optimizer.step() does the work of update, optimizer_pre_step and optimizer_post_step: "
            "remove them, and call manager.modify(model, optimizer, steps_per_epoch) beforehand"
        )

    optimizer_pre_step = optimizer_post_step = update

    def apply(
        self,
        module: nn.Module,
        epoch: float = math.inf,
        loggers: Any = None,
        finalize: bool = True,
        **kwargs: Any,
    ) -> None:
        """Prune, remove layers and quantize in one shot.

        Nothing is trained, unless the recipe has a ``RecoveryModifier``. Given calibration data,
        it says how far the outputs have moved. After any exception, the model is as it was.

        Args:
            module: The model, which is changed in place.
            epoch: How far into the recipe to go. By default, to its end.
            loggers: Loggers for ``initialize_loggers``.
            finalize: Whether to call ``finalize`` afterwards.
            **kwargs: The modifiers' inputs, such as ``calibration_dataloader``.

        Raises:
            RecipeError: The recipe does not fit the model.
            UserError: An argument is invalid, or an input that a modifier needs is missing.
        """
        end, options = _checked_epoch(epoch), one_shot.share_calibration_data(kwargs)
        run = self._new_run(module, Clock.standing_at(end), "one_shot", options)
        model, due = run.context.model, (m for m in self._recipe.ordered if m.window.start <= end)
        spec = next((m for m in due if isinstance(m, RecoveryModifier)), None)
        recovery = spec and Recovery(spec, model, options)
        self.initialize_loggers(loggers)
        with one_shot.safeguarded(run):
            if recovery:
                recovery.apply(self._recipe, end, ScheduledModifierManager)
            else:
                one_shot.apply_once(run)
            self._run, self._final_state = run, None
            remember_recipes(model, [dump(self._recipe)])
            _guard_methods(run)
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
        """Add quantizers and remove layers so that a saved state dict loads. Nothing is pruned.

        Args:
            module: The model, which is changed in place.
            epoch: The epoch at which the state dict was saved. ``modify`` will start there.
            loggers: Loggers for ``initialize_loggers``.
            finalize: Whether to call ``finalize`` afterwards.
            **kwargs: The modifiers' inputs, which ``modify`` inherits.

        Raises:
            RecipeError: The recipe does not fit the model.
        """
        start = _checked_epoch(epoch)
        self._attach(module, Clock.standing_at(start), "structure", kwargs)
        self.initialize_loggers(loggers)
        self.start_epoch, self._options = start, kwargs
        if finalize:
            self.finalize(module)

    def finalize(self, module: nn.Module | None = None, reset_loggers: bool = True) -> None:
        """End the run and remove every hook. Zeros and quantization stay.

        A ramp that ends at the step reached is completed, unless other weights were loaded after
        the last step: those stay as they are. The model is then measured: a missed target gets a
        warning, and so does a layer with every weight pruned.

        Args:
            module: The attached model. It may be left out.
            reset_loggers: Whether to forget the loggers, after their last report.

        Raises:
            UserError: The recipe was never attached, or is attached to another model.
        """
        run = self._attached("finalize", ended_too=True)
        if module is not None and unwrap(module) is not run.context.model:
            raise UserError("finalize got another model than the one the recipe is attached to")
        if run.withdrawn:
            warn(
                f"the recipe stopped acting at epoch {run.clock.epoch:g}, when its optimizer was "
                "given to another manager"
            )
        elif run.ended and self._to_resume is not None:
            warn(f"the recipe has not acted since {_LOADED_LATE}")
        elif not run.ended:
            reshard(run.context.model)
            missed: list[RecipeError | str] = []
            if loaded := audit.replaced_values(run):
                missed.append(
                    f"{few(loaded, 5)} got other values after the last step, as when earlier "
                    "weights are loaded. They are left as they are, without the last masks"
                )
            else:
                run.complete()
            if stepper := self._stepper:
                stepper.warn_if_replaced()
            missed += audit.missed_targets(run)
            self._final_state = state.capture(self._recipe, run)
            self.start_epoch, self._options = 0.0, {}
            progress.report(run.context, self._loggers)
            flush_all(self._loggers)
            self._loggers = [] if reset_loggers else self._loggers
            run.finalize()
            for finding in missed:
                warn(finding)

    @property
    def _stepper(self) -> Stepper | None:
        """What drives the latest run, if it had an optimizer that no other run has taken."""
        optimizer = self._run and self._run.context.optimizer
        stepper = stepper_of(optimizer) if optimizer else None
        return stepper if stepper and stepper.run is self._run else None

    def _attach(
        self,
        module: nn.Module,
        clock: Clock,
        purpose: Purpose,
        options: Mapping[str, Any],
        optimizer: Optimizer | None = None,
    ) -> Run:
        """Start a new run, from the state that was loaded if there is one."""
        run = self._new_run(module, clock, purpose, options, optimizer)
        run.start()
        self._run, self._final_state = run, None
        _guard_methods(run)
        if optimizer is not None:
            remember_recipes(run.context.model, [dump(self._recipe)])
            if self._to_resume is not None:
                state.restore(self._to_resume, self._recipe, run)
                self._to_resume = None
        return run

    def _new_run(
        self,
        module: nn.Module,
        clock: Clock,
        purpose: Purpose,
        options: Mapping[str, Any],
        optimizer: Optimizer | None = None,
    ) -> Run:
        """Check the recipe, and end this manager's run and any that ``optimizer`` follows."""
        model = unwrap(module)
        self._check_keywords(options, strict=purpose == "one_shot")
        reshard(module)
        resumed = self._to_resume if optimizer is not None else None

        def checked() -> Run:
            context = Context(model, Targets(model), clock, purpose, options, optimizer)
            audit.refuse_lazy(self._recipe.ordered, context.targets)
            run = Run(self._recipe.ordered, context)
            audit.refuse_foreign_optimizer(run)
            state.matched(resumed or {}, self._recipe, run)
            return run

        run = succeed(checked, self._recipe, self._run, model, optimizer)
        acts = optimizer is not None or purpose == "one_shot"
        for finding in audit.likely_mistakes(self._recipe, run) if acts else ():
            warn(finding)
        return run

    def _check_keywords(self, options: Mapping[str, Any], strict: bool) -> None:
        """Refuse a misspelt keyword, and with ``strict`` any unknown one. Warn of the others."""
        if any(modifier.takes_any_keyword for modifier in self._recipe.ordered):
            return
        for name in sorted(options.keys() - _OPTIONS):
            guess = nearest(name, [*_OPTIONS, "epoch", "finalize"])
            finding = RecipeError(f"no modifier uses {name}=", suggestion=guess)
            if guess or strict:
                raise finding
            warn(finding)

    def _attached(self, method: str, ended_too: bool = False) -> Run:
        if self._run is None or (self._run.ended and not ended_too):
            raise UserError(f"{method} needs an attached recipe: call modify first")
        return self._run

    # Training

    def reconcile(self, loader: Iterable[T]) -> Iterator[T]:
        """Go through one epoch of ``loader``, and make it exactly one epoch of the recipe.

        Steps are emulated where the loop takes too few, and the clock waits where it takes too
        many. That covers gradient accumulation, a new batch size and steps skipped by AMP.

        Args:
            loader: The batches of an epoch. It need not have a length.

        Returns:
            The batches. After a resume or a ``break`` in mid-epoch, only those that are left.

        Raises:
            UserError: ``modify`` has not been called, or the loader is empty.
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
        """Add the recipe's distillation terms to a loss.

        Args:
            loss: The loss of the task.
            module: Accepted, with no effect.
            optimizer: Accepted, with no effect.
            epoch: The epoch that decides which modifiers are active. By default, the clock's.
            steps_per_epoch: Accepted, with no effect.
            **kwargs: What distillation needs, such as ``student_outputs`` and ``student_inputs``.

        Returns:
            The loss to call ``backward`` on. It is ``loss`` itself if nothing is added.

        Raises:
            UserError: The recipe distills, and is not attached or lacks one of those inputs.
        """
        if self._run is None and not self.distillation_modifiers:
            return loss
        return self._attached("loss_update", ended_too=True).loss_update(loss, epoch, **kwargs)

    def apply_masks(self, other_model: nn.Module) -> None:
        """Give a copy of the model, such as its moving average, the zeros and the quantizers.

        The copy also loses the layers that the model has lost. Call it before the copy is
        evaluated or saved. If the copy is older than ``modify``, also call it right after that.

        Args:
            other_model: The copy, or an ``AveragedModel``. It is changed in place.

        Raises:
            UserError: The recipe was never attached, or the copy is of another architecture.
        """
        compress_copy(self._attached("apply_masks", ended_too=True), other_model)

    def state_dict(self) -> dict[str, Any]:
        """Capture what is needed to resume the run exactly.

        Returns:
            The recipe, the clock, the masks and each modifier's state, as tensors and plain data.
        """
        kept = self._to_resume or self._final_state
        return dict(kept) if kept else state.capture(self._recipe, self._run)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Resume a run, now or at the next ``modify``.

        The run carries on from the same epoch, even if ``steps_per_epoch`` has changed.

        Args:
            state_dict: What ``state_dict`` returned.
            strict: Whether to refuse the state of another recipe. If not, the clock and the
                modifiers that are unchanged are restored.

        Raises:
            UserError: The state is of another model or recipe, or from a newer release.
        """
        state.check(state_dict, self._recipe, strict)
        run = self._run
        if run is not None and not run.ended:
            state.restore(state_dict, self._recipe, run)
        if run is None or run.ended or run.context.optimizer is None:
            self._to_resume = state_dict
            if stepper := self._stepper:
                stepper.refuse_steps(_LOADED_LATE)

    @property
    def epoch(self) -> float:
        """The epoch that the run has reached. It is infinite after a whole one-shot ``apply``."""
        if self._to_resume is not None:
            return state.clock_of(self._to_resume).epoch_or_infinity
        return 0.0 if self._run is None else self._run.clock.epoch_or_infinity


def checked_steps_per_epoch(steps: object) -> float:
    """``steps`` as a plain positive number, or else a ``UserError``."""
    if steps is None:
        raise UserError("steps_per_epoch is needed, as an argument or a variable of the recipe")
    if isinstance(steps, numbers.Real) and not isinstance(steps, bool):
        number = int(steps) if isinstance(steps, numbers.Integral) else float(steps)
        if 0 < number < math.inf:
            return number
    raise UserError(f"steps_per_epoch must be a positive number, not {steps!r:.80}")


def _guard_methods(run: Run) -> None:
    model, is_due = run.context.model, any(action.structural for action in run.actions)
    guard_methods(model, has_structure=is_due or shrunk_layout(model) is not None)


def _checked_epoch(epoch: object) -> float:
    if not isinstance(epoch, numbers.Real) or not (float(epoch) >= 0 or epoch == UNSET):
        raise UserError(f"epoch must be a number of 0 or more, not {epoch!r:.80}")
    return max(float(epoch), 0.0)

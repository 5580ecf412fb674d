"""What a recipe says: a frozen spec for each tag, and the registry of tags."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError, model_validator

from recipemgr.errors import RecipeError, nearest, raise_together
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.fields import Epoch
from recipemgr.modifiers.forecast import Planned
from recipemgr.utils.clock import UNSET, Window

Kind = Literal["epoch", "learning_rate", "pruning", "quantization", "distillation", "structured"]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a modifier was written. It takes no part in comparing modifiers."""

    file: str | None = dataclasses.field(default=None, compare=False)
    line: int | None = dataclasses.field(default=None, compare=False)
    # By dotted field path, such as "lr_kwargs.gamma".
    lines: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)

    def locate(self, error: RecipeError) -> Iterator[RecipeError]:
        """The faults of ``error``, each given its file and line."""
        for fault in error.faults:
            if fault.line is None:
                path = fault.field or ""
                while path and path not in self.lines:
                    path = path.rpartition(".")[0]
                fault.file, fault.line = self.file, self.lines.get(path, self.line)
            yield fault


class Spec(BaseModel):
    """A frozen mapping of fields that refuses unknown ones."""

    # Validators are built on first use, which keeps the import quick.
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True
    )


class Modifier(Spec):
    """One entry of a recipe. Its class name is its tag.

    A subclass declares its fields as a pydantic model does, each with a docstring under it, and
    returns an ``Action`` from ``attach``. It is frozen: whatever changes in a run belongs to the
    action. A validator or ``attach`` reports a fault with ``RecipeError(problem, field=...)``,
    and the file and line are filled in.

    Args:
        **fields: The fields, as a recipe would give them.

    Raises:
        RecipeError: If a field is missing, unknown or invalid.

    Example:
        >>> class ClipWeightsModifier(Modifier):
        ...     limit: float = 1.0
        >>> ClipWeightsModifier(start_epoch=2, limit=0.5).tag
        'ClipWeightsModifier'
    """

    kinds: ClassVar[tuple[Kind, ...]] = ()
    # Whether it acts once, at start_epoch, whatever end_epoch says.
    ignores_end: ClassVar[bool] = False
    # Whether composing with a later recipe leaves an end_epoch of -1 open.
    outlives_stage: ClassVar[bool] = False
    # Whether some parameters get no gradient for part of the run, which DDP must be told.
    freezes_parameters: ClassVar[bool] = False
    # Whether it zeroes whole channels, which ``shrink`` can then remove.
    prunes_channels: ClassVar[bool] = False
    # Whether it compares the model's outputs with a teacher's.
    distills_outputs: ClassVar[bool] = False
    # The fields that name a moment, and those that measure a length of time.
    epoch_fields: ClassVar[tuple[str, ...]] = ("start_epoch", "end_epoch")
    interval_fields: ClassVar[tuple[str, ...]] = ("update_frequency", "cycle_epochs")

    start_epoch: Epoch = UNSET
    """When it starts. -1 is from the beginning."""
    end_epoch: Epoch = UNSET
    """When it ends. -1 is never."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    def __init__(self, /, **fields: Any) -> None:
        fields.pop("log_types", None)  # every tag accepts it, to no effect
        given = {name: self._unwrap_list(name, value) for name, value in fields.items()}
        with reworded_faults(type(self)):
            super().__init__(**given)

    @classmethod
    def _unwrap_list(cls, name: str, value: Any) -> Any:
        """Unwrap a list of one item, if the field takes no list."""
        field = cls.model_fields.get(name)
        lone = isinstance(value, list) and len(value) == 1
        return value[0] if lone and field and not _takes_list(field.annotation) else value

    @model_validator(mode="after")
    def _ends_after_start(self) -> Self:
        if self.window.end < self.window.start:
            problem = f"{self.end_epoch:g} is before start_epoch, {self.start_epoch:g}"
            raise RecipeError(problem, field="end_epoch")
        return self

    @property
    def tag(self) -> str:
        """Its name in a recipe, after the ``!``."""
        return type(self).__name__

    @property
    def window(self) -> Window:
        """The epochs from its start to its end, which is infinite if left open."""
        return Window.of(self.start_epoch, UNSET if self.ignores_end else self.end_epoch)

    @property
    def origin(self) -> Origin:
        """The file and line at which it was written.

        :meta private:
        """
        return self._origin

    @property
    def hyperparameter(self) -> str | None:
        """The key that it sets in the optimizer's groups: ``lr``, ``weight_decay`` or None."""
        return "lr" if "learning_rate" in self.kinds else None

    @property
    def takes_any_keyword(self) -> bool:
        """Whether ``attach`` is the user's own, and so may read keywords that we do not know.

        :meta private:
        """
        return not type(self).attach.__module__.startswith("recipemgr.")

    @property
    def sets_every_step(self) -> bool:
        """Whether it sets its ``hyperparameter`` at every step of its window.

        :meta private:
        """
        return False

    def planned(self) -> Iterable[Planned]:
        """The values that it schedules, for ``plan`` and ``check`` to show.

        Returns:
            One entry for each curve to draw. There are none by default.
        """
        return ()

    def lints(self) -> Iterable[RecipeError]:
        """A warning for each field that is valid, but probably not what was meant.

        :meta private:
        """
        return ()

    def attach(self, context: Context) -> Action[Any]:
        """Check this modifier against the model, changing nothing, and return its run state.

        Args:
            context: The run's model, optimizer, clock and keywords.

        Returns:
            The action that carries the modifier out in this run.

        Raises:
            RecipeError: If the modifier does not fit the model.
        """
        return Action(self, context)

    def written(self) -> dict[str, Any]:
        """The fields as a recipe would hold them: plain data that builds an equal modifier.

        :meta private:
        """
        return self.model_dump(exclude_defaults=True)

    def replaced(self, **changes: Any) -> Self:
        """A validated copy with some fields changed.

        :meta private:
        """
        copy = type(self)(**{**self.written(), **changes})
        copy._origin = self._origin
        return copy

    def retimed(self, scale: float = 1.0, shift: float = 0.0) -> Self:
        """A copy whose epochs e are ``e * scale + shift``; those left open stay open.

        :meta private:
        """
        changes = {}
        for names, offset in ((self.epoch_fields, shift), (self.interval_fields, 0.0)):
            for name in names:
                value = getattr(self, name, None)
                if value is not None and value != UNSET:
                    changes[name] = moved(value, scale, offset)
        if shift and self.start_epoch == UNSET:
            changes["start_epoch"] = shift
        return self.replaced(**changes)


@contextmanager
def reworded_faults(spec: type[Spec]) -> Iterator[None]:
    """Raise a ``RecipeError`` in place of pydantic's error from validating ``spec``."""
    try:
        yield
    except ValidationError as error:
        raise_together(fault for entry in error.errors() for fault in _faults(spec, entry))


def moved(epoch: float, scale: float, shift: float = 0.0) -> float:
    """``epoch * scale + shift``, rounded so that no floating-point error is printed."""
    return round(epoch * scale + shift, 12)


def _parts(annotation: Any) -> Iterator[Any]:
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _takes_list(annotation: Any) -> bool:
    return any(part is tuple or part is list or part is Any for part in _parts(annotation))


def _specs_in(annotation: Any) -> list[type[Spec]]:
    return [p for p in _parts(annotation) if isinstance(p, type) and issubclass(p, Spec)]


def _faults(spec: type[Spec], entry: Mapping[str, Any]) -> Iterator[RecipeError]:
    """One of pydantic's validation errors, reworded for a recipe's author."""
    path = [part for part in entry["loc"] if isinstance(part, str) and not part.startswith("[")]
    field, given = ".".join(path) or None, entry["input"]
    title = spec.__name__.lstrip("_")
    cause = entry.get("ctx", {}).get("error")
    if isinstance(cause, RecipeError):
        for fault in cause.faults:
            fault.field = ".".join(filter(None, (field, fault.field))) or None
            yield fault
    elif entry["type"] == "extra_forbidden":
        owner = spec
        for part in path[:-1]:
            if part in owner.model_fields:
                owner = next(iter(_specs_in(owner.model_fields[part].annotation)), owner)
        guess = nearest(path[-1], owner.model_fields)
        yield RecipeError(f"{title} has no such field", field=field, suggestion=guess)
    elif entry["type"] == "missing":
        yield RecipeError(f"{title} needs this field", field=field)
    elif entry["type"] == "literal_error":
        expected = entry["ctx"]["expected"]
        guess = nearest(given, expected.split("'")[1::2])
        yield RecipeError(f"must be {expected}, not {given!r:.80}", field=field, suggestion=guess)
    elif cause is not None:
        yield RecipeError(str(cause), field=field)
    else:
        rule = entry["msg"].replace("Input should", "must").partition(", unable")[0]
        yield RecipeError(f"{rule}, not {given!r:.80}", field=field)


M = TypeVar("M", bound=type[Modifier])

REGISTRY: dict[str, type[Modifier]] = {}

# Tags that SparseML knew, with why they do not load here.
REFUSED = {
    "LayerThinningModifier": (
        "prune with StructuredPruningModifier and `param_groups: auto`, "
        "then call recipemgr.shrink to remove the channels"
    ),
    "PowerpropagationModifier": "it reparametrizes the weights, and recipemgr never does",
}


def register(modifier: M) -> M:
    """Class decorator: let recipes use the class's name as a tag.

    Args:
        modifier: A subclass of ``Modifier``.

    Returns:
        The same class.

    Raises:
        ValueError: If another module has registered the name.

    Example:
        >>> @register
        ... class ClipWeightsModifier(Modifier):
        ...     limit: float = 1.0
    """
    tag = modifier.__name__
    # A notebook cell that runs again defines its class again, in the same module.
    if tag in REGISTRY and REGISTRY[tag].__module__ != modifier.__module__:
        raise ValueError(f"the tag {tag} is taken by {REGISTRY[tag].__module__}")
    REGISTRY[tag] = modifier
    return modifier

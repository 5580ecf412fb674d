"""The errors and warnings that a user's input can cause."""

from __future__ import annotations

import copy
import difflib
import importlib
import inspect
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType


class UserError(ValueError):
    """A mistake in the input, and the base of every refusal.

    The command line prints it and exits with status 2.

    Args:
        problem: What is wrong.
        suggestion: The valid name that was most likely meant.
        setting: The keyword at fault. The command line shows it as a flag.

    Example:
        >>> print(UserError("no layer is called 'fc9'", suggestion="fc"))
        no layer is called 'fc9' (did you mean 'fc'?)
    """

    def __init__(
        self, problem: str, *, suggestion: str | None = None, setting: str | None = None
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.suggestion = suggestion
        self.setting = setting

    def __str__(self) -> str:
        guess = f" (did you mean {self.suggestion!r}?)" if self.suggestion else ""
        setting = f"{self.setting}: " if self.setting else ""
        return printable(f"{setting}{self.problem}{guess}")


class RecipeError(UserError):
    """A fault of a recipe: where it is, what is wrong, and the nearest valid name.

    When several faults are found at once, the attributes describe the first, and
    ``faults`` and the message hold them all.

    Args:
        problem: What is wrong.
        file: The recipe's file, if it came from one.
        line: The line in that file or text, counted from 1.
        field: The field or variable at fault.
        suggestion: The valid name that was most likely meant.

    Example:
        >>> print(RecipeError("unknown field", file="a.yaml", line=4, field="parms"))
        a.yaml:4: parms: unknown field
    """

    def __init__(
        self,
        problem: str,
        *,
        file: str | None = None,
        line: int | None = None,
        field: str | None = None,
        suggestion: str | None = None,
    ) -> None:
        super().__init__(problem, suggestion=suggestion)
        self.file = file
        self.line = line
        self.field = field
        self._others: Sequence[RecipeError] = ()

    @property
    def faults(self) -> list[RecipeError]:
        """Each fault as an error of its own."""
        first = copy.copy(self)
        first._others = ()
        return [first, *self._others]

    def __str__(self) -> str:
        if self.line is None:
            place = self.file
        else:
            place = f"{self.file}:{self.line}" if self.file else f"line {self.line}"
        text = ": ".join(part for part in (place, self.field, super().__str__()) if part)
        return "\n".join([printable(text), *map(str, self._others)])


def warn(finding: RecipeError | str) -> None:
    """Give a ``UserWarning`` that points at the caller's nearest line outside the library.

    It carries ``finding`` as an attribute, from which ``check`` takes a recipe's file and line.
    """
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("recipemgr", "torch"):
        level, frame = level + 1, frame.f_back
    warning = UserWarning(printable(str(finding)))
    vars(warning)["finding"] = RecipeError(finding) if isinstance(finding, str) else finding
    warnings.warn(warning, stacklevel=level)


def in_file_order(errors: Iterable[RecipeError]) -> list[RecipeError]:
    """The distinct faults of ``errors``, sorted by line."""
    distinct = {str(fault): fault for error in errors for fault in error.faults}
    return sorted(distinct.values(), key=lambda fault: fault.line or 0)


def raise_together(errors: Iterable[RecipeError]) -> None:
    """Raise one error that holds every distinct fault, in file order, if there is any."""
    if faults := in_file_order(errors):
        first, *others = faults
        first._others = others
        raise first from None


def nearest(name: object, valid: Iterable[str]) -> str | None:
    """The valid name that ``name`` is most likely a misspelling of."""
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    close = difflib.get_close_matches(str(name)[:200].casefold(), by_folded, n=1, cutoff=0.5)
    return by_folded[close[0]] if close else None


def printable(text: str) -> str:
    """``text`` with control characters escaped, so that it is safe to print to a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class MissingExtraError(UserError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str | None = None) -> ModuleType:
    """Import an optional dependency, or name the command that installs its extra, or it alone."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        remedy = (
            f', which comes with recipemgr[{extra}]: run `pip install ".[{extra}]"` in a clone of '
            "recipemgr"
            if extra
            else f": run `pip install {module.partition('.')[0]}`"
        )
        raise MissingExtraError(f"this needs {error.name or module}{remedy}") from error

"""Collecting a recipe's faults, so that all of them are reported at once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NoReturn

from recipemgr.errors import RecipeError, raise_together, warn

MAX_FAULTS = 500


@dataclass
class Faults:
    """The faults found so far in one recipe."""

    file: str | None
    found: list[RecipeError] = field(default_factory=list)
    quiet: bool = False  # gives no warnings

    def add(
        self,
        problem: str,
        line: int | None = None,
        field: str | None = None,
        suggestion: str | None = None,
    ) -> None:
        if len(self.found) == MAX_FAULTS:
            self.stop(f"stopped reading after {MAX_FAULTS} faults", line)
        fault = RecipeError(problem, file=self.file, line=line, field=field, suggestion=suggestion)
        self.found.append(fault)

    def stop(self, problem: str, line: int | None = None, field: str | None = None) -> NoReturn:
        """Raise a fatal fault, together with those found so far."""
        last = RecipeError(problem, file=self.file, line=line, field=field)
        raise_together([*self.found, last])
        raise last

    def warn(self, problem: str, line: int | None, field: str) -> None:
        finding = RecipeError(problem, file=self.file, line=line, field=field)
        if not self.quiet:
            warn(finding)

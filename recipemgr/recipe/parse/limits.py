"""Bounds far above real recipes, so that a small file cannot hang a run or fill its memory."""

from dataclasses import dataclass

from recipemgr.recipe.parse.faults import Faults

MAX_BYTES = 4 * 2**20
MAX_NESTING = 50
# Keys and values once aliases, merges and variables are written out.
MAX_VALUES = 150_000
CHARACTERS_PER_VALUE = 32
MAX_MODIFIERS = 10_000
MAX_CYCLES = 20

MAX_EXPRESSION_LENGTH = 1_000
MAX_OPERATIONS = 100
MAX_DIGITS = 100

TOO_DEEP = f"values nest more than {MAX_NESTING} levels deep, which is the limit"
_TOO_MANY = (
    f"the recipe is too large: with its aliases and variables expanded, "
    f"it passes the limit of {MAX_VALUES:,} values"
)


@dataclass
class Budget:
    """Counts values and their nesting, and stops the reading as soon as a limit is passed."""

    faults: Faults
    size: int = 0
    depth: int = 0  # the deepest so far

    def spend(self, size: int, depth: int, line: int | None, field: str = "") -> None:
        self.size += size
        self.depth = max(self.depth, depth)
        if self.size > MAX_VALUES or depth > MAX_NESTING:
            problem = _TOO_MANY if self.size > MAX_VALUES else TOO_DEEP
            self.faults.stop(problem, line, field[:80] or None)


def size_of(value: object) -> int:
    """A long string counts as several values."""
    return 1 + (len(value) // CHARACTERS_PER_VALUE if isinstance(value, str) else 0)

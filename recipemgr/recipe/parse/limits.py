"""Bounds far above real recipes, so that a small file cannot hang a run or fill its memory."""

MAX_BYTES = 4 * 2**20
MAX_NESTING = 50
# Keys and values once aliases, merges and variables are written out.
MAX_VALUES = 150_000
CHARACTERS_PER_VALUE = 32
MAX_MODIFIERS = 10_000
MAX_FAULTS = 500

MAX_EXPRESSION_LENGTH = 1_000
MAX_OPERATIONS = 100
MAX_DIGITS = 100

TOO_DEEP = f"values nest more than {MAX_NESTING} levels deep, which is the limit"
TOO_MANY = (
    f"the recipe is too large: with its aliases and variables expanded, "
    f"it passes the limit of {MAX_VALUES:,} values"
)

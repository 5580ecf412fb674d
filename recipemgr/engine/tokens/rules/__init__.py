"""How each operator acts on tokens. A rule that refuses a node leaves it to ONNX Runtime."""

from recipemgr.engine.tokens.rules import (
    arithmetic,
    attention,
    linear,
    movement,
    quantizers,
    reductions,
)

# Attention comes last, as it looks at some operators first and hands on what is not its own.
RULES = (
    arithmetic.RULES
    | linear.RULES
    | movement.RULES
    | quantizers.RULES
    | reductions.RULES
    | attention.RULES
)

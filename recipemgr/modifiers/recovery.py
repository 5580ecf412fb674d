"""The tag that lets ``apply`` train. The loop itself is in ``recipe/run/recovery.py``."""

from __future__ import annotations

from typing import Any, ClassVar

from recipemgr.errors import RecipeError
from recipemgr.model.outputs import Kind
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Modifier, register
from recipemgr.modifiers.fields import Count, Positive


@register
class RecoveryModifier(Modifier):
    """Makes `apply` train the compressed model to give the dense model's outputs, with no labels.

    The recipe's schedule is run in `steps` steps, on `calibration_dataloader`. The result is kept
    only if samples that were held out find it closer to the dense model than the one-shot result.
    Under `modify` it has no effect, since your own loop trains.

    Raises:
        RecipeError: If a field is missing, unknown or invalid.

    Example:
        >>> modifier = RecoveryModifier(steps=500)
    """

    ignores_end: ClassVar[bool] = True

    steps: Count
    """How many steps to train for."""
    batch_size: Count = 16
    """The samples in a step. A step of text has as many tokens as so many average samples."""
    learning_rate: Positive | None = None
    """The highest rate, as a share of each tensor's typical weight. Null suits it to the damage."""
    num_calibration_steps: Count | None = None
    """The most batches of `calibration_dataloader` to use; null is as many as the steps need."""
    output_kind: Kind | None = None
    """`logits`, `embeddings`, `values` or `ranking`. Null guesses it from the model."""
    resolution: Count | None = None
    """The shorter side to shrink the images to, in pixels. The dense model sees them whole."""

    def attach(self, context: Context) -> Action[Any]:
        if sum(isinstance(modifier, RecoveryModifier) for modifier in context.modifiers) > 1:
            raise RecipeError("a recipe can have only one", field=self.tag)
        return Action(self, context)

"""What some modifiers need beyond the model: an example, gradient samples, calibration data."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.tasks.images.data.batches import Loader
from recipemgr.tasks.images.flags import Flags


def modifier_inputs(
    manager: ScheduledModifierManager,
    sample: Callable[[int, int, int | None], Loader],
    example: Tensor,
    flags: Flags,
    calibration_batches: int,
    position: Callable[[], tuple[int, int]] = lambda: (0, 0),
) -> dict[str, Any]:
    """The keywords for ``manager.modify`` or ``manager.apply``.

    Args:
        manager: The recipe.
        sample: From a seed, a batch size and a number of batches (None for all) to training
            images without augmentation. It is called only if the recipe needs data.
        example: One input of the model.
        flags: They give the seed and the batch size.
        calibration_batches: How many to calibrate on, where the recipe does not say.
        position: Tells the run's present step and this process's rank.
    """
    calls: Counter[int] = Counter()

    def gradient_samples(given: Mapping[str, Any] | None = None, /, **named: Any) -> Iterator[Any]:
        """Other images for each call, and the same ones again after a resume."""
        batch_size = (given or named).get("batch_size", flags.batch_size)
        step, rank = position()
        calls[step] += 1
        seed = hash((flags.seed, step, calls[step], rank)) % 2**32
        passes = (sample(seed + turn, batch_size, None) for turn in itertools.count())
        return (([images], {}, labels) for loader in passes for images, labels in loader)

    for modifier in manager.iter_modifiers():
        if unknown := set(getattr(modifier, "grad_sampler_kwargs", None) or ()) - {"batch_size"}:
            raise UserError(f"grad_sampler_kwargs takes only batch_size, not {min(unknown)!r}")
    loss = nn.functional.cross_entropy
    sampler = {"data_loader_builder": gradient_samples, "loss_function": loss}
    inputs = {"example_input": example, "grad_sampler": sampler}
    readers = [m for m in manager.iter_modifiers() if hasattr(m, "num_calibration_steps")]
    if counts := [m.written().get("num_calibration_steps") for m in readers]:
        batches = max(count or calibration_batches for count in counts)
        inputs["calibration_dataloader"] = sample(flags.seed, flags.batch_size, batches)
    return inputs

"""Setting activation ranges from data, without training."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from recipemgr.model.calling import (
    batches_from,
    call_model,
    device_of,
    evaluating,
    split_batch,
    to_device,
)
from recipemgr.model.ranks import reshard
from recipemgr.model.torch_compat import force_eager
from recipemgr.quantization.control import in_mode


def calibrate(
    model: nn.Module, loader: Iterable[Any], steps: int | None, function: Callable[..., Any] | None
) -> None:
    """Run ``steps`` batches, going round ``loader`` as needed; with None, go through it once."""
    if steps is not None and isinstance(loader, Iterator):
        loader = itertools.cycle(loader)  # it can be read only once, so its batches are kept
    batches = batches_from(lambda: loader, "calibration_dataloader", endless=steps is not None)
    with ExitStack() as stack:
        stack.callback(reshard, model)
        stack.enter_context(evaluating(model))
        stack.enter_context(in_mode(model, "calibrating"))
        # A loader draws a random seed. A resumed run skips calibration, so the draw is undone.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(force_eager())
        for batch in itertools.islice(batches, steps):
            if function is None:
                inputs, _ = split_batch(model, batch)
                call_model(model, to_device(inputs, device_of(model)))
            else:
                function(batch, module=model)

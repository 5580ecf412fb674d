"""Setting activation ranges from data, without training."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from recipemgr.errors import UserError
from recipemgr.model.ranks import reshard
from recipemgr.quantization.batches import arguments_for, on_device
from recipemgr.quantization.control import in_mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def calibrate(
    model: nn.Module, loader: Iterable[Any], steps: int | None, function: Callable[..., Any] | None
) -> None:
    """Run ``steps`` batches, going round ``loader`` as needed; with None, go through it once."""
    with ExitStack() as stack:
        stack.callback(reshard, model)
        stack.enter_context(evaluating(model))
        stack.enter_context(in_mode(model, "calibrating"))
        # A loader draws a seed, which a resumed run, calibrating no more, would not draw.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for batch in itertools.islice(_rounds(loader, cycle=steps is not None), steps):
            if function is None:
                _feed(model, batch)
            else:
                function(batch, module=model)


def _rounds(loader: Iterable[Any], cycle: bool) -> Iterator[Any]:
    # An iterator can be gone through only once, so its batches are kept.
    source = itertools.cycle(loader) if cycle and isinstance(loader, Iterator) else loader
    while True:
        empty = True
        for batch in source:
            empty = False
            yield batch
        if empty:
            raise UserError("calibration_dataloader gave no batch")
        if not cycle:
            return


def _feed(model: nn.Module, batch: Any) -> None:
    if isinstance(batch, (list, tuple)) and len(batch) in (1, 2):
        batch = batch[0]
    args, kwargs = arguments_for(model, batch)
    for parameter in itertools.islice(model.parameters(), 1):
        args, kwargs = on_device((args, kwargs), parameter.device)
    model(*args, **kwargs)

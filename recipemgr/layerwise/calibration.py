"""The calibration batches: how each is run, and which of its tokens are padding."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.model.calling import (
    arguments_for,
    batches_from,
    call_model,
    device_of,
    evaluating,
    map_tensors,
    split_batch,
)
from recipemgr.model.torch_compat import force_eager
from recipemgr.quantization.control import suspended

DEFAULT_BATCHES = 128


@dataclass(frozen=True)
class Calibration:
    """A model and the batches to run it on.

    Attributes:
        function: Runs a batch in place of the usual call, as ``function(batch, module=model)``.
        device: Where to compute, if not where the model is.
    """

    model: nn.Module
    batches: Sequence[Any]
    function: Callable[..., Any] | None = None
    device: torch.device | None = None

    def run(self, batch: Any) -> Any:
        """Run a copy of it, as a model may change its inputs in place."""
        if self.function is not None:
            return self.function(map_tensors(batch, Tensor.clone), module=self.model)
        inputs, device = split_batch(self.model, batch)[0], self.device or device_of(self.model)
        return call_model(self.model, map_tensors(inputs, lambda t: t.to(device, copy=True)))

    def tokens(self, batch: Any) -> list[Tensor]:
        """The batch's masks [batch, length] that are false at padding, if it has any padding."""
        if isinstance(batch, Mapping):
            named = batch
        else:
            args, kwargs = arguments_for(self.model, split_batch(self.model, batch)[0])
            names = inspect.signature(self.model.forward).parameters
            named = {**dict(zip(names, args, strict=False)), **kwargs}
        masks = [
            (mask == 0) == str(name).endswith("padding_mask")
            for name, mask in named.items()
            if str(name).endswith(("attention_mask", "padding_mask"))
            if isinstance(mask, Tensor) and mask.dim() == 2
        ]
        return [mask for mask in masks if not mask.all()]

    @contextmanager
    def inference(self) -> Iterator[None]:
        """The model in eval mode, in float, uncompiled, and keeping no keys and values."""
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.model))
            stack.enter_context(suspended(self.model))
            stack.enter_context(force_eager())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            for module in self.model.modules():
                config = vars(module).get("config")
                if getattr(config, "use_cache", None) is True:
                    stack.callback(setattr, config, "use_cache", True)
                    config.use_cache = False  # type: ignore[union-attr]
            yield


def first_batches(loader: Iterable[Any], count: int = DEFAULT_BATCHES) -> list[Any]:
    """Up to ``count`` batches, drawn without moving the user's random generator."""
    with torch.random.fork_rng(devices=[]):
        batches = batches_from(lambda: loader, "calibration_dataloader", endless=False)
        return list(itertools.islice(batches, count))

"""Running a model on made-up input, to see what its weights and its config do not tell."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recipemgr.adapters.transformers.settings import quietly
from recipemgr.model.calling import copy_model, tensors_in
from recipemgr.quantization import remove_quantizers


def first_output(model: Any) -> list[Tensor] | None:
    """Run the model, and return the tensors of its main output. Return None if no input suits."""
    for inputs in _made_up_inputs(model):
        with suppress(Exception), torch.no_grad(), quietly(), torch.random.fork_rng(devices=[]):
            return [tensor.float().cpu() for tensor in tensors_in(model(**inputs)[0])]
    return None


def reads_of(model: Any, layers: Mapping[Tensor, set[nn.Module]]) -> dict[Tensor, set[bool]]:
    """For each read of each weight, tell whether it happened within a call of one of its layers.

    Any other read passes the layer's quantizer by, as in the convolutions of Mamba's relatives.
    """
    # The copy's weights are zeros that take no memory, so the model's own cannot be changed.
    blanks = {p: nn.Parameter(p.new_zeros(()).expand(p.shape), False) for p in model.parameters()}
    twin = copy_model(model, "saving a model", {id(p): blank for p, blank in blanks.items()})
    twins: dict[nn.Module, Any] = dict(zip(model.modules(), twin.modules(), strict=True))
    remove_quantizers(twin.eval())
    watcher = _Watcher({blanks[weight]: own for weight, own in layers.items()})
    for layer in set().union(*layers.values()):
        twins[layer].forward = partial(watcher.call, layer, twins[layer].forward)
    for inputs in _made_up_inputs(model):
        # What was seen before an error still holds, and the next input may suit the model better.
        with suppress(Exception), torch.no_grad(), quietly(), watcher:
            twin(**inputs)
            break
    return {weight: watcher.reads[blanks[weight]] for weight in layers}


class _Watcher(TorchFunctionMode):
    def __init__(self, layers: Mapping[Tensor, set[nn.Module]]) -> None:
        super().__init__()
        self._layers, self._running = layers, Counter[nn.Module]()
        self.reads: dict[Tensor, set[bool]] = {weight: set() for weight in layers}

    def call(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        self._running[layer] += 1
        try:
            return forward(*args, **kw)
        finally:
            self._running[layer] -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # a weight's type or shape is none of its values
            for weight in filter(self.reads.__contains__, tensors_in((args, kwargs))):
                self.reads[weight].add(any(self._running[own] for own in self._layers[weight]))
        return result


def _made_up_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield all kinds of input that the model takes together, and then its tokens alone."""
    vision = getattr(model.config, "vision_config", model.config)
    side = getattr(vision, "image_size", 224)
    sides = side if isinstance(side, (list, tuple)) else (side, side)
    tokens = torch.tensor([[3, 1, 4, 2]], device=model.device)

    def noise(*shape: int) -> Tensor:
        values = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
        return values.to(model.device, model.dtype)

    known = {"input_ids": tokens, "decoder_input_ids": tokens, "input_values": noise(4000)}
    known["pixel_values"] = noise(getattr(vision, "num_channels", 3), *sides)
    frames = 2 * getattr(model.config, "max_source_positions", 100)
    known["input_features"] = noise(getattr(model.config, "num_mel_bins", 80), frames)
    taken = inspect.signature(type(model).forward).parameters
    inputs = {name: value for name, value in known.items() if name in taken}
    yield inputs
    yield {name: value for name, value in inputs.items() if value is tokens}

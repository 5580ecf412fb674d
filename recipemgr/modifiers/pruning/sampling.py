"""Gradients drawn from the user's ``grad_sampler``, without affecting the training run."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from recipemgr.errors import RecipeError, UserError
from recipemgr.model.calling import batches_from, device_of, evaluating, to_device
from recipemgr.model.dtypes import accumulation_dtype
from recipemgr.model.ranks import average_, world_size
from recipemgr.model.torch_compat import force_eager
from recipemgr.modifiers.action import Context

Gradients = dict[str, Tensor]

_KEYS = ("data_loader_builder", "loss_function")
_FORM = 'grad_sampler={"data_loader_builder": ..., "loss_function": ...}'


@contextmanager
def own_randomness(context: Context, *seed: int) -> Iterator[None]:
    """Seed the global generators from the step, ``seed`` and the rank, then restore them."""
    device = device_of(context.model) or torch.device("cpu")
    number = hash((context.clock.step, *seed, dist.get_rank() if world_size() > 1 else 0)) % 2**32
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = [] if device.type == "cpu" else [device]
        kind = device.type if devices else "cuda"
        stack.enter_context(torch.random.fork_rng(devices, device_type=kind))
        for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            reseed(number)
        yield


class Sampler:
    """Draws gradients of ``params``, each from one batch of the ``grad_sampler``.

    Under DDP each rank reads its own batch, and a sample is the mean of their gradients.
    """

    def __init__(
        self,
        tag: str,
        context: Context,
        params: Mapping[str, nn.Parameter],
        settings: Mapping[str, Any] | None,
        *,
        spread: bool = False,  # the builder takes ``settings`` as keywords
    ) -> None:
        self._context, self._params = context, params
        self._settings, self._spread = settings, spread
        self._given: Any = context.options.get("grad_sampler")
        if context.purpose == "structure":
            return
        if self._given is None:
            raise RecipeError(f"{tag} samples gradients: pass {_FORM} to modify or apply")
        if not isinstance(self._given, Mapping) or set(self._given) != set(_KEYS):
            got = list(self._given) if isinstance(self._given, Mapping) else self._given
            raise RecipeError(f"{tag} needs {_FORM}, not {got!r:.80}")
        for key in _KEYS:
            if not callable(self._given[key]):
                kind = type(self._given[key]).__name__
                raise RecipeError(f"grad_sampler: {key} must be a function, not a {kind}")

    def _build_loader(self) -> Any:
        build, settings = self._given["data_loader_builder"], copy.deepcopy(self._settings)
        return build(**(settings or {})) if self._spread else build(settings)

    def draw(self, count: int, take: Callable[[Gradients], object], turn: int = 0) -> None:
        """Give ``take`` each of ``count`` samples. ``turn`` tells the draws of a step apart."""
        with ExitStack() as stack:
            stack.enter_context(own_randomness(self._context, turn))
            stack.enter_context(evaluating(self._context.model))
            stack.enter_context(force_eager())  # eval mode would recompile a compiled part
            for param in self._params.values():
                stack.callback(param.requires_grad_, param.requires_grad)
                param.requires_grad_(True)
            # Autocast keeps its copies of the weights, which an update then changes.
            stack.callback(torch.clear_autocast_cache)
            batches = batches_from(self._build_loader, "the loader from data_loader_builder")
            for _ in range(count):
                with torch.inference_mode(False), torch.enable_grad():
                    sample = self._sample(next(batches))
                take(sample)

    def total(self, count: int) -> Gradients:
        """The sum of ``count`` samples."""
        sums = {
            n: torch.zeros_like(p, dtype=accumulation_dtype(p.dtype))
            for n, p in self._params.items()
        }
        self.draw(count, lambda sample: [sums[name].add_(sample[name]) for name in sums])
        return sums

    def _sample(self, batch: Any) -> Gradients:
        match to_device(batch, device_of(self._context.model)):
            case [list() | tuple() as args, Mapping() as kwargs, target]:
                loss = self._given["loss_function"](self._context.model(*args, **kwargs), target)
            case _:
                raise UserError(
                    "the loader from data_loader_builder must give (args, kwargs, target), "
                    "such as ([images], {}, labels)"
                )
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise UserError("loss_function must return one number, as a tensor with a gradient")
        # Unlike backward, this leaves .grad alone, and so no mask and no DDP hook sees it.
        found = torch.autograd.grad(loss, list(self._params.values()), materialize_grads=True)
        gradients = [g.to_dense().to(accumulation_dtype(g.dtype)) for g in found]
        average_(gradients)
        sample = dict(zip(self._params, gradients, strict=True))
        for name, gradient in sample.items():
            if not gradient.sum().isfinite():
                raise UserError(f"cannot prune {name}: a sampled gradient is NaN or infinite")
        return sample

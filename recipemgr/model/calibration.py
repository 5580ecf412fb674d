"""Calibration data: drawing it, holding some out, running it, and finding its padding."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calling import (
    LABELS,
    arguments_for,
    batches_from,
    call_model,
    device_of,
    evaluating,
    map_tensors,
    split_batch,
    tensors_in,
)
from recipemgr.model.torch_compat import force_eager, quick_products
from recipemgr.utils.progress import Reporter

DEFAULT_BATCHES = 128
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Calibration:
    """A model and the batches to run it on.

    Attributes:
        function: Runs a batch in place of the usual call, as ``function(batch, module=model)``.
        device: Where to compute, if not where the model is.
        reporter: Shows the progress of work on these batches.
    """

    model: nn.Module
    batches: Sequence[Any]
    function: Callable[..., Any] | None = None
    device: torch.device | None = None
    reporter: Reporter = field(default_factory=Reporter)

    def run(self, batch: Any) -> Any:
        """Run the model on a copy of ``batch``, since a model may change its inputs in place."""
        if self.function is not None:
            return self.function(map_tensors(batch, Tensor.clone), module=self.model)
        inputs, device = split_batch(self.model, batch)[0], self.device or device_of(self.model)
        return call_model(self.model, map_tensors(inputs, lambda t: t.to(device, copy=True)))

    def output(self, batch: Any) -> Any:
        """Return the model's output on ``batch``, even if ``function`` does not pass it on."""
        if self.function is None:
            return self.run(batch)
        found: list[Any] = []
        with self.model.register_forward_hook(lambda _, args, output: found.append(output)):
            found.append(self.run(batch))
        return found[0]

    def token_masks(self, batch: Any) -> list[Tensor]:
        """Return those of the batch's ``token_masks`` that mark some padding."""
        if isinstance(batch, Mapping):
            named = batch
        elif isinstance(self.model, torch.jit.ScriptModule) or not _holds_tensors(batch):
            named = {}
        else:
            args, kwargs = arguments_for(self.model, split_batch(self.model, batch)[0])
            names = inspect.signature(self.model.forward).parameters
            named = {**dict(zip(names, args, strict=False)), **kwargs}
        return [mask for mask in token_masks(named).values() if not mask.all()]

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Put the model in eval mode, uncompiled, with no gradients and no cache of keys."""
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.model))
            stack.enter_context(force_eager())
            stack.enter_context(quick_products())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            for module in self.model.modules():
                config = vars(module).get("config")
                if getattr(config, "use_cache", None) is True:
                    stack.callback(setattr, config, "use_cache", True)
                    config.use_cache = False  # type: ignore[union-attr]
            yield

    def on(self, model: nn.Module) -> Calibration:
        """Return the same batches for another model, such as a compressed copy."""
        return replace(self, model=model)

    @property
    def sizes(self) -> list[int]:
        """How many samples each batch has."""
        return [self.size_of(batch) for batch in self.batches]

    def size_of(self, batch: Any) -> int:
        """Count a batch's samples. One that only ``function`` understands counts as one."""
        is_opaque = self.function and not _holds_tensors(inputs_of(self.model, batch))
        return 1 if is_opaque else batch_size(self.model, batch)

    def samples(self, start: int, stop: int) -> Calibration:
        """Return the samples from ``start`` up to ``stop``, cutting batches where needed."""
        batches, first = [], 0
        for batch, size in zip(self.batches, self.sizes, strict=True):
            part = slice(max(start - first, 0), min(stop - first, size))
            if part.start < part.stop:
                is_whole = part.stop - part.start == size
                batches.append(batch if is_whole else slice_batch(self.model, batch, part))
            first += size
        return replace(self, batches=batches)

    def first(self, count: int) -> Calibration:
        """Return the first ``count`` samples, or the first batch if ``function`` needs it whole."""
        return replace(self, batches=self.batches[:1]) if self.function else self.samples(0, count)

    def hold_out(self, count: int) -> tuple[Calibration, Calibration]:
        """Split the samples into those to fit on and the last ``count``."""
        total = sum(self.sizes)
        return self.samples(0, total - count), self.samples(total - count, total)

    def in_batches_of(self, most: int) -> Calibration:
        """Return the same samples, with every batch cut into pieces of at most ``most``."""
        pieces = [
            batch if size <= most else slice_batch(self.model, batch, slice(start, start + most))
            for batch, size in zip(self.batches, self.sizes, strict=True)
            for start in range(0, size, most)
        ]
        return replace(self, batches=pieces)


def draw_batches(
    model: nn.Module,
    loader: Iterable[Any],
    most_batches: int | None = DEFAULT_BATCHES,
    enough_samples: int | None = None,
) -> list[Any]:
    """Draw a loader's first batches, without moving the user's random generator.

    It stops after ``most_batches``, or with the batch that brings the total to ``enough_samples``.
    """
    if isinstance(loader, (Mapping, str)):
        raise UserError(
            f"calibration_dataloader must give batches, but is a {type(loader).__name__}: "
            "for one batch, pass [batch]"
        )
    batches, count = list[Any](), 0
    with torch.random.fork_rng(devices=[]):
        drawn = batches_from(lambda: loader, "calibration_dataloader", endless=False)
        for batch in itertools.islice(drawn, most_batches):
            batches.append(batch)
            if enough_samples and (count := count + batch_size(model, batch)) >= enough_samples:
                break
    return batches


def inputs_of(model: nn.Module, batch: Any) -> Any:
    """Return what ``call_model`` takes for a batch, without labels, which would add a loss."""
    inputs, _ = split_batch(model, batch)
    if isinstance(inputs, Mapping):
        return {key: value for key, value in inputs.items() if key not in LABELS}
    return inputs


def batch_size(model: nn.Module, batch: Any) -> int:
    """Count the samples of a batch."""
    inputs = inputs_of(model, batch)
    if _is_list_of_samples(model, inputs):
        return len(inputs)
    if not (size := next((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), 0)):
        raise UserError("each batch of calibration_dataloader must hold a tensor of samples")
    return size


def slice_batch(model: nn.Module, batch: Any, part: slice) -> Any:
    """Return some samples of a batch, as a batch of the same form."""
    inputs, target = split_batch(model, batch)
    if _is_list_of_samples(model, inputs):
        return inputs[part], target[part] if isinstance(target, (list, tuple, Tensor)) else None
    size = batch_size(model, batch)
    return map_tensors(batch, lambda t: t[part] if t.shape[:1] == (size,) else t)


def _holds_tensors(value: Any) -> bool:
    return any(tensor.dim() for tensor in tensors_in(value))


def _is_list_of_samples(model: nn.Module, inputs: Any) -> bool:
    args, _ = arguments_for(model, inputs)
    return isinstance(inputs, list) and len(args) == 1 and args[0] is inputs


def token_masks(named: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Find the masks among a model's inputs, by name, as [batch, length] and false at padding.

    An ``attention_mask`` of Transformers is 0 at padding, and a ``padding_mask`` of torch is not.
    """
    return {
        str(name): (mask == 0) == str(name).endswith("padding_mask")
        for name, mask in named.items()
        if str(name).endswith(("attention_mask", "padding_mask"))
        if isinstance(mask, Tensor) and mask.dim() == 2
    }


def predicted_tokens(model: nn.Module, batch: Any, logits: Tensor | None = None) -> Tensor | None:
    """Mark the positions that the model predicts at, by their mask or else by their labels.

    Return None if the batch does not say, or if ``logits`` has no row for each position.
    """
    decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    real = input_tokens(batch, logits, "decoder_attention_mask" if decodes else "attention_mask")
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if real is None and isinstance(labels, Tensor):
        return input_tokens({"attention_mask": labels != _IGNORED_LABEL}, logits)
    return real


def input_tokens(batch: Any, rows: Tensor | None, name: str = "attention_mask") -> Tensor | None:
    """Return the batch's token mask of this name, if it has one that fits ``rows``."""
    mask = token_masks(batch).get(name) if isinstance(batch, Mapping) else None
    return mask if mask is None or rows is None or rows.shape[:-1] == mask.shape else None


def real_rows(tensor: Tensor, masks: Sequence[Tensor]) -> Tensor | None:
    """Mark the rows of [..., feature] that are not padding. Return None if no mask fits them."""
    layout = tensor.shape[:-1]
    fitting = [
        mask if layout in (mask.shape, (mask.numel(),)) else mask.T
        for mask in masks
        if layout in (mask.shape, (mask.numel(),), mask.shape[::-1])
    ]
    if not fitting:
        return None
    return torch.stack([mask.flatten() for mask in fitting]).all(0).to(tensor.device)


def without_padding(tensor: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """Reshape [..., feature] to [row, feature], and leave out the rows of padding."""
    rows, real = tensor.reshape(-1, tensor.shape[-1]), real_rows(tensor, masks)
    return rows if real is None else rows[real]

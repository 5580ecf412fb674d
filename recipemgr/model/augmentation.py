"""Endless training batches from a few unlabelled ones.

A teacher can label any input, so the inputs are varied freely (Beyer et al., arXiv:2106.05237).
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from recipemgr.model.calibration import Calibration, inputs_of
from recipemgr.model.calling import leaves_in, map_tensors, split_batch, tensors_in
from recipemgr.model.outputs import Reference

_LEAST_AREA = 0.35  # of an image that a random crop keeps
_MIXED, _SWAPPED = 0.5, 0.1  # the share of samples that are blended, and of tokens replaced
_LEAST_DOUBT = 0.012  # a classifier that expects fewer errors has probably seen the samples


def training_batches(calibration: Calibration, size: int, random: Generator) -> Iterator[Any]:
    """Yield shuffled and varied batches for ``calibration.run``, for ever.

    Half are varied only gently, as a model that sees none but blurred images or garbled texts
    gains less on real ones. Batches that cannot be taken apart, such as lists of images, are only
    shuffled.
    """
    samples, changes = _samples(calibration), itertools.cycle([varied, _shifted])
    while True:
        if samples is None:
            yield from _shuffled(calibration.batches, random)
            continue
        for group in _shuffled(_grouped(_shuffled(samples, random), size), random):
            yield next(changes)(_joined(group), random), None


def _shuffled(items: Sequence[Any], random: Generator) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items), generator=random).tolist()]


def _samples(calibration: Calibration) -> list[Any] | None:
    """Take the batches apart into the inputs of single samples, with no padding at the end."""
    if calibration.function is not None:
        return None
    samples = []
    for batch, size in zip(calibration.batches, calibration.sizes, strict=True):
        inputs = inputs_of(calibration.model, batch)
        if not all(isinstance(t, Tensor) and t.shape[:1] == (size,) for _, t in leaves_in(inputs)):
            return None
        for index in range(size):
            samples.append(_trimmed(map_tensors(inputs, lambda t, i=index: t[i : i + 1])))  # type: ignore[misc]
    return samples


def is_text(inputs: Any) -> bool:
    if not isinstance(inputs, Mapping) or not {"input_ids", "attention_mask"} <= inputs.keys():
        return False
    return all(t.dim() == 2 and t.shape == inputs["input_ids"].shape for t in tensors_in(inputs))


def is_image(inputs: Any) -> bool:
    """Tell whether the inputs are one batch of images that are large enough to crop."""
    first, *others = tensors_in(inputs)
    is_picture = first.dim() == 4 and first.shape[1] in (1, 3) and min(first.shape[2:]) >= 32
    return is_picture and first.is_floating_point() and not others


def _trimmed(sample: Any) -> Any:
    if not is_text(sample) or not sample["attention_mask"].any():
        return sample
    length = int(sample["attention_mask"][0].nonzero().max()) + 1
    return map_tensors(sample, lambda tensor: tensor[:, :length])


def _grouped(samples: list[Any], size: int) -> list[list[Any]]:
    """Group samples of one shape, or texts of like lengths with about as many tokens in all."""
    if not all(map(is_text, samples)):
        by_shape = defaultdict(list)
        for sample in samples:
            by_shape[tuple(tensor.shape for tensor in tensors_in(sample))].append(sample)
        cuts = ((same, max(len(same) // size, 1)) for same in by_shape.values())
        return [same[i * size : (i + 1) * size] for same, count in cuts for i in range(count)]
    samples.sort(key=lambda sample: sample["input_ids"].shape[1])
    lengths = [sample["input_ids"].shape[1] for sample in samples]
    tokens, ends = size * sum(lengths) / len(lengths), itertools.accumulate(lengths)
    groups = itertools.groupby(
        zip(samples, ends, strict=True), lambda pair: (pair[1] - 1) // tokens
    )
    return [[sample for sample, _ in group] for _, group in groups]


def _joined(samples: Sequence[Any]) -> Any:
    columns = zip(*(tensors_in(sample) for sample in samples), strict=True)
    if is_text(samples[0]):
        rows = ([tensor[0] for tensor in column] for column in columns)
        joined = (torch.nn.utils.rnn.pad_sequence(own, batch_first=True) for own in rows)
    else:
        joined = (torch.cat(column) for column in columns)
    return map_tensors(samples[0], lambda _: next(joined))


def is_known_by_heart(reference: Reference) -> bool:
    """Tell whether a classifier is so sure of some texts or images that it was trained on them.

    On its training data it is never in doubt, and so seems to lose several times less than it does
    on new data. A ``variation`` leaves it about as unsure as new samples do.
    """
    data = reference.calibration
    if reference.kind != "logits" or data.function is not None:
        return False
    if not (is_text(first := inputs_of(data.model, data.batches[0])) or is_image(first)):
        return False
    metric = next(iter(reference.metrics.values()))
    parts = [next(iter(batch.values())).values for batch in reference.expected]
    chances = [rows if metric.are_probabilities else rows.softmax(1) for rows in parts]
    tops = torch.cat([rows.amax(1) for rows in chances])
    return len(tops) == sum(data.sizes) and bool(tops.mean() >= 1 - _LEAST_DOUBT)


def variation(data: Calibration, random: Generator) -> Calibration:
    """Vary each batch, and keep its labels."""

    def renewed(batch: Any) -> Any:
        inputs = varied(inputs_of(data.model, batch), random)
        target = split_batch(data.model, batch)[1]
        return {**batch, **inputs} if isinstance(batch, Mapping) else (inputs, target)

    return replace(data, batches=[*map(renewed, data.batches)])


def varied(inputs: Any, random: Generator) -> Any:
    """Vary a text or a lone float input. Inputs that must agree with others stay the same."""
    if is_text(inputs):
        ids = _with_swapped_tokens(inputs["input_ids"], inputs["attention_mask"], random)
        return {**inputs, "input_ids": ids}
    first, *others = tensors_in(inputs)
    if others or not first.is_floating_point():
        return inputs
    return map_tensors(inputs, lambda x: _mixed(_cropped(x, random) if is_image(x) else x, random))


def _with_swapped_tokens(ids: Tensor, mask: Tensor, random: Generator) -> Tensor:
    """Replace some tokens by others of the batch. The first and last of a text are special."""
    real = mask.bool()
    inner = real & F.pad(real, (1, -1)) & F.pad(real, (-1, 1))
    if not len(pool := ids[inner]):
        return ids
    others = pool[torch.randint(len(pool), ids.shape, generator=random).to(ids.device)]
    is_swapped = (torch.rand(ids.shape, generator=random) < _SWAPPED).to(ids.device)
    return others.where(inner & is_swapped, ids)


def _cropped(images: Tensor, random: Generator) -> Tensor:
    """Crop each image at random, enlarge it to its former size, and mirror every other one."""
    area, shape, x, y, side = torch.rand(5, len(images), generator=random)
    size, stretch = (1 - (1 - _LEAST_AREA) * area).sqrt(), (4 / 3) ** (shape - 0.5)
    width, height = (size * stretch).clamp(max=1), (size / stretch).clamp(max=1)
    across = [width * (side - 0.5).sign(), 0 * x, (2 * x - 1) * (1 - width)]
    down = [0 * y, height, (2 * y - 1) * (1 - height)]
    maps = torch.stack([*across, *down], 1).view(-1, 2, 3).to(images.device)
    points = F.affine_grid(maps, list(images.shape), align_corners=False)
    cropped = F.grid_sample(images.float(), points, padding_mode="border", align_corners=False)
    return cropped.to(images.dtype)


def _shifted(inputs: Any, random: Generator) -> Any:
    """Move images by whole pixels, which keeps them sharp, and mirror every other one."""

    def shifted(images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        margin = min(height, width) // 8
        top, left = torch.randint(2 * margin + 1, (2,), generator=random).tolist()
        padded = F.pad(images, [margin] * 4, "reflect")
        moved = padded[..., top : top + height, left : left + width].clone()
        moved[::2] = moved[::2].flip(3)
        return moved

    return map_tensors(inputs, shifted) if is_image(inputs) else inputs


def _mixed(inputs: Tensor, random: Generator) -> Tensor:
    """Blend some samples with their neighbours in the batch."""
    share, chance = torch.rand(2, len(inputs), *[1] * (inputs.dim() - 1), generator=random)
    return inputs.lerp(inputs.roll(1, 0), (share / 2 * (chance < _MIXED)).to(inputs))

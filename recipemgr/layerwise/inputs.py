"""What a weight is multiplied by, as rows of a matrix, read from the operation that uses it.

Operations tell more than modules do: they show the padding that a convolution really gets, and
the weights that a parent uses without calling their module, as attention often does.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipemgr.model.calibration import without_padding
from recipemgr.model.calling import to_device


@dataclass(frozen=True)
class Sampling:
    """Which rows to take from one batch."""

    tokens: Sequence[Tensor] = ()  # masks [batch, length], true where there is no padding
    patches: int = 1 << 62  # the most patches of a convolution
    seed: int = 0
    first_token: float = 0.0  # the least share of the rows that are to be first tokens


@dataclass(frozen=True)
class Use:
    """One use of ``weight``, or of a batch norm's running mean, on the tensor ``source``."""

    weight: Tensor
    source: Tensor
    rows: Callable[[Sampling], Tensor]
    is_plain: bool = False  # whether the rows depend on the source alone


def token_rows(inputs: Tensor, sampling: Sampling) -> Tensor:
    """Reshape [..., feature] to [row, feature], without the rows of padding."""
    return without_padding(inputs, sampling.tokens)


def _product(weight: Tensor, inputs: Tensor) -> Iterator[Use]:
    if weight.dim() == 2:
        yield Use(weight, inputs, partial(_with_first_tokens, inputs), is_plain=True)


def _with_first_tokens(inputs: Tensor, sampling: Sampling) -> Tensor:
    """Take the rows, and repeat each sample's first token until those make up their share."""
    rows, share = token_rows(inputs, sampling), sampling.first_token
    if inputs.dim() != 3 or not share:
        return rows
    repeats = round((share * len(rows) / len(inputs) - 1) / (1 - share))
    return torch.cat([rows, *[inputs[:, 0]] * repeats])


def _linear(input: Tensor, weight: Tensor, bias: Any = None) -> Iterator[Use]:
    return _product(weight, input)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **_: Any) -> Iterator[Use]:
    return _product(mat2, mat1)


def _matmul(input: Tensor, other: Tensor, **_: Any) -> Iterator[Use]:
    return _product(other, input)


def _per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (axes // len(values))


def _reach(weight: Tensor, dilation: Sequence[int]) -> list[int]:
    """Measure how far the last tap of the kernel is from the first, on each axis."""
    return [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=True)]


def _patches(
    images: Tensor,
    weight: Tensor,
    margins: Sequence[tuple[int, int]],
    stride: Sequence[int],
    dilation: Sequence[int],
    sampling: Sampling,
) -> Tensor:
    """Draw a sample of a convolution's patches, as [patch, channel, tap of the kernel]."""
    sides = [side for margin in reversed(margins) for side in margin]
    pixels = F.pad(images.movedim(1, -1), [0, 0, *sides]).contiguous()
    windows = torch.arange(math.prod(pixels.shape[:-1])).view(pixels.shape[:-1])
    for axis, reach in enumerate(_reach(weight, dilation)):
        windows = windows.unfold(1 + axis, reach + 1, stride[axis])[..., :: dilation[axis]]
    taps = windows.reshape(-1, math.prod(weight.shape[2:]))  # the pixels of each patch
    if len(taps) > sampling.patches:
        random = torch.Generator().manual_seed(sampling.seed)
        taps = taps[torch.randperm(len(taps), generator=random)[: sampling.patches]]
    chosen = pixels.flatten(0, -2).index_select(0, taps.flatten().to(images.device))
    return chosen.view(*taps.shape, images.shape[1]).mT


def _batched(images: Tensor, weight: Tensor) -> Tensor:
    return images if images.dim() == weight.dim() else images[None]


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Iterator[Use]:
    def rows(sampling: Sampling) -> Tensor:
        axes = weight.dim() - 2
        gaps, steps = _per_axis(dilation, axes), _per_axis(stride, axes)
        if padding == "same":
            margins = [(reach // 2, reach - reach // 2) for reach in _reach(weight, gaps)]
        else:
            margins = [(p, p) for p in _per_axis(0 if padding == "valid" else padding, axes)]
        return _patches(_batched(input, weight), weight, margins, steps, gaps, sampling).flatten(1)

    yield Use(weight, input, rows)


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Iterator[Use]:
    def rows(sampling: Sampling) -> Tensor:
        """Treat it as a convolution with the mirrored kernel, on inputs spread out by zeros."""
        images, axes = _batched(input, weight), weight.dim() - 2
        steps, gaps, cut, extra = (
            _per_axis(value, axes) for value in (stride, dilation, padding, output_padding)
        )
        sizes = [(size - 1) * step + 1 for size, step in zip(images.shape[2:], steps, strict=True)]
        spread = images.new_zeros(*images.shape[:2], *sizes)
        spread[tuple(slice(None, None, step) for step in (1, 1, *steps))] = images
        margins = [(r - cut[i], r - cut[i] + extra[i]) for i, r in enumerate(_reach(weight, gaps))]
        patches = _patches(spread, weight, margins, [1] * axes, gaps, sampling)
        return patches.flip(2).flatten(1)

    yield Use(weight, input, rows)


def _attention(*args: Any, **kwargs: Any) -> Iterator[Use]:
    given = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs).arguments
    sources = {letter: given[name] for letter, name in _PROJECTED.items()}
    query = sources["q"]

    def tokens(sequences: Sequence[Tensor], sampling: Sampling) -> Tensor:
        return torch.cat([token_rows(x.movedim(0, -2), sampling) for x in sequences])  # batch first

    def attended(sampling: Sampling) -> Tensor:
        """Run the attention without its last projection, whose inputs the operation hides."""
        identity = torch.eye(query.shape[-1], dtype=query.dtype, device=query.device)
        unprojected = {**given, "out_proj_weight": identity, "out_proj_bias": None}
        heads, _ = F.multi_head_attention_forward(**to_device(unprojected, query.device))
        return tokens([heads], sampling)

    if (packed := given["in_proj_weight"]) is not None:
        distinct = list({id(source): source for source in sources.values()}.values())
        yield Use(packed, query, partial(tokens, distinct))
    for letter, source in sources.items():
        if (own := given.get(f"{letter}_proj_weight")) is not None:
            yield Use(own, source, partial(tokens, [source]))
    yield Use(given["out_proj_weight"], query, attended)


def _batch_norm(input: Tensor, running_mean: Tensor | None, *_: Any, **__: Any) -> Iterator[Use]:
    if running_mean is not None:
        yield Use(running_mean, input, lambda sampling: token_rows(input.movedim(1, -1), sampling))


_PROJECTED = {"q": "query", "k": "key", "v": "value"}

# By operation, a function of the same arguments that finds its uses of weights.
READERS: Mapping[Any, Callable[..., Iterator[Use]]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _transposed_convolution
    ),
    F.multi_head_attention_forward: _attention,
    F.batch_norm: _batch_norm,
}

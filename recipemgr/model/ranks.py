"""Agreement between ranks, and access to the local part of a sharded tensor."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recipemgr.errors import UserError

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def average_(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the ranks, in one exchange. All ranks must call."""
    if world_size() == 1 or not tensors:
        return
    with torch.no_grad():
        flat = torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors])
        dist.all_reduce(flat)
        flat /= world_size()
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def from_all_ranks(value: T) -> list[T]:
    """The ``value`` of each rank. All ranks must call."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast_(tensors: Sequence[Tensor]) -> None:
    """Give each tensor the value that it has on the first rank. All ranks must call."""
    for tensor in tensors if world_size() > 1 else ():
        packed = tensor.detach().contiguous()
        dist.broadcast(packed, 0)
        tensor.detach().copy_(packed)


def is_sharded(tensor: Tensor) -> bool:
    # No DTensor exists until its module is imported, and that import is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_split_by_rows(tensor: Any) -> bool:
    """Whether a sharded tensor is laid out as ``fully_shard`` does it by default."""
    splits = [place for place in tensor.placements if not place.is_replicate()]
    return len(splits) <= 1 and all(place.is_shard(0) for place in splits)


def reshard(model: nn.Module) -> None:
    """Put the sharded parameters back into an FSDP2 model.

    A forward pass with no backward leaves gathered copies in their place, and FSDP2 would
    use those again, however the shards have changed since.
    """
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    for module in model.modules():
        if isinstance(module, fsdp.FullyShardedDataParallel):
            raise UserError("FullyShardedDataParallel is not supported: use fully_shard (FSDP2)")
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's part of ``tensor``, sharing its memory, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


class Shards:
    """The ranks that each hold some rows of a tensor: one, unless FSDP2 has sharded it."""

    def __init__(self, tensor: Any) -> None:
        places = tensor.placements if is_sharded(tensor) else ()
        axes = [axis for axis, place in enumerate(places) if not place.is_replicate()]
        if len(axes) > 1:
            raise UserError("a tensor that is sharded along two axes of its mesh is not supported")
        self._group = tensor.device_mesh.get_group(axes[0]) if axes else None

    def like(self, tensor: Tensor) -> bool:
        return self._group is Shards(tensor)._group

    @property
    def rank(self) -> int:
        return 0 if self._group is None else dist.get_rank(self._group)

    def gather(self, value: T) -> list[T]:
        """The ``value`` of each rank, in the order of their rows.

        It is pickled, so a device's tensor in it would land on the sender's GPU on every rank.
        """
        if self._group is None:
            return [value]
        values = [value] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, group=self._group)
        return values

    def total(self, count: int) -> int:
        return sum(self.gather(count))


def count_zeros(tensor: Tensor) -> int:
    """The number of zeros over all shards. If the tensor is sharded, all ranks must call."""
    own = local(tensor)
    return Shards(tensor).total(own.numel() - int(torch.count_nonzero(own)))


def zero_fraction(tensor: Tensor) -> float:
    return count_zeros(tensor) / max(tensor.numel(), 1)

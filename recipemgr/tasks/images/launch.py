"""Where a run takes place: its device, and its fellow processes under torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recipemgr.errors import UserError, warn
from recipemgr.model.ranks import world_size

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among those of a run."""

    device: torch.device
    rank: int = 0
    count: int = 1
    cpu_group: Any = None  # a gloo group, so that bookkeeping never waits for a GPU

    @property
    def leads(self) -> bool:
        """Only the first rank prints and writes."""
        return self.rank == 0

    def warn(self, text: str) -> None:
        if self.leads:
            warn(text)

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values, group=self.cpu_group)
        return values

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def share_buffers(self, model: nn.Module) -> None:
        """Each rank has its own batch statistics. The first's are saved, so all use those."""
        if self.count > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)

    def parallel(self, model: nn.Module, some_unused: bool) -> nn.Module:
        if self.count == 1:
            return model
        # DDP never averages a parameter that is frozen now, and a recipe may thaw it.
        frozen = [param for param in model.parameters() if not param.requires_grad]
        for param in frozen:
            param.requires_grad_(True)
        # find_unused_parameters also stops DDP from reordering its buckets after the first step.
        # With three ranks or more that reorders sums, and a resumed run would not be bit-exact.
        search = some_unused or self.count > 2
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=search)
        for param in frozen:
            param.requires_grad_(False)
        return wrapped

    def random_state(self) -> list[Tensor]:
        return [module.get_rng_state() for module in self._generators()]

    def restore_random_state(self, states: list[Tensor]) -> None:
        for module, state in zip(self._generators(), states, strict=False):
            module.set_rng_state(state)

    def _generators(self) -> list[Any]:
        on_cpu = self.device.type == "cpu"
        return [torch] if on_cpu else [torch, torch.get_device_module(self.device)]


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    """Join the processes that torchrun started, if it did."""
    device = _choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    starts = world_size() == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if starts:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if world_size() == 1:
        yield Ranks(device)
        return
    try:
        yield Ranks(device, dist.get_rank(), world_size(), dist.new_group(backend="gloo"))
    finally:
        if starts:
            dist.destroy_process_group()


def _choose_device(name: str | None) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    present = [kind for kind, count in counts.items() if count] + ["cpu"]
    kind, _, index = (name or present[0]).lower().partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise UserError(f"there is no {name!r}, only {' and '.join(present)}", setting="device")
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= counts[kind]:
        raise UserError(f"there is no cuda:{number} among {counts[kind]} GPUs", setting="device")
    return torch.device(kind, number)

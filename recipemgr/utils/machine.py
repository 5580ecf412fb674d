"""The memory and the cores that this process may use, within the limits of its container."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For versions 2 and 1 of control groups: the limit, the use, and the prefix in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def free_memory(root: Path = Path("/")) -> float:
    """Return the bytes that this process may still take, or infinity if the system does not tell.

    The processes that torchrun has started on one machine get equal shares.
    """
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        limits.append(1024 * _table(root / "proc/meminfo")["MemAvailable:"])
    for group in _control_groups(root, "memory"):
        for limit, use, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # "max" is no limit
                left = int((group / limit).read_text()) - int((group / use).read_text())
                counts = _table(group / "memory.stat")  # cached files make way when needed
                cached = (counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                limits.append(left + sum(cached))
    return max(min(limits), 0) / _local_processes()


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process can keep busy, which a container's quota may limit.

    The processes that torchrun has started on one machine get equal shares.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups(root, "cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # "max" is no limit, and neither is -1
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                limits += [math.ceil(quota / period)] if quota > 0 else []
    return max(1, min(limits) // _local_processes())


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of this process's control group and of those above it, which all apply."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                yield from (mount / group for group in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}

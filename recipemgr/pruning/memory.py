"""How much memory a device has left."""

from __future__ import annotations

import torch

from recipemgr.utils.machine import free_memory


def free_bytes(device: torch.device) -> float:
    """What this process may still take. Infinite where the system does not tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_memory()

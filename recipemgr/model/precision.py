"""Which devices compute faster in 16 bits than in 32."""

from __future__ import annotations

import torch

from recipemgr.model.torch_compat import cpu_has_bfloat16


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether the device has instructions for bfloat16. Emulating it is slower than floats."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type != "cpu" or cpu_has_bfloat16()

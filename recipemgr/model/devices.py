"""Where tensors lie and in which type, and keeping what a run holds beside the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr.errors import RecipeError
from recipemgr.utils.text import few

CPU = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    """False for Apple's MPS."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64 for tensors that are on ``device``."""
    return device if has_float64(device) else CPU


def moved_to(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, rounded to float32 if the device has nothing wider."""
    too_wide = tensor.dtype == torch.float64 and not has_float64(device)
    return (tensor.float() if too_wide else tensor).to(device)


def refuse_offloaded(params: Mapping[str, Tensor], action: str) -> None:
    """Raise if some of ``params`` have no values. ``action`` is a verb, such as "prune"."""
    if names := [name for name, param in params.items() if param.is_meta]:
        raise RecipeError(
            f"cannot {action} {few(names)}: on the meta device, a weight has no values. Load the "
            'model without offloading, on the CPU if need be (device_map="cpu")'
        )


@dataclass(frozen=True)
class Placement:
    """The device and floating-point type of a module's parameters. None where they have several."""

    device: torch.device | None
    dtype: torch.dtype | None

    @classmethod
    def of(cls, module: nn.Module) -> Placement:
        found = {(param.device, param.dtype) for param in module.parameters()}
        devices = {device for device, _ in found}
        dtypes = {dtype for _, dtype in found if dtype.is_floating_point}
        return cls(
            devices.pop() if len(devices) == 1 else None,
            dtypes.pop() if len(dtypes) == 1 else None,
        )


def move_module(module: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """``module.to``, safe in a validation loop: inference tensors could not be trained later."""
    with torch.inference_mode(False):
        module.to(device=device, dtype=dtype)


class ModelMoves:
    """Repeats a model's changes of device and type on modules that ``model.to`` cannot reach."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._seen = model, Placement.of(model)

    def repeat_on(self, *modules: nn.Module) -> bool:
        """Make the changes since the last call. Returns whether there were any."""
        seen, now = self._seen, Placement.of(self._model)
        if now == seen:
            return False
        device = None if now.device == seen.device else now.device
        dtype = None if now.dtype == seen.dtype else now.dtype
        for module in modules:
            move_module(module, device, dtype)
        self._seen = now
        return True


def move_optimizer_state(optimizer: Optimizer | None, param: Tensor) -> None:
    """Put the state of ``param`` where ``optimizer.load_state_dict`` would."""
    if optimizer is None or not (state := optimizer.state.get(param)):
        return
    group = next(g for g in optimizer.param_groups if any(p is param for p in g["params"]))
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if key != "step":
            state[key] = value.to(param.device, param.dtype if value.is_floating_point() else None)
        elif group.get("fused") or group.get("capturable"):  # other kernels count on the CPU
            state[key] = value.to(param.device)

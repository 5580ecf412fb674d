"""A model's state dict under keys that do not depend on ``torch.compile``."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calling import copy_sharing_tensors
from recipemgr.quantization import is_quantizer_key
from recipemgr.report import reported_weights
from recipemgr.storage.structure import Structure

NAMES = "recipemgr.weights"  # a file's key for the list that ``weight_keys`` gives


def plain_key(key: str) -> str:
    """The key without the prefix that ``torch.compile`` adds."""
    return key.replace("_orig_mod.", "")


def state_of(model: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    own = model.state_dict(keep_vars=keep_vars)
    state = OrderedDict((plain_key(key), value) for key, value in own.items())
    vars(state).update(vars(own))  # torch keeps the layers' versions in an attribute
    return state


def weight_keys(model: nn.Module) -> list[str]:
    """The keys of the tensors that ``sparsity_report`` lists."""
    reported = set(map(id, reported_weights(model).values()))
    return [key for key, value in state_of(model, keep_vars=True).items() if id(value) in reported]


def load(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    own = model.state_dict()
    found = OrderedDict((key, state[plain_key(key)]) for key in own if plain_key(key) in state)
    vars(found).update(vars(own))
    model.load_state_dict(found, strict=False)


def misfits(
    model: nn.Module, state: Mapping[str, Tensor], structure: Structure, resuming: bool
) -> list[str]:
    """Why ``state`` would not load once the model has ``structure``. Changes nothing."""
    present = Structure.of(model)
    if any(part not in (None, own) for part, own in zip(structure, present, strict=True)):
        model = copy_sharing_tensors(model, "loading a shrunk or quantized model")
        try:
            structure.apply(model)
        except UserError as error:
            return [str(error)]
    wanted = state_of(model)
    # Layers that the recipe has removed for now may come back with the manager's state.
    removed = tuple(f"{name}." for name in (present.layout or {}).get("removed", ()) if resuming)
    faults = [
        f"it has {key}, which the model lacks"
        for key in state
        if key not in wanted and not key.startswith(removed)
    ]
    for key, value in wanted.items():
        if key not in state:
            if not (is_quantizer_key(key) or key.endswith("num_batches_tracked")):
                faults.append(f"it lacks {key}")
        elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            shape = tuple(state[key].shape)
            if shape != value.shape:
                faults.append(f"its {key} is {shape}, the model's {tuple(value.shape)}")
    return faults

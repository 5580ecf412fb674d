"""An optimizer's state in a checkpoint, and whether it fits another optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from recipemgr.errors import UserError
from recipemgr.model.names import Targets
from recipemgr.recipe.run.other_optimizers import parameters_of

NAME = "recipemgr.optimizer"  # a checkpoint's key for the name of the algorithm
PARAMETERS = "recipemgr.optimized"  # and for what ``parameter_names`` gives
# Settings that tell torch's optimizers apart, and that no scheduler or trainer adds to a group.
_TELLING = {"betas", "momentum", "alpha", "history_size", "amsgrad", "momentum_decay", "lr_decay"}
_TELLING |= {"rho", "etas", "lambd", "d"}
_MOMENTS = ("momentum_buffer", "exp_avg", "square_avg", "sum")


def inner(optimizer: Optimizer) -> Optimizer:
    """The optimizer itself, where ``modify`` returned a wrapper around a GradScaler."""
    found = getattr(optimizer, "wrapped_optimizer", None)
    found = optimizer if isinstance(optimizer, Optimizer) else found
    if found is None:
        raise UserError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    return found


def parameter_names(optimizer: Optimizer, model: nn.Module) -> list[str | None]:
    """In the order of the optimizer's state. None for one that is not in the model."""
    names = {id(param): name for name, param in Targets(model).parameters.items()}
    return [names.get(id(param)) for param in parameters_of(inner(optimizer))]


def algorithm(optimizer: Optimizer) -> str:
    """The name of the optimizer's class, or of the one of torch's that it extends."""
    optimizer = inner(optimizer)
    classes = type(getattr(optimizer, "optimizer", optimizer)).__mro__  # Accelerate wraps it
    known = (c for c in classes if c.__module__.startswith("torch.optim") and c is not Optimizer)
    return next(known, classes[0]).__name__


def check_fit(optimizer: Optimizer, model: nn.Module, saved: Mapping[str, Any], path: Path) -> None:
    if not saved.get("optimizer"):
        raise UserError(f"{path} was saved without an optimizer")
    theirs, ours = saved["optimizer"]["param_groups"], inner(optimizer).param_groups
    name = algorithm(optimizer)
    if saved.get(NAME, name) != name:
        raise UserError(f"{path} is of another optimizer than {name}: it is of {saved[NAME]}")
    if NAME not in saved and _settings(theirs[0]) != _settings(ours[0]):  # an older file
        raise UserError(f"{path} is of another optimizer than {name}")
    saved_sizes, sizes = ([len(group["params"]) for group in groups] for groups in (theirs, ours))
    if saved_sizes != sizes:
        raise UserError(
            f"{path} is of an optimizer with groups of {saved_sizes} parameters, "
            f"but this one has {sizes}"
        )
    for was, now in zip(
        saved.get(PARAMETERS) or (), parameter_names(optimizer, model), strict=False
    ):
        if was and now and was != now:
            raise UserError(
                f"{path} is of an optimizer of other parameters, or in another order: "
                f"it has {was} in the place of {now}"
            )
    # Shrinking changes shapes as the file loads, and other libraries factor their moments.
    if not saved.get("layout") and hasattr(torch.optim, name):
        _check_shapes(saved["optimizer"], ours, path)


def _check_shapes(saved: Mapping[str, Any], groups: list[dict[str, Any]], path: Path) -> None:
    """State goes to the parameters by their places, whatever they are."""
    for theirs, ours in zip(saved["param_groups"], groups, strict=True):
        for index, param in zip(theirs["params"], ours["params"], strict=True):
            for moment in map(saved["state"].get(index, {}).get, _MOMENTS):
                if torch.is_tensor(moment) and not is_lazy(param) and moment.shape != param.shape:
                    raise UserError(
                        f"{path} is of an optimizer of other parameters, or in another order: "
                        f"its number {index} is {list(moment.shape)}, not {list(param.shape)}"
                    )


def _settings(group: Mapping[str, Any]) -> tuple[set[str], bool]:
    return group.keys() & _TELLING, bool(group.get("decoupled_weight_decay"))

"""One file that holds a model's weights and structure, its recipe, and the state of its run."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from recipemgr.errors import UserError
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.storage import optimizers, torch_file, weights
from recipemgr.storage.reading import read
from recipemgr.storage.saved import CHECKPOINT_KEYS, CHECKPOINT_VERSION
from recipemgr.storage.structure import Structure
from recipemgr.utils.files import StrPath

__all__ = ["load_checkpoint", "save_checkpoint"]


def save_checkpoint(
    path: StrPath,
    model: nn.Module,
    manager: ScheduledModifierManager | None,
    optimizer: Optimizer | None = None,
    **extra: Any,
) -> None:
    """Save a model with its recipe and the state of its run, so that the run resumes exactly.

    The file is written atomically: a save that fails leaves any earlier file intact.

    Args:
        path: The file to write. Missing folders are created.
        model: The model, with or without its DDP or ``torch.compile`` wrapper.
        manager: The run's manager, or None to save only weights and structure.
        optimizer: The optimizer, if its state is to be saved too.
        **extra: More to store: tensors, numbers, strings, lists and dicts. The commands read
            ``arch_key``, ``class_names`` and ``preprocessing``.

    Raises:
        UserError: If the model is sharded, or an extra is not plain data or takes a name that
            the checkpoint uses itself.
        OSError: If the file cannot be written.

    Example:
        >>> save_checkpoint("run.pth", model, manager, optimizer, top1=0.93)  # doctest: +SKIP
    """
    if taken := sorted(extra.keys() & CHECKPOINT_KEYS):
        raise UserError(f"a checkpoint has its own {taken[0]!r}: give that value another name")
    torch_file.write(path, contents(model, manager, optimizer) | extra)


def load_checkpoint(
    path: StrPath,
    model: nn.Module,
    manager: ScheduledModifierManager | None = None,
    optimizer: Optimizer | None = None,
) -> dict[str, Any]:
    """Resume a run, or without a manager load only the weights and structure.

    Nothing is changed unless the file fits the model, the recipe and the optimizer.

    Args:
        path: A file from ``save_checkpoint``, or a folder that holds ``checkpoint.pth``.
        model: A model of the saved architecture. It is shrunk and quantized as the saved one was.
        manager: A manager of the same recipe, before or after ``modify``.
        optimizer: An optimizer of the saved class, with the same parameter groups.

    Returns:
        The extras that were given to ``save_checkpoint``.

    Raises:
        UserError: If the file is damaged, of a newer format, or of another architecture,
            recipe or optimizer.
        OSError: If the file cannot be opened.

    Example:
        >>> load_checkpoint("run.pth", model, manager, optimizer)  # doctest: +SKIP
        {'top1': 0.93}
    """
    checkpoint = read(path, "checkpoint")
    checkpoint.restore(model, manager, optimizer)
    return checkpoint.extra


def contents(
    model: nn.Module, manager: ScheduledModifierManager | None, optimizer: Optimizer | None
) -> dict[str, Any]:
    """What a checkpoint holds, extras aside."""
    model = unwrap(model)
    if not isinstance(manager, ScheduledModifierManager | None):
        raise UserError(f"expected a manager or None, not a {type(manager).__name__}")
    if any(map(is_sharded, model.parameters())):
        raise UserError("save a sharded model with torch.distributed.checkpoint")
    saved: dict[str, Any] = dict.fromkeys(CHECKPOINT_KEYS) | Structure.of(model).to_dict()
    saved |= {"format_version": CHECKPOINT_VERSION, "state_dict": weights.state_of(model)}
    saved[weights.NAMES] = weights.weight_keys(model)
    if optimizer is not None:
        saved["optimizer"] = optimizers.inner(optimizer).state_dict()
        saved[optimizers.NAME] = optimizers.algorithm(optimizer)
        saved[optimizers.PARAMETERS] = optimizers.parameter_names(optimizer, model)
    if manager is not None:
        saved |= {"recipe": str(manager), "manager": manager.state_dict()}
        saved |= {"clock": {"epoch": manager.epoch}, "phase": manager.phase(manager.epoch)}
    return saved

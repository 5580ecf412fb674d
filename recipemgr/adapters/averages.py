"""Finding the averaged copies that a Lightning module and its trainer's callbacks hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim.swa_utils import AveragedModel

from recipemgr.errors import UserError
from recipemgr.model.names import named_modules, unwrap


def held_by_callbacks(callbacks: Iterable[object]) -> Iterator[nn.Module]:
    for callback in callbacks:
        for name, value in vars(callback).items():
            if isinstance(value, AveragedModel):
                yield unwrap(value.module)
            elif name == "_average_model" and isinstance(value, nn.Module):
                yield value  # StochasticWeightAveraging keeps a bare copy


def held_by_module(module: nn.Module) -> list[nn.Module]:
    return [unwrap(part.module) for part in module.modules() if isinstance(part, AveragedModel)]


@contextmanager
def left_out(module: nn.Module) -> Iterator[None]:
    """Within the block, ``module`` lacks its averages, so that a recipe names none of their layers.

    They would otherwise be pruned by their own magnitudes, and lose weights that the model uses.
    """
    places = [
        (parent._modules, name, child)
        for parent in module.modules()
        for name, child in parent.named_children()
        if isinstance(child, AveragedModel)
    ]
    try:
        for children, name, _ in places:
            children[name] = None
        yield
    finally:
        for children, name, child in places:
            children[name] = child


def path_of_original(copy: nn.Module, model: nn.Module) -> str | None:
    """The name of the part of ``model`` that ``copy`` was made from, if one alone fits."""
    with left_out(model):
        parts = {part: path for path, part in named_modules(model) if _fits(part, copy)}
    trained = [part for part in parts if any(p.requires_grad for p in part.parameters())]
    paths = [parts[part] for part in trained or parts]
    if len(paths) > 1:
        raise UserError(
            f"an AveragedModel may be of {' or of '.join(paths)}, so its zeros and quantizers "
            "are unknown: give the part that it averages as module="
        )
    return paths[0] if paths else None


def _fits(part: nn.Module, copy: nn.Module) -> bool:
    """Only the parameters that both have are compared, as the recipe may have removed layers."""
    if type(part) is not type(copy) or part._modules.keys() != copy._modules.keys():
        return False
    shapes = {name: param.shape for name, param in copy.named_parameters()}
    return all(shapes.get(name, p.shape) == p.shape for name, p in part.named_parameters())

"""How a smaller model differs from a freshly built one, so that its weights can load again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.modifiers.layers import RemovedLayer
from recipemgr.pruning.channels import Side, cut, sections, widths
from recipemgr.targets import named_modules

_VERSION = 1
# On each layer that was resized: its widths as built. Plain data, so it follows any copy.
_BUILT = "_widths_as_built"


def resize(layer: nn.Module, kept: Mapping[Side, Tensor]) -> None:
    """Cut channels out of ``layer``, and note it for ``shrunk_layout``."""
    setattr(layer, _BUILT, _as_built(layer))
    cut(layer, kept)


def _as_built(layer: nn.Module) -> dict[Side, int]:
    return getattr(layer, _BUILT, None) or widths(layer)


def shrunk_layout(model: nn.Module) -> dict[str, Any] | None:
    """The layers that were shrunk or removed, as data fit for JSON. None if there are none."""
    resized, removed = {}, []
    for name, layer in named_modules(model):
        if isinstance(layer, RemovedLayer):
            removed.append(name)
        elif hasattr(layer, _BUILT):
            built = _as_built(layer)
            now = {side: _width(layer, side) for side in built}
            resized[name] = {s: [built[s], now[s]] for s in built if built[s] != now[s]}
    if not resized and not removed:
        return None
    return {"version": _VERSION, "resized": resized, "removed": removed}


def _width(layer: nn.Module, side: Side) -> int:
    # A grouped convolution cut down to one channel a group is depthwise, with one width.
    now = widths(layer)
    return now.get(side, now["out"])


def restore_layout(model: nn.Module, layout: Mapping[str, Any] | None) -> None:
    """Give ``model`` that layout, or raise and leave it alone. Its weights are then to be loaded.

    Parameters keep their identity, so an optimizer that has not stepped yet stays valid.
    """
    if layout is None:
        return
    resized, removed = _parsed(layout)
    layers = dict(named_modules(model))
    for name in (*resized, *removed):
        if not name or name not in layers:
            raise _other_architecture(f"it has no layer {name!r}")
    plans = {layers[name]: _plan(name, layers[name], changes) for name, changes in resized.items()}
    for layer, kept in plans.items():
        if kept:
            resize(layer, kept)
    for name in removed:
        if not isinstance(layers[name], RemovedLayer):
            parent, _, child = name.rpartition(".")
            layers[parent].add_module(child, RemovedLayer().train(layers[name].training))


def _parsed(layout: Any) -> tuple[dict[str, dict[Side, tuple[int, int]]], list[str]]:
    try:
        if layout["version"] > _VERSION:
            raise UserError(
                f"the model's layout has format version {layout['version']}, but this "
                f"recipemgr reads up to {_VERSION}: upgrade it"
            )
        resized = {
            name: {side: (int(built), int(now)) for side, (built, now) in changes.items()}
            for name, changes in layout["resized"].items()
        }
        return resized, [str(name) for name in layout["removed"]]
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"the model's saved layout is damaged: {error!r}") from error


def _plan(
    name: str, layer: nn.Module, changes: Mapping[Side, tuple[int, int]]
) -> dict[Side, Tensor]:
    kept, runs = {}, sections(layer)
    for side, (built, wanted) in changes.items():
        if _as_built(layer).get(side) != built:
            raise _other_architecture(f"its {name} should have {built} {side}put channels")
        width = _width(layer, side)
        if not 0 < wanted <= width or wanted % runs:
            raise _other_architecture(f"its {name} cannot go from {width} channels to {wanted}")
        if wanted < width:
            kept[side] = (torch.arange(width // runs) < wanted // runs).repeat(runs)
    return kept


def _other_architecture(problem: str) -> UserError:
    return UserError(f"the saved model was shrunk from another architecture than this: {problem}")

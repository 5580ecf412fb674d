"""How a smaller model differs from a freshly built one, so that its weights can load again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.layers import Conv, Side
from recipemgr.model.names import named_modules
from recipemgr.structure.attention import SelfAttention
from recipemgr.structure.channels import cut, sections, widths
from recipemgr.structure.head_cuts import HeadCut, cuts_of, unfuse
from recipemgr.structure.removed import RemovedLayer
from recipemgr.utils.version import check_version

_VERSION = 2  # a layout with no heads cut is still written as version 1
# On each layer that was resized: the sides that were cut. Plain data, so it follows any copy.
_CUT = "_sides_cut"

_Widths = dict[Side, int]


def resize(layer: nn.Module, kept: Mapping[Side, Tensor]) -> None:
    """Cut channels out of ``layer``, and note it for ``shrunk_layout``."""
    setattr(layer, _CUT, sorted({*getattr(layer, _CUT, ()), *kept}))
    cut(layer, kept)


def shrunk_layout(model: nn.Module) -> dict[str, Any] | None:
    """The layers that were shrunk or removed, as data fit for JSON. None if there are none."""
    layers = dict(named_modules(model))
    removed = [name for name, layer in layers.items() if isinstance(layer, RemovedLayer)]
    shrunk = any(hasattr(layer, _CUT) for layer in layers.values())
    if not shrunk and not removed:
        return None
    resized = {
        name: saved for name, layer in layers.items() if shrunk and (saved := _saved_widths(layer))
    }
    layout = {"version": 1, "resized": resized, "removed": removed}
    heads = {name: cuts for name, layer in layers.items() if (cuts := cuts_of(layer))}
    return layout | {"version": _VERSION, "heads": heads} if heads else layout


def _saved_widths(layer: nn.Module) -> _Widths:
    """The widths to save: those that were cut, and the input's, in case the head is new."""
    now = widths(layer)
    if isinstance(layer, Conv):  # a depthwise one may have been built with wider groups
        now["in"] = layer.in_channels
    return {side: now[side] for side in sorted(now) if side in ("in", *getattr(layer, _CUT, ()))}


def restore_layout(model: nn.Module, layout: Mapping[str, Any] | None) -> None:
    """Give ``model`` that layout, or raise and leave it alone. Its weights are then to be loaded.

    Parameters keep their identity, so an optimizer that has not stepped yet stays valid.
    """
    if layout is None:
        return
    resized, removed, heads = _parsed(layout)
    layers = dict(named_modules(model))
    for name in heads:
        if isinstance(fused := layers.get(name), nn.MultiheadAttention):
            layers |= dict(SelfAttention(fused).named_modules(prefix=name))
    for name in (*resized, *removed, *heads):
        if name not in layers:
            raise _other_architecture(f"it has no layer {name!r}")
    for name, wanted in resized.items():
        if not _can_narrow(layers[name], wanted):
            raise _other_architecture(f"its {name}, {layers[name]}, cannot narrow to {wanted}")
    heads = {name: cuts[len(cuts_of(layers[name])) :] for name, cuts in heads.items()}
    for name, cuts in heads.items():
        if cuts and not cuts[0].fits(layers[name]):
            raise _other_architecture(f"its {name} does not have {len(cuts[0].keep)} heads")
    for name, cuts in heads.items():
        for head_cut in cuts:
            head_cut.apply(unfuse(model, name, layers[name]))
    for name, wanted in resized.items():
        while kept := _leading(layers[name], wanted):
            resize(layers[name], kept)
    for name in removed:
        if not isinstance(layers[name], RemovedLayer):
            parent, _, child = name.rpartition(".")
            layers[parent].add_module(child, RemovedLayer(layers[name]))


def _parsed(layout: Any) -> tuple[dict[str, _Widths], list[str], dict[str, list[HeadCut]]]:
    try:
        version = int(layout["version"])
        check_version("the model's layout", version, _VERSION)
        resized = {
            name: {side: int(width) for side, width in wanted.items()}
            for name, wanted in layout["resized"].items()
        }
        heads = {n: [HeadCut(**c) for c in cuts] for n, cuts in layout.get("heads", {}).items()}
        return resized, [str(name) for name in layout["removed"]], heads
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"the model's saved layout is damaged: {error!r}") from error


def _can_narrow(layer: nn.Module, wanted: _Widths) -> bool:
    now, runs = widths(layer), sections(layer)
    sizes = {side: wanted.get(side, width) for side, width in now.items()}
    loses_groups = len(set(sizes.values())) == 1 and sizes["out"] < runs
    return bool(now) and all(
        0 < size <= now[side] and (size % runs == 0 or loses_groups) for side, size in sizes.items()
    )


def _leading(layer: nn.Module, wanted: _Widths) -> dict[Side, Tensor]:
    """Keep the first channels of each group. Whole groups go once each has one channel left."""
    runs = sections(layer)
    return {
        side: (torch.arange(width // runs) < max(wanted[side] // runs, 1)).repeat(runs)
        for side, width in widths(layer).items()
        if wanted.get(side, width) < width
    }


def _other_architecture(problem: str) -> UserError:
    return UserError(f"the saved model was shrunk from another architecture than this: {problem}")

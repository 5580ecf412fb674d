"""What is to be quantized and how, as data that names layers but holds none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """The integers that stand for one tensor."""

    bits: int = 8
    symmetric: bool = False
    per_channel: bool = False
    averaging: float = 0.01  # how far a range moves towards that of each batch


@dataclass(frozen=True)
class Scheme:
    """The formats around one layer. None leaves that tensor in float."""

    inputs: Format | None = None
    weights: Format | None = None
    outputs: Format | None = None


def is_under(name: str, ancestor: str) -> bool:
    """Whole name parts only: ``layer10`` is not under ``layer1``."""
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


@dataclass(frozen=True)
class Policy:
    """A scheme for the model, and its exceptions by module name or class name."""

    scheme: Scheme
    overrides: tuple[tuple[str, Scheme], ...] = ()
    ignore: tuple[str, ...] = ()
    within: tuple[str, ...] | None = None
    fuse: bool = True
    # The overrides list the only classes to quantize; ``scheme`` serves adds, cats and pools.
    listed_classes_only: bool = False

    def includes(self, name: str) -> bool:
        return self.within is None or any(is_under(name, top) for top in self.within)

    def ignoring(self, name: str, classes: Sequence[str]) -> str | None:
        """The entry that leaves a module in float. ``classes`` holds its ancestors' too."""
        return next((e for e in self.ignore if e in classes or is_under(name, e)), None)

    def override(self, name: str, classes: Sequence[str]) -> Scheme | None:
        """The override for the longest name that contains ``name``, else for one of ``classes``."""
        schemes = dict(self.overrides)
        names = [] if self.listed_classes_only else [e for e in schemes if is_under(name, e)]
        if names:
            return schemes[max(names, key=len)]
        return next((schemes[entry] for entry in classes if entry in schemes), None)

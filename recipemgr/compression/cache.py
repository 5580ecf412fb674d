"""Keeping what was measured of a model, for its next goal."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from recipemgr.model.calling import leaves_in
from recipemgr.utils.files import StrPath, replacing

T = TypeVar("T")

_PREFIX = "measurements-"
_MOST_KEPT = 4  # each holds a few ONNX files
_temporary: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class Cache:
    """A folder for one model, its data and its machine, which ``subject`` must describe in full.

    It lies under ``root``, where the oldest are removed. By default it lasts as long as ``model``.
    """

    def __init__(self, root: StrPath | None, model: nn.Module, subject: Any) -> None:
        if root is None:
            if model not in _temporary:
                _temporary[model] = tempfile.mkdtemp(prefix="recipemgr-")
                weakref.finalize(model, shutil.rmtree, _temporary[model], ignore_errors=True)
            root = _temporary[model]
        self._folder = Path(root).expanduser() / f"{_PREFIX}{digest(subject)}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.touch()
        folders = self._folder.parent.glob(_PREFIX + "[0-9a-f]" * 32)
        for old in sorted(folders, key=lambda folder: -folder.stat().st_mtime)[_MOST_KEPT:]:
            shutil.rmtree(old, ignore_errors=True)

    def path(self, key: Any, suffix: str) -> Path:
        return self._folder / f"{digest(key)}{suffix}"

    def value(self, key: Any, measure: Callable[[], T]) -> T:
        """What ``measure`` gave for ``key`` before, or gives now. It must be JSON."""
        path = self.path(key, ".json")
        if not path.exists():
            text = json.dumps(measure())
            with replacing(path) as partial:
                partial.write_text(text, encoding="utf-8")
        found: T = json.loads(path.read_text(encoding="utf-8"))
        return found


def digest(value: Any) -> str:
    """Of nested containers, with the contents of their tensors."""
    hasher = hashlib.sha256()
    for place, leaf in leaves_in(value):
        if isinstance(leaf, Tensor):
            contents = leaf.detach().cpu().flatten().contiguous().view(torch.uint8)
            hasher.update(contents.numpy().data)
            leaf = (leaf.dtype, leaf.shape)
        hasher.update(repr((place, leaf)).encode())
    return hasher.hexdigest()[:32]

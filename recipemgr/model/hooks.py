"""Module hooks that belong to a run, so that no copy or pickle of the model carries them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn
from torch.utils.hooks import RemovableHandle

Table = Literal["_forward_hooks", "_load_state_dict_pre_hooks"]


class _Ours(partial[Any]):
    """Marks a hook as one that copies leave behind."""


def _reduce_without_ours(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    theirs = [(key, hook) for key, hook in table.items() if not isinstance(hook, _Ours)]
    return OrderedDict, (), None, None, iter(theirs)


class Hooks:
    def __init__(self) -> None:
        self._added: list[tuple[Any, RemovableHandle]] = []

    def add(self, module: nn.Module, kind: Table, hook: Callable[..., Any]) -> None:
        table = getattr(module, kind)
        handle = RemovableHandle(table)
        table[handle.id] = _Ours(hook)
        # Copying and pickling both ask the instance. A subclass in the table's place would
        # orphan the handles of the user's own hooks.
        table.__reduce_ex__ = partial(_reduce_without_ours, table)
        self._added.append((table, handle))

    def remove(self) -> None:
        for table, handle in self._added:
            handle.remove()
            if not any(isinstance(hook, _Ours) for hook in table.values()):
                vars(table).pop("__reduce_ex__", None)
        self._added.clear()

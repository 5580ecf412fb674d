"""Module hooks that belong to a run, so that no copy or pickle of the model carries them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn
from torch.utils.hooks import RemovableHandle

Table = Literal["_forward_hooks", "_load_state_dict_pre_hooks"]


class _Transient(partial[Any]):
    """Marks a hook that is left out of copies and pickles."""


def _reduce_without_transient(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    lasting = [(key, hook) for key, hook in table.items() if not isinstance(hook, _Transient)]
    return OrderedDict, (), None, None, iter(lasting)


class Hooks:
    """A set of module hooks that are added one by one and removed together."""

    def __init__(self) -> None:
        self._added: list[tuple[Any, RemovableHandle]] = []

    def add(self, module: nn.Module, kind: Table, hook: Callable[..., Any]) -> None:
        table = getattr(module, kind)
        handle = RemovableHandle(table)
        table[handle.id] = _Transient(hook)
        # deepcopy and pickle both look __reduce_ex__ up on the instance. Replacing the table by
        # a subclass would break the handles of the user's own hooks.
        table.__reduce_ex__ = partial(_reduce_without_transient, table)
        self._added.append((table, handle))

    def remove(self) -> None:
        for table, handle in self._added:
            handle.remove()
            if not any(isinstance(hook, _Transient) for hook in table.values()):
                vars(table).pop("__reduce_ex__", None)
        self._added.clear()

"""What one whole forward pass shows of the order in which weights are used."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from recipemgr.layerwise.inputs import Use
from recipemgr.layerwise.passes import Pass, Watching, Weights
from recipemgr.model.calling import tensors_in


class Route(Watching):
    """Enter it around a forward pass.

    Attributes:
        uses: How often each watched weight was used.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, self._note)
        self.uses: Counter[str] = Counter()
        self._places: dict[tuple[str, int], int] = {}  # by name, and the number of the use
        self._makers = WeakIdKeyDictionary()  # by output, the name of the weight that gave it
        self._readers: dict[str, set[str | None]] = {}
        self._current: str | None = None

    def place_of(self, paused: Pass) -> tuple[int, str]:
        """Sorts paused passes. One that has left the route, as for another expert, comes first."""
        name = next(iter(paused.uses))
        return self._places.get((name, paused.seen[name]), -1), name

    def used_after(self, names: Container[str]) -> list[str]:
        """The watched weights that were used from the first use of one of ``names`` on."""
        in_order = (name for name, _ in self._places)
        return list(dict.fromkeys(itertools.dropwhile(lambda name: name not in names, in_order)))

    def only_reader_of(self, name: str) -> str | None:
        """The watched weight whose operation is the only one to read this one's output, if any."""
        readers = self._readers.get(name, set())
        return next(iter(readers)) if len(readers) == self.uses[name] == 1 else None

    def _note(self, uses: dict[str, Use]) -> None:
        self.uses.update(uses.keys())
        self._current = name = next(iter(uses))
        self._places[name, self.uses[name]] = len(self._places)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._current = None
        result = super().__torch_function__(func, types, args, kwargs)
        if next(tensors_in(result), None) is not None:
            for tensor in tensors_in((args, kwargs)):
                if tensor in self._makers:
                    self._readers.setdefault(self._makers[tensor], set()).add(self._current)
        if self._current is not None and isinstance(result, Tensor):
            self._makers[result] = self._current
        return result

"""Recording one forward pass: which operation made each tensor, and which operations read it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from recipemgr.layerwise.inputs import Use
from recipemgr.layerwise.passes import Pass, Watching, Weights
from recipemgr.model.calling import tensors_in


@dataclass(eq=False)
class Operation:
    """One call of a torch function that gave a tensor.

    Attributes:
        inputs: The operations that made its operands.
        weights: The watched weights that it used. The last of them gave its result.
        source: The operation that made what the first of those weights was multiplied by.
        readers: The operations that took its result.
        is_view: Whether its result lies in the memory of its first operand.
    """

    inputs: list[Operation]
    weights: list[str] = field(default_factory=list)
    source: Operation | None = None
    readers: list[Operation] = field(default_factory=list)
    is_view: bool = False


class Dataflow(Watching):
    """Records the operations of the forward passes that run while it is entered."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, self._note)
        self.operations: list[Operation] = []
        self._producers = WeakIdKeyDictionary()
        self._current = Operation([])

    def producer_of(self, tensor: Tensor) -> Operation | None:
        """Return the operation that made ``tensor``, or that last changed it in place."""
        producer: Operation | None = self._producers.get(tensor)
        return producer

    def _note(self, uses: dict[str, Use]) -> None:
        self._current.weights = list(uses)
        self._current.source = self.producer_of(next(iter(uses.values())).source)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = filter(None, map(self.producer_of, tensors_in((args, kwargs))))
        self._current = operation = Operation(list(inputs))
        result = super().__torch_function__(func, types, args, kwargs)
        if results := list(tensors_in(result)):  # otherwise it only asked for a shape or the like
            self.operations.append(operation)
            operation.is_view = bool(args) and _shares_memory(args[0], results[0])
            for producer in operation.inputs:
                producer.readers.append(operation)
            for tensor in results:
                self._producers[tensor] = operation
        return result


def _shares_memory(operand: Any, result: Tensor) -> bool:
    if not isinstance(operand, Tensor) or not operand.layout == result.layout == torch.strided:
        return False
    return not (operand.is_nested or result.is_nested) and operand.data_ptr() == result.data_ptr()


class WeightOrder:
    """The order in which one recorded forward pass used the watched weights.

    Attributes:
        uses: How often each was used.
    """

    def __init__(self, flow: Dataflow) -> None:
        self.uses: Counter[str] = Counter()
        self._places: dict[tuple[str, int], int] = {}  # by name, and the number of the use
        self._readers: dict[str, set[str | None]] = {}
        for operation in (each for each in flow.operations if each.weights):
            self.uses.update(names := operation.weights)
            self._places[names[0], self.uses[names[0]]] = len(self._places)
            self._readers[names[-1]] = {next(iter(r.weights), None) for r in operation.readers}

    def place_of(self, paused: Pass) -> tuple[int, str]:
        """Give a key that sorts paused passes by how far they have come.

        A pass that has taken an unrecorded branch, such as another expert, sorts first.
        """
        name = next(iter(paused.uses))
        return self._places.get((name, paused.seen[name]), -1), name

    def used_after(self, names: Container[str]) -> list[str]:
        """List the watched weights that were used from the first use of one of ``names`` on."""
        in_order = (name for name, _ in self._places)
        return list(dict.fromkeys(itertools.dropwhile(lambda name: name not in names, in_order)))

    def only_reader_of(self, name: str) -> str | None:
        """Name the watched weight whose operation alone reads this one's output, if any does."""
        readers = self._readers.get(name, set())
        return next(iter(readers)) if len(readers) == self.uses[name] == 1 else None

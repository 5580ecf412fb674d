"""Forward passes that can be paused where they use a weight, and resumed later.

A thread is the only way to suspend a user's ``forward`` in the middle. The threads take turns and
never run together, so results are deterministic.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recipemgr.errors import UserError
from recipemgr.layerwise.inputs import READERS, Use
from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import device_of, map_tensors, tensors_in
from recipemgr.quantization.control import suspended

_MOST_LENT = 1 << 30  # bytes, for a long stretch of the model with no layer to compress


class Weights:
    """Recognizes the weights to watch, and lends the model's tensors to the computing device."""

    def __init__(self, calibration: Calibration, watched: Mapping[str, Tensor]) -> None:
        model = calibration.model
        self.device = calibration.device
        # By address and size, so that a transposed view of a weight is recognized too.
        self._names = {(t.data_ptr(), t.numel()): name for name, t in watched.items()}
        owned = itertools.chain(model.parameters(), model.buffers())
        self._owned = {id(tensor) for tensor in owned}
        self._lent: dict[int, Tensor] = {}
        self._homes: dict[int, int] = {}

    def name_of(self, weight: Tensor) -> str | None:
        address = weight.data_ptr()
        return self._names.get((self._homes.get(address, address), weight.numel()))

    def on_device(self, arguments: Any) -> Any:
        return arguments if self.device is None else map_tensors(arguments, self._lend)

    def _lend(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._owned and id(tensor) not in self._lent:
            lent = self._lent[id(tensor)] = tensor.to(self.device)
            self._homes[lent.data_ptr()] = tensor.data_ptr()
        return self._lent.get(id(tensor), tensor)

    @property
    def bytes_lent(self) -> int:
        return sum(tensor.nbytes for tensor in self._lent.values())

    def recall(self) -> None:
        """Free the copies on the device, which may also be out of date."""
        self._lent.clear()
        self._homes.clear()


class Watching(TorchFunctionMode):
    """Calls ``before`` with each operation's uses of watched weights, by their names.

    A pass that is ``alone`` has no use for a weight on the device once it has moved on.
    """

    def __init__(
        self, weights: Weights, before: Callable[[dict[str, Use]], None], alone: bool = True
    ) -> None:
        super().__init__()
        self._weights, self._before, self._alone = weights, before, alone

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weights, kwargs = self._weights, kwargs or {}
        if reader := READERS.get(func):
            named = ((weights.name_of(use.weight), use) for use in reader(*args, **kwargs))
            if uses := {name: use for name, use in named if name is not None}:
                self._before(uses)
            if self._alone or weights.bytes_lent > _MOST_LENT:
                weights.recall()
        args, kwargs = weights.on_device((args, kwargs))
        return func(*args, **kwargs)


@contextmanager
def in_float(calibration: Calibration) -> Iterator[None]:
    """Prepare the model for inference, with its quantizers passing values through."""
    with calibration.inference(), suspended(calibration.model):
        yield


def lending(calibration: Calibration) -> AbstractContextManager[Any]:
    """Compute on the calibration's device, if it has one, although the model is elsewhere."""
    if calibration.device is None:
        return nullcontext()
    return Watching(Weights(calibration, {}), lambda uses: None)


def first_outputs(calibration: Calibration, watching: Watching | None = None) -> list[Tensor]:
    """Return the float model's floating-point outputs on the first batch."""
    with in_float(calibration), watching or lending(calibration):
        output = calibration.output(calibration.batches[0])
    floats = (tensor for tensor in tensors_in(output) if tensor.is_floating_point())
    return [tensor.float().nan_to_num(0, 0, 0) for tensor in floats]


class _Abandoned(BaseException):
    """Unwinds a pass that is no longer needed."""


class Pass:
    """One batch on its way through the model. It runs only during ``advance``.

    Attributes:
        uses: The uses of watched weights that it is paused before. Empty once it has ended.
        seen: How often it has reached each of them.
    """

    def __init__(
        self,
        calibration: Calibration,
        batch: Any,
        weights: Weights,
        modules: Mapping[str, nn.Module],
    ) -> None:
        self.uses: dict[str, Use] = {}
        self.seen: Counter[str] = Counter()
        self._modules = modules
        self._error: BaseException | None = None
        self._abandoned = False
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        device = calibration.device or device_of(calibration.model)
        contexts = [
            torch.no_grad(),
            *_like_this_thread(device),
            Watching(weights, self._pause, alone=False),
        ]
        self._thread = threading.Thread(
            target=self._run, args=(contexts, calibration.run, batch), daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            raise UserError(
                f"each calibration batch needs threads of its own, and the system allows no more "
                f"({error}): give fewer, larger batches, or lower num_calibration_steps"
            ) from error

    def advance(self) -> None:
        """Run until the next use of a watched weight, or to the end."""
        self.uses = {}
        self._may_run.release()
        self._has_paused.acquire()
        if self._error is not None:
            raise self._error

    def abandon(self) -> None:
        self._abandoned = True
        self._may_run.release()
        self._thread.join()

    def _run(
        self, contexts: Sequence[AbstractContextManager[Any]], run: Callable[[Any], Any], batch: Any
    ) -> None:
        try:
            with ExitStack() as stack:
                self._wait()
                for context in contexts:
                    stack.enter_context(context)
                run(batch)
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._has_paused.release()

    def _pause(self, uses: dict[str, Use]) -> None:
        # A forward that is under way may keep values on its module, as the other passes will.
        parts = next(iter(uses)).split(".")
        callers = (self._modules[".".join(parts[:depth])] for depth in range(len(parts)))
        attributes = {module: dict(vars(module)) for module in callers}
        self.uses = uses
        self.seen.update(uses.keys())
        self._has_paused.release()
        self._wait()
        for module, values in attributes.items():
            vars(module).update(values)

    def _wait(self) -> None:
        self._may_run.acquire()
        if self._abandoned:
            raise _Abandoned


def _like_this_thread(device: torch.device | None) -> list[AbstractContextManager[Any]]:
    """List the settings of this thread that a new thread does not inherit."""
    contexts: list[AbstractContextManager[Any]] = []
    if device is not None and device.type == "cuda":
        contexts.append(torch.cuda.device(device))
    if device is not None and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        contexts.append(torch.autocast(device.type, dtype, cache_enabled=False))
    return contexts

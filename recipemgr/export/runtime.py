"""Opening an exported file in the engine or in ONNX Runtime, and timing it.

Importing this module does not import torch. Only ``Session`` and ``latency``, which take tensors,
need it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from recipemgr.errors import MissingExtraError
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_runtime import int8_overflows, open_session
from recipemgr.utils.timing import clock_for, in_turns

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Session", "int8_overflows", "latency"]

Run = Callable[[], object]
Runtime = Literal["engine", "onnxruntime"]
RUNTIME_NAMES = {"engine": "recipemgr's engine", "onnxruntime": "ONNX Runtime"}
# A comparison lasts for so many of the baseline's calls, and within so many seconds.
_LEAST_CALLS, _MOST_CALLS = 60, 1000
_LEAST_SECONDS, _MOST_SECONDS = 0.5, 12
_PRECISE = 0.02  # the standard error at which it may end early, as a fraction of the speed-up


def best_runtime() -> Runtime:
    """Choose the engine if its extra is installed, and otherwise ONNX Runtime."""
    with contextlib.suppress(MissingExtraError):
        import recipemgr.engine  # noqa: F401

        return "engine"
    return "onnxruntime"


def open_file(path: StrPath, threads: int = 1, runtime: Runtime | None = None) -> Any:
    """Open an ONNX file in ``runtime``, by default the best one that is installed.

    Either way the result has the methods of an ``InferenceSession``, and takes numpy arrays.
    """
    if (runtime or best_runtime()) == "onnxruntime":
        return open_session(path, threads, shares_cores=True)
    from recipemgr.engine import Engine

    return Engine(path, threads)


class Stopwatch:
    """Times ONNX files against a baseline file, which runs in ONNX Runtime.

    Args:
        dense: The baseline, usually the dense model.
        inputs: An array for each input of the baseline, by name. Others are ignored.
        runtime: Where ``run_of`` opens the other files, by default in the best one installed.
        threads: How many threads each file may use.
    """

    def __init__(
        self,
        dense: StrPath,
        inputs: Mapping[str, Any],
        runtime: Runtime | None = None,
        threads: int = 1,
    ) -> None:
        self.runtime, self.threads = runtime or best_runtime(), threads
        self._dense = open_file(dense, threads, "onnxruntime")
        self.feeds = {value.name: inputs[value.name] for value in self._dense.get_inputs()}
        self._clock = clock_for(threads)

    @functools.cached_property
    def dense_seconds(self) -> float:
        """The median time of one call of the baseline."""
        return in_turns([self._run_dense], _LEAST_SECONDS, self._clock)[0]

    def _run_dense(self) -> None:
        self._dense.run(None, self.feeds)

    def run_of(self, path: StrPath, runtime: Runtime | None = None) -> Run:
        """Open a file, and return a function that runs it once on the inputs."""
        session = open_file(path, self.threads, runtime or self.runtime)
        return lambda: session.run(None, self.feeds)

    def speedups(self, *runs: Run) -> list[float]:
        """Measure how many times as fast as the baseline each function is.

        A busy machine is timed for longer, as one unlucky figure makes a search prune too much.
        """
        for run in runs:
            run()  # the engine's first call makes its plan
        least = min(max(_LEAST_SECONDS, _LEAST_CALLS * self.dense_seconds), _MOST_SECONDS)
        most = min(_MOST_SECONDS, _MOST_CALLS * self.dense_seconds)
        start, rounds = self._clock(), list[list[float]]()
        while (spent := self._clock() - start) < least or (spent < most and not is_precise(rounds)):
            dense, *others = in_turns([self._run_dense, *runs], 0, self._clock)
            rounds.append([dense / other for other in others])
        return [statistics.geometric_mean(own) for own in zip(*rounds, strict=True)]

    def relative_latency(self, run: Run) -> float:
        """Measure a function's time as a fraction of the baseline's."""
        return 1 / self.speedups(run)[0]


def is_precise(rounds: Sequence[Sequence[float]]) -> bool:
    """Tell whether the rounds agree well enough on the speed-up of each file."""
    return len(rounds) > 2 and all(
        statistics.stdev(own) / math.sqrt(len(own)) <= _PRECISE * statistics.fmean(own)
        for own in zip(*rounds, strict=True)
    )


class Session:
    """An ONNX file that is called like a model. It runs in ONNX Runtime, on the CPU.

    Call it with tensors, in the order of the file's inputs or by name. It returns a tensor, or
    a tuple if the file has several outputs. ONNX Runtime's other options keep their defaults.

    Args:
        model: The path of an ONNX file, or its bytes.
        threads: The number of threads that one operator may use.

    Raises:
        UserError: If the ``onnx`` extra is not installed.

    Example:
        >>> logits = Session("model.onnx")(torch.randn(8, 3, 224, 224))  # doctest: +SKIP
    """

    def __init__(self, model: StrPath | bytes, threads: int = 1) -> None:
        self._session = open_session(model, threads)
        self._input_names = [value.name for value in self._session.get_inputs()]

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Run the file once.

        Args:
            inputs: A tensor for each of the file's inputs, by name.

        Returns:
            All outputs, in the file's order.
        """
        import torch

        feed = {name: tensor.numpy(force=True) for name, tensor in inputs.items()}
        return [torch.from_numpy(output) for output in self._session.run(None, feed)]

    def __call__(self, *inputs: Tensor, **named: Tensor) -> Any:
        """The output, or a tuple if there are several."""
        outputs = self.run(dict(zip(self._input_names, inputs, strict=False)) | named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def latency(function: Callable[..., object], *inputs: Tensor, seconds: float = 0.3) -> float:
    """Time a model or a ``Session``, without gradients and after warming it up.

    Args:
        function: What to call.
        *inputs: Its arguments.
        seconds: How long to keep calling it. It is called at least five times.

    Returns:
        The median time of one call, in seconds.

    Example:
        >>> latency(torch.nn.Linear(8, 8), torch.randn(1, 8), seconds=0.01) < 1
        True
    """
    import torch

    with torch.no_grad():
        return in_turns([functools.partial(function, *inputs)], seconds)[0]

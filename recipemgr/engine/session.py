"""The public face of the engine."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from recipemgr.engine import costs
from recipemgr.engine.graph.layers import find_layers
from recipemgr.engine.graph.reading import Unsupported, read_graph
from recipemgr.engine.kernels.targets import host_targets
from recipemgr.engine.plans import Planner
from recipemgr.engine.runtime.dispatch import Dispatcher
from recipemgr.engine.runtime.profile import (
    Profile,
    Row,
    layers_in_runtime,
    profile_of,
    summary_of,
    whole_file_row,
)
from recipemgr.engine.runtime.regions import open_in_runtime, run_session
from recipemgr.engine.runtime.selfcheck import passes
from recipemgr.engine.runtime.signature import Metadata, Signature, ValueInfo
from recipemgr.errors import UserError, warn
from recipemgr.utils.files import StrPath
from recipemgr.utils.garbage import collection_paused
from recipemgr.utils.onnx_runtime import onnxruntime, open_session


class Engine:
    """Runs an ONNX file on the CPU, and skips the zeros of its weights.

    It stands in for ONNX Runtime's ``InferenceSession``. What it does not support, or would run
    slower, it hands to ONNX Runtime. A transformer, or a convolutional model that takes images
    of any size, is compiled when it is opened, for inputs of every shape. Where a shape recurs, one
    call takes longer, to tune the kernels for it. Other models make a plan in the first call at
    each shape, but their larger batches share one. Calls from several Python threads are safe.

    Args:
        path: The ONNX file.
        threads: How many threads one call may use.
        skip_padding: Promise that you read no output at a token that the attention mask hides.
            The engine then does not compute those tokens, and leaves zeros there. Where the file
            itself pools the tokens, padding is skipped without this.

    Raises:
        UserError: If the file is missing or damaged, or ONNX Runtime cannot run it either.

    Example:
        >>> engine = Engine("model.onnx")  # doctest: +SKIP
        >>> logits = engine(images)  # doctest: +SKIP
        >>> (logits,) = engine.run(None, {"input": images.numpy()})  # doctest: +SKIP
        >>> print(engine.profile(images))  # doctest: +SKIP
    """

    @collection_paused()
    def __init__(self, path: StrPath, threads: int = 1, *, skip_padding: bool = False) -> None:
        if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or threads < 1:
            raise UserError(f"threads must be a whole number of at least 1, not {threads!r}")
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"give the path of an ONNX file, not a {type(path).__name__} object")
        path, threads = Path(path).expanduser(), int(threads)
        # ONNX Runtime reads the file first, so that the engine sees only valid graphs.
        with _reading(path):
            self._signature = Signature(open_session(path, optimized=False))
        self._model_path = str(path)  # as in a session, where Optimum reads it
        self._dispatcher: Dispatcher | None = None
        self._target = next(iter(host_targets()), None)
        self._layers: list[Row] = []
        model: Path | bytes = path
        try:
            planner = self._planner(path, threads)
            dispatcher, layers = Dispatcher(planner, threads, skip_padding), planner.layers.values()
            if dispatcher.token_plan or any(costs.could_gain(x, planner.target) for x in layers):
                dispatcher.plan_for_all_sizes(
                    {x.name: (x.dtype, x.sizes) for x in self._signature.inputs if x.dtype}
                )
                self._dispatcher = dispatcher
            else:
                _, refused = find_layers(planner.graph)
                self._layers = layers_in_runtime(planner.graph.nodes, planner, refused)
                self._reason = summary_of(self._layers) or "the file has no layer with weights"
                if any(layer.is_quantized for layer in planner.layers.values()):
                    model = planner.graph.original().SerializeToString()  # guarded only if need be
        except Unsupported as reason:
            self._reason = str(reason)
        except MemoryError:
            raise
        except Exception as error:  # a fault of ours must not stop a valid file from running
            warn(f"ONNX Runtime runs this file, as the engine failed to read it: {error!r}")
            self._reason = "the engine failed to read it"
        if self._dispatcher is None:
            with _reading(path):
                self._session = open_in_runtime(model, threads)

    def _planner(self, path: Path, threads: int) -> Planner:
        if self._target is None:
            raise Unsupported("the engine has no kernels for this CPU, or may not run them")
        if any(value.dtype is None for value in self._signature.inputs):
            raise Unsupported("an input is not a tensor of numbers")
        return Planner(read_graph(path), self._target, threads, passes)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Engine cannot be pickled or copied, as it holds machine code: pass the path of "
            "its file, and open that in each process"
        )

    @property
    def _sess(self) -> Any:
        """What ``onnxruntime.IOBinding`` asks of a session. Optimum makes one, used or not."""
        return (self._dispatcher.session if self._dispatcher else self._session)._sess

    @property
    def packs_tokens(self) -> bool:
        """Whether padding costs nothing in this file, so that texts need no sorting by length."""
        plan = self._dispatcher and self._dispatcher.token_plan
        return bool(plan and plan.binder.skips_padding)

    def get_providers(self) -> list[str]:
        """Name the devices that the engine runs on, for code that asks a session.

        Returns:
            ``["CPUExecutionProvider"]``.
        """
        return ["CPUExecutionProvider"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Give the options of each of ``get_providers()``, for code that asks a session.

        Returns:
            An empty dict for the CPU, by its name.
        """
        return {provider: {} for provider in self.get_providers()}

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """List the weights that a call may replace, by giving them as inputs.

        Returns:
            For each, its ``name``, ``type`` and ``shape``, as ONNX Runtime gives them.
        """
        return list(self._signature.overridable)

    def get_inputs(self) -> list[ValueInfo]:
        """List the file's inputs.

        Returns:
            For each, its ``name``, ``type`` and ``shape``, as ONNX Runtime gives them.
        """
        return list(self._signature.inputs)

    def get_outputs(self) -> list[ValueInfo]:
        """List the file's outputs.

        Returns:
            For each, its ``name``, ``type`` and ``shape``, as ONNX Runtime gives them.
        """
        return list(self._signature.outputs)

    def get_modelmeta(self) -> Metadata:
        """Give the file's metadata.

        Returns:
            Its ``custom_metadata_map``, ``producer_name`` and so on, as ONNX Runtime gives them.
        """
        return copy.deepcopy(self._signature.metadata)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Run the model, as ``InferenceSession.run`` does.

        Args:
            output_names: The outputs to return, or None for all.
            input_feed: An array for each input, by name.
            run_options: ONNX Runtime's ``RunOptions``, which are ignored, as they change no result.

        Returns:
            A new array for each output.

        Raises:
            UserError: If an input is missing, or has a shape or type that the model cannot take.
        """
        if getattr(run_options, "terminate", False):
            raise UserError("the call was cancelled, as run_options.terminate is set")
        if self._dispatcher is None:
            try:  # ONNX Runtime checks the call itself. Our checks only give a clearer error.
                outputs: list[Any] = self._session.run(output_names, input_feed)
            except Exception:
                return self._checked_run(output_names, input_feed)
            return outputs
        return self._checked_run(output_names, input_feed)

    def _checked_run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        names = self._signature.checked_outputs(names)
        feeds = self._signature.checked(feeds)
        if self._dispatcher is None:
            return run_session(self._session, names, feeds)
        if len(feeds) > len(self._signature.inputs):  # an initializer is overridden
            return run_session(self._dispatcher.session, names, feeds)
        return self._dispatcher.run(names, feeds)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run the model as a function.

        Args:
            *inputs: Arrays or torch tensors, in the order of ``get_inputs()``.
            **named: The same, by name.

        Returns:
            The output, or a tuple if there are several. They are tensors if an input was.

        Raises:
            UserError: If an input is missing, or has a shape or type that the model cannot take.
        """
        outputs = self.run(None, self._feeds(inputs, named))
        if any(map(_is_tensor, (*inputs, *named.values()))):
            as_tensor = sys.modules["torch"].from_numpy
            outputs = [as_tensor(out) if isinstance(out, np.ndarray) else out for out in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Say what runs where and why, with each layer's sparsity and time.

        Args:
            *inputs: Arrays or torch tensors, in the order of ``get_inputs()``.
            **named: The same, by name.

        Returns:
            An object that prints as a table. Each of its ``rows`` has a ``name``, ``operator``,
            ``runs_in``, ``sparsity``, ``seconds`` and ``note``.

        Raises:
            UserError: If an input is missing, or has a shape or type that the model cannot take.
        """
        feeds = self._signature.checked(self._feeds(inputs, named))
        self.run(None, feeds)
        if self._dispatcher and len(feeds) == len(self._signature.inputs):
            return profile_of(self._dispatcher, feeds)
        reason = "an initializer is overridden" if self._dispatcher else self._reason
        whole = whole_file_row(lambda: self.run(None, feeds), reason)
        return Profile([whole, *self._layers], self._target.name if self._target else None)

    def _feeds(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = self._signature.input_names
        feeds = dict(zip(names, inputs, strict=False))
        if len(inputs) > len(names) or not feeds.keys().isdisjoint(named):
            raise UserError(f"give each of the model's inputs once: {', '.join(names)}")
        return {name: _array(name, value) for name, value in (feeds | dict(named)).items()}


def _is_tensor(value: object) -> bool:
    """Recognize a torch tensor without importing torch, which its maker has already done."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _array(name: str, value: Any) -> Any:
    try:
        return value.numpy(force=True) if _is_tensor(value) else value
    except (TypeError, RuntimeError) as error:  # such as bfloat16, sparse, or with no data
        raise UserError(f"the input {name!r} cannot be read as an array: {error}") from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn ONNX Runtime's refusal of the file into a ``UserError``."""
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    onnxruntime()  # if it is not installed, that is no fault of the file
    try:
        yield
    except Exception as error:  # its errors have no base of their own
        if isinstance(error, MemoryError) or "bad_alloc" in str(error):
            raise MemoryError(f"there is not enough memory to open {path}") from error
        raise UserError(
            f"{path} is damaged, or no ONNX model that can run here: {error}"
        ) from error

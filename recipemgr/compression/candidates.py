"""One model under study: building its variants, and measuring them and their layers."""

from __future__ import annotations

import dataclasses
import math
import platform
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from torch import nn

from recipemgr.compression import routes
from recipemgr.compression import sensitivity as harm
from recipemgr.compression.cache import Cache
from recipemgr.compression.latency import LayerTimer, Runtime, Stopwatch
from recipemgr.compression.plan import BLOCK4, CHANNEL, UNSTRUCTURED, Allocation
from recipemgr.compression.progress import Progress
from recipemgr.compression.recipe_text import one_shot_draft
from recipemgr.compression.routes import Channels, Route
from recipemgr.compression.samples import Samples, squared_error, variances
from recipemgr.errors import UserError, nearest, require, warn
from recipemgr.export.onnx import export_onnx
from recipemgr.export.signature import FlatModel
from recipemgr.layerwise.layers import body_of, layers_of
from recipemgr.model.calling import copy_model, device_of, to_device
from recipemgr.model.multiplications import count_multiplications
from recipemgr.model.names import Targets, unwrap
from recipemgr.quantization import is_quantized
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.structure.coupling import find_coupling
from recipemgr.structure.shrink import shrink
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_runtime import onnxruntime
from recipemgr.utils.text import counted
from recipemgr.utils.version import __version__

DENSE, INT8 = Allocation(), Allocation(quantized=True)
# A base is tried for each of these, with the layers in float whose rounding does more harm.
_HARMFUL = (0.02, 0.002)
_PRUNED = 0.25  # fewer zeros than this are taken to be chance
_SLOWER, _WORTH_SAVING = 1.2, 0.03  # than in float; of the time of all layers


class Workshop:
    """It works on a copy of the model, and measures nothing twice.

    Times are shares of the dense float model's time in ONNX Runtime. A base is an allocation
    that prunes nothing.

    Args:
        holds_out: Whether the held-out batches must stay out of calibration, to be scored on.
    """

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        example: Any,
        *,
        holds_out: bool,
        runtime: Runtime,
        threads: int,
        cache: StrPath | None,
        progress: Progress,
    ) -> None:
        _check(model, runtime, threads)
        self.model = copy_model(unwrap(model), "compressing").eval()
        self.model.zero_grad()
        self.targets, self.samples, self.progress = Targets(self.model), samples, progress
        self.runtime, self.threads = runtime, threads
        self.batches = samples.fitting if holds_out else samples.batches
        example = samples.first_input() if example is None else example
        self.example = to_device(example, device_of(self.model))
        self._work = count_multiplications(self.model, self.example, self.targets.prunable)
        if not self._work.total():
            raise UserError("the model multiplies by no Linear or Conv weight: nothing to compress")
        self.dense_outputs = samples.outputs(self.model)
        self._variances = variances(self.dense_outputs)
        harm.check_variances(self._variances)

        data = (samples.batches, len(self.batches), self.example)
        machine = (platform.uname(), __version__, onnxruntime().__version__, runtime, threads)
        subject = (str(self.model), self.model.state_dict(), self.dense_outputs, data, machine)
        self._cache = Cache(cache, model, subject)
        self._timers: dict[Any, LayerTimer] = {}
        self._built: dict[Allocation, tuple[nn.Module, list[str]]] = {DENSE: (self.model, [])}
        self._rehearsed: dict[Allocation, float] = {}

    # Whole models

    def recipe(self, allocation: Allocation, heading: str = "") -> str:
        return one_shot_draft(self.targets, allocation, len(self.batches), heading)

    def built(self, allocation: Allocation) -> tuple[nn.Module, list[str]]:
        """The model that the allocation's recipe gives, and the warnings that came with it."""
        if allocation not in self._built:
            self.progress.say(f"Applying {self.label(allocation)}")
            with _caught_warnings() as messages:
                model = self._applied(self.recipe(allocation), allocation)
            self._built[allocation] = model, messages
        return self._built[allocation]

    def has_built(self, allocation: Allocation) -> bool:
        return allocation in self._built

    def _applied(self, recipe: str, allocation: Allocation) -> nn.Module:
        model = copy_model(self.model, "compressing")
        inputs = {"example_input": self.example} if allocation.shrinks else {}
        manager = ScheduledModifierManager.from_yaml(recipe)
        manager.apply(model, calibration_dataloader=self.batches, **inputs)
        return shrink(model, self.example) if allocation.shrinks else model

    def label(self, allocation: Allocation) -> str:
        kind = "INT8" if allocation.quantized else "float"
        kind += f" ({len(allocation.in_float)} in float)" if allocation.in_float else ""
        if allocation.shrinks:
            lost = sum(cut.sparsity * self._channels[n].width for n, cut in allocation.cuts.items())
            return f"{kind}, {counted(round(lost), 'channel')} cut"
        if not allocation.cuts:
            return f"{kind}, as sparse as it was" if self.sparse_weights else f"dense {kind}"
        sizes = {name: self.targets.prunable[name].numel() for name in allocation.cuts}
        zeros = sum(cut.sparsity * sizes[name] for name, cut in allocation.cuts.items())
        return f"{kind}, {counted(len(sizes), 'layer')} {zeros / sum(sizes.values()):.0%} sparse"

    def _export(self, model: nn.Module, path: Path) -> Path:
        with _caught_warnings():  # they are for the user's own export
            return export_onnx(model, self.example, path).path

    def _file(self, base: Allocation) -> Path:
        path = self._cache.path(_key(base), ".onnx")
        if not path.exists():
            model, _ = self.built(base)
            self.progress.say(f"Exporting {self.label(base)}")
            self._export(model, path)
        return path

    @cached_property
    def stopwatch(self) -> Stopwatch:
        path, inputs = self._file(DENSE), FlatModel(self.model, self.example, None).example
        arrays = {name: tensor.numpy(force=True) for name, tensor in inputs.items()}
        return Stopwatch(path, arrays, self.runtime, self.threads)

    def measured_time(self, allocation: Allocation) -> float:
        """Of the exported file, timed now."""
        if allocation.cuts:
            model, _ = self.built(allocation)
            self.progress.say(f"Exporting and timing {self.label(allocation)}")
            return self._time_of(model)
        path = self._file(allocation)
        self.progress.say(f"Timing {self.label(allocation)}")
        return self.stopwatch.share(self.stopwatch.run_of(path))

    def _time_of(self, model: nn.Module) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path = self._export(model, Path(folder) / "model.onnx")
            return self.stopwatch.share(self.stopwatch.run_of(path))

    def rehearsed_time(self, allocation: Allocation) -> float:
        """Of a file with the same shapes and as many zeros, which is much quicker to make."""
        if allocation not in self._rehearsed:
            self._rehearsed[allocation] = time = self._rehearse(allocation)
            self.progress.say(f"{self.label(allocation)} would be {1 / time:.2f} times as fast")
        return self._rehearsed[allocation]

    def _rehearse(self, allocation: Allocation) -> float:
        if allocation.shrinks:
            with _caught_warnings():
                recipe = one_shot_draft(self.targets, allocation, 1, refits=False)
                model = self._applied(recipe, allocation)
            return self._time_of(model)
        return self.stopwatch.share(self.timer(allocation).run_with(allocation.cuts))

    # Bases

    @cached_property
    def sparse_weights(self) -> list[str]:
        """Those that were pruned before the search."""
        weights = self.targets.prunable.items()
        return [name for name, w in weights if w.count_nonzero() < (1 - _PRUNED) * w.numel()]

    @cached_property
    def unchanged(self) -> Route:
        """The model as it is, which is faster in the engine if it has zeros to skip."""
        may_gain = self.runtime == "engine" and self.sparse_weights
        return self._measured(DENSE) if may_gain else Route(DENSE, 1.0, {})

    @cached_property
    def bases(self) -> list[Route]:
        """Float, INT8, and INT8 but for the layers that it slows or harms."""
        self._file(DENSE)  # a model that cannot be exported at all must not be blamed on INT8
        found = [self.unchanged]
        try:
            found.append(self._measured(INT8))
        except UserError as error:
            warn(f"INT8 is left out of the search: {error}")
            return found
        harms = self._rounding_harms() if found[-1].base.harm > min(_HARMFUL) else {}
        slowed, layers = self._slowed(), [name.rpartition(".")[0] for name in self.targets.prunable]
        for most in _HARMFUL:
            spared = [name for name in layers if name in slowed or harms.get(name, 0) > most]
            base = Allocation(True, tuple(dict.fromkeys(spared)))
            if len(spared) < len(layers) and all(base != route.base for route in found):
                found.append(self._measured(base))
        return found

    def _measured(self, base: Allocation) -> Route:
        def measure() -> list[float]:
            outputs = self.samples.outputs(self.built(base)[0])
            return [self.measured_time(base), squared_error(self.dense_outputs, outputs)]

        time, error = self._cache.value(("base", _key(base)), measure)
        self.progress.say(f"{self.label(base)} is {1 / time:.2f} times as fast, error {error:.2%}")
        return Route(dataclasses.replace(base, harm=error), time, {})

    def _rounding_harms(self) -> dict[str, float]:
        def measure() -> dict[str, float]:
            model, _ = self.built(INT8)
            self.progress.say("Measuring the harm of INT8 to each layer")
            return harm.rounding_harms(model, self.samples, self._variances)

        return self._cache.value("rounding", measure)

    def _slowed(self) -> set[str]:
        if self.runtime != "engine":
            return set()
        floats, integers = (self._layer_times(base, []) for base in (DENSE, INT8))
        losses = {
            name: time - floats[name][0]
            for name, (time,) in integers.items()
            if name in floats and time > _SLOWER * floats[name][0]
        }
        is_worth_it = sum(losses.values()) > _WORTH_SAVING * sum(t for (t,) in integers.values())
        return {name.rpartition(".")[0] for name in losses if is_worth_it}

    # Layers

    def timer(self, base: Allocation) -> LayerTimer:
        if _key(base) not in self._timers:
            layers = layers_of(self.targets)
            used = {name: layers[name].shape for name, count in self._work.items() if count}
            shapes = {name: (shape[0], math.prod(shape[1:])) for name, shape in used.items()}
            path = self._file(Allocation(base.quantized, base.in_float))
            self._timers[_key(base)] = LayerTimer(path, shapes, self.stopwatch)
        return self._timers[_key(base)]

    def _layer_times(self, base: Allocation, patterns: list[str]) -> dict[str, list[float]]:
        def measure() -> dict[str, list[float]]:
            self.progress.say(f"Timing each layer of {self.label(base)}")
            return self.timer(base).shares(routes.timed_cuts(patterns))

        return self._cache.value(("layers", _key(base), patterns), measure)

    @cached_property
    def _channels(self) -> dict[str, Channels]:
        def measure() -> dict[str, Any]:
            self.progress.say("Tracing the channels")
            groups = find_coupling(self.model, self.example).groups
            found = routes.removable_channels(self.model, groups)
            return {name: vars(channels) for name, channels in found.items()}

        try:
            return {n: Channels(**f) for n, f in self._cache.value("channels", measure).items()}
        except UserError as error:
            warn(f"cutting channels is left out of the search: {error}")
            return {}

    @cached_property
    def harms(self) -> routes.Harms:
        body = body_of(self.targets) if self.runtime == "engine" else {}
        wanted = {name: [UNSTRUCTURED, BLOCK4] for name in body if self._work[name]}
        for name in self._channels:
            wanted.setdefault(name, []).append(CHANNEL)

        def measure() -> routes.Harms:
            advance = self.progress.counter("Measuring the harm of pruning each layer", len(wanted))
            return harm.pruning_harms(self.model, self.samples, self._variances, wanted, advance)

        return self._cache.value(("pruning", wanted), measure) if wanted else {}

    def routes_from(self, start: Route) -> Iterator[Route]:
        """By zeros, which only the engine skips, and by fewer channels."""
        base = start.base
        if self.runtime == "engine":
            patterns = routes.zero_patterns(base)
            times = self._layer_times(base, patterns)
            harms = {name: own for name, own in self.harms.items() if UNSTRUCTURED in own}
            if options := routes.zero_options(patterns, times, harms):
                yield Route(base, start.time, options)
        shares = {name: start.time * work / self._work.total() for name, work in self._work.items()}
        if options := routes.channel_options(self._channels, shares, self.harms):
            yield Route(base, start.time, options)


def _check(model: nn.Module, runtime: str, threads: int) -> None:
    if runtime not in (valid := get_args(Runtime)):
        problem = f"must be {' or '.join(valid)}, not {runtime!r}"
        raise UserError(problem, suggestion=nearest(runtime, valid), setting="runtime")
    if isinstance(threads, bool) or not isinstance(threads, int) or threads < 1:
        raise UserError(f"must be a whole number of at least 1, not {threads!r}", setting="threads")
    if is_quantized(model):
        raise UserError("the model is quantized already: the search starts from a float one")
    require("onnxscript", "onnx")
    if runtime == "engine":
        require("llvmlite", "engine")


def _key(allocation: Allocation) -> tuple[bool, tuple[str, ...]]:
    return allocation.quantized, allocation.in_float


@contextmanager
def _caught_warnings() -> Iterator[list[str]]:
    """Holds back the warnings of a variant that the user may never see."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is UserWarning]

"""Measuring a model: what each of its layers costs, and how sensitive it is."""

from __future__ import annotations

import itertools
import platform
import tempfile
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from torch import nn

from recipemgr.compression.baseline import dense_int8
from recipemgr.compression.cache import Cache
from recipemgr.compression.candidates import Built, CandidateBuilder
from recipemgr.compression.exported import ExportedModel, feeds_of
from recipemgr.compression.latency import WHOLE, Feeds, FileTimer, LayerTimer
from recipemgr.compression.levers import LEVERS, Lever
from recipemgr.compression.levers.precision import Precision, integers_for
from recipemgr.compression.levers.resolution import side_of
from recipemgr.compression.levers.zeros import Zeros
from recipemgr.compression.plan import DENSE, REST, CompressionPlan, CostTable
from recipemgr.compression.progress import EXPORT, MEASURING, TIMING, SearchProgress
from recipemgr.compression.recipe_text import sparse_weights
from recipemgr.compression.sensitivity import LayerPruning, pruning_sensitivities
from recipemgr.errors import UserError, nearest, require, warn
from recipemgr.export.runtime import Run, Runtime
from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import device_of, tensors_in, to_device
from recipemgr.model.multiplications import count_multiplications
from recipemgr.quantization.calibration.sensitivity import rounding_sensitivities
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_runtime import onnxruntime
from recipemgr.utils.version import __version__

_IN_LAYERS = 0.9  # the share of a model's time that its layers take, where they cannot be timed
_LEAST_SHARE = 0.001  # of the whole time, for each layer, so that float is never free
_ROUNDING_PASSES = 10  # enough, as a layer that INT8 harms stands out by orders of magnitude
_FINISHING = 2.5  # exports' worth of time: to time the result, and for the caller to write it


class Timing(NamedTuple):
    """The latency of a file, and that of ONNX Runtime's own dense INT8 in the same turns."""

    latency: float
    of_int8: float | None = None


class Profiler:
    """Measures a model on this machine, each thing once and only when it is asked for.

    Latencies are fractions of the dense float model's in ONNX Runtime. The *base* is the model
    without pruning, in INT8 if that can be exported. The files last until ``close``.

    Attributes:
        work: The multiplications of each weight, for a typical one of the inputs that are timed.
        reference: The dense model's outputs on the choosing samples.
    """

    def __init__(
        self,
        builder: CandidateBuilder,
        owner: nn.Module,
        progress: SearchProgress,
        *,
        runtime: Runtime = "engine",
        threads: int = 1,
        cache_dir: StrPath | None = None,
        timing_inputs: Sequence[Any] = (),
        resolutions: Sequence[int] = (),
        levers: Sequence[Lever] = LEVERS,
    ) -> None:
        _check(runtime, threads)
        self.builder, self.progress, self.levers = builder, progress, levers
        self.model, self.targets, self.example = builder.model, builder.targets, builder.example
        self.runtime, self.threads, self.resolutions = runtime, threads, sorted(set(resolutions))
        self._timing_inputs = timing_inputs
        by_size = sorted(timing_inputs, key=lambda x: sum(t.numel() for t in tensors_in(x)))
        typical = by_size[len(by_size) // 2] if by_size else self.example
        self._typical = to_device(typical, device_of(self.model))
        self.work = count_multiplications(self.model, self._typical, self.targets.prunable)
        if not self.work.total():
            raise UserError("the model multiplies by no Linear or Conv weight: nothing to compress")
        self.reference = builder.reference

        outputs = (self.reference.kind, self.reference.expected)
        data = (builder.samples.fitting.batches, outputs, self._typical)
        machine = (platform.uname(), __version__, onnxruntime().__version__, runtime, threads)
        subject = (str(self.model), self.model.state_dict(), data, machine)
        self.cache = Cache(cache_dir, owner, subject)
        weights = self.targets.prunable
        in_convolutions = sum(work for name, work in self.work.items() if weights[name].dim() > 2)
        self.is_convolutional = in_convolutions > self.work.total() / 2
        self.int8 = CompressionPlan({Precision.name: dict.fromkeys(weights, integers_for(self))})
        self._folder = tempfile.TemporaryDirectory(prefix="recipemgr-")
        self._files: dict[bool, Path] = {}
        self._exported: dict[CompressionPlan, Path] = {}
        self._paths = itertools.cycle(Path(self._folder.name, f"{slot}.onnx") for slot in "ab")
        self._unpruned: dict[bool, dict[str, float]] = {}
        self._timers: dict[bool, LayerTimer] = {}

    def close(self) -> None:
        self._folder.cleanup()

    # Whole models

    def _file(self, is_int8: bool) -> Path:
        if is_int8 not in self._files:
            plan, path = self.int8 if is_int8 else DENSE, Path(self._folder.name, f"{is_int8}.onnx")
            self._files[is_int8] = self._export(self.builder.build(plan), path)
        return self._files[is_int8]

    def _export(self, built: Built, path: Path) -> Path:
        self.progress.step(f"Exporting {self.builder.name(built.plan)}", EXPORT)
        start = self.progress.elapsed
        self.builder.export(built, path)
        self.progress.reserve(_FINISHING * (self.progress.elapsed - start))
        return path

    def _path(self, built: Built) -> Path:
        """Export a candidate, unless it is one of the two that were exported last."""
        if built.plan in (DENSE, self.int8):
            return self._file(built.plan == self.int8)
        if built.plan not in self._exported:
            path = next(self._paths)
            self._exported = {plan: own for plan, own in self._exported.items() if own != path}
            self._exported[built.plan] = self._export(built, path)
        return self._exported[built.plan]

    def exported(self, built: Built) -> ExportedModel:
        """Open a candidate's file, to run batches through it."""
        dense = Calibration(self.model, [(self.example, None)])
        prepare = partial(self.builder.shrunk, built.plan)
        return ExportedModel(self._path(built), self.runtime, dense, prepare)

    def _feeds(self, inputs: Any) -> Feeds:
        return feeds_of(self.model, inputs)

    @cached_property
    def _file_timer(self) -> FileTimer:
        stream = [self._feeds(inputs) for inputs in self._timing_inputs]
        dense, example = self._file(False), self._feeds(self._typical)
        return FileTimer(dense, example, stream, self.runtime, self.threads)

    @cached_property
    def _baseline(self) -> list[Run]:
        """ONNX Runtime's own dense INT8, if its quantizer can do this model."""
        timer, path = self._file_timer, Path(self._folder.name, "baseline.onnx")
        self.progress.step("Quantizing with ONNX Runtime, to compare with", TIMING)
        try:
            dense_int8(self._file(False), timer.stopwatch.feeds, self.is_convolutional, path)
            (run := timer.run_of(path, "onnxruntime"))()
        except Exception as error:  # it has no type of its own for the models that it refuses
            self.progress.say(f"ONNX Runtime cannot quantize this model: {error}")
            return []
        return [run]

    def timing(self, built: Built) -> Timing:
        """Export a model, and time the file in turns with the dense ones."""
        if built.plan == DENSE and not (self.runtime == "engine" and sparse_weights(self.targets)):
            baseline = self._baseline
            return Timing(1.0, *(self._file_timer.latencies(*baseline) if baseline else ()))
        return self.timings(built)[0]

    def timings(self, *models: Built) -> list[Timing]:
        """Time one or two models in the same turns, and so under the same load."""
        runs, baseline = [*map(self._run_of, models)], self._baseline
        self.progress.step(f"Timing {self.builder.name(models[0].plan)}", TIMING)
        found = self._file_timer.latencies(*runs, *baseline)
        return [Timing(latency, *found[len(runs) :]) for latency in found[: len(runs)]]

    def _run_of(self, built: Built) -> Run:
        plan, timer, stream = built.plan, self._file_timer, []
        if side_of(plan):
            inputs = self._timing_inputs or [self.example]
            stream = [timer.taken(self._feeds(self.builder.shrunk(plan, each))) for each in inputs]
        return timer.run_of(self._path(built), stream=stream)

    def measured_latency(self, plan: CompressionPlan) -> float:
        """Build and export a plan's model, and time the file now."""
        return self.timing(self.builder.build(plan)).latency

    def simulated_latency(self, plan: CompressionPlan) -> float:
        """Correct the table's latency of a plan, by timing the base with as many random zeros."""
        if not (zeros := plan.of(Zeros.name)):
            return plan.latency
        expected = self.table.plan_of({**self.base.settings, Zeros.name: zeros}).latency
        return plan.latency * self._timer(self.quantizes).latency(zeros) / expected

    @cached_property
    def quantizes(self) -> bool:
        """Whether the model can be exported in INT8."""
        self._file(False)  # a model that cannot be exported at all must not be blamed on INT8
        try:
            self._file(True)
        except UserError as error:
            warn(f"INT8 is left out of the search: {error}")
            return False
        return True

    @property
    def base(self) -> CompressionPlan:
        return self.int8 if self.quantizes else DENSE

    @cached_property
    def base_timing(self) -> Timing:
        return self.timing(self.builder.build(self.base))

    # Layers

    @cached_property
    def table(self) -> CostTable:
        """The options of all levers."""
        options = {
            (lever.name, part): own
            for lever in self.levers
            for part, own in lever.options(self).items()
        }
        whole, timed = self.base_timing.latency, self.unpruned_latencies(self.quantizes)
        per_multiplication = _IN_LAYERS * whole / self.work.total()
        # The machine's load may have changed between the two timings.
        drift = whole / timed.get(WHOLE, whole)
        layers = {
            name: drift * timed[name] if name in timed else self.work[name] * per_multiplication
            for name in self.targets.prunable
        }
        layers = {name: max(own, _LEAST_SHARE * whole) for name, own in layers.items()}
        scale = min(whole / sum(layers.values()), 1)  # a layer is slower alone than among others
        layers = {name: scale * own for name, own in layers.items()}
        layers[REST] = max(whole - sum(layers.values()), 0.02 * whole)
        self._timers.clear()  # each holds all weights several times
        return CostTable(layers, options, [lever.name for lever in self.levers if lever.reshapes])

    def give_up(self, levers: Collection[str]) -> None:
        """Take levers out of the table."""
        self.table = self.table.without(levers)

    def _timer(self, is_int8: bool) -> LayerTimer:
        if is_int8 not in self._timers:
            self._timers[is_int8] = LayerTimer(self._file(is_int8), self._file_timer)
        return self._timers[is_int8]

    def layer_latencies(
        self, is_int8: bool, prunings: Sequence[LayerPruning]
    ) -> dict[str, list[float]]:
        """Time each layer as it is, and then with each pruning. Only the engine can do that."""

        def measure() -> dict[str, list[float]]:
            text = f"Timing each layer in {'INT8' if is_int8 else 'float'}"
            self.progress.step(text, MEASURING / 2 if prunings else TIMING)
            return self._timer(is_int8).layer_latencies([None, *prunings])

        key = f"latencies {is_int8} {[tuple(pruning) for pruning in prunings]}"
        found = self.cache.value(key, measure) if self.runtime == "engine" else {}
        self._unpruned.setdefault(is_int8, {name: own[0] for name, own in found.items()})
        return found

    def unpruned_latencies(self, is_int8: bool) -> dict[str, float]:
        """Time each layer as it is."""
        if is_int8 not in self._unpruned:
            self.layer_latencies(is_int8, [])
        return self._unpruned[is_int8]

    @cached_property
    def rounding_sensitivities(self) -> dict[str, float]:
        """The sensitivity of each module to INT8."""

        def measure() -> dict[str, float]:
            self.progress.step("Measuring each layer's sensitivity to INT8", TIMING)
            held_out = self.reference.calibration.on(self.builder.build(self.int8).model)
            return rounding_sensitivities(held_out, self.reference.metrics, _ROUNDING_PASSES)

        return self.cache.value("rounding", measure)

    @cached_property
    def pruning_sensitivities(self) -> dict[str, dict[str, list[float]]]:
        """By weight and pattern, the sensitivities at the probes that the levers have asked for."""
        wanted: dict[str, list[str]] = {}
        for name, pattern in dict.fromkeys(p for lever in self.levers for p in lever.probes(self)):
            wanted.setdefault(name, []).append(pattern)

        def measure() -> dict[str, dict[str, list[float]]]:
            self.progress.step("Measuring each layer's sensitivity to pruning", MEASURING)
            return pruning_sensitivities(self.builder.samples.fitting, self.reference, wanted)

        return self.cache.value(f"pruning {wanted}", measure) if wanted else {}


def _check(runtime: str, threads: int) -> None:
    if runtime not in (valid := get_args(Runtime)):
        problem = f"must be {' or '.join(valid)}, not {runtime!r}"
        raise UserError(problem, suggestion=nearest(runtime, valid), setting="runtime")
    if isinstance(threads, bool) or not isinstance(threads, int) or threads < 1:
        raise UserError(f"must be a whole number of at least 1, not {threads!r}", setting="threads")
    require("onnxscript", "onnx")
    if runtime == "engine":
        require("llvmlite", "engine")

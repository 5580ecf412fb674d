"""Trying each exporter until one gives a file that passes the check."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from recipemgr.errors import warn
from recipemgr.export import graph, signature, tracing
from recipemgr.export.check import Checker
from recipemgr.export.dynamic_axes_check import Probe, Sizes, Verdicts
from recipemgr.export.failures import (
    AxisError,
    ExportError,
    MismatchError,
    UnexplainedError,
    left_empty,
)
from recipemgr.export.int8.lowering import LoweringOptions
from recipemgr.export.signature import BATCH, Axes


class Checked(NamedTuple):
    """A temporary file, its error, and its quantized layers that have no integer kernel."""

    path: Path
    error: float
    float_layers: list[str]


@dataclass
class Attempts:
    """Each attempt writes a file called ``name`` somewhere under ``folder``.

    ``empty`` names the outputs that the example leaves empty.
    """

    checker: Checker
    options: LoweringOptions
    opset: int
    metadata: Mapping[str, str]
    folder: Path
    name: str
    empty: Sequence[str]
    _verdicts: Verdicts = field(default_factory=dict)
    _failures: list[ExportError] = field(default_factory=list)

    def run_with_tokens(self, axes: Mapping[str, Axes], dynamic_batch: bool) -> Checked:
        """Export a text model for any length, or for the example's if it takes no other."""
        varied = signature.with_tokens(axes, self.checker.flat)
        sizes = Sizes(self.checker.flat, varied, self._verdicts)
        if varied == axes or not all(map(sizes.usual, sizes.example)):
            return self.run(axes, dynamic_batch)
        try:
            return self.run(varied, dynamic_batch)
        except ExportError as error:
            checked = self.run(axes, dynamic_batch)
            cause = error.cause if isinstance(error, AxisError) else error.problem
            warn(f"the number of tokens is fixed ({cause}). Pass dynamic_axes={{}} to accept that")
            return checked

    def run(self, axes: Mapping[str, Axes], dynamic_batch: bool) -> Checked:
        """Export and check the model, for any batch size if that is asked for.

        If the model needs a fixed batch size, warn and export with that.
        """
        flat = self.checker.flat
        batched = signature.with_batch(axes, flat.example) if dynamic_batch else axes
        has_bare_images = tracing.is_detector(flat) and next(iter(flat.example.values())).dim() == 3
        if batched == axes or has_bare_images:  # whose first axis is that of the colours
            return self._any_exporter(axes)
        sizes = Sizes(flat, batched, self._verdicts)
        if sizes.usual(BATCH):
            try:
                return self._any_exporter(batched)
            except ExportError:
                errors = (error for error in self._failures if isinstance(error, AxisError))
                cause = next((e.cause for e in errors if e.label in (BATCH, None)), None)
                if cause is None:
                    raise
        else:
            cause = f"the model fails on another: {sizes.refusals[BATCH]}"
        checked = self._any_exporter(axes)
        warn(f"the batch size is fixed, because {cause}. Pass dynamic_batch=False to accept that")
        return checked

    def _any_exporter(self, axes: Mapping[str, Axes]) -> Checked:
        flat, self._failures = self.checker.flat, []
        sizes = Sizes(flat, axes, self._verdicts)
        labels = sorted(sizes.example, key=lambda label: label != BATCH)
        probes = [probe for label in labels for probe in sizes.usual(label)]
        unchecked = sorted(sizes.example.keys() - {probe.label for probe in probes})
        for exporter in tracing.exporters(flat.model):
            if self.empty and exporter is tracing.with_torchscript:
                self._failures.append(left_empty(self.empty))
                break
            try:
                checked = self._attempt(exporter, axes, sizes, probes)
            except ExportError as error:
                self._failures.append(error)
                if isinstance(error, MismatchError) and exporter is tracing.with_dynamo:
                    break  # the model is not the same when it is traced, which its user must know
                if isinstance(error, AxisError) and unchecked:
                    break  # no check could show that another exporter does better
            else:
                for label in unchecked:
                    warn(
                        f"the axis {label} was checked at one size only, because the model fails "
                        f"at the others that were tried: {sizes.refusals[label]}"
                    )
                return checked
        raise min(self._failures, key=lambda error: isinstance(error, UnexplainedError))

    def _attempt(
        self,
        exporter: tracing.Exporter,
        axes: Mapping[str, Axes],
        sizes: Sizes,
        probes: list[Probe],
    ) -> Checked:
        """Export once, adding to ``probes`` the sizes at which the code takes another path."""
        flat, folder = self.checker.flat, Path(tempfile.mkdtemp(dir=self.folder))
        inputs = sizes.for_tracing(probes)
        request = tracing.Request(flat, inputs, axes, self.opset, folder)
        model, limits = tracing.traced(exporter, request)
        probes += sizes.beyond(limits)

        marks, reference = graph.arranged(model, self.checker.marks), None
        if marks.weights or marks.roundings:
            reference = graph.write_reference(model, marks, self.options, folder / "exact.onnx")
        model.metadata_props.update(self.metadata)
        path = folder / "file" / self.name
        float_layers = graph.write(model, marks, self.options, axes, self.opset, path)
        error = self.checker.arithmetic(path, reference, sizes.in_order(inputs, probes))
        return Checked(path, error, float_layers)

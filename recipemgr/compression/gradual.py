"""Training recipes from measurements: for a speed-up, or for an overall sparsity."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from recipemgr.compression import search
from recipemgr.compression.candidates import CandidateBuilder
from recipemgr.compression.levers.channels import Channels
from recipemgr.compression.levers.precision import Precision, is_quantized
from recipemgr.compression.levers.zeros import Zeros
from recipemgr.compression.plan import CompressionPlan, least_sensitive
from recipemgr.compression.profiler import Profiler
from recipemgr.compression.progress import SearchProgress
from recipemgr.compression.recipe_text import sparse_weights
from recipemgr.compression.samples import Samples
from recipemgr.compression.sensitivity import UNSTRUCTURED, interpolated, pruning_sensitivities
from recipemgr.compression.sparing import SortedLayers, sort_layers
from recipemgr.compression.training_text import recipe_for_plan, recipe_for_sparsity
from recipemgr.export.runtime import RUNTIME_NAMES, Runtime
from recipemgr.model.names import Targets
from recipemgr.model.outputs import Reference
from recipemgr.utils.files import StrPath
from recipemgr.utils.progress import Reporter

_LEAST_SHARE = 1 / 3  # of an even share of the weights that are kept
_CHOICES = 200


class Training(NamedTuple):
    """How long a recipe trains, whether it must end in INT8, and whether the model is trained."""

    epochs: int
    quantize: bool
    trained: bool


class Draft(NamedTuple):
    """A training recipe, the weights that it leaves dense, and any sparsities that it measured."""

    recipe: str
    dense: list[str]
    sparsities: dict[str, float] | None


def for_sparsity(
    model: nn.Module,
    sparsity: float,
    loader: Iterable[Any] | None,
    training: Training,
    reporter: Reporter,
) -> Draft:
    """Write a recipe for an overall sparsity. With a ``loader``, each layer gets its own."""
    targets = Targets(model)
    layers = sort_layers(targets, sparsity)
    shares = None if loader is None else share_out(model, layers, sparsity, loader, reporter)
    text = recipe_for_sparsity(targets, layers, sparsity, shares=shares, **training._asdict())
    return Draft(text, [name for names in layers.dense.values() for name in names], shares)


def share_out(
    model: nn.Module,
    layers: SortedLayers,
    sparsity: float,
    loader: Iterable[Any],
    reporter: Reporter,
) -> dict[str, float]:
    """Give each pruned layer a sparsity, so that the whole has ``sparsity`` and changes least.

    The model must be in eval mode, and is left as it was.
    """
    samples = Samples.draw(model, loader)
    reporter.say("Measuring each layer's sensitivity to pruning")
    wanted = dict.fromkeys(layers.pruned, (UNSTRUCTURED,))
    probed = pruning_sensitivities(samples.fitting, Reference.of(samples.held_out), wanted)

    kept = layers.size(layers.pruned) - sparsity * layers.size(layers.sizes)
    densities = np.geomspace(_LEAST_SHARE * kept / layers.size(layers.pruned), 0.999, _CHOICES)
    options = {}
    for name in layers.pruned:
        curve = np.zeros(_CHOICES)  # a layer that the batches never reach changes nothing
        if name in probed:
            curve = interpolated(UNSTRUCTURED, probed[name][UNSTRUCTURED], (1 - densities).tolist())
        options[name] = densities * layers.sizes[name], curve

    # The choices are in steps, so all are scaled to keep just the number that was asked for.
    chosen = {name: densities[index] for name, index in least_sensitive(options, kept).items()}
    scale = kept / sum(density * layers.sizes[name] for name, density in chosen.items())
    return {name: max(1 - float(scale * density), 0.0) for name, density in chosen.items()}


def for_speedup(
    model: nn.Module,
    speedup: float,
    loader: Iterable[Any],
    training: Training,
    reporter: Reporter,
    *,
    runtime: Runtime,
    threads: int,
    cache_dir: StrPath | None,
) -> Draft:
    """Write a recipe that trains towards a model which is ``speedup`` times as fast here."""
    builder = CandidateBuilder(model, loader)
    # Training masks channels and does not cut them, so blocks of zeros would not line up.
    levers = [Zeros() if runtime == "engine" else Channels(), Precision()]
    place: dict[str, Any] = {"runtime": runtime, "threads": threads, "cache_dir": cache_dir}
    with closing(
        Profiler(builder, model, SearchProgress(reporter), levers=levers, **place)
    ) as profiler:

        def verified(plan: CompressionPlan) -> float:
            is_simulated = plan.of(Zeros.name) and plan.of(Precision.name) == precisions
            return (profiler.simulated_latency if is_simulated else profiler.measured_latency)(plan)

        precisions = profiler.base.of(Precision.name)
        plan = search.for_speedup(profiler.table, speedup, profiler.simulated_latency, verified)
    if training.quantize and not is_quantized(plan.of(Precision.name)):
        plan = CompressionPlan({**plan.settings, **profiler.int8.settings})
    heading = (
        f"Trains towards {builder.name(plan)}. Where this was written, such a model was at least "
        f"{speedup:g} times as fast in {RUNTIME_NAMES[runtime]} as the dense float one in ONNX "
        "Runtime."
    )
    narrow = {f"{name}.weight": width for name, width in plan.of(Channels.name).items()}
    pruned = {**plan.of(Zeros.name), **narrow}
    held = [name for name in sparse_weights(builder.targets) if name not in pruned]
    text = recipe_for_plan(builder.targets, plan, training.epochs, training.trained, heading, held)
    dense = [name for name in builder.targets.prunable if name not in pruned]
    return Draft(text, dense, {name: setting.sparsity for name, setting in pruned.items()})

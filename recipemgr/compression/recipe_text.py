"""The text of recipes: a first one for a model, and those that a search has found."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence

from recipemgr.compression.eligibility import Layers, entries_for
from recipemgr.compression.plan import BLOCK4, CHANNEL, UNSTRUCTURED, Allocation
from recipemgr.model.names import Targets
from recipemgr.recipe.model import METADATA
from recipemgr.recipe.parse.yaml_tree import scalar
from recipemgr.recipe.preview.overall import PRUNABLE, WEIGHTS

_TRAINING = """\
training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(num_epochs)

  - !LearningRateFunctionModifier
    lr_func: cosine
    init_lr: eval(init_lr)
    final_lr: 0
    start_epoch: 0
    end_epoch: eval(num_epochs)
"""
_RAMP = """\
    init_sparsity: 0
    start_epoch: eval(pruning_start)
    end_epoch: eval(pruning_end)
    update_frequency: eval((pruning_end - pruning_start) / 40)
"""
_QUANTIZATION = """\
quantization_modifiers:
  # INT8 training. Halfway through it, the ranges and the batch-norm statistics are fixed.
  - !QuantizationModifier
    start_epoch: eval(quantization_start)
    disable_quantization_observer_epoch: eval((quantization_start + num_epochs) / 2)
    freeze_bn_stats_epoch: eval((quantization_start + num_epochs) / 2)
"""
_AT_ONCE = """\
    init_sparsity: 0
    start_epoch: 0
    end_epoch: 1
    update_frequency: 1
"""
_NOTHING = """\
modifiers:
  # The model stays as it is.
  - !EpochRangeModifier {start_epoch: 0, end_epoch: 1}
"""
_WHY = {
    UNSTRUCTURED: "Single weights. A layer that the outputs depend on less loses more.",
    BLOCK4: "Blocks of four inputs, which integer kernels skip at less cost.",
    CHANNEL: "Input channels, down to widths that fill whole vectors.",
}


def draft(
    targets: Targets,
    layers: Layers,
    sparsity: float,
    epochs: int,
    *,
    quantize: bool = False,
    trained: bool = False,
    shares: Mapping[str, float] | None = None,
) -> str:
    """``shares`` gives each pruned layer its own sparsity, in place of one ranking of all."""
    ending = ", and ends with INT8 training" if quantize else ""
    heading = f"# Prunes to {sparsity * 100:.10g}% sparsity{ending}.\n"
    if spared := " and ".join(", ".join(layers.dense).rsplit(", ", 1)):
        heading += f"# Left dense, as they are small and lose most by pruning: {spared}.\n"
    own = [] if shares else [f"sparsity: {sparsity:.10g}  # of all prunable weights together"]
    return _joined(
        heading,
        _variables(epochs, trained, quantize, own),
        _TRAINING,
        _pruners(
            [_gradual(UNSTRUCTURED, shares, _RAMP)] if shares else _by_magnitude(targets, layers)
        ),
        _QUANTIZATION * quantize,
        _sizes(targets, shares or {}),
    )


def training_draft(
    targets: Targets,
    allocation: Allocation,
    epochs: int,
    trained: bool,
    heading: str,
    held: Sequence[str] = (),
) -> str:
    """The recipe that reaches an allocation gradually. The weights in ``held`` keep their zeros."""
    if allocation.shrinks:
        heading += " Export the trained model with --shrink."
    pruners = [
        _gradual(pattern, sparsities, _RAMP)
        for pattern in _WHY
        if (sparsities := allocation.sparsities(pattern))
    ]
    variables = _variables(epochs, trained, allocation.quantized, [], prunes=bool(pruners))
    if held:
        pruners.append(
            "  # These are sparse already, and stay so.\n"
            f"  - !ConstantPruningModifier\n{_params(held, targets)}"
        )
    return _joined(
        _comment(heading),
        variables,
        _TRAINING,
        _pruners(pruners),
        (_QUANTIZATION + _ignored(allocation)) * allocation.quantized,
        "" if allocation.shrinks else _sizes(targets, allocation.cuts),
    )


def one_shot_draft(
    targets: Targets, allocation: Allocation, batches: int, heading: str = "", refits: bool = True
) -> str:
    """The recipe that reaches an allocation from so many calibration batches."""
    usage = "manager.apply(model, calibration_dataloader=loader)"
    pruners = [
        _reconstructing(pattern, sparsities, batches)
        for pattern in _WHY
        if refits and (sparsities := allocation.sparsities(pattern))
    ]
    if allocation.shrinks:
        usage = f"{usage[:-1]}, example_input=example)\n#   model = shrink(model, example)"
        pruners.append(_gradual(CHANNEL, allocation.sparsities(CHANNEL), _AT_ONCE))
    quantization = (
        "quantization_modifiers:\n  - !QuantizationModifier\n"
        f"    num_calibration_steps: {batches}\n{_ignored(allocation)}"
    )
    return _joined(
        f"{_comment(heading)}# It needs no training:\n#   {usage}\n",
        _pruners(pruners),
        quantization * allocation.quantized,
        _NOTHING * (not pruners and not allocation.quantized),
        "" if allocation.shrinks else _sizes(targets, allocation.cuts),
    )


def _joined(*parts: str) -> str:
    return "\n".join(filter(None, parts))


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 96))


def _variables(
    epochs: int, trained: bool, quantize: bool, own: Sequence[str], prunes: bool = True
) -> str:
    rate = "0.01  # for SGD, from trained weights"
    if not trained:
        rate = "0.05  # for SGD, from scratch; take a fifth of it for trained weights"
    lines = [f"num_epochs: {epochs}", f"init_lr: {rate}", *own]
    if prunes:
        lines.append(f"pruning_start: {0 if trained else 'eval(num_epochs * 0.1)'}")
        lines.append("pruning_end: eval(num_epochs * 0.6)  # the epochs after it are for recovery")
    if quantize:
        lines.append("quantization_start: eval(num_epochs * 0.9)")
    return "".join(f"{line}\n" for line in lines)


def _pruners(pruners: Sequence[str]) -> str:
    return "pruning_modifiers:\n" + "\n".join(pruners) if pruners else ""


def _by_magnitude(targets: Targets, layers: Layers) -> list[str]:
    excess = (sum(layers.sizes.values()) - layers.size(layers.apart)) / layers.size(layers.body)
    final = "eval(sparsity)"
    if layers.dense:
        factor = math.ceil(excess * 1e6) / 1e6
        final = f"eval(sparsity * {factor})  # makes up for the dense layers"
    pruners = [
        "  # Ranked together, so each layer finds its own sparsity.\n"
        "  - !GlobalMagnitudePruningModifier\n"
        f"{_params(layers.body, targets)}    final_sparsity: {final}\n{_RAMP}"
    ]
    if layers.apart:
        pruners.append(
            "  # Too large to leave dense, and too unlike the others to be ranked with them.\n"
            "  - !GMPruningModifier\n"
            f"{_params(layers.apart, targets)}    final_sparsity: eval(sparsity)\n{_RAMP}"
        )
    return pruners


def _gradual(pattern: str, sparsities: Mapping[str, float], ramp: str) -> str:
    by_sparsity: dict[float, list[str]] = {}
    for name, sparsity in sparsities.items():
        digits = 6 if pattern == CHANNEL else 4  # a width must come out exactly
        by_sparsity.setdefault(round(sparsity, digits), []).append(_as_yaml(name))
    lines = "".join(f"      {s:g}: [{', '.join(by_sparsity[s])}]\n" for s in sorted(by_sparsity))
    start = f"  # {_WHY[pattern]}\n  - !GMPruningModifier\n"
    if pattern == CHANNEL:
        start = (
            "  # Zeroes these layers' weakest input channels, and all that feeds them.\n"
            "  - !StructuredPruningModifier\n    param_groups: auto\n"
        )
    start += f"    mask_type: {pattern}\n" * (pattern != UNSTRUCTURED)
    return f"{start}    params: []\n    final_sparsity:\n{lines}{ramp}"


def _reconstructing(pattern: str, sparsities: Mapping[str, float], batches: int) -> str:
    names = [_as_yaml(name) for name in sparsities]
    each = zip(sparsities.values(), names, strict=True)
    return (
        f"  # {_WHY[pattern]}\n  - !SparseGPTModifier\n    mask_structure: {pattern}\n"
        f"    num_calibration_steps: {batches}\n    sparsity:\n"
        + "".join(f"      - {sparsity:<5g}  # {name}\n" for sparsity, name in each)
        + f"    targets: {_wrapped(names, '[]', 6)}\n"
    )


def _ignored(allocation: Allocation) -> str:
    names = "".join(f"      - {_as_yaml(name)}\n" for name in allocation.in_float)
    return f"    ignore:  # INT8 harms or slows these\n{names}" if names else ""


def _sizes(targets: Targets, names: Collection[str]) -> str:
    sizes = {name: weight.numel() for name, weight in targets.prunable.items()}
    entries = [f"{_as_yaml(name)}: {sizes[name]}" for name in names]
    text = (
        "# The model's sizes, from which `recipemgr plan` works out the overall sparsity.\n"
        f"{METADATA}:\n  {PRUNABLE}: {sum(sizes.values())}\n"
        f"  {WEIGHTS}: {_wrapped(entries, '{}', 4)}\n"
    )
    return text if entries else ""


def _wrapped(entries: Sequence[str], brackets: str, indent: int) -> str:
    """A YAML list or mapping in flow style, over as few lines as it takes."""
    lines: list[str] = []
    for entry in entries:
        if lines and len(lines[-1]) + len(entry) < 96:
            lines[-1] += f" {entry},"
        else:
            lines.append(f"{' ' * indent}{entry},")
    return "\n".join([brackets[0], *lines, " " * (indent - 2) + brackets[1]])


def _params(names: Sequence[str], targets: Targets) -> str:
    entries = "".join(f"      - {_as_yaml(entry)}\n" for entry in entries_for(names, targets))
    return f"    params:\n{entries}"


def _as_yaml(text: str) -> str:
    is_plain = re.fullmatch(r"\w[\w.:\\+|()$-]*", text) and scalar(text) == text
    return text if is_plain else json.dumps(text, ensure_ascii=False)

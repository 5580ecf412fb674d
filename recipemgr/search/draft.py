"""The text of a first recipe for a model."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence

from recipemgr.model.names import Targets
from recipemgr.recipe.parse.yaml_tree import scalar
from recipemgr.search.eligibility import Layers, entries_for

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
    rate = "0.01  # for SGD, from trained weights"
    if not trained:
        rate = "0.05  # for SGD, from scratch; take a fifth of it for trained weights"
    variables = [
        f"num_epochs: {epochs}",
        f"init_lr: {rate}",
        *([] if shares else [f"sparsity: {sparsity:.10g}  # of all prunable weights together"]),
        f"pruning_start: {0 if trained else 'eval(num_epochs * 0.1)'}",
        "pruning_end: eval(num_epochs * 0.6)  # the epochs after it are for recovery",
        *(["quantization_start: eval(num_epochs * 0.9)"] if quantize else []),
    ]
    pruners = [_by_layer(shares)] if shares else _by_magnitude(targets, layers)
    ending = ", and ends with INT8 training" if quantize else ""
    spared = " and ".join(", ".join(layers.dense).rsplit(", ", 1))
    parts = [
        f"# Prunes to {sparsity * 100:.10g}% sparsity{ending}.\n"
        + (f"# Left dense, as they are small and lose most by pruning: {spared}.\n" * bool(spared)),
        "".join(f"{line}\n" for line in variables),
        _TRAINING,
        "pruning_modifiers:\n" + "\n".join(pruners),
        *([_QUANTIZATION] if quantize else []),
    ]
    return "\n".join(parts)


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


def _by_layer(shares: Mapping[str, float]) -> str:
    by_sparsity: dict[float, list[str]] = {}
    for name, share in shares.items():
        by_sparsity.setdefault(round(share, 4), []).append(_as_yaml(name))
    lines = "".join(f"{s}: [{', '.join(by_sparsity[s])}]\n" for s in sorted(by_sparsity))
    return (
        "  # By measured sensitivity: a layer that changes the outputs less loses more.\n"
        "  - !GMPruningModifier\n"
        f"    params: []\n    final_sparsity:\n{textwrap.indent(lines, '      ')}{_RAMP}"
    )


def _params(names: Sequence[str], targets: Targets) -> str:
    entries = "".join(f"      - {_as_yaml(entry)}\n" for entry in entries_for(names, targets))
    return f"    params:\n{entries}"


def _as_yaml(text: str) -> str:
    is_plain = re.fullmatch(r"\w[\w.:\\+|()$-]*", text) and scalar(text) == text
    return text if is_plain else json.dumps(text, ensure_ascii=False)

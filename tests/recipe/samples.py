"""Small recipes, and ways to build and to refuse them."""

import pytest

from recipemgr import RecipeError
from recipemgr.recipe import load

CLEAN = """\
# Prune for eight epochs
epochs: 10
sparsity: &sparsity 0.9

training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(epochs)

pruning_modifiers:
  - !GMPruningModifier
    params: [fc.weight]
    init_sparsity: 0.05
    final_sparsity: *sparsity
    start_epoch: 1
    end_epoch: eval(epochs - 2)
    update_frequency: 0.5
"""


def modifier(tag, **fields):
    """One line of a list of modifiers."""
    return f"- !{tag}Modifier {{{', '.join(f'{k}: {v}' for k, v in fields.items())}}}\n"


def span(start, end):
    return modifier("EpochRange", start_epoch=start, end_epoch=end)


def rate(value, start=0, **fields):
    return modifier("SetLearningRate", learning_rate=value, start_epoch=start, **fields)


def prune(start, end, tag="GMPruning", **fields):
    usual = {
        "params": "__ALL_PRUNABLE__",
        "init_sparsity": 0.1,
        "final_sparsity": 0.8,
        "update_frequency": 0.5,
    }
    return modifier(tag, start_epoch=start, end_epoch=end, **usual | fields)


def quantize(start, **fields):
    return modifier("Quantization", start_epoch=start, **fields)


def group(*modifiers):
    return "modifiers:\n" + "".join(modifiers)


def stage(name, *modifiers, header=""):
    lines = (header + group(*modifiers)).splitlines(keepends=True)
    return f"{name}:\n" + "".join(f"  {line}" for line in lines)


def refusal(source, variables=None):
    with pytest.raises(RecipeError) as caught:
        load(source, variables)
    return caught.value

"""Weights and optimizer states as libraries for large models hold them."""

import pytest
import torch
from torch import nn

from recipemgr import RecipeError
from tests.toys import MLP, Training, assert_same, entry, falling_rate, one_shot, pruning, sparsity

CONSTANT = entry("ConstantPruningModifier", params="__ALL_PRUNABLE__")
each_pruner = pytest.mark.parametrize("recipe", [pruning(), CONSTANT], ids=["gradual", "constant"])


@each_pruner
def test_packed_integer_weights_are_refused(recipe):
    model = MLP()
    model.fc1.weight = nn.Parameter(torch.ones(256, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(RecipeError, match=r"cannot prune fc1.weight.*its type is torch.uint8"):
        Training(recipe, model)


@each_pruner
@pytest.mark.parametrize("attach", [Training, one_shot])
def test_offloaded_weights_are_refused(recipe, attach):
    model = pytest.importorskip("accelerate").cpu_offload(MLP(), torch.device("cpu"))
    with pytest.raises(RecipeError, match=r"cannot prune fc1.weight.*without offloading"):
        attach(recipe, model)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_an_optimizer_with_quantized_moments_prunes_and_resumes(name):
    kind = getattr(pytest.importorskip("torchao.optim"), name)

    def training():
        model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 4))
        model.input_shape = (16,)
        recipe = pruning(params=["0.weight"]) + falling_rate()
        return Training(recipe, model, lambda model: kind(model.parameters()))

    with torch.compiler.set_stance("force_eager"):
        run = training().until(5)
        resumed = training().load(run.save()).until(10)
        weight = run.until(10).model[0].weight
    momentum = run.optimizer.state[weight]["exp_avg"].dequantize()
    assert sparsity(weight) == 0.75
    assert not momentum[weight == 0].any()
    assert momentum.any()
    assert_same(resumed.model.state_dict(), run.model.state_dict())

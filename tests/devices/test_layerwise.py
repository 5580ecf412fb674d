"""Compressing on a device while the model stays on the CPU."""

import copy

import pytest
import torch

from tests.layerwise.common import applied, error, llama, texts
from tests.toys import ConvNet, entry


@pytest.mark.parametrize("build", [llama, ConvNet])
def test_the_model_stays_where_it_is_and_ends_as_it_would_there(build, device):
    recipe = entry("SparseGPTModifier", sparsity=0.5) + entry("GPTQModifier", scheme="W8A16")
    recipe += entry("SmoothQuantModifier", smoothing_strength=0.5) * (build is llama)
    model, seen = build().eval(), set()
    batches = texts(2) if build is llama else [torch.randn(8, 4, 6, 6)]
    wanted = applied(copy.deepcopy(model), batches, recipe).state_dict()
    first = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
    first.register_forward_hook(lambda module, args, output: seen.add(output.device))
    found = applied(model, batches, recipe, device=device).state_dict()
    assert seen == {device} and all(tensor.is_cpu for tensor in found.values())
    assert all(
        error(found[k], wanted[k]) < 1e-2 for k in found if found[k].dim() > 1 and found[k].any()
    )

"""Compressing on a device while the model stays on the CPU."""

import copy

import pytest
import torch

from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Reference
from tests.layerwise.common import applied, error, llama, texts, zeros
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


@pytest.mark.parametrize("build", [llama, ConvNet])
@pytest.mark.filterwarnings("ignore:the recipe changes")
def test_a_model_is_cut_and_recovers_on_its_device(build, device):
    if device.type != "cuda":
        pytest.skip("the simulated device has no fused Adam")
    dense = build(**{"num_key_value_heads": 2} if build is llama else {}).eval().to(device)
    batches = texts(40) if build is llama else [torch.randn(16, 4, 6, 6) for _ in range(40)]
    recipe = entry("SparseGPTModifier", sparsity=0.5, num_calibration_steps=0)
    recipe += entry(
        "HeadPruningModifier" if build is llama else "ChannelPruningModifier", sparsity=0.4
    )
    recipe += entry("QuantizationModifier")
    reference = Reference.of(Calibration(dense, batches[32:]))
    plain = applied(copy.deepcopy(dense), batches[:32], recipe)
    recipe += entry("RecoveryModifier", steps=60, learning_rate=0.02)
    recovered = applied(copy.deepcopy(dense), batches[:32], recipe)
    assert reference.compare(recovered).distance < reference.compare(plain).distance
    assert {tensor.device for tensor in recovered.state_dict().values()} == {device}
    assert zeros(recovered).keys() == zeros(plain).keys()

import copy

import pytest
import torch
from torch import nn

from recipemgr import RecipeError
from recipemgr.model.calling import tensors_in, to_device
from tests.quantization.nets import Block, LanguageModel, call, distance, qat
from tests.toys import MLP, Training, one_shot

GROUPS = {"weights": {"num_bits": 4, "group_size": 8}, "input_activations": {"strategy": "token"}}


@pytest.mark.parametrize(
    ("net", "fields"),
    [
        (Block, {}),
        (Block, {"activation_bits": 8, "calibration_method": "percentile"}),
        (LanguageModel, {}),
        (LanguageModel, {"scheme": GROUPS}),
    ],
)
def test_it_calibrates_as_on_the_cpu_and_trains_without_waiting(device, never_waiting, net, fields):
    model, x = net(), net.input()
    twin, there = copy.deepcopy(model).to(device), to_device(x, device)
    for each in (model, twin):
        one_shot(qat(**fields), each, calibration_dataloader=[x])
    assert distance(call(model.eval(), x), call(twin.eval(), there).cpu()) < 0.02

    optimizer = Training(qat(**fields), twin.train()).optimizer

    def step():
        sum(output.mean() for output in tensors_in(call(twin, there))).backward()
        optimizer.step()

    step()
    with never_waiting():
        step()


def test_offloaded_weights_are_refused(device):
    model = pytest.importorskip("accelerate").cpu_offload(MLP(), device)
    with pytest.raises(RecipeError, match=r"cannot quantize fc1.weight.*without offloading"):
        one_shot(qat(), model, calibration_dataloader=[torch.randn(4, 16)])


def test_data_parallel_rounds_as_the_model_does(device):
    if device.type != "cuda":
        pytest.skip("DataParallel needs CUDA")
    model, x = Block().to(device).eval(), Block.input().to(device)
    one_shot(qat(), model, calibration_dataloader=[x])
    parallel = nn.DataParallel(model, [0, torch.cuda.device_count() - 1])
    assert distance(model(x), parallel(x)) < 1e-3
    parallel.train()(x).sum().backward()
    assert all(param.grad is not None for param in model.parameters())

import copy

import pytest
import torch
from torch import nn

from recipemgr.model.ranks import Shards
from recipemgr.pruning.scores import Saliency
from recipemgr.pruning.select import prune_lowest
from tests.toys import one_shot, pruning, sparsity


@pytest.mark.parametrize("spans", [False, True], ids=["whole", "spanning"])
@pytest.mark.parametrize(
    ("tag", "fields"),
    [
        ("GMPruningModifier", {"mask_type": "2:4"}),
        ("GlobalMagnitudePruningModifier", {}),
        ("GlobalMagnitudePruningModifier", {"mask_type": "block4"}),
        ("StructuredPruningModifier", {"param_groups": [["0.weight", "1.weight"]]}),
    ],
)
def test_large_layers_full_of_ties_get_the_masks_of_the_cpu(device, tag, fields, spans):
    recipe = pruning(tag, params=[], init_sparsity=0.5, final_sparsity=0.5, **fields)
    model = nn.Sequential(*(nn.Conv2d(128, 128, 2, dtype=torch.bfloat16) for _ in range(2)))
    for layer in model:
        layer.weight.detach().copy_(torch.randint(1, 50, layer.weight.shape))
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    (twin[1] if spans else twin).to(device)
    for each in (model, twin):
        assert sparsity(*(layer.weight for layer in one_shot(recipe, each))) == 0.5
    for ours, wanted in zip(twin, model, strict=True):
        assert torch.equal(ours.weight.cpu(), wanted.weight)


def test_no_tensor_of_a_device_is_pickled_for_another_rank(device):
    sent = []

    class Overheard(Shards):
        def gather(self, value):
            sent.append(value)
            return super().gather(value)

    weight = torch.randn(256, 256).to(device)
    keep = torch.ones_like(weight, dtype=torch.uint8)
    prune_lowest([(Saliency("weight", weight), keep)], 1000, Overheard(weight))
    assert int((keep == 0).sum()) == 1000
    assert sent
    assert not any(isinstance(value, torch.Tensor) for value in sent)

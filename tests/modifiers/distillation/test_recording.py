"""Layer distillation where the forward pass is repeated, or split between replicas."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from recipemgr.modifiers import PerLayerDistillationModifier as PerLayer
from tests.modifiers.distillation.classroom import attach


def call(block, x):
    return block(x)


def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def recomputed(block, x):
    return checkpoint(block, x, use_reentrant=False)


class Net(nn.Module):
    """Its block runs twice, calls one layer twice, and changes that layer's output in place."""

    def __init__(self, run_block=call, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, layer, self.run_block = nn.Linear(8, 8), nn.Linear(8, 8), run_block
        self.block = nn.Sequential(layer, nn.SiLU(inplace=True), layer, nn.SiLU(inplace=True))

    def forward(self, x):
        return self.run_block(self.block, self.run_block(self.block, self.embed(x)))


def gradients(model, forward, passes=1):
    """Of the model and its projections."""
    spec = PerLayer(student_layer_names=["embed", "block.0", "block"])
    _, optimizer = attach([spec], model, Net(seed=1))
    batches = torch.randn(passes, 7, 3, 8, generator=torch.Generator().manual_seed(0))
    forward(-batches[0])  # a pass that is not distilled
    sum(optimizer.loss_update(forward(x).mean(), student_inputs=x) for x in batches).backward()
    optimizer.step()
    return [param.grad for param in model.parameters()], list(optimizer.state.values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("run_block", [reentrant, recomputed])
def test_gradient_checkpointing_changes_no_gradient(run_block, passes):
    plain, model = Net(), Net(run_block)
    torch.testing.assert_close(gradients(model, model, passes), gradients(plain, plain, passes))


def test_a_layer_that_no_gradient_can_reach_is_named():
    model = Net(lambda block, x: x + torch.no_grad()(block)(x))
    with pytest.warns(UserWarning, match="cannot teach block, block.0, which ran without"):
        gradients(model, model)


def replica_of(model):
    """As ``torch.nn.parallel.replicate`` makes it, which needs a GPU."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules = {name: replicas[child] for name, child in module._modules.items()}
        for name, param in module.named_parameters(recurse=False):
            setattr(replica, name, param.clone())
    return replicas[model]


@pytest.mark.parametrize("run_block", [call, reentrant])
@pytest.mark.parametrize("replicas", [1, 3])
def test_the_parts_of_data_parallel_are_joined_in_order(run_block, replicas):
    plain, model = Net(), Net(run_block)

    def in_parallel(x):
        parts = list(x.chunk(replicas))

        def work(place):
            parts[place] = replica_of(model)(parts[place])

        for thread in reversed([threading.Thread(target=work, args=[i]) for i in range(replicas)]):
            thread.start()
            thread.join()
        return torch.cat(parts)

    torch.testing.assert_close(gradients(model, in_parallel), gradients(plain, plain))


def test_the_graph_of_a_compiled_student_does_not_break():
    plain = Net()
    model = copy.deepcopy(plain)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(gradients(model, compiled), gradients(plain, plain))

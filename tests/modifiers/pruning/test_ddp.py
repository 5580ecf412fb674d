"""Two real processes, each with half of every batch, against one that has it whole."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from recipemgr.modifiers import register_score
from tests.modifiers.pruning.common import FIELDS, masks, method, sampler
from tests.recipe.run import ranks
from tests.toys import MLP, Training, assert_same, batch, entry, pruning, snapshot


def own_half(model, number):
    return [part.chunk(ranks.WORLD)[dist.get_rank()] for part in batch(model, number)]


def on_halves(recipe):
    def samples(settings=None):
        return (([x], {}, y) for x, y in (own_half(model, 100 + i) for i in range(9)))

    torch.manual_seed(dist.get_rank())  # DDP hands out the weights of the first
    model = MLP().double()
    given = {"data_loader_builder": samples, "loss_function": F.cross_entropy}
    run = Training(recipe, nn.parallel.DistributedDataParallel(model), grad_sampler=given)
    for step in range(10):
        x, y = own_half(model, step)
        run.optimizer.zero_grad()
        F.cross_entropy(run.model(x), y).backward()
        run.optimizer.step()
    assert_same(*ranks.of_all_ranks([snapshot(model), masks(run)]))
    return run


def like_one_process(recipe, folder):
    shared = on_halves(recipe)
    torch.manual_seed(0)
    model = MLP().double()
    alone = Training(recipe, model, grad_sampler=sampler(model)).until(10)
    assert_same(masks(shared), masks(alone))
    torch.testing.assert_close(snapshot(shared.model.module), snapshot(model))


def score_that_differs_by_rank(folder):
    @register_score
    def Noisy(weight):
        return torch.rand_like(weight) + dist.get_rank() * weight

    on_halves(pruning("Noisy"))


def calibration_that_differs_by_rank(folder):
    recipe = entry("SparseGPTModifier", sparsity=0.5) + entry("GPTQModifier", scheme="W4A16")
    model = nn.parallel.DistributedDataParallel(MLP())
    run = Training(recipe, model, calibration_dataloader=[own_half(model.module, 100)])
    for step in range(2):
        run.optimizer.zero_grad()
        x, y = own_half(model.module, step)
        F.cross_entropy(model(x), y).backward()
        run.optimizer.step()
    assert_same(*ranks.of_all_ranks([model.state_dict(), masks(run, place=1)]))


CHECKS = {name: partial(like_one_process, method(name)) for name in FIELDS} | {
    "buffered": partial(like_one_process, method("MFAC", use_gradient_buffering=True)),
    "own score": score_that_differs_by_rank,
    "calibration": calibration_that_differs_by_rank,
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return ranks.launch("tests.modifiers.pruning.test_ddp", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.slow
def test_ranks_agree(faults, name):
    ranks.assert_passed(faults, name)

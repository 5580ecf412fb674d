"""DDP on two processes, each with a seed and batches of its own."""

import contextlib
from functools import partial
from importlib import metadata

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.modifiers.contract.examples import EXAMPLES, example, fresh_model, supplies
from tests.recipe.run import ranks
from tests.recipe.run.pairing import (
    LAST,
    PRUNED,
    QUANTIZATION,
    RECIPE,
    STOPS,
    assert_on_target,
    scheduled_zeros,
    zeros,
)
from tests.toys import STEPS, Training, assert_same, batch, entry, falling_rate, pruning, sgd


def own_batch(model, number):
    return batch(model, number + 1000 * dist.get_rank())


class Parallel(Training):
    def __init__(self, recipe, seed=0, wrap_first=True, accumulation=1, optimizer=sgd, **options):
        self.plain = model = fresh_model(10 * seed + dist.get_rank(), recipe)
        for param in model.parameters():  # so that many weights tie
            param.detach().mul_(10).round_().div_(10)

        def samples(settings=None):
            return (((x,), {}, y) for x, y in (own_batch(model, 100 + i) for i in range(4)))

        options |= supplies(model)
        options["grad_sampler"]["data_loader_builder"] = samples
        flags = {
            "find_unused_parameters": True,
            "broadcast_buffers": options.pop("broadcast", True),
        }
        wrap = partial(DistributedDataParallel, **flags)
        super().__init__(recipe, wrap(model) if wrap_first else model, optimizer, **options)
        self.model = self.model if wrap_first else wrap(model)
        self.accumulation = accumulation

    def step(self):
        self.optimizer.zero_grad()
        for left in reversed(range(self.accumulation)):
            x, y = own_batch(self.plain, 50 * left + self.optimizer.wrapped_steps)
            with self.model.no_sync() if left else contextlib.nullcontext():
                outputs = self.model(x)
                loss = F.cross_entropy(outputs, y)
                inputs = {"student_outputs": outputs, "student_inputs": x}
                self.optimizer.loss_update(loss, **inputs).backward()
        self.optimizer.step()


def assert_ranks_agree(model):
    """In all but the running statistics of batch norms, which are DDP's own business."""
    state = {key: value for key, value in model.state_dict().items() if "running_" not in key}
    assert_same(*ranks.of_all_ranks(state))


def schedule(_, **options):
    run = Parallel(RECIPE, broadcast=False, **options)  # so DDP has no hand in the ranges
    for step in range(LAST):
        run.step()
        assert zeros(run.plain) == scheduled_zeros(step)
        assert_ranks_agree(run.plain)
    assert_on_target(run.plain)


def resume(_, recipe, stops=STOPS, **options):
    run, saved = Parallel(recipe, **options), []
    for stop in stops:
        saved.append(run.until(stop).save())
        assert_ranks_agree(run.plain)
    assert_ranks_agree(run.until(LAST).plain)
    for state in saved:  # as a real run does, every rank loads what rank 0 saved
        resumed = Parallel(recipe, seed=1, **options).load(ranks.of_all_ranks(state)[0])
        resumed.until(LAST)
        assert_same(*(dict(each.plain.named_parameters()) for each in (resumed, run)))


def calibration(_):
    schedule(_, calibration_dataloader=[own_batch(fresh_model(0), 70)])


def sharded_optimizer(_):
    def zero(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)

    schedule(_, optimizer=zero)


def thaw(_, wrap_first):
    recipe = entry("TrainableParamsModifier", params=["re:conv"], trainable=False, end_epoch=1)
    run = Parallel(recipe, wrap_first=wrap_first).until(STEPS)
    frozen = run.plain.conv.weight.clone()
    assert not torch.equal(run.until(2 * STEPS).plain.conv.weight, frozen)
    for param in run.plain.parameters():
        assert torch.equal(*ranks.of_all_ranks(param))


def in_lightning(folder):
    from tests.adapters import test_lightning as lit

    class Own(lit.Classifier):
        def training_step(self, number, index):
            return super().training_step(number, index + 1000 * self.global_rank)

    def fit(*others, resume=None):
        model, flags = Own(), {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2}
        return lit.fit(
            lit.RecipeCallback(RECIPE), *others, model=model, batches=7, resume=resume, **flags
        )

    torch.manual_seed(dist.get_rank())
    model = fit(lit.saving(folder))
    assert_on_target(model)
    assert_ranks_agree(model)
    for stop in (2 * STEPS, 3 * STEPS):
        resumed = fit(resume=folder / f"{stop}.ckpt")
        assert_same(dict(resumed.named_parameters()), dict(model.named_parameters()))


def in_transformers(folder):
    from tests.adapters.transformers import test_callback as hf

    def train(**flags):
        model = fresh_model(dist.get_rank())
        flags |= {"data": hf.examples(model, 2 * STEPS), "ddp_backend": "gloo"}
        trainer = hf.train(folder, hf.RecipeCallback(RECIPE), model=model, **flags)
        assert isinstance(trainer.model_wrapped, DistributedDataParallel)
        return model

    model = train(**hf.saving(10))
    assert_on_target(model)
    assert_ranks_agree(model)
    if metadata.version("transformers") >= "5":  # before, no Trainer resumes on several CPU ranks
        resumed = train(resume=folder / "checkpoint-10")
        assert_same(dict(resumed.named_parameters()), dict(model.named_parameters()))


def distilling_in_transformers(folder):
    from tests.adapters.transformers import test_distilling as hf

    for build in (hf.llama, hf.bert):
        hf.assert_step_of_a_plain_loop(build, 2, 2, folder, ddp_backend="gloo")


GLOBAL = pruning(params=PRUNED, global_sparsity=True) + falling_rate() + QUANTIZATION
CHECKS = {
    "wrapped before modify": schedule,
    "wrapped after modify": partial(schedule, wrap_first=False),
    "accumulation": partial(schedule, accumulation=2),
    "calibration": calibration,
    "ZeRO": sharded_optimizer,
    "resume": partial(resume, recipe=GLOBAL),
    "thawing": partial(thaw, wrap_first=True),
    "thawing what DDP saw frozen": partial(thaw, wrap_first=False),
    **{tag: partial(resume, recipe=example(tag), stops=[2 * STEPS + 1]) for tag in EXAMPLES},
    "example": partial(ranks.run_example, shard=False),
    "Lightning": in_lightning,
    "Transformers": in_transformers,
    "distilling in Transformers": distilling_in_transformers,
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return ranks.launch("tests.recipe.run.test_ddp", tmp_path_factory.mktemp("ddp"))


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.slow
def test_on_two_ranks(faults, name):
    ranks.assert_passed(faults, name)

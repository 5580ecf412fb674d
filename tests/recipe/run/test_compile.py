import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from recipemgr import ScheduledModifierManager
from tests.recipe.run.pairing import (
    LAST,
    PRUNED,
    RECIPE,
    assert_on_target,
    network,
    scheduled_zeros,
    zeros,
)
from tests.toys import STEPS, ConvNet, Training, assert_same, batch, entry, predict, pruning, sgd

START = 2 * STEPS  # of quantization


class Residual(ConvNet):
    """Its add is functional and its ReLU is called twice, so its forward gets rewritten."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()

    def forward(self, x):
        x = self.relu(self.bn(self.conv(x)))
        return self.fc(self.relu(self.mix(x) + x).mean((2, 3)))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Compiled(Training):
    """Records, step by step, how many graphs have been compiled."""

    def __init__(self, order, seed=0, kind=ConvNet, recipe=RECIPE, backend="eager"):
        self.counter = CompileCounterWithBackend(backend)
        options = {"backend": self.counter, "fullgraph": True}
        self.plain = model = network(seed, kind)
        if order in ("before", "warm"):
            model = torch.compile(model, **options)
        if order == "warm":
            x = batch(model, 0)[0]
            model(x)
            self.plain.bn.reset_running_stats()
        super().__init__(recipe, model)
        if order == "after":
            self.model = torch.compile(model, **options)
        if order == "in place":
            model.compile(**options)
        self.graphs, self.zeros = [], []

    def step(self):
        super().step()
        self.graphs.append(self.counter.frame_count)
        self.zeros.append(zeros(self.plain))


@pytest.mark.parametrize(
    ("order", "kind"),
    [("before", Residual), ("after", ConvNet), ("warm", ConvNet), ("in place", ConvNet)],
)
def test_only_the_start_of_quantization_recompiles(order, kind):
    run = Compiled(order, kind=kind).until(LAST)
    assert run.zeros == [scheduled_zeros(step) for step in range(LAST)]
    assert run.graphs[0] <= 1 + (order == "warm")
    assert run.graphs == [run.graphs[0]] * (START + 1) + [run.graphs[0] + 1] * (LAST - START - 1)
    eager = Training(RECIPE, network(kind=kind)).until(LAST)
    assert_same(run.plain.state_dict(), eager.model.state_dict())
    assert_same(predict(run.model), predict(eager.model))
    assert_on_target(run.plain)


def test_fixing_the_statistics_of_batch_norms_recompiles_once():
    recipe = entry("QuantizationModifier", start_epoch=0, freeze_bn_stats_epoch=1)
    run = Compiled("after", recipe=recipe).until(2 * STEPS)
    assert run.graphs[-1] <= 2
    assert_same(run.plain.state_dict(), Training(recipe, network()).until(8).model.state_dict())


@pytest.mark.parametrize("whole", [False, True], ids=["optimizer", "whole step"])
def test_a_compiled_step_does_not_recompile_as_the_clock_moves(whole):
    model, counter = network(), CompileCounterWithBackend("eager")
    manager = ScheduledModifierManager.from_yaml(pruning(params=PRUNED))
    optimizer = manager.modify(model, sgd(model), STEPS)
    update = optimizer.step if whole else torch.compile(optimizer.step, backend=counter)

    def step(x, y):
        optimizer.zero_grad()
        optimizer.loss_update(F.cross_entropy(model(x), y)).backward()
        update()

    step, graphs = torch.compile(step, backend=counter) if whole else step, []
    for number in range(LAST):
        step(*batch(model, number))
        graphs.append(counter.frame_count)
        assert zeros(model) == scheduled_zeros(number)
    assert optimizer.wrapped_steps == LAST
    assert graphs[1] == graphs[-1] <= 6


@pytest.mark.slow
def test_inductor_is_on_schedule_and_resumes():
    run = Compiled("before", backend="inductor")
    saved = run.until(START + 2).save()
    run.until(LAST)
    assert run.zeros == [scheduled_zeros(step) for step in range(LAST)]
    assert run.graphs[-1] == 2
    assert_on_target(run.plain)
    eager = Training(RECIPE, network()).until(LAST)
    assert run.losses == pytest.approx(eager.losses, rel=0.01)

    resumed = Training(RECIPE, torch.compile(network(1), backend=run.counter, fullgraph=True))
    assert_same(resumed.load(saved).until(LAST).model.state_dict(), run.model.state_dict())

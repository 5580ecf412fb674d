"""What every modifier promises on an accelerator."""

import functools

import pytest
import torch
import torch.nn.functional as F

from recipemgr import ScheduledModifierManager
from tests.modifiers.contract.examples import TAGS, example, fresh_model, supplies
from tests.toys import STEPS, Training, assert_same, batch, through_disk

each_tag = pytest.mark.parametrize("tag", TAGS)
ORDINARY_STEP = 7  # in every example's window, with no update due
LAST_STEP = 13


def training(tag, device, seed=0):
    model = fresh_model(seed, tag).to(device)
    return Training(example(tag), model, **supplies(model))


@functools.cache
def on_the_cpu(tag):
    return training(tag, "cpu").until(LAST_STEP)


def assert_ends_as_on_the_cpu(run, tag):
    """Kernels round differently, and so may put a value on the next level of a quantizer."""
    wanted = on_the_cpu(tag).model.state_dict()
    got = run.until(LAST_STEP).model.state_dict()
    tolerance = 2e-2 if tag == "QuantizationModifier" else 1e-3
    torch.testing.assert_close(got, wanted, check_device=False, rtol=tolerance, atol=tolerance)
    for name in got.keys() & {"conv.weight", "fc.weight"}:
        assert torch.equal(got[name].cpu() == 0, wanted[name] == 0)


def ordinary_step(run, never_waiting):
    x, y = batch(run.model, run.optimizer.wrapped_steps)
    with never_waiting():
        run.optimizer.zero_grad()
        outputs = run.model(x)
        loss = F.cross_entropy(outputs, y)
        run.optimizer.loss_update(loss, student_outputs=outputs, student_inputs=x).backward()
        run.optimizer.step()


@each_tag
def test_it_trains_as_on_the_cpu_without_waiting_and_resumes_exactly(tag, device, never_waiting):
    run = training(tag, device).until(ORDINARY_STEP)
    ordinary_step(run, never_waiting)
    run.until(LAST_STEP - 2)
    resumed = training(tag, device, seed=1).load(run.save())
    assert_ends_as_on_the_cpu(run, tag)
    assert_same(resumed.until(LAST_STEP).model.state_dict(), run.model.state_dict())
    run.manager.finalize()
    assert {tensor.device for tensor in run.model.state_dict().values()} == {device}


def move(run, *where):
    run.model.to(*where)
    run.optimizer.load_state_dict(through_disk(run.optimizer.state_dict()))


@each_tag
def test_it_follows_a_model_that_moves_there_and_back(tag, device):
    run = training(tag, "cpu").until(6)
    move(run, device)
    move(run.until(8), "cpu")
    move(run.until(LAST_STEP - 1), device)
    assert_ends_as_on_the_cpu(run, tag)


def spread(model, device):
    """The first layers stay on the CPU, as Accelerate's ``device_map`` would have it."""
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook(io_same_device=True))
    hooks.add_hook_to_module(model.fc, hooks.AlignDevicesHook(device))
    return model


@each_tag
def test_it_trains_a_model_that_spans_two_devices(tag, device):
    model = spread(fresh_model(0, tag), device)
    assert_ends_as_on_the_cpu(Training(example(tag), model, **supplies(model)), tag)


@each_tag
@pytest.mark.filterwarnings("ignore:.*without training")
def test_in_one_shot_it_gives_what_the_cpu_gives(tag, device):

    def applied(model):
        options = supplies(model) | {"calibration_dataloader": [batch(fresh_model(0, tag), 0)]}
        manager = ScheduledModifierManager.from_yaml(example(tag))
        manager.apply(model, epoch=LAST_STEP / STEPS, **options)
        return model.state_dict()

    wanted = applied(fresh_model(0, tag))
    for model in (fresh_model(0, tag).to(device), spread(fresh_model(0, tag), device)):
        torch.testing.assert_close(applied(model), wanted, check_device=False, rtol=1e-3, atol=1e-3)

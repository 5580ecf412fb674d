"""What every modifier promises. Registering one enrols it, and it fails without an example."""

import copy
import functools
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recipemgr import ScheduledModifierManager
from tests.modifiers.contract.examples import (
    LAST_STEP,
    TAGS,
    example,
    fresh_model,
    supplies,
    training,
)
from tests.toys import STEPS, assert_same, backward, entry, predict, sgd, snapshot

STOPS = {"attach": 0, "before": 2, "start": 4, "during": 7, "phase": 8, "end": 12, "after": 14}
IDLE = entry("EpochRangeModifier", start_epoch=0, end_epoch=1)
each_tag = pytest.mark.parametrize("tag", TAGS)


@functools.cache
def unbroken(tag):
    return training(example(tag)).until(LAST_STEP)


def assert_ends_as_unbroken(run, tag, since=0):
    assert run.until(LAST_STEP).losses == unbroken(tag).losses[since:]
    assert_same(run.model.state_dict(), unbroken(tag).model.state_dict())


@each_tag
def test_a_run_differs_from_one_without_it(tag, caplog):
    """In its losses, its length or its log: the other tests only compare a run with itself."""

    def observed(recipe):
        caplog.clear()
        with caplog.at_level(logging.INFO, logger="recipemgr.sparsity"):
            losses = training(recipe).until(LAST_STEP).losses
        return losses, caplog.messages

    if tag == "EpochRangeModifier":  # its only effect is on the length of training
        assert ScheduledModifierManager.from_yaml(example(tag) + IDLE).max_epochs == 3
        assert ScheduledModifierManager.from_yaml(IDLE).max_epochs == 1
    elif tag == "RecoveryModifier":  # it acts only under apply
        assert observed(example(tag) + IDLE) == observed(IDLE)
    else:
        # The model's zeros grow back at once, so a constant mask must be there from the start.
        early = {"start_epoch": 0} if tag == "ConstantPruningModifier" else {}
        assert observed(IDLE) == observed(IDLE)
        assert observed(example(tag, **early) + IDLE) != observed(IDLE)


@each_tag
def test_it_prints_and_reloads(tag):
    printed = str(ScheduledModifierManager.from_yaml(example(tag)))
    assert f"- !{tag}\n" in printed
    assert str(ScheduledModifierManager.from_yaml(printed)) == printed
    assert_ends_as_unbroken(training(printed), tag)


@each_tag
@pytest.mark.parametrize("stop", STOPS.values(), ids=STOPS)
@pytest.mark.parametrize("gives_epoch", [False, True], ids=["state", "epoch"])
def test_it_resumes_exactly(tag, stop, gives_epoch):
    saved = training(example(tag)).until(stop).save()
    resumed = training(example(tag), seed=1, epoch=stop / STEPS if gives_epoch else None)
    assert_ends_as_unbroken(resumed.load(saved), tag, since=stop)


def test_all_resume_exactly_in_a_new_process(tmp_path):
    files = [tmp_path / "saved.pt", tmp_path / "finished.pt"]
    stop = STOPS["during"]
    torch.save({tag: training(example(tag)).until(stop).save() for tag in TAGS}, files[0])
    command = [sys.executable, "-m", "tests.modifiers.contract.resume", *files]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    assert_same(torch.load(files[1]), {tag: unbroken(tag).model.state_dict() for tag in TAGS})


STORED = torch.load(Path(__file__).with_name("states-version-1.pt"))


@pytest.mark.parametrize("tag", STORED)
def test_a_state_of_version_1_loads_whole(tag):
    run = training(example(tag), seed=1)
    run.manager.load_state_dict(STORED[tag])
    assert_same(run.manager.state_dict() | {"recipe": None}, STORED[tag] | {"recipe": None})
    assert len(run.until(LAST_STEP).losses) == LAST_STEP - STOPS["during"]


@each_tag
def test_saving_does_not_disturb_the_run(tag):
    run = training(example(tag))
    for stop in STOPS.values():
        run.until(stop).save()
    assert_ends_as_unbroken(run, tag)


@each_tag
def test_rescaled_to_twice_the_epochs_at_half_the_steps_it_is_the_same_run(tag):
    manager = ScheduledModifierManager.from_yaml(example(tag))
    longer = str(manager.rescaled(2 * manager.max_epochs))
    assert_ends_as_unbroken(training(longer, steps_per_epoch=STEPS // 2), tag)


@each_tag
def test_it_leaves_the_random_generator_alone(tag):
    run = training(example(tag))
    before = torch.get_rng_state()
    run.until(LAST_STEP).manager.finalize()
    assert torch.equal(torch.get_rng_state(), before)


def hooks(*owners):
    return [
        name
        for owner in owners
        for name in dir(owner)
        if name.startswith("_") and name.endswith("_hooks") and getattr(owner, name)
        if isinstance(getattr(owner, name), dict)
    ]


@each_tag
@pytest.mark.parametrize("stop", [STOPS["before"], STOPS["during"], LAST_STEP])
@pytest.mark.filterwarnings("ignore:.*the run stopped")
def test_finalize_leaves_nothing_behind(tag, stop):
    run = training(example(tag)).until(stop)
    run.manager.finalize(run.model)
    model, plain = run.model, fresh_model(0, tag)

    quantized = tag in ("QuantizationModifier", "GPTQModifier") and stop > STOPS["start"]
    if not quantized:
        assert hooks(*model.modules()) == []
        plain.load_state_dict(model.state_dict())
        assert_same(predict(plain), predict(model))
    assert hooks(run.optimizer, *model.parameters()) == []
    assert type(model) is type(plain)
    assert all(param.requires_grad for param in model.parameters())
    assert [len(group["params"]) for group in run.optimizer.param_groups] == [
        len(list(plain.parameters()))
    ]

    twin = copy.deepcopy(model)
    for net in (model, twin):
        backward(net.train())
        sgd(net).step()
    assert_same(model.state_dict(), twin.state_dict())


@each_tag
def test_a_second_modify_replaces_the_first(tag):
    run = training(example(tag))
    run.manager = ScheduledModifierManager.from_yaml(example(tag))
    run.manager.modify(run.model, run.optimizer, STEPS, **supplies(run.model))
    assert_ends_as_unbroken(run, tag)


@each_tag
@pytest.mark.parametrize("stop", STOPS.values(), ids=STOPS)
def test_apply_structure_takes_the_weights_of_any_step(tag, stop):
    trained, model = training(example(tag)).until(stop).model, fresh_model(1, tag)
    before = snapshot(model)
    ScheduledModifierManager.from_yaml(example(tag)).apply_structure(model, epoch=stop / STEPS)
    assert all(torch.equal(v, before[k]) for k, v in model.state_dict().items() if k in before)
    model.load_state_dict(trained.state_dict())
    assert_same(predict(model), predict(trained))

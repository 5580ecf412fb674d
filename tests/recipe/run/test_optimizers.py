"""Optimizers, schedulers and mixed precision."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from monai.optimizers import Novograd
from torch.optim import SGD, AdamW, lr_scheduler

from recipemgr import ScheduledModifierManager
from tests.recipe.run.pairing import (
    EPOCHS,
    LAST,
    PRUNED,
    QUANTIZATION,
    RECIPE,
    STOPS,
    assert_on_target,
    network,
    scheduled_rate,
    scheduled_zeros,
    zeros,
)
from tests.toys import STEPS, Training, assert_same, batch, pruning, sgd, through_disk

pytestmark = pytest.mark.filterwarnings("error:the recipe")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


class Counting(SGD):
    def step(self, closure=None):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        return super().step(closure)


def nested(params):
    SGD([torch.zeros(1)])  # torch hooks a class's step when its first instance is made
    return Counting(params, momentum=0.9)


OPTIMIZERS = {
    "sgd": partial(SGD, momentum=0.9, nesterov=True, weight_decay=1e-3),
    "sgd fused": partial(SGD, momentum=0.9, fused=True),
    "adamw foreach": partial(AdamW, foreach=True),
    "adamw fused": partial(AdamW, fused=True),
    "lbfgs": partial(torch.optim.LBFGS, max_iter=3, history_size=4),
    "novograd": Novograd,
    "subclass": nested,
}


class Loop(Training):
    """Steps through a closure or without one, and records the zeros."""

    def __init__(self, kind, seed=0, device="cpu", closure=False, recipe=RECIPE):
        super().__init__(recipe, network(seed).to(device), lambda m: kind(m.parameters()))
        self.device, self.closure, self.zeros = device, closure, []

    def loss(self):
        x, y = batch(self.model, self.optimizer.wrapped_steps)
        return F.cross_entropy(self.model(x.to(self.device)), y.to(self.device))

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        return loss

    def update(self):
        if self.closure:
            self.optimizer.step(self.backward)
        else:
            self.backward()
            self.optimizer.step()

    def step(self):
        self.update()
        self.zeros.append(zeros(self.model))
        self.rates.append(self.optimizer.param_groups[0]["lr"])


def assert_on_schedule(loop):
    assert loop.zeros == [scheduled_zeros(step) for step in range(LAST)]
    assert loop.rates == pytest.approx([scheduled_rate(step) for step in range(LAST)])
    assert_on_target(loop.model)


def assert_exact_and_resumable(make):
    unbroken = make(seed=0)
    saved = [unbroken.until(stop).save() for stop in STOPS]
    assert_on_schedule(unbroken.until(LAST))
    for state in saved:
        resumed = make(seed=1).load(state).until(LAST)
        assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "closure"),
    [pair for pair in itertools.product(OPTIMIZERS, (False, True)) if pair != ("lbfgs", False)],
)
def test_an_optimizer_is_on_schedule_and_resumes(name, closure, device):
    assert_exact_and_resumable(partial(Loop, OPTIMIZERS[name], device=device, closure=closure))


def test_a_subclass_steps_once_for_each_tick():
    assert Loop(nested).until(LAST).optimizer.param_groups[0]["calls"] == LAST


def test_a_group_that_is_added_later_follows_the_recipe():
    def start(seed):
        return Loop(lambda params: SGD(list(params)[:3], momentum=0.9), seed)

    def grow(loop):
        loop.optimizer.add_param_group({"params": list(loop.model.parameters())[3:], "lr": 5.0})
        return loop

    loop = grow(start(0).until(3))
    saved = loop.until(6).save()
    assert_on_schedule(loop.until(LAST))
    assert loop.optimizer.param_groups[1]["lr"] == loop.rates[-1]
    assert_same(grow(start(1)).load(saved).until(LAST).model.state_dict(), loop.model.state_dict())


SCHEDULERS = {
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=LAST),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=LAST + 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_rules_beside_a_recipe_that_sets_no_rate(name, early):
    def rates(recipe):
        model = network()
        optimizer = sgd(model)
        scheduler = early and SCHEDULERS[name](optimizer)
        if recipe:
            ScheduledModifierManager.from_yaml(recipe).modify(model, optimizer, STEPS)
        scheduler = scheduler or SCHEDULERS[name](optimizer)
        used = []
        for step in range(LAST):
            x, y = batch(model, step)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            used.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
        return used, model

    used, model = rates(pruning(params=PRUNED) + QUANTIZATION)
    assert used == rates(None)[0]
    assert_on_target(model)


def test_a_scheduler_made_before_modify_gets_a_warning():
    model = network()
    scheduler = lr_scheduler.StepLR(sgd(model), 1)
    with pytest.warns(UserWarning, match="so does an LR scheduler"):
        ScheduledModifierManager.from_yaml(RECIPE).modify(model, scheduler.optimizer, STEPS)


@pytest.mark.parametrize("kind", [SCHEDULERS["cosine"], lr_scheduler.ReduceLROnPlateau])
def test_a_scheduler_made_after_modify_gets_one_warning(kind):
    loop = Loop(SGD)
    scheduler = kind(loop.optimizer)
    with pytest.warns(UserWarning, match="so does an LR scheduler") as caught:
        for _ in range(LAST):
            loop.step()
            scheduler.step(*[1.0] * (kind is lr_scheduler.ReduceLROnPlateau))
    assert len(caught) == 1


class Scaled(Loop):
    """float16 with clipping. It overflows where a mask changes and where quantization starts."""

    overflows = (2, 3, 2 * STEPS)

    def __init__(self, kind, seed, device):
        super().__init__(kind, seed, device)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**8)
        self.scaler = self.manager.modify(self.model, self.optimizer, STEPS, wrap_optim=scaler)

    def update(self):
        overflow = torch.inf if self.optimizer.wrapped_steps in self.overflows else 1
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.float16):
            loss = self.loss()
        self.scaler.scale(loss * overflow).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def save(self):
        return super().save(), through_disk(self.scaler.state_dict())

    def load(self, saved):
        self.scaler.load_state_dict(saved[1])
        return super().load(saved[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sgd", "adamw foreach", "adamw fused"])
def test_steps_that_the_scaler_skips(name, device):
    make = partial(Scaled, OPTIMIZERS[name], device=device)
    assert_exact_and_resumable(make)
    assert make(seed=0).until(LAST).scaler.get_scale() == 2.0**5


@pytest.mark.parametrize("device", DEVICES)
def test_reconcile_covers_skipped_steps_and_accumulation_that_varies(device):
    def run(seed, saved=None):
        model, manager = network(seed).to(device), ScheduledModifierManager.from_yaml(RECIPE)
        optimizer = manager.modify(model, sgd(model), STEPS)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**8)
        parts, states = (model, optimizer, manager, scaler), []
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        for epoch in range(round(optimizer.wrapped_epoch), EPOCHS):
            for number in manager.reconcile(range(1, 8)):
                x, y = (tensor.to(device) for tensor in batch(model, 10 * epoch + number))
                with torch.autocast(device, torch.float16):
                    loss = F.cross_entropy(model(x), y)
                scaler.scale(loss * (torch.inf if number == 3 else 1)).backward()
                if number % (1, 3, 2, 5)[epoch] == 0 or number == 7:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
            assert optimizer.wrapped_epoch == epoch + 1
            assert zeros(model) == scheduled_zeros((epoch + 1) * STEPS - 1)
            states.append(through_disk([part.state_dict() for part in parts]))
        return model, states

    model, states = run(0)
    assert_on_target(model)
    assert states[-1][-1]["scale"] == 2.0 ** (8 - EPOCHS)
    for saved in states[:-1]:
        assert_same(run(1, saved)[0].state_dict(), model.state_dict())


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_autocast(device):
    class Autocast(Loop):
        def loss(self):
            with torch.autocast(self.device, torch.bfloat16):
                return super().loss()

    assert_exact_and_resumable(partial(Autocast, AdamW, device=device))


def test_clipping_measures_only_the_weights_that_are_left():
    loop = Loop(SGD, recipe=pruning(params=PRUNED)).until(3 * STEPS)
    twin = network()
    twin.load_state_dict(loop.model.state_dict())
    x, y = batch(twin, 3 * STEPS)
    F.cross_entropy(twin(x), y).backward()
    left = torch.cat([(p.grad * (p != 0)).flatten() for p in twin.parameters()]).norm()

    loop.backward()
    assert torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0) == pytest.approx(left)
    assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0) > 1.01 * left

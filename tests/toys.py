"""Tiny models, recipes and a training loop, for the tests of the core."""

import copy
import io
import json

import torch
import torch.nn.functional as F
from torch import nn

from recipemgr import ScheduledModifierManager

STEPS = 4  # in an epoch


class MLP(nn.Module):
    input_shape = (16,)

    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(16, 32)
        self.fc2 = nn.Linear(32, 4)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu())


class ConvNet(nn.Module):
    input_shape = (4, 6, 6)

    def __init__(self, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3, padding=1, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(8)
        self.mix = nn.Conv2d(8, 8, 1)
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        return self.fc(self.mix(self.bn(self.conv(x)).relu()).relu().mean((2, 3)))


def entry(tag, **fields):
    """One modifier of a recipe. Entries add up to a recipe."""
    return f"- !{tag}\n" + "".join(f"  {k}: {json.dumps(v)}\n" for k, v in fields.items())


def pruning(tag="GMPruningModifier", **changes):
    fields = {
        "params": ["fc1.weight"],
        "init_sparsity": 0.25,
        "final_sparsity": 0.75,
        "start_epoch": 0,
        "end_epoch": 2,
        "update_frequency": 0.5,
    }
    return entry(tag, **fields | changes)


def falling_rate(end_epoch=4):
    fields = {"lr_func": "cosine", "init_lr": 0.1, "final_lr": 0.01}
    return entry("LearningRateFunctionModifier", start_epoch=0, end_epoch=end_epoch, **fields)


def batch(model, number):
    x = torch.randn(16, *model.input_shape, generator=torch.Generator().manual_seed(number))
    like = next(model.parameters())
    return x.to(like), x.flatten(1)[:, :4].argmax(1).to(like.device)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)


def backward(model, number=0):
    x, y = batch(model, number)
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()


@torch.no_grad()
def predict(model, x=None):
    return model.eval()(batch(model, 999)[0] if x is None else x)


def sparsity(*weights):
    return sum(int((w == 0).sum()) for w in weights) / sum(w.numel() for w in weights)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def one_shot(recipe, model, **options):
    ScheduledModifierManager.from_yaml(recipe).apply(model, **options)
    return model


class Training:
    """A model under a recipe. The batch of a step depends only on the step's number."""

    def __init__(self, recipe, model=None, optimizer=sgd, steps_per_epoch=STEPS, **options):
        self.model = MLP() if model is None else model
        self.manager = ScheduledModifierManager.from_yaml(recipe)
        self.optimizer = self.manager.modify(
            self.model, optimizer(self.model), steps_per_epoch, **options
        )
        self.losses, self.rates = [], []

    def step(self):
        x, y = batch(self.model, self.optimizer.wrapped_steps)
        self.optimizer.zero_grad()
        outputs = self.model.train()(x)
        loss = self.optimizer.loss_update(
            F.cross_entropy(outputs, y), student_outputs=outputs, student_inputs=x
        )
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())
        self.rates.append(self.optimizer.param_groups[0]["lr"])

    def until(self, step):
        while self.optimizer.wrapped_steps < step:
            self.step()
        return self

    def save(self):
        return through_disk([p.state_dict() for p in (self.model, self.optimizer, self.manager)])

    def load(self, saved):
        for part, state in zip((self.model, self.optimizer, self.manager), saved, strict=True):
            part.load_state_dict(state)
        return self

"""Small students and teachers, and a loop that trains one from the other."""

import io

import torch
import torch.nn.functional as F
from torch import nn

from recipemgr import ScheduledModifierManager

STEPS = 4


def net(width=4, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(2, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.SiLU(inplace=True),
        nn.Conv2d(width, width, 1),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 3),
    )


def batch(step):
    x = torch.randn(6, 2, 4, 4, generator=torch.Generator().manual_seed(step))
    return x, x.flatten(1)[:, :3].argmax(1)


def attach(modifiers, model, teacher, optimizer=None, **options):
    manager = ScheduledModifierManager(modifiers)
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.02)
    manager.modify(model, optimizer, STEPS, distillation_teacher=teacher, **options)
    return manager, optimizer


def distilled(model, optimizer, step):
    """The plain loss, the loss with distillation, and the outputs."""
    x, y = batch(step)
    outputs = model(x)
    loss = F.cross_entropy(outputs, y)
    return loss, optimizer.loss_update(loss, student_outputs=outputs, student_inputs=x), outputs


def train(model, optimizer, steps, zero_grad=None):
    losses = []
    for step in steps:
        (zero_grad or optimizer.zero_grad)()
        loss = distilled(model, optimizer, step)[1]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def through_disk(state, weights_only=True):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)

"""Small networks with each kind of coupling, and pruning them in one shot."""

import torch
import torch.nn.functional as F
from torch import nn

from recipemgr import ScheduledModifierManager
from recipemgr.modifiers import StructuredPruningModifier

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Wired(nn.Module):
    """Layers, and the function that connects them."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def block(inputs, outputs, norm=nn.BatchNorm2d, **options):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    return nn.Sequential(conv, norm(outputs), nn.ReLU(inplace=True))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.outer = block(3, 8), block(8, 12), block(12, 8)
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.fc((x + self.outer(self.inner(x))).mean((2, 3)))


class UNet(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.down, self.bottom = block(3, 8, norm), block(8, 16, norm)
        self.up, self.merge = nn.ConvTranspose2d(16, 12, 2, 2), block(20, 8, norm)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.up(self.bottom(F.max_pool2d(skip, 2)))
        return self.head(self.merge(torch.cat([skip, x], 1))).sigmoid()


def mlp():
    layers = nn.Linear(16, 20), nn.Sigmoid(), nn.Linear(20, 12), nn.ReLU(), nn.Linear(12, 3)
    return nn.Sequential(*layers)


def auto(sparsity=0.5, **fields):
    ramp = {"init_sparsity": sparsity, "final_sparsity": sparsity, "update_frequency": 1}
    span = {"start_epoch": 0, "end_epoch": 1}
    return StructuredPruningModifier(**{"param_groups": "auto", **ramp, **span, **fields})


def as_if_trained(model):
    """A fresh batch norm shifts nothing, which would hide one that was left unmasked."""
    for layer in model.modules():
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d)):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.uniform_(layer.bias, 0.1, 0.4)
            nn.init.uniform_(layer.running_mean, -0.2, 0.2)
    return model.eval()


def pruned(model, example=IMAGES, sparsity=0.5, **fields):
    manager = ScheduledModifierManager([auto(sparsity, **fields)])
    manager.apply(as_if_trained(model), example_input=example)
    return model


def size(model):
    return sum(param.numel() for param in model.parameters())


def assert_same_outputs(one, other, x=IMAGES):
    with torch.no_grad():
        wanted, got = one(x), other(x)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-5 * wanted.abs().max())


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x), torch.arange(4)).backward()
        optimizer.step()

"""Prune and quantize in Lightning: python integrations/lightning/train.py"""

from pathlib import Path

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from recipemgr import sparsity_report
from recipemgr.adapters.lightning import RecipeCallback


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), momentum=0.9)  # the recipe sets the rate


lightning.seed_everything(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
train, validation = random_split(TensorDataset(pixels.float() / 16, digits), [0.8, 0.2])

model = Digits()
recipe = RecipeCallback(Path(__file__).parents[1] / "digits.yaml")
trainer = lightning.Trainer(
    callbacks=[recipe],
    max_epochs=recipe.manager.max_epochs,
    devices=1,
    log_every_n_steps=15,
    default_root_dir="runs",
)
trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(validation, 512))

print(sparsity_report(model))
print(f"accuracy {trainer.callback_metrics['accuracy']:.1%}")

"""Prune and quantize with Accelerate: accelerate launch integrations/accelerate/train.py"""

from pathlib import Path

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from recipemgr import ScheduledModifierManager, sparsity_report

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
loader = DataLoader(TensorDataset(pixels.float() / 16, digits), 16, shuffle=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

manager = ScheduledModifierManager.from_yaml(Path(__file__).parents[1] / "digits.yaml")
optimizer = manager.modify(model, optimizer, steps_per_epoch=len(loader) / 2)
accelerator.register_for_checkpointing(manager)  # for save_state and load_state

for epoch in range(manager.max_epochs):
    for images, labels in manager.reconcile(loader):
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(images), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

manager.finalize(model)
accelerator.print(sparsity_report(model))

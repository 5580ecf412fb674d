"""Run by torchrun: trains as the command does, and saves what this rank ends with."""

import os
import sys
from pathlib import Path

import torch

from recipemgr.adapters.torchvision import train

folder = Path(sys.argv[1])
result = train(
    recipe="prune-quantize",
    recipe_args={"num_epochs": 3, "pruning_start": 1, "quantization_start": 2},
    dataset="digits",
    arch_key="small_cnn",
    batch_size=50,
    gradient_accum_steps=2,
    output_dir=folder,
)
ending = {"weights": result.model.state_dict(), "losses": result.losses, "top1": result.top1}
torch.save(ending, folder / f"rank-{os.environ['RANK']}.pt")

"""Prune and quantize on several processes, with DDP or, given --shard, with FSDP2.

    torchrun --nproc-per-node 2 integrations/distributed/train.py [--shard]

Stop it and start it again, and it carries on from the last finished epoch.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from recipemgr import ScheduledModifierManager, sparsity_report


def state_of(model, optimizer, manager):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "recipe": manager}


def resume(folder, model, optimizer, manager):
    finished = [int(file.parent.name.split("-")[1]) for file in folder.glob("epoch-*/.metadata")]
    if finished:
        state = state_of(model, optimizer, manager)
        dcp.load(state, checkpoint_id=folder / f"epoch-{max(finished)}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def train(folder, shard):
    torch.manual_seed(0)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    data = TensorDataset(pixels.float() / 16, digits)
    loader = DataLoader(data, 32, sampler=DistributedSampler(data))

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    if shard:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)

    manager = ScheduledModifierManager.from_yaml(Path(__file__).parents[1] / "digits.yaml")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer = manager.modify(model, optimizer, steps_per_epoch=len(loader))
    resume(folder, model, optimizer, manager)

    for epoch in range(round(optimizer.wrapped_epoch), manager.max_epochs):
        loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        dcp.save(state_of(model, optimizer, manager), checkpoint_id=folder / f"epoch-{epoch + 1}")
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

    manager.finalize(model)
    return sparsity_report(model)  # every rank must ask, since each counts its own shard


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--shard", action="store_true")
    shard = flags.parse_args().shard
    dist.init_process_group("gloo")
    report = train(Path("runs", "fsdp2" if shard else "ddp"), shard)
    if dist.get_rank() == 0:
        print(report)
    dist.destroy_process_group()

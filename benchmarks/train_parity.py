"""An epoch of `recipemgr train` with an empty schedule, against a loop written by hand.

Both start from the same pixels, train with the default flags, validate and save a checkpoint.
"""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from recipemgr.adapters.torchvision import Images, Splits, build_model, load_dataset, train

EMPTY_SCHEDULE = "modifiers:\n  - !EpochRangeModifier {start_epoch: 0, end_epoch: 1}\n"
BATCH_SIZE = 32
RATE = 0.02
ROUNDS = 21
# The share of Fashion-MNIST for each. LeNet's steps are so short that any overhead shows.
SHARES = {"lenet_300_100": 1, "small_cnn": 1 / 40}


def by_recipemgr(arch_key: str, data: Splits, device: torch.device, folder: Path) -> list[float]:
    result = train(
        recipe=EMPTY_SCHEDULE,
        arch_key=arch_key,
        dataset=data,
        lr=RATE,
        device=str(device),
        output_dir=folder / "recipemgr",
        overwrite=True,
        quiet=True,
    )
    return result.losses


def by_hand(arch_key: str, data: Splits, device: torch.device, folder: Path) -> list[float]:
    def normalized(images: Images) -> tuple[Tensor, Tensor]:
        return images.pixels.float().div_(255).sub_(data.mean[0]).div_(data.std[0]), images.labels

    torch.manual_seed(0)
    model = build_model(arch_key, len(data.class_names), shape=data.train.pixels.shape[1:])
    model.to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)

    images, labels = normalized(data.train)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    losses = []
    for batch in order.split(BATCH_SIZE):
        logits = model(images[batch].to(device))
        loss = nn.functional.cross_entropy(logits, labels[batch].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    model.eval()
    images, labels = normalized(data.val)
    with torch.no_grad():
        guesses = [model(batch.to(device)).argmax(1) for batch in images.split(BATCH_SIZE)]
    top1 = (torch.cat(guesses).cpu() == labels).float().mean()
    state = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), "top1": top1}
    torch.save(state, folder / "by-hand.pth")
    return torch.stack(losses).tolist()


def _part(data: Splits, share: float) -> Splits:
    train, val = (Images(*part[: round(len(part) * share)]) for part in (data.train, data.val))
    return dataclasses.replace(data, train=train, val=val)


def compare(arch_key: str, data: Splits, device: torch.device, folder: Path) -> None:
    epochs: dict[str, Callable[[], list[float]]] = {
        epoch.__name__: partial(epoch, arch_key, data, device, folder)
        for epoch in (by_recipemgr, by_hand)
    }
    ours, theirs = (epoch() for epoch in epochs.values())
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    report(f"{arch_key}: losses equal bit for bit", f"{same} of {len(ours)}", "all", ours == theirs)

    seconds = interleaved(epochs, ROUNDS, device)
    cost = ratio(seconds["by_recipemgr"], seconds["by_hand"])
    what = f"{arch_key}: time, against {Spread.of(seconds['by_hand']).median:.1f} s by hand"
    report(what, cost, "at most 1.05", cost.median <= 1.05)


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(device.type != "cpu")
    data = load_dataset("fashion-mnist")
    with tempfile.TemporaryDirectory() as folder:
        for arch_key, share in SHARES.items():
            compare(arch_key, _part(data, share), device, Path(folder))


if __name__ == "__main__":
    main()

"""What masks add to an ordinary step, in time and memory, beside torch.nn.utils.prune."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import SGD, Optimizer

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.memory import kept_bytes
from benchmarks.workloads import layers_of, managed, pruning
from recipemgr import ScheduledModifierManager
from recipemgr.modifiers import SetWeightDecayModifier

ROUNDS = 40
SPARSITY = 0.9
# Pruning begins once there is momentum, which must not be left to decay into denormals.
PRUNED_ONCE = pruning(SPARSITY, params=[], start_epoch=0.05, end_epoch=0.05)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--age", type=int, default=1500, help="steps before the timing starts")
    args = flags.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    models = {
        "MLP 784-300-100-10": (_mlp(784, 300, 100, 10), (32, 784), 50),
        "MLP 784-2048-2048-10": (_mlp(784, 2048, 2048, 10), (32, 784), 3),
        "ResNet-50": (torchvision.models.resnet50(), (2, 3, 32, 32), 1),
    }
    for name, (model, shape, steps) in models.items():
        batch = torch.randn(shape, device=args.device)
        _extra_time(name, model.to(args.device), batch, steps, args.age)
    _memory(models["ResNet-50"][0])
    for modifiers in (1, 1000):
        _idle_step(modifiers, args.device)


def _mlp(*widths: int) -> nn.Module:
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def _sgd(model: nn.Module) -> SGD:
    return SGD(model.parameters(), lr=1e-6, momentum=0.9, weight_decay=1e-4)


def _prune_with_torch(model: nn.Module) -> None:
    for layer in layers_of(model):
        prune.l1_unstructured(layer, "weight", SPARSITY)


def _extra_time(name: str, model: nn.Module, batch: Tensor, steps: int, age: int) -> None:
    plain, ours, peer = (copy.deepcopy(model) for _ in range(3))
    _prune_with_torch(peer)
    contenders = {
        "plain": _aged(plain, _sgd(plain), batch, steps, age),
        "ours": _aged(ours, managed(ours, PRUNED_ONCE, _sgd(ours)), batch, steps, age),
        "peer": _aged(peer, _sgd(peer), batch, steps, age),
    }
    seconds = interleaved(contenders, ROUNDS, batch.device)
    extra = {
        who: [with_masks - without for with_masks, without in zip(s, seconds["plain"], strict=True)]
        for who, s in seconds.items()
    }
    share = ratio(extra["ours"], extra["peer"])
    figure = f"{share} of the peer's: {Spread.of(extra['ours']).median / steps * 1e3:.2g} ms"
    report(f"Extra time per step, {name}", figure, "below 1, aiming for 0.5", share.median < 1)


def _aged(
    model: nn.Module, optimizer: Optimizer, batch: Tensor, steps: int, age: int
) -> Callable[[], None]:
    """A call that takes ``steps`` whole training steps, after ``age`` on one fixed gradient."""

    def train() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    train()
    for _ in range(age):
        optimizer.step()
    return train


def _memory(model: nn.Module) -> None:
    weights = sum(layer.weight.numel() for layer in layers_of(model))
    ours, peer = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = managed(ours, PRUNED_ONCE)
    held = kept_bytes(lambda: [optimizer.emulated_step() for _ in range(9)]) / weights
    by_peer = kept_bytes(lambda: _prune_with_torch(peer)) / weights
    figure = f"{held:.2f} bytes; the peer holds {by_peer:.2f}"
    report("Memory held per weight, ResNet-50", figure, "1", round(held, 2) <= 1)


def _idle_step(count: int, device: torch.device) -> None:
    later = [SetWeightDecayModifier(weight_decay=0, start_epoch=10**6 + i) for i in range(count)]
    recipe = str(ScheduledModifierManager(later))
    model, steps = nn.Linear(1, 1, device=device), 1000

    def take_steps(optimizer: Optimizer) -> None:
        for _ in range(steps):
            optimizer.step()

    optimizers = {"plain": _sgd(model), "ours": managed(model, recipe, _sgd(model))}
    contenders = {who: functools.partial(take_steps, each) for who, each in optimizers.items()}
    seconds = interleaved(contenders, ROUNDS, device)
    pairs = zip(seconds["ours"], seconds["plain"], strict=True)
    extra = Spread.of([(ours - plain) / steps * 1e6 for ours, plain in pairs])
    what = f"A step with nothing due, {count} modifier{'s' * (count > 1)}"
    report(what, f"{extra} µs more", "at most 20", extra.median <= 20)


if __name__ == "__main__":
    main()

"""A quantization-aware training step of ResNet-18, against a float one: batch 16, 64 px."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torchvision.models import resnet18

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.workloads import managed

ROUNDS = 30
LIMIT = 1.3
FIELD_SETS = {"scheme fields": "", "legacy fields": ", activation_bits: 8"}


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plain = resnet18().to(device)
    batch = torch.randn(16, 3, 64, 64, device=device), torch.randint(1000, (16,), device=device)

    steps = {}
    for name, fields in FIELD_SETS.items():
        model = copy.deepcopy(plain)
        recipe = f"- !QuantizationModifier {{start_epoch: 0{fields}}}\n"
        steps[name] = _step(model, managed(model, recipe, _sgd(model)), *batch)
    steps["float"] = _step(plain, _sgd(plain), *batch)

    seconds = interleaved(steps, ROUNDS, device)
    usual = Spread.of(seconds["float"]).median * 1000
    for name in FIELD_SETS:
        cost = ratio(seconds[name], seconds["float"])
        figure = f"{cost} times a float step of {usual:.0f} ms"
        report(f"Quantization-aware step, {name}", figure, f"at most {LIMIT}", cost.median <= LIMIT)


def _sgd(model: nn.Module) -> SGD:
    return SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)


def _step(
    model: nn.Module, optimizer: Optimizer, images: Tensor, labels: Tensor
) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    main()

"""ResNet-50 with half its channels pruned: its latency and outputs once they are cut out."""

from __future__ import annotations

import copy
from functools import partial

import torch
from torch import nn
from torchvision.models import resnet50

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from recipemgr import ScheduledModifierManager, shrink

ROUNDS = {1: 40, 8: 10}  # by batch size


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.manual_seed(0)
    dense = _as_if_trained(resnet50()).to(device)
    example = torch.randn(1, 3, 224, 224, device=device)
    masked = copy.deepcopy(dense)
    ScheduledModifierManager.from_yaml("shrink").apply(masked, example_input=example)
    models = {"dense": dense, "masked": masked, "shrunk": shrink(masked, example)}
    for name, model in models.items():
        print(f"{name}: {sum(p.numel() for p in model.parameters()):,} parameters")

    with torch.inference_mode():
        images = torch.randn(8, 3, 224, 224, device=device)
        wanted = masked(images)
        error = float((models["shrunk"](images) - wanted).abs().max() / wanted.abs().max())
        report("Outputs, shrunk against masked", f"{error:.1e}", "1e-4 or less", error <= 1e-4)
        for size, rounds in ROUNDS.items():
            calls = {name: partial(model, images[:size]) for name, model in models.items()}
            seconds = interleaved(calls, rounds, device)
            for name in ("dense", "masked"):
                speedup = ratio(seconds[name], seconds["shrunk"])
                before = Spread.of(seconds[name]).median * 1000
                what = f"Speed-up over {name} ({before:.0f} ms), batch of {size}"
                report(what, speedup, "2 or more", speedup.median >= 2)


def _as_if_trained(model: nn.Module) -> nn.Module:
    """Give the batch norms shifts and statistics, without which a masking fault would not show."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.bias, -0.2, 0.4)
            layer.momentum = None
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.eval()


if __name__ == "__main__":
    main()

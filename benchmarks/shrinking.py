"""ResNet-50 with half its channels pruned: its latency and outputs once they are cut out."""

from __future__ import annotations

import copy
from functools import partial

import torch
from torchvision.models import resnet50

from benchmarks.measure import Spread, interleaved, parser, ratio, report
from benchmarks.workloads import as_if_trained
from recipemgr import ScheduledModifierManager, shrink

ROUNDS = {1: 40, 8: 10}  # by batch size


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dense = as_if_trained(resnet50()).to(device)
    example = torch.randn(1, 3, 224, 224, device=device)
    masked = copy.deepcopy(dense)
    ScheduledModifierManager.from_yaml("shrink").apply(masked, example_input=example)
    models = {"dense": dense, "shrunk": shrink(masked, example)}

    with torch.inference_mode():
        images = torch.randn(8, 3, 224, 224, device=device)
        wanted = masked(images)
        error = float((models["shrunk"](images) - wanted).abs().max() / wanted.abs().max())
        report("Shrunk against masked outputs", f"{error:.1e}", "at most 1e-4", error <= 1e-4)
        for size, rounds in ROUNDS.items():
            calls = {name: partial(model, images[:size]) for name, model in models.items()}
            seconds = interleaved(calls, rounds, device)
            faster = ratio(seconds["dense"], seconds["shrunk"])
            figure = f"{faster} times as fast as {Spread.of(seconds['dense']).median * 1000:.0f} ms"
            report(f"Shrunk ResNet-50, batch of {size}", figure, "at least 2", faster.median >= 2)


if __name__ == "__main__":
    main()

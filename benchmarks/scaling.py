"""Ten times the weights, and ten times the modifiers: loading a recipe and following it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.measure import interleaved, parser, ratio, report
from benchmarks.memory import peak_bytes
from benchmarks.workloads import managed, pruning

ROUNDS = 9
STEPS = 3
LIMIT = 12

BatchSpec = Callable[[], object]


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for what, job in (("weights", _weights), ("modifiers", _modifiers)):
        (small, reset_small), (large, reset_large) = job(1, device), job(10, device)
        resets = {"small": reset_small, "large": reset_large}
        seconds = interleaved({"small": small, "large": large}, ROUNDS, device, resets)
        time = ratio(seconds["large"], seconds["small"])
        memory = peak_bytes(large) / peak_bytes(small)
        figure = f"{time} times the time, {memory:.3g} times the memory"
        met = max(time.median, memory) <= LIMIT
        report(f"Ten times the {what}", figure, f"at most {LIMIT}", met)


def _weights(scale: int, device: torch.device) -> tuple[BatchSpec, BatchSpec]:
    """10 or 100 million weights, ranked together."""
    model = nn.Sequential(*(nn.Linear(1000, 1000 * scale, device=device) for _ in range(10)))
    return _job(model, pruning(0.9, global_sparsity=True))


def _modifiers(scale: int, device: torch.device) -> tuple[BatchSpec, BatchSpec]:
    """100 or 1,000 layers, each with a pruner of its own."""
    model = nn.Sequential(*(nn.Linear(16, 16, device=device) for _ in range(100 * scale)))
    recipes = [
        pruning(0.9, params=[f"{index}.weight"], end_epoch=0.03) for index in range(len(model))
    ]
    return _job(model, "".join(recipe.partition("modifiers:")[2] for recipe in recipes))


def _job(model: nn.Sequential, recipe: str) -> tuple[BatchSpec, BatchSpec]:
    def follow() -> None:
        optimizer = managed(model, recipe)
        for _ in range(STEPS):
            optimizer.emulated_step()
        optimizer.wrapped_manager.finalize()

    return follow, functools.partial(model.apply, _reset)


def _reset(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        layer.reset_parameters()


if __name__ == "__main__":
    main()

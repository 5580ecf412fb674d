"""Five pruning methods on Fashion-MNIST with LeNet-300-100, and one-shot OBS against magnitude.

Each figure is the test top-1 of three seeds. It takes about 10 minutes on one core.
"""

from __future__ import annotations

import copy
import statistics
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from benchmarks.measure import parser
from recipemgr import ScheduledModifierManager, modifiers
from recipemgr.adapters.torchvision import Result, Splits, evaluate, load_dataset, train
from recipemgr.modifiers import Modifier
from recipemgr.pruning.distributions import densities

SPARSITIES = (0.9, 0.98)
SHAPES = {"fc1.weight": (300, 784), "fc2.weight": (100, 300), "fc3.weight": (10, 100)}
SAMPLE_BATCH = 16

RATE = modifiers.LearningRateFunctionModifier(
    lr_func="cosine", init_lr=0.1, final_lr=0, start_epoch=0, end_epoch=5
)
SPARSE_THROUGHOUT = {"params": [], "start_epoch": 0, "end_epoch": 3.5, "update_frequency": 0.25}
RAMP = SPARSE_THROUGHOUT | {"start_epoch": 0.5, "update_frequency": 0.5, "init_sparsity": 0}
BLOCKS = {"fisher_block_size": 16, "num_grads": 128, "damp": 1e-5}


def methods(sparsity: float) -> dict[str, Modifier]:
    # Movement ranks each tensor alone, so it is told to spare the small ones as RigL does.
    shares = densities(SHAPES, 1 - sparsity, "erdos_renyi_kernel")
    by_layer = {1 - density: [name] for name, density in shares.items()}
    return {
        "Global magnitude": modifiers.GlobalMagnitudePruningModifier(
            **RAMP, final_sparsity=sparsity
        ),
        "Movement": modifiers.MovementPruningModifier(**RAMP, final_sparsity=by_layer),
        "OBS": modifiers.OBSPruningModifier(
            **RAMP | BLOCKS,
            final_sparsity=sparsity,
            grad_sampler_kwargs={"batch_size": SAMPLE_BATCH},
        ),
        "RigL": modifiers.RigLPruningModifier(**SPARSE_THROUGHOUT, final_sparsity=sparsity),
        "Top-KAST": modifiers.TopKASTPruningModifier(
            **SPARSE_THROUGHOUT | {"update_frequency": 0.02},
            global_sparsity=False,
            forward_sparsity=sparsity,
            backward_sparsity=1 - 5 * (1 - sparsity),
        ),
    }


def one_shot_methods() -> dict[str, Modifier]:
    fields = RAMP | {"final_sparsity": 0.9}
    return {
        "Global magnitude": modifiers.GlobalMagnitudePruningModifier(**fields),
        "OBS, default fields": modifiers.OBSPruningModifier(**fields),
        "OBS, blocks of 16, 8 recomputations": modifiers.OBSPruningModifier(
            **fields | BLOCKS, num_recomputations=8
        ),
    }


def trained(recipe: list[Modifier], data: Splits, seed: int, device: torch.device) -> Result:
    return train(
        recipe=ScheduledModifierManager(recipe),
        dataset=data,
        arch_key="lenet_300_100",
        batch_size=256,
        seed=seed,
        workers=0,
        device=str(device),
        quiet=True,
    )


def pruned_at_once(dense: nn.Module, pruner: Modifier, data: Splits, device: torch.device) -> float:
    def normalized(pixels: torch.Tensor) -> torch.Tensor:
        return (pixels.to(device) / 255 - data.mean[0]) / data.std[0]

    def batches(settings: None) -> Iterator[object]:
        for places in torch.randperm(len(data.train)).split(SAMPLE_BATCH):
            yield [normalized(data.train.pixels[places])], {}, data.train.labels[places]

    model = copy.deepcopy(dense)
    sampler = {"data_loader_builder": batches, "loss_function": nn.functional.cross_entropy}
    ScheduledModifierManager([pruner]).apply(model, grad_sampler=sampler)
    return evaluate(model, [(normalized(data.val.pixels), data.val.labels.to(device))]).top1


def summary(scores: Sequence[float]) -> str:
    return f"{statistics.mean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f})"


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = flags.parse_args()
    data = load_dataset("fashion-mnist")

    dense = [trained([RATE], data, seed, args.device) for seed in args.seeds]
    print(f"Dense: {summary([result.top1 for result in dense])}\n")
    print("| One-shot, 90% | Top-1 |\n|---|---|")
    for name, pruner in one_shot_methods().items():
        scores = [pruned_at_once(result.model, pruner, data, args.device) for result in dense]
        print(f"| {name} | {summary(scores)} |", flush=True)

    print("\n| Method | 90% | 98% |\n|---|---|---|")
    for name in methods(SPARSITIES[0]):
        cells = []
        for sparsity in SPARSITIES:
            recipe = [RATE, methods(sparsity)[name]]
            results = [trained(recipe, data, seed, args.device) for seed in args.seeds]
            for result in results:
                if abs(result.sparsity - sparsity) > 0.002:
                    raise SystemExit(f"{name} was to reach {sparsity}, and ended as {result}")
            cells.append(summary([result.top1 for result in results]))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

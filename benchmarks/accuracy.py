"""Top-1 of LeNet-300-100 on Fashion-MNIST: the reference setting, and the recipe lenet-98.

Each row trains three times for 20 epochs, which takes about 13 minutes in all on one core.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.measure import parser, report
from recipemgr.adapters.torchvision import train

TOLERANCE = 0.3
LENET_98_TARGET = 89.2

_TRAINING = """
modifiers:
  - !LearningRateFunctionModifier
    lr_func: cosine
    init_lr: 0.05
    final_lr: 0
    start_epoch: 0
    end_epoch: 20
"""
_PRUNING = """
  - !GlobalMagnitudePruningModifier
    params: __ALL_PRUNABLE__
    init_sparsity: 0.05
    final_sparsity: {sparsity}
    start_epoch: 2
    end_epoch: 12
    update_frequency: 0.25
"""
_INT8 = """
  - !QuantizationModifier
    start_epoch: 18
"""


def reference_recipe(sparsity: float = 0.0, int8: bool = False) -> str:
    pruning = _PRUNING.format(sparsity=sparsity) if sparsity else ""
    return _TRAINING + pruning + (_INT8 if int8 else "")


@dataclass(frozen=True)
class Row:
    sparsity: float
    int8: bool = False
    sparseml: float | None = None  # its mean top-1 of three seeds, in version 1.8.0
    bundled: str | None = None  # a recipe that runs with the default flags

    @property
    def flags(self) -> dict[str, object]:
        if self.bundled:
            return {"recipe": self.bundled}
        return {"recipe": reference_recipe(self.sparsity, self.int8), "batch_size": 128}


ROWS = {
    "dense": Row(0.0, sparseml=90.06),
    "90": Row(0.9, sparseml=89.87),
    "95": Row(0.95, sparseml=89.47),
    "98": Row(0.98, sparseml=88.74),
    "90-int8": Row(0.9, int8=True, sparseml=89.88),
    "lenet-98": Row(0.98, bundled="lenet-98"),
}


def top1(row: Row, seed: int, device: torch.device) -> float:
    """On the test set, after the last epoch."""
    result = train(
        **row.flags,
        dataset="fashion-mnist",
        arch_key="lenet_300_100",
        seed=seed,
        device=str(device),
        quiet=True,
    )
    if round(result.sparsity, 4) != row.sparsity or result.quantized != row.int8:
        raise SystemExit(f"{row} ended as {result}")
    return result.top1


def show(name: str, scores: Sequence[float]) -> None:
    mean, peer = statistics.mean(scores), ROWS[name].sparseml
    figure = f"{mean:.2f} ({', '.join(f'{score:.2f}' for score in scores)})"
    if peer is None:
        report(name, figure, f"at least {LENET_98_TARGET}", mean >= LENET_98_TARGET)
    else:
        report(name, figure, f"within {TOLERANCE} of {peer}", abs(mean - peer) <= TOLERANCE)


def plot(scores: Mapping[str, Sequence[float]], path: Path) -> None:
    """Each series is a line through its means, with bars from the worst seed to the best."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()

    def position(name: str) -> float:
        return 1 / (1 - ROWS[name].sparsity)

    floats = ("dense", "90", "95", "98")
    for label, wanted, style in (
        ("recipemgr, reference setting", floats, "o-C0"),
        ("recipemgr, with INT8", ("90-int8",), "sC2"),
        ("recipemgr, lenet-98", ("lenet-98",), "DC3"),
    ):
        if names := [name for name in wanted if name in scores]:
            means = {name: statistics.mean(scores[name]) for name in names}
            bars = [(mean - min(scores[n]), max(scores[n]) - mean) for n, mean in means.items()]
            places = [position(name) for name in names]
            errors = list(zip(*bars, strict=True))
            axes.errorbar(places, list(means.values()), errors, fmt=style, capsize=3, label=label)
    places = [position(name) for name in floats]
    peer = [ROWS[name].sparseml for name in floats]
    axes.plot(places, peer, "x--", color="grey", label="SparseML 1.8.0, reference setting")

    axes.set(xscale="log", xlabel="Sparsity", ylabel="Test top-1 (%)")
    axes.set_title("LeNet-300-100 on Fashion-MNIST: mean and range of the seeds")
    axes.set_xticks(places, [f"{ROWS[name].sparsity:.0%}" for name in floats])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=120)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    flags.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    flags.add_argument("--plot", type=Path, help="draw accuracy against sparsity in this file")
    args = flags.parse_args()
    if args.plot and not args.plot.parent.is_dir():
        flags.error(f"--plot: there is no folder {args.plot.parent}")

    torch.set_num_threads(1)  # sums, and so the figures, depend on the number of threads
    scores = {}
    for name in args.rows:
        scores[name] = [top1(ROWS[name], seed, args.device) for seed in args.seeds]
        show(name, scores[name])
    if args.plot:
        plot(scores, args.plot)


if __name__ == "__main__":
    main()

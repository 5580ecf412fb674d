"""Mask updates on ResNet-50, beside torch.nn.utils.prune: time, and temporary memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils import prune

from benchmarks.measure import interleaved, parser, ratio, report
from benchmarks.memory import peak_bytes
from benchmarks.workloads import layers_of, managed, pruning

ROUNDS = 5
SPARSITY = 0.9

WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "dense": lambda weight: weight,
    "85% zero already": lambda weight: weight * (torch.rand_like(weight) > 0.85),
    "95% zero already": lambda weight: weight * (torch.rand_like(weight) > 0.95),
    "16 distinct values": lambda weight: torch.randint_like(weight, 1, 17),
}


def main() -> None:
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shapes = [layer.weight.shape for layer in layers_of(torchvision.models.resnet50())]
    dense = [torch.randn(shape, device=device) * shape[1:].numel() ** -0.5 for shape in shapes]

    for kind, make in WEIGHTS.items():
        weights = [make(weight) for weight in dense]
        ours = _Ours(weights, pruning(SPARSITY, global_sparsity=True))
        _compare(f"Global update, {kind}", ours, _Peer(weights, _prune_globally), 25, device)
        ours.reset()
        scratch = peak_bytes(ours.update) / 1e6
        what = f"Temporary memory of a global update, {kind}"
        report(what, f"{scratch:.1f} MB", "at most 16", scratch <= 16)

    weights = dense[1:]  # 2:4 does not fit the stem's three inputs
    peer = _Peer(weights, _prune_each)
    for mask_type, sparsity in (("unstructured", SPARSITY), ("block4", SPARSITY), ("2:4", 0.5)):
        ours = _Ours(weights, pruning(sparsity, mask_type=mask_type))
        _compare(f"Per-layer update, {mask_type}", ours, peer, 10, device)


def _compare(what: str, ours: _Ours, peer: _Peer, target: int, device: torch.device) -> None:
    contenders = {"ours": ours.update, "peer": peer.update}
    resets = {"ours": ours.reset, "peer": peer.reset}
    seconds = interleaved(contenders, ROUNDS, device, resets)
    speed = ratio(seconds["peer"], seconds["ours"])
    figure = f"{speed} times as fast, in {min(seconds['ours']) * 1e3:.0f} ms"
    report(what, figure, f"at least {target}", speed.median >= target)


def _holders(weights: Sequence[Tensor]) -> nn.ModuleList:
    holders = nn.ModuleList(nn.Module() for _ in weights)
    for holder, weight in zip(holders, weights, strict=True):
        holder.weight = nn.Parameter(weight.clone())
    return holders


class _Ours:
    """An update is a whole emulated step: it chooses the masks and zeroes the weights."""

    def __init__(self, weights: Sequence[Tensor], recipe: str) -> None:
        self.weights, self.model = weights, _holders(weights)
        self.update = managed(self.model, recipe).emulated_step

    def reset(self) -> None:
        for param, weight in zip(self.model.parameters(), self.weights, strict=True):
            param.detach().copy_(weight)


class _Peer:
    def __init__(self, weights: Sequence[Tensor], method: Callable[[nn.ModuleList], None]) -> None:
        self.weights, self.method = weights, method

    def reset(self) -> None:
        self.model = _holders(self.weights)

    def update(self) -> None:
        self.method(self.model)


def _prune_globally(layers: nn.ModuleList) -> None:
    named = [(layer, "weight") for layer in layers]
    prune.global_unstructured(named, prune.L1Unstructured, amount=SPARSITY)


def _prune_each(layers: nn.ModuleList) -> None:
    for layer in layers:
        prune.l1_unstructured(layer, "weight", SPARSITY)


if __name__ == "__main__":
    main()

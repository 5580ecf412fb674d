"""OBS and M-FAC: pruning by the curvature of the loss, and correcting the weights that stay."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator
from torch import Tensor, nn

from recipemgr.errors import RecipeError, UserError
from recipemgr.model.devices import float64_device
from recipemgr.model.ranks import zero_fraction
from recipemgr.modifiers.action import Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Count, Fraction, Many, Positive
from recipemgr.modifiers.pruning.gradual import GradualPruningModifier
from recipemgr.modifiers.pruning.sampling import Gradients, Sampler
from recipemgr.modifiers.pruning.scorer import Rank, Scorer, Sparsities
from recipemgr.pruning.gradients import RecentGradients
from recipemgr.pruning.memory import free_bytes
from recipemgr.pruning.surgeon import Approximation, Surgeon
from recipemgr.utils.clock import TOLERANCE
from recipemgr.utils.curves import blend

_Counts = Annotated[
    Annotated[Count, Tag("[number]")]
    | Annotated[dict[Fraction, Count], Field(min_length=1), Tag("[map]")],
    Discriminator(lambda value: "[map]" if isinstance(value, Mapping) else "[number]"),
]


class SecondOrder(Scorer):
    """The score of a unit is the rise in loss that its removal causes, by the Fisher matrix.

    The gradients come from the ``grad_sampler``, or from the latest training steps.
    """

    regrows = False

    def __init__(self, spec: Any, context: Context, params: Mapping[str, nn.Parameter]) -> None:
        super().__init__(spec, context, params)
        self.approximation: Approximation = spec.approximation
        self.counts = spec.num_grads if isinstance(spec.num_grads, dict) else {1.0: spec.num_grads}
        self.sizes = {name: param.numel() for name, param in params.items()}
        buffered = spec.buffers_gradients(context)
        if context.purpose != "structure":
            self._check_memory(copies=2 if buffered else 0)  # the second is in a state_dict
        self.recent = RecentGradients(params, max(self.counts.values())) if buffered else None
        if not buffered:
            self.sampler = Sampler(spec.tag, context, params, spec.grad_sampler_kwargs)

    def _check_memory(self, copies: int) -> None:
        weights = sum(self.sizes.values())
        needed = max(self.approximation.peak_bytes(self.sizes, n) for n in self.counts.values())
        needed += copies * 4 * max(self.counts.values()) * weights
        device = float64_device(next(iter(self.params.values())).device)
        if needed > (free := free_bytes(device)):
            raise RecipeError(
                f"{self.spec.tag} needs about {needed / 1e9:,.1f} GB of memory for "
                f"{weights:,} weights, and {device} has {free / 1e9:,.1f} GB free: "
                "lower fisher_block_size or num_grads, or name fewer params",
                field="fisher_block_size",
            )

    def install(self) -> None:
        if self.recent is not None:
            self.recent.allocate()

    def see_gradients(self) -> None:
        if self.recent is not None:
            self.recent.record(self.context.optimizer)

    def rounds(self, target: Sparsities, previous: Sparsities | None) -> Iterator[Sparsities]:
        present = {name: zero_fraction(param) for name, param in self.params.items()}
        zeros = sum((previous or present)[name] * size for name, size in self.sizes.items())
        keys = (key for key in self.counts if key >= zeros / sum(self.sizes.values()) - TOLERANCE)
        self.count = self.counts[min(keys, default=max(self.counts))]
        rounds = getattr(self.spec, "num_recomputations", 1)
        for turn in range(rounds):
            self.turn = turn
            yield {n: blend(present[n], s, (turn + 1) / rounds) for n, s in target.items()}

    def choose(self, rank: Rank) -> dict[str, Tensor]:
        self.context.masks.apply()
        masks = rank(self.magnitudes)
        # Zeros cost nothing by any score, so no samples are needed while there are enough.
        removed = (self.params[n].detach().masked_fill(keep != 0, 0) for n, keep in masks.items())
        return super().choose(rank) if any(weights.any() for weights in removed) else masks

    def prepare(self) -> None:
        self.weights = self._oriented(self.params)
        self.surgeons = [
            Surgeon({n: self.weights[n] for n in group}, self.approximation, self.count)
            for group in self.approximation.groups(self.weights)
        ]
        if self.recent is None:
            self.sampler.draw(self.count, self._add, self.turn)
        elif len(self.recent) >= self.count:
            for sample in self.recent.last(self.count):
                self._add(sample)
        else:
            raise UserError(
                f"{self.spec.tag} needs the gradients of {self.count} steps (num_grads), and has "
                f"{len(self.recent)} at epoch {self.context.clock.epoch:g}: start later, lower "
                "num_grads, or pass a grad_sampler and leave use_gradient_buffering off"
            )
        self.costs = self._oriented({n: c for s in self.surgeons for n, c in s.scores().items()})

    def _add(self, sample: Gradients) -> None:
        sample = self._oriented(sample)
        for surgeon in self.surgeons:
            surgeon.add(sample)

    def _oriented(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """To or from the surgeon's layout, which differs only where a unit is several inputs."""
        if self.approximation.unit == 1:
            return {name: tensor.detach() for name, tensor in tensors.items()}
        return {n: self.spec.oriented(self.context, n, t.detach()) for n, t in tensors.items()}

    def scores(self, name: str) -> Tensor:
        return self.costs.pop(name)

    def correct(self, masks: Mapping[str, Tensor]) -> None:
        masks = self._oriented(masks)
        while self.surgeons:
            self.surgeons.pop().correct(masks)
        for name, weight in self._oriented(self.weights).items():
            self.params[name].detach().copy_(weight)

    def close(self) -> None:
        if self.recent is not None:
            self.recent.clear()

    def state_dict(self) -> dict[str, Any]:
        return {} if self.recent is None else {"gradients": self.recent.state_dict()}

    def check_state(self, state: Mapping[str, Any]) -> None:
        if self.recent is not None and "gradients" not in state:
            raise UserError(f"{self.spec.tag} was saved with a grad_sampler: pass it again")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.recent is not None:
            self.recent.load_state_dict(state["gradients"])


@register
class OBSPruningModifier(GradualPruningModifier):
    """The Optimal BERT Surgeon: second-order pruning with small Fisher blocks in each tensor.

    With H the inverse Fisher matrix, removing the weight w_i costs w_i^2 / (2 H_ii), and the
    other weights are corrected. Kurtic et al., arXiv:2203.07259. It needs a `grad_sampler`.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = OBSPruningModifier(
        ...     params=[], start_epoch=0, end_epoch=10, update_frequency=1,
        ...     init_sparsity=0.05, final_sparsity=0.9, fisher_block_size=16,
        ... )
    """

    scorer = SecondOrder

    mask_type: Literal["unstructured", "block4"] = "unstructured"
    """The pattern: single weights, or 4 consecutive inputs."""
    global_sparsity: bool = True
    """Whether all tensors are ranked together, or each alone."""
    num_grads: Count = 1024
    """The number of gradient samples that estimate the Fisher matrix."""
    damp: Positive = 1e-7
    """Added to the diagonal of the Fisher matrix."""
    fisher_block_size: Count = 1
    """The number of weights in a block of the Fisher matrix. At 1, none is corrected."""
    grad_sampler_kwargs: dict[str, Any] | None = None
    """The argument that the sampler's `data_loader_builder` receives."""
    num_recomputations: Count = 1
    """The number of equal steps that an update is split into, each with new samples."""

    @model_validator(mode="after")
    def _blocks_hold_whole_units(self) -> Self:
        if self.mask_type == "block4" and self.fisher_block_size % 4:
            problem = f"must be a multiple of 4 for block4, not {self.fisher_block_size}"
            raise RecipeError(problem, field="fisher_block_size")
        return self

    @property
    def approximation(self) -> Approximation:
        unit = 4 if self.mask_type == "block4" else 1
        return Approximation(self.fisher_block_size, self.damp, unit=unit)

    def buffers_gradients(self, context: Context) -> bool:
        return False


@register
class MFACPruningModifier(GradualPruningModifier):
    """M-FAC: second-order pruning with large Fisher blocks over the unpruned weights.

    The score and correction are those of `OBSPruningModifier`. Frantar et al., arXiv:2107.03356.
    Without a `grad_sampler` it uses the gradients of the latest training steps.

    Raises:
        RecipeError: If a field is missing, unknown or out of range.

    Example:
        >>> modifier = MFACPruningModifier(
        ...     params=[], start_epoch=1, end_epoch=10, update_frequency=1,
        ...     init_sparsity=0.05, final_sparsity=0.9,
        ... )
    """

    scorer = SecondOrder

    global_sparsity: bool = False
    """Whether all tensors are ranked together, or each alone."""
    num_grads: _Counts = 64
    """The number of gradient samples of one update, or a map from sparsities to numbers."""
    damp: Positive = 1e-5
    """Added to the diagonal of the Fisher matrix."""
    fisher_block_size: Count | None = 2000
    """The number of weights in a block of the Fisher matrix. Null is one block."""
    use_gradient_buffering: bool | None = None
    """Whether to use training gradients even if there is a `grad_sampler`."""
    grad_sampler_kwargs: dict[str, Any] | None = None
    """The argument that the sampler's `data_loader_builder` receives."""
    grads_device: str | int = "cpu"
    """Accepted, with no effect."""
    num_pages: Count = 1
    """Accepted, with no effect."""
    available_devices: Many[str | int] | None = None
    """Accepted, with no effect."""

    @property
    def approximation(self) -> Approximation:
        return Approximation(self.fisher_block_size, self.damp, across_tensors=True)

    def buffers_gradients(self, context: Context) -> bool:
        """Whether the samples are the latest training gradients."""
        buffers = self.use_gradient_buffering or context.options.get("grad_sampler") is None
        return buffers and context.purpose != "one_shot"

"""OBS and M-FAC: pruning by the curvature of the loss, and correcting the weights that stay."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator
from torch import Tensor

from recipemgr.errors import RecipeError, UserError
from recipemgr.model.ranks import zero_fraction
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Count, Fraction, Many, Positive
from recipemgr.modifiers.pruning.gradual import GradualPruner, GradualPruningModifier
from recipemgr.modifiers.pruning.sampling import Gradients, Sampler
from recipemgr.pruning.gradients import RecentGradients
from recipemgr.pruning.memory import free_bytes
from recipemgr.pruning.scores import Scores
from recipemgr.pruning.surgeon import Approximation, Surgeon
from recipemgr.schedule.clock import TOLERANCE
from recipemgr.schedule.curves import blend

_Counts = Annotated[
    Annotated[Count, Tag("[number]")]
    | Annotated[dict[Fraction, Count], Field(min_length=1), Tag("[map]")],
    Discriminator(lambda value: "[map]" if isinstance(value, Mapping) else "[number]"),
]


@register
class OBSPruningModifier(GradualPruningModifier):
    """The Optimal BERT Surgeon: second-order pruning with small Fisher blocks in each tensor.

    Kurtic et al., arXiv:2203.07259. It needs a `grad_sampler`.
    """

    mask_type: Literal["unstructured", "block4"] = "unstructured"
    global_sparsity: bool = True
    num_grads: Count = 1024
    damp: Positive = 1e-7
    fisher_block_size: Count = 1
    grad_sampler_kwargs: dict[str, Any] | None = None
    num_recomputations: Count = 1

    @model_validator(mode="after")
    def _blocks_hold_whole_units(self) -> Self:
        if self.mask_type == "block4" and self.fisher_block_size % 4:
            problem = f"must be a multiple of 4 for block4, not {self.fisher_block_size}"
            raise RecipeError(problem, field="fisher_block_size")
        return self

    @property
    def approximation(self) -> Approximation:
        run = 4 if self.mask_type == "block4" else 1
        return Approximation(self.fisher_block_size, self.damp, run=run)

    def attach(self, context: Context) -> Action[Any]:
        return _SampledSurgery(self, context, self.num_recomputations)


@register
class MFACPruningModifier(GradualPruningModifier):
    """M-FAC: second-order pruning with large Fisher blocks over the unpruned weights.

    Frantar et al., arXiv:2107.03356. Without a `grad_sampler` it uses training's gradients.
    """

    global_sparsity: bool = False
    num_grads: _Counts = 64
    damp: Positive = 1e-5
    fisher_block_size: Count | None = 2000
    use_gradient_buffering: bool | None = None
    grad_sampler_kwargs: dict[str, Any] | None = None
    grads_device: str | int = "cpu"
    num_pages: Count = 1
    available_devices: Many[str | int] | None = None

    @property
    def approximation(self) -> Approximation:
        return Approximation(self.fisher_block_size, self.damp, joined=True)

    def attach(self, context: Context) -> Action[Any]:
        buffers = self.use_gradient_buffering or context.options.get("grad_sampler") is None
        if buffers and context.purpose != "one_shot":
            return _BufferedSurgery(self, context)
        return _SampledSurgery(self, context)


_Spec = OBSPruningModifier | MFACPruningModifier


class _Surgery(GradualPruner[_Spec]):
    """A subclass says where the samples come from."""

    copies_held = 0  # of the samples, between updates

    def __init__(self, spec: _Spec, context: Context, rounds: int = 1) -> None:
        super().__init__(spec, context)
        self.rounds = rounds
        self.counts = spec.num_grads if isinstance(spec.num_grads, dict) else {1.0: spec.num_grads}
        if context.purpose != "structure":
            self._check_memory()

    def _check_memory(self) -> None:
        sizes = {name: param.numel() for name, param in self.params.items()}
        needed = max(self.spec.approximation.peak_bytes(sizes, n) for n in self.counts.values())
        needed += self.copies_held * 4 * max(self.counts.values()) * sum(sizes.values())
        device = self._first.device
        if needed > (free := free_bytes(device)):
            raise RecipeError(
                f"{self.spec.tag} needs about {needed / 1e9:,.1f} GB of memory for "
                f"{sum(sizes.values()):,} weights, and {device} has {free / 1e9:,.1f} GB free: "
                "lower fisher_block_size or num_grads, or name fewer params",
                field="fisher_block_size",
            )

    def draw(self, count: int, take: Callable[[Gradients], object], turn: int) -> None:
        raise NotImplementedError

    def prune(self, sparsities: Mapping[str, float]) -> None:
        present = {n: zero_fraction(p) for n, p in self.params.items()}
        count = self._count(
            present if self.last_update is None else self.sparsities(self.last_update)
        )
        for turn in range(self.rounds):
            share = (turn + 1) / self.rounds
            self._operate(
                {n: blend(present[n], s, share) for n, s in sparsities.items()}, count, turn
            )

    def _count(self, present: Mapping[str, float]) -> int:
        sizes = {name: param.numel() for name, param in self.params.items()}
        overall = sum(present[name] * size for name, size in sizes.items()) / sum(sizes.values())
        keys = (key for key in self.counts if key >= overall - TOLERANCE)
        return self.counts[min(keys, default=max(self.counts))]

    def _operate(self, sparsities: Mapping[str, float], count: int, turn: int) -> None:
        self.context.masks.apply()
        masks = self._chosen(sparsities, self.magnitudes)
        weights = {name: param.detach() for name, param in self.params.items()}
        # Zeros cost nothing by any score, so no samples are needed while there are enough.
        if any(weights[name].masked_fill(keep != 0, 0).any() for name, keep in masks.items()):
            how = self.spec.approximation
            surgeons = [
                Surgeon({n: weights[n] for n in g}, how, count) for g in how.groups(weights)
            ]

            def share(sample: Gradients) -> None:
                for surgeon in surgeons:
                    surgeon.add(sample)

            self.draw(count, share, turn)
            costs = {n: cost for surgeon in surgeons for n, cost in surgeon.scores().items()}
            masks = self._chosen(sparsities, lambda name: Scores(name, costs[name]))
            for surgeon in surgeons:
                surgeon.correct(masks)
        for name, keep in masks.items():
            self.enforce(name, keep)

    def _chosen(
        self, sparsities: Mapping[str, float], scores: Callable[[str], Scores]
    ) -> dict[str, Tensor]:
        """New masks, in which what is pruned stays pruned."""
        masks = self.present_masks(copy=True)
        self.rank(masks, sparsities, scores)
        return {n: k if (own := self.mask(n)) is None else k.mul_(own) for n, k in masks.items()}


class _SampledSurgery(_Surgery):
    def __init__(self, spec: _Spec, context: Context, rounds: int = 1) -> None:
        super().__init__(spec, context, rounds)
        self.sampler = Sampler(spec.tag, context, self.params, spec.grad_sampler_kwargs)

    def draw(self, count: int, take: Callable[[Gradients], object], turn: int) -> None:
        self.sampler.draw(count, take, turn)


class _BufferedSurgery(_Surgery):
    copies_held = 2  # the second is in a state_dict

    def __init__(self, spec: _Spec, context: Context) -> None:
        super().__init__(spec, context)
        self.recent = RecentGradients(self.params, max(self.counts.values()))

    def install(self) -> None:
        self.recent.allocate()

    def see_gradients(self) -> None:
        if not self.has_ended:
            self.recent.record(self.context.optimizer)

    def draw(self, count: int, take: Callable[[Gradients], object], turn: int) -> None:
        if len(self.recent) < count:
            raise UserError(
                f"{self.spec.tag} needs the gradients of {count} steps (num_grads), and has "
                f"{len(self.recent)} at epoch {self.context.clock.epoch:g}: start later, lower "
                "num_grads, or pass a grad_sampler and leave use_gradient_buffering off"
            )
        for sample in self.recent.last(count):
            take(sample)

    def update(self, epoch: float) -> None:
        super().update(epoch)
        if self.window.is_over(epoch):
            self.recent.clear()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "gradients": self.recent.state_dict()}

    def check_state(self, state: Mapping[str, Any]) -> None:
        super().check_state(state)
        if "gradients" not in state:
            raise UserError(f"{self.spec.tag} was saved with a grad_sampler: pass it again")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.has_ended:
            self.recent.clear()
        else:
            self.recent.load_state_dict(state["gradients"])

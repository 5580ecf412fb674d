"""The tags that prune from calibration data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self, TypeVar

import torch
from pydantic import BeforeValidator, model_validator
from torch import Tensor, nn

from recipemgr.errors import RecipeError, raise_together, warn
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.pruning import Reconstruction, choose_mask, wanda
from recipemgr.layerwise.statistics import Statistics
from recipemgr.model.augmentation import variation
from recipemgr.model.calibration import Calibration, inputs_of
from recipemgr.model.multiplications import count_multiplications
from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.model.outputs import Reference
from recipemgr.model.ranks import broadcast_, count_zeros, world_size
from recipemgr.model.snapshot import Snapshot
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import Kind, register
from recipemgr.modifiers.fields import Fraction, Many, Params, Positive
from recipemgr.modifiers.forecast import SPARSITY, Effect, Planned
from recipemgr.modifiers.layerwise.base import LayerwiseModifier, Step
from recipemgr.modifiers.layerwise.fields import Sequential, Solver
from recipemgr.modifiers.layerwise.selection import Selection
from recipemgr.modifiers.pruning.masking import MaskHolder
from recipemgr.modifiers.pruning.pruner import MaskType
from recipemgr.pruning import patterns
from recipemgr.pruning.masks import keep_all
from recipemgr.quantization import control
from recipemgr.utils.text import counted, few

_UNSTRUCTURED = "0:0"
# The sparsities to choose from. With fewer zeros than the first, the engine gains too little.
_LEVELS = (0.5, 0.6, 0.7, 0.8)
_MOST_OPTIMISM, _CHECKED_SAMPLES = 2.5, 32
_LEAST_WORTHWHILE = 0.25  # of the multiplications. Fewer zeros cost accuracy for little speed


def _not_implemented(value: Any) -> None:
    if value is not None:
        raise RecipeError("is not implemented: give `sparsity` a value for each target instead")


_Refused = Annotated[None, BeforeValidator(_not_implemented)]


class _PruningModifier(Sequential, LayerwiseModifier):
    kinds: ClassVar[tuple[Kind, ...]] = ("pruning",)

    sparsity: Many[Fraction]
    """Of each layer: one number, or one for each of `targets`."""
    mask_structure: Annotated[
        MaskType, BeforeValidator(lambda given: "unstructured" if given == _UNSTRUCTURED else given)
    ] = "unstructured"
    """`unstructured` or `0:0`, `block4`, `N:M`, or any other `mask_type` of the pruners."""
    targets: Params | None = None
    """Blocks or layers, by name, class or `re:PATTERN`. By default, the body of the model."""
    sparsity_profile: _Refused = None
    """Must be null: outlier-weighed sparsities are not implemented."""
    owl_m: _Refused = None
    """Must be null."""
    owl_lmbda: _Refused = None
    """Must be null."""

    @property
    def pattern(self) -> patterns.Pattern:
        """The unit in which it prunes.

        :meta private:
        """
        return patterns.parse(self.mask_structure) or patterns.Unstructured()

    @model_validator(mode="after")
    def _sparsities_fit(self) -> Self:
        given, targets = len(self.sparsity), len(self.targets or ())
        if not given or (given > 1 and targets not in (0, given)):
            problem = f"has {counted(given, 'value')} for {counted(targets, 'target')}"
            raise RecipeError(problem, field="sparsity")
        for sparsity in self.sparsity:
            if not self.pattern.gives(sparsity):
                rule = f"{self.mask_structure} needs 0 or {self.pattern.fixed_sparsity:g}"
                raise RecipeError(f"mask_structure {rule}, not {sparsity:g}", field="sparsity")
        return self

    def written(self) -> dict[str, Any]:
        sparsity = self.sparsity if len(self.sparsity) > 1 else self.sparsity[0]
        return {**super().written(), "sparsity": sparsity}

    def planned(self) -> Iterable[Planned]:
        mean = sum(self.sparsity) / len(self.sparsity)
        yield Planned(SPARSITY, lambda epoch: mean, self.targets or [ALL_PRUNABLE])


@register
class SparseGPTModifier(Solver, _PruningModifier):
    """Prunes without training, and refits each layer to give the dense model's outputs.

    It solves the problem of SparseGPT (arXiv:2301.00774) on `calibration_dataloader`, and corrects
    biases and batch norms. In training it acts at `start_epoch`, and its masks are then held.

    Raises:
        RecipeError: If a field is missing, unknown or invalid.

    Example:
        >>> modifier = SparseGPTModifier(sparsity=0.5, mask_structure="2:4")
    """

    preserve_sparsity_mask: bool = False
    """Whether weights that are zero already must stay so. Masks that are held always do."""
    max_distance: Positive | None = None
    """Makes `sparsity` a limit: each layer gets as much, or as little, as keeps the estimated
    distance of the outputs under this. `sparsity: auto` is 0.9 in `block4`, with 0.02 here."""

    @model_validator(mode="before")
    @classmethod
    def _spell_out_auto(cls, fields: Any) -> Any:
        if fields.get("sparsity") != "auto":
            return fields
        return {"mask_structure": "block4", "max_distance": 0.02, **fields, "sparsity": 0.9}

    def planned(self) -> Iterable[Planned]:
        if self.max_distance is None:
            return super().planned()
        return [Planned(SPARSITY, lambda epoch: None, self.targets or [ALL_PRUNABLE])]

    def attach(self, context: Context) -> Action[Any]:
        return _Reconstruct(self, context)


@register
class WandaPruningModifier(_PruningModifier):
    """Prunes each output's weights by their magnitude times the norm of their input.

    This is Wanda (arXiv:2306.11695). It is quicker and less accurate than `SparseGPTModifier`, as
    the weights that remain keep their values. Batch norms are corrected.

    Raises:
        RecipeError: If a field is missing, unknown or invalid.

    Example:
        >>> modifier = WandaPruningModifier(sparsity=0.5, targets=["model.layers.0"])
    """

    @property
    def pattern(self) -> patterns.Pattern:
        """The unit in which it prunes.

        :meta private:
        """
        pattern = super().pattern
        return patterns.PerRow() if isinstance(pattern, patterns.Unstructured) else pattern

    def attach(self, context: Context) -> Action[Any]:
        return _Prune(self, context)


P = TypeVar("P", bound=_PruningModifier)


class _Prune(Step[P], MaskHolder[P]):
    order = 1

    def __init__(self, spec: P, context: Context) -> None:
        self._selection = selection = Selection(context.targets, spec.ignore)
        self._entries = spec.targets or _default_targets(spec, context.targets.modules)
        selection.check(self._entries)
        sparsities = spec.sparsity * (len(self._entries) // len(spec.sparsity))
        layers: dict[str, Layer] = {}
        self._sparsities: dict[str, float] = {}  # where entries overlap, the last has priority
        for entry, sparsity in zip(self._entries, sparsities, strict=True):
            layers |= (chosen := selection.layers(entry))
            self._sparsities |= dict.fromkeys(chosen, sparsity)

        misfits = {
            n: why for n, layer in layers.items() if (why := spec.pattern.misfit(layer.shape))
        }
        named = (
            {name for entry in self._entries for name in selection.named(entry)} if misfits else ()
        )
        raise_together(
            RecipeError(f"does not fit {name}, as {why}", field="mask_structure")
            for name, why in misfits.items()
            if name in named or len(misfits) == len(layers)
        )
        if not layers:
            raise RecipeError(f"{spec.tag} finds no layer to prune", field="targets")
        self._misfits = list(misfits)
        layers = {name: layer for name, layer in layers.items() if name not in misfits}
        MaskHolder.__init__(self, spec, context, {n: layer.weight for n, layer in layers.items()})
        self.enrol(layers)

    def _cannot_act_without_data(self) -> bool:
        # A model that is quantized already may have its zeros too. `prepare` finds out.
        model = self.context.model
        has_ranges = control.is_quantized(model) and control.is_calibrated(model)
        return bool(self.spec.num_calibration_steps) and not has_ranges

    def release_step(self) -> float:
        return math.inf

    def effect(self) -> Effect:
        sparsities = {name: self._sparsities[name] for name in self.layers}
        return Effect(list(self.layers), (lambda epoch: sparsities) if self._must_prune else None)

    def prepare(self, calibration: Calibration) -> list[Layer]:
        spec = self.spec
        self._selection.warn_of_other_weights(spec.tag, self._entries)
        if self._misfits:
            warn(f"{spec.tag} leaves out {few(self._misfits)}: {spec.mask_structure} does not fit")
        pending = []
        for name, layer in self.layers.items():
            if not self._is_sparse_enough(layer):
                pending.append(layer)
            elif self._sparsities[name]:
                self._hold(layer, layer.read() != 0)
        if pending and spec.most_batches and not calibration.batches and self._must_prune:
            raise RecipeError(
                "it works from data: pass calibration_dataloader=, or go by magnitude alone with "
                "`num_calibration_steps: 0`",
                field=spec.tag,
            )
        return pending

    @property
    def _must_prune(self) -> bool:
        return getattr(self.spec, "max_distance", None) is None

    def _is_sparse_enough(self, layer: Layer) -> bool:
        """Such a layer is left as it is, so that applying a recipe twice changes nothing."""
        pattern, sparsity = self.spec.pattern, self._sparsities[layer.name]
        if sparsity and layer.weight.all():
            return False
        nonzero = layer.read() != 0
        return not (nonzero & ~choose_mask(nonzero.float(), pattern, sparsity)).any()

    def compress(
        self, layer: Layer, statistics: Statistics, dense: Tensor, weight: Tensor
    ) -> Tensor:
        sparsity, allowed = self._sparsities[layer.name], self._allowed(layer, weight)
        keep = wanda(weight, statistics, self.spec.pattern, sparsity, allowed)
        self._hold(layer, keep)
        return weight.where(keep, 0.0)

    def _allowed(self, layer: Layer, weight: Tensor) -> Tensor | None:
        """Where the layer may have weights, if not everywhere."""
        allowed = weight != 0 if getattr(self.spec, "preserve_sparsity_mask", False) else None
        for mask in self.context.masks.of(layer.name):
            held = layer.oriented(mask).bool().to(weight.device)
            allowed = held if allowed is None else allowed & held
        return allowed

    def _hold(self, layer: Layer, keep: Tensor) -> None:
        self.hold(layer.name, keep_all(layer.weight).copy_(layer.oriented(keep)))

    def conclude(self) -> None:
        masks = {name: keep for name in self.layers if (keep := self.mask(name)) is not None}
        if self.context.purpose == "training":
            broadcast_(list(masks.values()))
        for name, keep in masks.items():
            self.enforce(name, keep)


class _Reconstruct(_Prune[SparseGPTModifier]):
    needs_gram = True

    def _obstacles(self) -> Iterator[RecipeError]:
        yield from super()._obstacles()
        if not self._must_prune and self.context.purpose == "training" and world_size() > 1:
            problem = "the ranks would choose different layers: apply the recipe before training"
            yield RecipeError(problem, field="max_distance")

    def prepare(self, calibration: Calibration) -> list[Layer]:
        layers = super().prepare(calibration)
        # Under a pattern such as 2:4, the outputs do not compete for weights.
        if self.spec.pattern.fixed_sparsity is None or not self._must_prune:
            self.importance = self.measure_importance() if layers else {}
        self._budget = self.spec.max_distance or 0.0
        self._work = {} if self._must_prune else _work_of(calibration, layers)
        self._work_left = sum(self._work.values())
        # Undoing its work would also undo that of any other step in the same pass.
        is_alone = sum(not step.reshapes for step in self.context.layerwise) == 1
        self._dense = Snapshot(self.context.model) if is_alone and not self._must_prune else None
        self._unfitted = None if self._dense is None else _like_new_data(calibration)
        return layers if self._must_prune else [x for x in layers if x.name in self.importance]

    def compress(
        self, layer: Layer, statistics: Statistics, dense: Tensor, weight: Tensor
    ) -> Tensor:
        if statistics.gram is None:  # without data there is nothing to fit
            return (
                super().compress(layer, statistics, dense, weight) if self._must_prune else weight
            )
        sparsity, allowed = self._sparsities[layer.name], self._allowed(layer, weight)
        solver = Reconstruction(dense, statistics, self.spec.dampening)
        if statistics.importance is not None and not self._must_prune:
            sparsity = self._affordable(layer, solver, statistics.importance)
            if not sparsity:
                return weight
        pruned, keep = solver.prune(self.spec.pattern, sparsity, allowed)
        self._hold(layer, keep)
        return pruned

    def _affordable(self, layer: Layer, solver: Reconstruction, importance: Tensor) -> float:
        """Choose the highest sparsity that the layer's share of the budget pays for, and pay."""
        pattern, most, size = (
            self.spec.pattern,
            self._sparsities[layer.name],
            self._work[layer.name],
        )
        share, chosen, price = self._budget * size / self._work_left, 0.0, 0.0
        for sparsity in (*(s for s in _LEVELS if s < most and pattern.gives(s)), most):
            pruned, _ = solver.prune(pattern, sparsity, iterations=4)
            if (cost := solver.added_error(pruned, importance)) > share:
                break
            chosen, price = sparsity, max(cost, 0.0)
        self._budget, self._work_left = self._budget - price, self._work_left - size
        return chosen

    def _is_overfitted(self) -> bool:
        """Tell whether the estimates, which are of the fitted samples, have been far too low."""
        limit = _MOST_OPTIMISM * (self.spec.max_distance or 0.0)
        return bool(self._unfitted and self._unfitted.compare(self.context.model).distance > limit)

    def conclude(self) -> None:
        if self._dense is not None:
            with self._dense as dense:
                weights = [self.layers[name].weight for name in self._work]
                spared = (
                    count_zeros(w) / w.numel() * n
                    for w, n in zip(weights, self._work.values(), strict=True)
                )
                if (
                    sum(spared) < _LEAST_WORTHWHILE * sum(self._work.values())
                    or self._is_overfitted()
                ):
                    dense.restore()
                    self.release()
        super().conclude()
        if not self._must_prune and all(self.mask(name) is None for name in self.layers):
            warn(
                f"{self.spec.tag} makes no zeros, as the model cannot spare enough of them to "
                "run faster: give it a sparsity and add a RecoveryModifier, or let compress choose"
            )


def _like_new_data(calibration: Calibration) -> Reference | None:
    """Run the model on variations of the first samples, if it can simply be called."""
    if calibration.function or calibration.device or not calibration.batches:
        return None
    first, random = calibration.first(_CHECKED_SAMPLES), torch.Generator().manual_seed(0)
    return Reference.of(variation(first, random))


def _work_of(calibration: Calibration, layers: list[Layer]) -> dict[str, int]:
    """Count each layer's multiplications, or its weights if the model cannot simply be called."""
    weights = {layer.name: layer.weight for layer in layers}
    if calibration.function or calibration.device or not calibration.batches:
        return {name: weight.numel() for name, weight in weights.items()}
    first = inputs_of(calibration.model, calibration.first(1).batches[0])
    work = count_multiplications(calibration.model, first, weights)
    return {name: max(work[name], 1) for name in weights}


def _default_targets(spec: _PruningModifier, modules: dict[str, nn.Module]) -> tuple[str, ...]:
    """The whole model or, for several sparsities, the blocks of a list that has as many."""
    if len(spec.sparsity) == 1:
        return (ALL_PRUNABLE,)
    for name, module in modules.items():
        if isinstance(module, nn.ModuleList) and len(module) == len(spec.sparsity):
            return tuple(f"{name}.{index}" for index in range(len(module)))
    problem = f"the model has no list of {len(spec.sparsity)} blocks: give a target for each value"
    raise RecipeError(problem, field="sparsity")

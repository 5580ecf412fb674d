"""The tag that prepares activations for quantization."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from recipemgr.errors import RecipeError, raise_together, warn
from recipemgr.layerwise.layers import Layer
from recipemgr.layerwise.smoothing import Link, exact_links, links_after_norms, smooth
from recipemgr.model.calibration import DEFAULT_BATCHES, Calibration
from recipemgr.model.names import ALL_PRUNABLE
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.base import register
from recipemgr.modifiers.fields import Count, Fraction, Name, Params
from recipemgr.modifiers.forecast import Effect
from recipemgr.modifiers.layerwise.base import LayerwiseModifier, Step
from recipemgr.modifiers.layerwise.selection import Selection
from recipemgr.quantization.coverage import weight_uses
from recipemgr.quantization.policy import lineage
from recipemgr.utils.text import few


@register
class SmoothQuantModifier(LayerwiseModifier):
    """Divides the channels of activations that have outliers, and multiplies the next weights.

    This is SmoothQuant (arXiv:2211.10438). The float model computes what it did before, but its
    activations lose less when they are quantized.

    Raises:
        RecipeError: If a field is unknown or invalid.

    Example:
        >>> modifier = SmoothQuantModifier(smoothing_strength=0.8)
    """

    smoothing_strength: Fraction = 0.5
    """How much of the outliers moves into the weights: 1 makes all activations' peaks equal."""
    mappings: tuple[tuple[Params, Name], ...] | None = None
    """Pairs of the layers to multiply and the module to divide. By default they are found."""
    num_calibration_steps: Count | None = DEFAULT_BATCHES
    """The most batches of `calibration_dataloader` to use; null is 128."""

    def attach(self, context: Context) -> Action[Any]:
        return _Smooth(self, context)


class _Smooth(Step[SmoothQuantModifier]):
    order = 0

    def __init__(self, spec: SmoothQuantModifier, context: Context) -> None:
        super().__init__(spec, context)
        self._selection = selection = Selection(context.targets, spec.ignore)
        entries = [e for readers, source in spec.mappings or () for e in (*readers, source)]
        selection.check(entries, "mappings")
        self._links = [link for mapping in spec.mappings or () for link in self._resolved(*mapping)]
        raise_together(fault for link in self._links for fault in _misfits(link))
        named = {reader.name: reader for link in self._links for reader in link.readers}
        self.enrol(named if spec.mappings else selection.layers(ALL_PRUNABLE))

    def _resolved(self, readers: tuple[str, ...], source: str) -> Iterator[Link]:
        """Each module that ``source`` names, with the nearest of the layers named as readers."""
        everything = Selection(self.context.targets, None)
        layers = {n: layer for entry in readers for n, layer in everything.layers(entry).items()}
        for name, module in everything.modules(source).items():
            shared = {n: len(set(lineage(name)) & set(lineage(n))) for n in layers}
            nearest = [layers[n] for n in layers if shared[n] == max(shared.values())]
            if not any(map(self._selection.is_ignored, (module, *(r.module for r in nearest)))):
                yield Link(name, module, nearest)

    def effect(self) -> Effect:
        return Effect(list(self.layers))

    def prepare(self, calibration: Calibration) -> list[Layer]:
        spec, uses = self.spec, weight_uses(self.context.model)
        if any(use.is_pinned for own in uses.values() for use in own):
            raise RecipeError("smooth before GPTQModifier has fixed the scales", field=spec.tag)
        links, modules = self._links, self.context.targets.modules
        if not spec.mappings:
            links = links_after_norms(calibration, modules, list(self.layers.values()))
        exact = exact_links(calibration, links)
        if spec.mappings and len(exact) < len(links):
            wrong = few(sorted({link.name for link in links} - {link.name for link in exact}))
            problem = f"dividing {wrong} changes the model's outputs: list all that reads it"
            raise next(spec.origin.locate(RecipeError(problem, field="mappings")))
        if not exact:
            warn(f"{spec.tag} has no effect: no layer norm is read only by layers that it may take")
        smooth(calibration, exact, spec.smoothing_strength)
        return []


def _misfits(link: Link) -> Iterator[RecipeError]:
    if not isinstance(getattr(link.source, "weight", None), nn.Parameter):
        yield RecipeError(f"{link.name} has no weight to divide", field="mappings")
        return
    for reader in link.readers:
        if reader.shape[1] != link.width or reader.groups > 1:
            problem = f"{reader.path} does not take the {link.width} outputs of {link.name}"
            yield RecipeError(problem, field="mappings")

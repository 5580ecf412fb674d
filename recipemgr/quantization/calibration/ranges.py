"""Running the calibration batches, and setting the ranges from what they showed."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn

from recipemgr.errors import warn
from recipemgr.model.calibration import Calibration, real_rows
from recipemgr.model.calling import (
    batches_from,
)
from recipemgr.model.ranks import from_all_ranks, reshard
from recipemgr.quantization.calibration.balancing import Balancing
from recipemgr.quantization.calibration.output_check import TypicalCall, warn_if_wrecked
from recipemgr.quantization.calibration.statistics import Method, Statistics
from recipemgr.quantization.control import rounding_by
from recipemgr.quantization.forward import Quantizer
from recipemgr.quantization.grid import has_seen_data
from recipemgr.quantization.install import quantizers
from recipemgr.quantization.rounding import Rounding
from recipemgr.utils.text import few

# It clips nothing that it saw, and costs pretrained ResNets no accuracy: see docs/figures.md.
DEFAULT_METHOD: Method = "minmax"


class _Gathering(Rounding):
    """Leaves activations as they are, so that no range depends on the batches before."""

    def __init__(self, method: Method) -> None:
        self.method, self.balancing = method, Balancing()
        self.found: dict[Quantizer, dict[str, Statistics]] = defaultdict(dict)
        self.skipping: set[Quantizer] = set()  # those that met NaN or infinity
        self.masks: list[Tensor] = []  # of the present batch, whose padding sets no range

    def activation(self, quantizer: Quantizer, name: str, values: Tensor) -> Tensor:
        site, found = quantizer.setup.plan.sites[name], self.found[quantizer]
        if site.format.dynamic:
            return values
        real = real_rows(values, self.masks) if values.dim() == 3 and site.axis != 1 else None
        counted = values if real is None or not real.any() else values.flatten(0, 1)[real][None]
        if batch := Statistics.of(counted, site, self.method):
            found[name] = found[name] + batch if name in found else batch
            self.balancing.see(quantizer, values, counted)
        else:
            self.skipping.add(quantizer)
        return values


def calibrate(
    model: nn.Module,
    loader: Iterable[Any],
    steps: int | None,
    function: Callable[..., Any] | None,
    method: Method = DEFAULT_METHOD,
    balances: bool = False,
) -> None:
    """Set the ranges from the batches of all ranks, and warn if the outputs are then wrecked.

    It runs ``steps`` batches, going round ``loader`` as needed; with None, it goes through once.
    """
    if steps is not None and isinstance(loader, Iterator):
        loader = itertools.cycle(loader)  # it can be read only once, so its batches are kept
    batches = batches_from(lambda: loader, "calibration_dataloader", endless=steps is not None)
    calibration, typical = Calibration(model, (), function), TypicalCall()
    with ExitStack() as stack:
        stack.callback(reshard, model)
        # A loader draws a random seed. A resumed run skips calibration, so the draw is undone.
        stack.enter_context(calibration.inference())
        with (
            model.register_forward_pre_hook(typical.hook, prepend=True, with_kwargs=True),
            rounding_by(model, gathering := _Gathering(method)),
            gathering.balancing.watching(model) if balances else nullcontext(),
        ):
            for batch in itertools.islice(batches, steps):
                typical.begin_batch()
                gathering.masks = calibration.token_masks(batch)
                calibration.run(batch)
        _set_ranges(model, gathering)
        gathering.balancing.finish(model)
        _warn_of_skipped(model, gathering)
        if call := typical.chosen():
            warn_if_wrecked(model, call)


def _warn_of_skipped(model: nn.Module, gathering: _Gathering) -> None:
    if names := [name or "the model" for name, q in quantizers(model) if q in gathering.skipping]:
        warn(
            f"a calibration batch gave NaN or infinity at {few(names)}, and was left out of the "
            "ranges there: check the data"
        )


def _set_ranges(model: nn.Module, gathering: _Gathering) -> None:
    members = [quantizer for _, quantizer in quantizers(model) if quantizer.active]
    of_ranks = from_all_ranks([gathering.found[quantizer] for quantizer in members])
    for quantizer, *found in zip(members, *of_ranks, strict=True):
        for name, site in quantizer.setup.plan.sites.items():
            if parts := [own[name] for own in found if name in own]:
                observed = quantizer.range_of(name)
                if not (quantizer.ranges_fixed and has_seen_data(observed)):
                    observed.copy_(sum(parts[1:], parts[0]).range(site.format, gathering.method))
        quantizer.refresh(force=True)

"""Quantization during a run. All of its state is in the model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from recipemgr.errors import RecipeError, nearest, raise_together, warn
from recipemgr.model.devices import refuse_offloaded
from recipemgr.model.layers import class_names
from recipemgr.model.names import REGEX, without_peft, without_prefixes
from recipemgr.modifiers.action import Action, Context
from recipemgr.modifiers.forecast import Effect
from recipemgr.modifiers.quantization.sync_batchnorm import (
    NormPlace,
    follow_replaced_norms,
    norm_places,
)
from recipemgr.quantization import control
from recipemgr.quantization.calibration import calibrate
from recipemgr.quantization.grid import has_seen_data
from recipemgr.quantization.install import install, members_of, remove
from recipemgr.quantization.placement.schemes import Coverage
from recipemgr.quantization.policy import is_under
from recipemgr.report import sparsity_report
from recipemgr.utils.clock import reached

if TYPE_CHECKING:
    from recipemgr.modifiers.quantization.modifier import QuantizationModifier
    from recipemgr.quantization.forward import Quantizer

_PREPARED = "_quantizer_prepared_by"


class Quantize(Action["QuantizationModifier"]):
    acts_at_attach = True
    structural = True

    def __init__(self, spec: QuantizationModifier, context: Context) -> None:
        super().__init__(spec, context)
        self._policy = spec._policy()
        self._freezes = spec._freezes
        self._installed: list[Quantizer] = []
        self._norms: list[NormPlace] = []
        self._loader = context.options.get("calibration_dataloader")
        raise_together([*self._unmatched_names(), *self._missing_inputs()])
        if context.purpose != "structure":
            refuse_offloaded(self._covered_weights(), "quantize")

    def _covered_weights(self) -> dict[str, nn.Parameter]:
        coverage, targets = Coverage(self.context.model, self._policy), self.context.targets
        return {
            name: weight
            for name, weight in targets.prunable.items()
            if not coverage.exclusion(targets.modules[name.rpartition(".")[0]])
        }

    def _unmatched_names(self) -> Iterator[RecipeError]:
        spec, modules = self.spec, self.context.targets.modules
        classes = {name for module in modules.values() for name in class_names(module)}
        names = {*modules, *map(without_peft, modules)}
        checks = [("submodules", spec.submodules or (), names, "no module")]
        if spec.strict:
            for field in ("ignore", "scheme_overrides"):
                checks.append(
                    (field, getattr(spec, field) or (), {*names, *classes}, "no module or class")
                )
        for field, entries, valid, nothing in checks:
            for entry in entries:
                if entry in valid or without_prefixes(entry) in valid:
                    continue
                if entry.startswith(REGEX) and any(is_under(name, entry) for name in names):
                    continue
                hint = "" if field == "submodules" else " (`strict: false` allows that)"
                longer = sorted(name for name in classes if name.startswith(entry))
                guess = nearest(entry, sorted(valid)) or next(iter(longer), None)
                problem = f"'{entry}' matches {nothing} of the model{hint}"
                yield RecipeError(problem, field=field, suggestion=guess)

    def _missing_inputs(self) -> Iterator[RecipeError]:
        model, method = self.context.model, self.spec._fuse_method
        if method and (method.startswith("_") or not _is_own_method(model, method)):
            problem = f"{type(model).__name__} defines no method {method!r}"
            guess = nearest(method, ["no_fuse", "conv_bn_relus"])
            yield RecipeError(problem, field="model_fuse_fn_name", suggestion=guess)
        calibrated = control.is_quantized(model) and control.is_calibrated(model)
        needs_data = self.context.purpose != "structure" and not calibrated
        if needs_data and self.spec.num_calibration_steps and self._loader is None:
            problem = "calibration needs data: pass calibration_dataloader="
            yield RecipeError(problem, field="num_calibration_steps")

    def install(self) -> None:
        model, method = self.context.model, self.spec._fuse_method
        if method and method not in (done := vars(model).setdefault(_PREPARED, [])):
            getattr(model, method)(**(self.spec.model_fuse_fn_kwargs or {}))
            done.append(method)
        self._take(install(model, self._policy))
        plans = [s.plan for q in self._members for s in q.setups if s.policy == self._policy]
        if not any(plan.sites or plan.weights for plan in plans):
            warn("QuantizationModifier finds nothing to quantize")

    @property
    def _members(self) -> list[Quantizer]:
        """The modules that the policy has a plan for. Loading a file may put in new quantizers."""
        if not all(quantizer.setups for quantizer in self._installed):
            self._take(members_of(self.context.model, self._policy) or self._installed)
        return self._installed

    def _take(self, members: list[Quantizer]) -> None:
        self._installed, self._norms = members, norm_places(self.context.model)
        if self.context.optimizer is not None:
            for quantizer in members:
                quantizer.seen_in_eval = {}

    def next_update(self) -> int | None:
        return self.at([self.window.start, *self._freezes])

    def update(self, epoch: float) -> None:
        self._norms = follow_replaced_norms(self.context.model, self._norms)
        if self.last_update is None or self._is_off():
            self._start()
        self._freeze(epoch)
        trains = self.context.optimizer is not None
        if trains and reached(self.window.start, self._freezes[0]) and self.last_update is None:
            self._warn_if_uncalibrated("fixes its ranges as soon as it starts")

    def see_gradients(self) -> None:
        if self.last_update is not None:
            control.take_ranges_seen_in_eval(self._members)

    def after_step(self) -> None:
        self._norms = follow_replaced_norms(self.context.model, self._norms)
        if self.last_update is None:
            return
        if self._is_off():  # a float checkpoint has been loaded since the start
            self._start()
            self._freeze(self.context.clock.epoch)
        control.agree_on_ranges(self._members)

    def one_shot(self) -> None:
        self._start()
        self._freeze(self.context.clock.epoch_or_infinity)
        self._warn_if_uncalibrated("was applied without data")

    def effect(self) -> Effect:
        """Only placing the quantizers tells which weights they reach, so this installs them."""
        self.install()
        self._start()
        layers, known = sparsity_report(self.context.model).layers, self.context.targets.parameters
        return Effect([layer.name for layer in layers if layer.quantized and layer.name in known])

    def _is_off(self) -> bool:
        return bool(self._members) and not any(quantizer.active for quantizer in self._members)

    def _start(self) -> None:
        model = self.context.model
        if not members_of(model, self._policy):  # loading a checkpoint took the quantizers away
            self._take(install(model, self._policy))
        on = [quantizer.active for quantizer in self._members if quantizer.active]
        was_on = bool(on) and all(setup.policy == self._policy for setup in on)
        control.switch_on(self._members, self._policy)
        steps = self.spec.num_calibration_steps
        if self._loader is None or steps == 0 or self.context.purpose == "structure":
            return
        has_ranges = any(q.setup.plan.range_keys() for q in self._members if q.active)
        if has_ranges and not (was_on and self._is_calibrated()):
            function = self.context.options.get("calibration_function")
            method, balances = self.spec.calibration_method, self.spec.balance_channels
            calibrate(model, self._loader, steps, function, method, balances)

    def _is_calibrated(self) -> bool:
        ranges = [own.values() for quantizer in self._members if (own := quantizer.ranges())]
        seen = [any(map(has_seen_data, own)) for own in ranges]
        # Training will feed any observer that has seen no data. One-shot must calibrate them all.
        if self.context.purpose == "training":
            return not seen or any(seen)
        return bool(seen) and all(seen)

    def _freeze(self, epoch: float) -> None:
        ranges, statistics = (math.isfinite(e) and reached(epoch, e) for e in self._freezes)
        # The last forward pass has moved the ranges, and fixed ones are no longer exchanged.
        if ranges and self.context.optimizer is not None and self.last_update is not None:
            control.agree_on_ranges(self._members)
        ours = [q for q in self._members if q.active and q.active.policy == self._policy]
        control.switch_on(ours, self._policy, ranges, statistics)

    def _warn_if_uncalibrated(self, because: str) -> None:
        if not control.is_calibrated(self.context.model):
            warn(
                f"QuantizationModifier {because}, so activations stay in float: "
                "pass calibration_dataloader="
            )

    def _has_come_on(self) -> bool:
        was_replaced = self.last_update is not None and not self._is_off()
        return was_replaced or control.has_come_on(self._members, self._policy)

    def withdraw(self) -> None:
        for quantizer in self._members:
            quantizer.seen_in_eval = None
        if not self._has_come_on():
            remove(self.context.model, self._members, self._policy)

    def finalize(self) -> None:
        control.fill_ranges_seen_in_eval(self._members)
        if self.context.optimizer is not None and self._members and not self._has_come_on():
            warn(
                f"QuantizationModifier was to start at epoch {self.window.start:g}, but the run "
                f"stopped at epoch {self.context.clock.epoch:g} before a step used it, so it had "
                "no effect"
            )
        self.withdraw()


def _is_own_method(model: object, name: str) -> bool:
    """A recipe must not reach torch's own methods, such as ``load_state_dict`` or ``to``."""
    method = getattr(type(model), name, None)
    return callable(method) and not getattr(method, "__module__", "").startswith("torch.")

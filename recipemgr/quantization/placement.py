"""Where a policy puts quantizers, given the data flow.

Each consumer rounds its own input. Consumers of one value see the same data and so hold the
same range, which lets the export merge them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from recipemgr.model.layers import BatchNorm, class_names, output_axis
from recipemgr.model.names import named_modules
from recipemgr.quantization import layers
from recipemgr.quantization.flow import Call, Flow
from recipemgr.quantization.plan import Plan, Site, site_name
from recipemgr.quantization.policy import Format, Policy, Scheme


class Coverage:
    """The scheme that a policy gives to each module of a model."""

    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self.policy = policy
        self.names: dict[nn.Module, list[str]] = defaultdict(list)
        self._classes: dict[str, list[str]] = {}
        for name, module in named_modules(model):
            self.names[module].append(name)
            above = self._classes[name.rpartition(".")[0]] if name else []
            self._classes[name] = [*class_names(module), *above]

    def exclusion(self, module: nn.Module) -> str | None:
        """A module with several names is ignored under any, and is inside under any."""
        names = self.names[module]
        if not any(map(self.policy.includes, names)):
            return "outside the recipe's submodules"
        entries = filter(None, (self.policy.ignoring(n, self._classes[n]) for n in names))
        return next((f"ignored by the recipe ({entry})" for entry in entries), None)

    def override(self, module: nn.Module) -> Scheme | None:
        if self.policy.listed_classes_only:
            return self.policy.override("", class_names(module))
        found = (self.policy.override(name, self._classes[name]) for name in self.names[module])
        return next(filter(None, found), None)

    def scheme(self, module: nn.Module) -> Scheme:
        """For the functions in its forward."""
        if self.exclusion(module):
            return Scheme()
        return self.override(module) or self.policy.scheme

    def layer_scheme(self, module: nn.Module) -> Scheme:
        kind, override = layers.kind_of(module), self.override(module)
        unlisted = self.policy.listed_classes_only and kind not in layers.POOLS
        # A softmax often takes masked scores, whose range leaves nothing of the others.
        if kind == "passive" or (override is None and (unlisted or kind == "softmax")):
            return Scheme()
        return self.scheme(module)


class _Placement:
    def __init__(self, flow: Flow, coverage: Coverage) -> None:
        self.flow, self.coverage, self.policy = flow, coverage, coverage.policy
        self.plans: dict[nn.Module, Plan] = defaultdict(Plan)
        self._input_formats: dict[Call, Format] = {}

    def _next_fused(self, call: Call) -> Call | None:
        """The batch norm or ReLU that makes one unit with ``call``."""
        if not self.policy.fuse or len(call.users) != 1:
            return None
        user = call.users[0]
        if user.kind == "norm":
            folds = call.kind == "conv" and getattr(user.module, "track_running_stats", False)
            return user if folds else None
        return (
            user if user.kind == "relu" and call.kind in ("conv", "linear", "norm", "add") else None
        )

    def _is_fused_on(self, call: Call) -> bool:
        source = call.inputs[0] if call.inputs else None
        if source is None or source.kind == "unknown":  # a ReLU loses nothing by going first
            return self.policy.fuse and call.kind == "relu"
        return self._next_fused(source) is call

    def _put(self, call: Call, place: str, form: Format) -> None:
        assert call.module is not None
        site = Site(form)
        if form.per_channel and call.is_layer:
            width = layers.per_channel_width(call.module, "out" if place == "output" else "in")
            site = Site(form, *(width or (None, 1)))
        turn = call.turn if call.turn < self.flow.turns[call.module] else 0
        self.plans[call.module].sites[site_name(place, turn)] = site

    def inputs(self, call: Call, module: nn.Module) -> None:
        if call.is_layer:
            form = self._layer_scheme(call, module).inputs
            places = [f"input{i}" for i in range(len(layers.input_names(module)))]
            # An in-place layer whose result is dropped must get the tensor itself.
            if self._is_fused_on(call) or (getattr(module, "inplace", False) and not call.users):
                return
        else:
            form, places = self.coverage.scheme(module).inputs, call.operand_names
            if module in self.flow.obstacles or not _joins_features(call):
                return
        if form and places:
            self._input_formats[call] = form
            if self._rounds_afterwards(call, form):
                return
            self.plans[module].rewrites |= not call.is_layer
            for place in places:
                self._put(call, place, form)

    def _rounds_afterwards(self, call: Call, form: Format) -> bool:
        """Rounding a maximum is rounding its inputs, so the export moves that grid before it."""
        source, users = call.inputs[0] if call.inputs else None, list(_consumers(call))
        if call.kind != "max" or form.per_channel or source is None or len(source.users) > 1:
            return False
        return bool(users) and all(self._input_formats.get(user) == form for user in users)

    def _layer_scheme(self, call: Call, module: nn.Module) -> Scheme:
        named = self.policy.listed_classes_only and self.coverage.override(module)
        return (
            Scheme() if call.kind == "unknown" and not named else self.coverage.layer_scheme(module)
        )

    def weights(self, call: Call, module: nn.Module) -> None:
        form = self._layer_scheme(call, module).weights
        if form is None or not (names := layers.weight_names(module)):
            return
        plan, fused = self.plans[module], self._next_fused(call)
        plan.weights = dict.fromkeys(names, form)
        single = not self.flow.turns[module] and output_axis(module) == 0
        if fused and fused.module and fused.kind == "norm" and single and not form.per_channel:
            plan.norm = self.coverage.names[fused.module][0]

    def output(self, call: Call, module: nn.Module) -> None:
        form = self._layer_scheme(call, module).outputs
        source = call.inputs[0] if call.inputs else None
        if form is None or (source and source.is_layer and self._next_fused(source) is call):
            return
        unit = [call]
        while fused := self._next_fused(unit[-1]):
            unit.append(fused)
        if not all(self._input_formats.get(user) == form for user in _consumers(unit[-1])):
            # Rounding before a functional ReLU gives the same grid, if a wider one.
            last = [part for part in unit if part.is_layer][-1]
            if last.users:
                self._put(last, "output", form)

    def borrowed(self, module: nn.Module, paths: set[str]) -> None:
        for path in sorted(paths):
            if form := self.coverage.layer_scheme(layers.holder_of(module, path)[0]).weights:
                self.plans[module].weights[path] = form

    def bookkeeping(self) -> None:
        """Plans for the modules that round nothing themselves."""
        for counter, modules in self.flow.repeats.items():
            counted = [m for m in modules if m in self.plans and self.plans[m].sites]
            if counted:
                self.plans[counter].repeats = [self.coverage.names[m][0] for m in counted]
        for module in self.coverage.names:
            covered = self.coverage.scheme(module).inputs is not None
            if covered and module in self.flow.obstacles:
                self.plans[module].obstacle = self.flow.obstacles[module]
            if isinstance(module, BatchNorm) or layers.slow_path(module):
                self.plans[module].bystander = self.coverage.exclusion(module) is not None


def _joins_features(call: Call) -> bool:
    """An add of a mask, a bias or a number is left exact."""
    features = [source is not None and source.is_feature for source in call.inputs]
    if call.kind == "add":
        return all(features) and all(user.kind != "softmax" for user in call.users)
    return any(features)


def _consumers(call: Call) -> Iterator[Call]:
    for user in call.users:
        yield from _consumers(user) if user.kind == "passive" else [user]


def place(flow: Flow, coverage: Coverage) -> dict[nn.Module, Plan]:
    placement = _Placement(flow, coverage)
    calls = [(call, call.module) for call in flow.calls if call.module is not None]
    for call, module in reversed(calls):
        placement.inputs(call, module)
    for call, module in calls:
        if call.is_layer:
            placement.weights(call, module)
            placement.output(call, module)
    for module, paths in flow.borrowed.items():
        placement.borrowed(module, paths)
    placement.bookkeeping()
    return dict(placement.plans)

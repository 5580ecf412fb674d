"""A copy of a model, for testing whether channels can be cut out without changing outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import UserError
from recipemgr.model.calling import call_model, copy_model, map_tensors, tensors_in
from recipemgr.model.layers import Conv, RunningNorm, channel_axis, is_frozen_norm, is_linear
from recipemgr.model.names import named_modules
from recipemgr.model.torch_compat import is_view
from recipemgr.structure.channels import (
    Group,
    by_layer,
    cut,
    masks,
    mixes_channels,
    widths,
)

_TOLERANCE = 2e-4  # of float32 sums taken in another order, with room to spare


def call_seeded(
    model: nn.Module, example: Any, convert: Callable[[Tensor], Tensor] = torch.clone
) -> Any:
    """Run ``model`` on a converted copy of ``example``, with a fixed random seed."""
    inputs = map_tensors(example, convert)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a model that samples draws the same each time
        return call_model(model, inputs)


def distance(wanted: Sequence[Tensor], got: Sequence[Tensor]) -> float:
    """The greatest difference between two lists, relative to each tensor's largest value."""
    if [tensor.shape for tensor in wanted] != [tensor.shape for tensor in got]:
        return float("inf")
    worst = 0.0
    for a, b in zip(wanted, got, strict=True):
        if not torch.equal(a, b):
            a, b = a.float(), b.float()
            gaps = (a - b).abs().masked_fill(a == b, 0.0)  # equal infinities are no gap
            gap = gaps.max() / a.nan_to_num(0.0, 0.0, 0.0).abs().max()
            worst = max(worst, float(gap.nan_to_num(float("inf"))))
    return worst


def _as_float(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True)


def _without_view(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """Copy a view: an in-place activation would rewrite its history and hide the layer."""
    return output.clone() if is_view(output) else output


class Probe:
    """A float32 copy on the CPU, with random weights that give each layer outputs of size 1.

    The model's own weights would hide faults: behind zeros, or in vanishing activations.
    """

    def __init__(self, model: nn.Module, example: Any) -> None:
        self._random = torch.Generator().manual_seed(0)
        self._example = example
        stand_ins: dict[int, Any] = {
            id(param): nn.Parameter(_as_float(param), requires_grad=param.is_floating_point())
            for param in model.parameters()
        }
        # torch-pruning would take a frozen batch norm for elementwise arithmetic.
        stand_ins |= {
            id(norm): nn.BatchNorm2d(widths(norm)["out"])
            for norm in filter(is_frozen_norm, model.modules())
        }
        # Nor does it know Transformers' Conv1D.
        stand_ins |= {
            id(layer): nn.Linear(widths(layer)["in"], widths(layer)["out"])
            for layer in model.modules()
            if is_linear(layer) and not isinstance(layer, nn.Linear)
        }
        self.model = copy_model(model, "shrinking", stand_ins).to("cpu", torch.float32)
        self.layers = dict(named_modules(self.model))
        for hook in (vars(layer).get("_hf_hook") for layer in self.layers.values()):
            if getattr(hook, "execution_device", None) is not None:  # Accelerate moves the inputs
                vars(hook)["execution_device"] = "cpu"
        self._weighted = {
            name: layer
            for name, layer in self.layers.items()
            if isinstance(layer, (Conv, nn.Linear))
        }
        self.has_training_branches = False
        self._called: set[str] = set()
        with torch.no_grad():
            self._randomize()
        for layer in filter(widths, self.model.modules()):
            layer.register_forward_hook(_without_view)

    @property
    def uncalled(self) -> list[str]:
        """The convolutions and linear layers that the example never calls."""
        called = {self._weighted[name] for name in self._called}
        return [name for name, layer in self._weighted.items() if layer not in called]

    def run(self, *, training: bool = False) -> Any:
        """With ``training``, take the branches that only training takes, such as extra heads."""
        for module in self.model.modules():
            module.training = training and bool(module._modules)
        return call_seeded(self.model, self._example, _as_float)

    def _randomize(self) -> None:
        for layer in self.layers.values():
            if isinstance(layer, (Conv, nn.Linear, RunningNorm)):
                scales = ("weight", "running_var") if isinstance(layer, RunningNorm) else ()
                for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                    if tensor is not None and name in scales:
                        tensor.uniform_(0.5, 1.5, generator=self._random)
                    elif tensor is not None and name in ("weight", "bias", "running_mean"):
                        tensor.uniform_(-0.2, 0.2, generator=self._random)
        ran = self._called

        def to_unit_size(name: str, layer: Any, inputs: Any, output: Any) -> Any:
            if name not in ran and isinstance(output, Tensor) and output.any():
                size = output.square().mean().sqrt()
                for param in layer.parameters(recurse=False):
                    param /= size
                output = output / size
            ran.add(name)
            return output

        with self._hooked(to_unit_size):
            try:
                self.run()
            except Exception as error:
                raise UserError(f"the model does not run on example_input: {error}") from error
            if (evaluated := len(ran)) < len(self._weighted):
                try:
                    self.run(training=True)
                except Exception:  # such as a detector, which then wants targets
                    return
                self.has_training_branches = len(ran) > evaluated

    @contextmanager
    def _hooked(self, hook: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as handles:
            for name, layer in self._weighted.items():
                handles.enter_context(layer.register_forward_hook(partial(hook, name)))
            yield

    def faulty(self, groups: Sequence[Group]) -> list[Group]:
        """The groups whose channels cannot be cut out, found by bisection."""
        if not groups or self._can_cut(groups):
            return []
        if len(groups) == 1:
            if not self._is_deterministic:
                raise UserError("the model's outputs must be finite, and the same on every call")
            return list(groups)
        half = len(groups) // 2
        return self.faulty(groups[:half]) + self.faulty(groups[half:])

    @cached_property
    def _is_deterministic(self) -> bool:
        return self._can_cut([])

    def _can_cut(self, groups: Sequence[Group]) -> bool:
        """Whether cutting channels does just what zeroing the weights that read them does."""
        choices = [
            (g, g.lowest(torch.rand(g.width, generator=self._random), g.width // g.sections // 2))
            for g in groups
        ]
        kept = by_layer(self.layers, choices)
        with torch.no_grad(), _undone([self.layers[name] for name in kept]):
            for name, sides in kept.items():
                layer: Any = self.layers[name]
                if mixes_channels(layer) and "in" in sides:
                    layer.weight.data = layer.weight * masks(layer, {"in": sides["in"]})["weight"]
            wanted = self._activations(
                {n: sides["out"] for n, sides in kept.items() if "out" in sides}
            )
            for name, sides in kept.items():
                cut(self.layers[name], sides)
            try:
                got = self._activations({})
                if self.has_training_branches:
                    self.run(training=True)
            except Exception:  # any complaint about a size, torch's or the model's own
                return False
        return distance(wanted, got) < _TOLERANCE

    def _activations(self, kept: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs of every layer, at the channels it keeps, and then the model's."""
        activations = []

        def record(name: str, layer: Any, inputs: Any, output: Any) -> None:
            axis = channel_axis(layer)
            for tensor in tensors_in(output):
                if name in kept and tensor.shape[axis] == len(kept[name]):
                    activations.append(tensor.index_select(axis, kept[name].nonzero().flatten()))
                else:
                    activations.append(tensor.clone())

        with self._hooked(record):
            outputs = self.run()
        return [*activations, *tensors_in(outputs)]


@contextmanager
def _undone(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Put back the sizes and tensors of ``layers``, which may be replaced but not written to."""
    attributes = [(layer, dict(vars(layer))) for layer in layers]
    tensors = [(t, t.data) for layer in layers for t in (*layer.parameters(), *layer.buffers())]
    try:
        yield
    finally:
        for layer, values in attributes:
            vars(layer).update(values)
        for tensor, data in tensors:
            tensor.data = data

"""Recording the outputs of inner layers, also under gradient checkpointing and DataParallel."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recipemgr.model.calling import map_tensors
from recipemgr.model.hooks import Hooks
from recipemgr.model.torch_compat import ReplicaId, in_backward_pass, replica_id

_Call = tuple[str, ReplicaId | None]  # a layer's name, and which of its replicas ran


class _Output(NamedTuple):
    tensor: Tensor
    has_history: bool  # a reentrant checkpoint makes its first pass without autograd


class Recorder:
    """The latest output of each of some layers."""

    def __init__(self) -> None:
        self._outputs: dict[str, dict[ReplicaId | None, _Output]] = {}
        self._waiting: dict[_Call, Tensor] = {}  # gradients, until their layer is recomputed
        self._hooks = Hooks()
        # A pass is not announced, so the parts of earlier ones are dropped by their number.
        self._most_replicas = max(torch.cuda.device_count(), 8)

    def watch(self, modules: Mapping[str, nn.Module], names: list[str]) -> None:
        self.stop()
        for name in modules.keys() & names:
            self._hooks.add(modules[name], "_forward_hooks", partial(self._see, name))

    def stop(self) -> None:
        self._hooks.remove()
        self.clear()

    def clear(self) -> None:
        self._outputs.clear()
        self._waiting.clear()

    def __contains__(self, name: str) -> bool:
        return name in self._outputs

    @property
    def unreached(self) -> list[str]:
        """The layers whose output has had a gradient that could not be passed on to them."""
        return sorted({name for name, _ in self._waiting})

    def output(self, name: str, batch_size: int | None = None) -> Tensor:
        """The layer's output. The parts of DataParallel's replicas are joined to ``batch_size``."""
        outputs = self._outputs[name]
        if None in outputs:
            return self._differentiable((name, None), outputs[None])
        latest: list[Any] = []
        rows = 0
        for replica, part in reversed(outputs.items()):
            latest.append(replica)
            rows += len(torch.atleast_1d(part.tensor))
            if batch_size is not None and rows >= batch_size:
                break
        parts = [self._differentiable((name, r), outputs[r]) for r in sorted(latest)]
        return torch.cat([torch.atleast_1d(part).to(parts[0].device) for part in parts])

    def _differentiable(self, call: _Call, output: _Output) -> Tensor:
        if output.has_history or not torch.is_grad_enabled():
            return output.tensor
        # Autograd runs later operations first, so this gradient precedes the recomputation.
        leaf = output.tensor.clone().requires_grad_(output.tensor.is_floating_point())
        if leaf.requires_grad:
            leaf.register_hook(partial(self._keep_gradient, call))
        return leaf

    def _keep_gradient(self, call: _Call, gradient: Tensor) -> None:
        self._waiting[call] = self._waiting.get(call, 0) + gradient

    def _see(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if (tensor := _first_tensor(output)) is None:
            return None
        replica = replica_id(layer)
        if not torch.compiler.is_compiling() and in_backward_pass():
            return self._rejoin((name, replica), tensor, output)
        # A copy, as an in-place ReLU may come next.
        recorded = _Output(tensor.clone(), torch.is_grad_enabled())
        if replica is None:
            self._outputs[name] = {None: recorded}
            return None
        parts = self._outputs.setdefault(name, {})
        parts[replica] = recorded
        for stale in (None, *list(parts)[: -self._most_replicas]):
            parts.pop(stale, None)
        return None

    def _rejoin(self, call: _Call, tensor: Tensor, output: Any) -> Any:
        """A recomputed ``output``, whose gradient will have the waiting one added."""
        if call not in self._waiting or not tensor.requires_grad:
            return None
        # A view would lose its hook to an in-place operation. Of several calls of one layer,
        # the last was recorded, and its hook is the first to run.
        hooked = tensor.clone()
        hooked.register_hook(lambda gradient: gradient + self._waiting.pop(call, 0))
        return map_tensors(output, lambda each: hooked if each is tensor else each)


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        output = output[0]
    return output if isinstance(output, Tensor) else None

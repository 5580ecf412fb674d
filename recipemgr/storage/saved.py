"""What a stored file holds, whatever its kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr.errors import UserError, warn
from recipemgr.model.names import unwrap
from recipemgr.quantization import is_quantizer_key
from recipemgr.quantization.plan import flags_key
from recipemgr.quantization.policy import Format
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.report import LayerReport, SparsityReport
from recipemgr.storage import optimizers, weights
from recipemgr.storage.structure import Structure
from recipemgr.utils.text import abridged

Kind = Literal["checkpoint", "compact", "weights", "onnx"]

WRAPPERS = ("module.", "model.")  # the prefixes of DDP, and of a LightningModule
# All have the same keys. 2 brought groups and ranges by token, and 3 other grids for those tokens.
CHECKPOINT_VERSION = 3
# A checkpoint's other keys are the user's extras.
CHECKPOINT_KEYS = (
    *("format_version", "state_dict", *Structure._fields, weights.NAMES),
    *("recipe", "clock", "phase", "manager", "optimizer", optimizers.NAME, optimizers.PARAMETERS),
)


@dataclass(frozen=True)
class SavedModel:
    """A file's tensors, and in ``saved`` all that it says about them."""

    path: Path
    state_dict: Mapping[str, Tensor]
    saved: Mapping[str, Any] = field(default_factory=dict)
    kind: Kind = "weights"
    onnx_layers: Sequence[LayerReport] = ()  # an ONNX file has these in place of a state dict

    @property
    def extra(self) -> dict[str, Any]:
        return {key: value for key, value in self.saved.items() if key not in CHECKPOINT_KEYS}

    @property
    def recipe(self) -> str | None:
        return self.saved.get("recipe")

    @property
    def epoch(self) -> float | None:
        about = self.saved.get("clock") if self.kind == "checkpoint" else self.saved
        return about.get("epoch") if isinstance(about, Mapping) else None

    @property
    def phase(self) -> str | None:
        return self.saved.get("phase")

    @property
    def arch_key(self) -> str | None:
        return self.saved.get("arch_key")

    @property
    def class_names(self) -> Sequence[str] | None:
        return self.saved.get("class_names")

    @property
    def preprocessing(self) -> Mapping[str, Any] | None:
        return self.saved.get("preprocessing")

    @property
    def structure(self) -> Structure:
        return Structure.from_dict(self.saved)

    @property
    def report(self) -> SparsityReport:
        """What ``sparsity_report`` says of the loaded model, without building it."""
        try:
            return SparsityReport(tuple(self.onnx_layers or self._layers()))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{self.path} is damaged, or was not written by recipemgr") from error

    def weights_of(self, model: nn.Module) -> Mapping[str, Tensor]:
        """The state dict, or the part of another program's that has ``model`` under a prefix."""
        state = self.state_dict
        keys = [key for key in weights.state_of(model) if not key.endswith("num_batches_tracked")]
        if self.kind != "weights" or not keys or keys[0] in state:
            return state
        for lost in WRAPPERS:  # the reader took it off, though it is the model's own
            if all(key.startswith(lost) and key.removeprefix(lost) in state for key in keys):
                return {lost + key: tensor for key, tensor in state.items()}
        starts = (key.removesuffix(keys[0]) for key in state if key.endswith(f".{keys[0]}"))
        prefixes = [start for start in starts if all(start + key in state for key in keys)]
        if not prefixes:
            return state
        if len(prefixes) > 1 and "model." not in prefixes:
            raise UserError(
                f"{self.path} holds several such models, under {abridged(prefixes)}: "
                "save the state_dict of the one you mean"
            )
        prefix = "model." if "model." in prefixes else prefixes[0]
        if others := [key for key in state if not key.startswith(prefix)]:
            warn(f"{self.path} has the model under {prefix!r}; not used: {abridged(others)}")
        return {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}

    def restore(
        self,
        model: nn.Module,
        manager: ScheduledModifierManager | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        """Load the file into each object given. If any does not fit, none is changed."""
        model = unwrap(model)
        faults = weights.misfits(model, self.state_dict, self.structure, manager is not None)
        if faults:
            problem = f"{self.path} does not fit this model, as it is of another architecture"
            raise UserError(f"{problem}: {abridged(faults, separator='; ')}")
        if optimizer is not None:
            optimizers.check_fit(optimizer, model, self.saved, self.path)
        if manager is not None:
            if not self.saved.get("manager"):
                raise UserError(f"{self.path} was saved without a manager, so it holds no run")
            manager.load_state_dict(self.saved["manager"])

        self.structure.apply(model)
        weights.load(model, self.state_dict)
        if optimizer is not None:
            optimizers.inner(optimizer).load_state_dict(self.saved["optimizer"])

    def _layers(self) -> Iterator[LayerReport]:
        state = {weights.plain_key(key): value for key, value in self.state_dict.items()}
        quantized = _quantized_weights(state, self.structure)
        bits = {_identity(state[key]): width for key, width in quantized if key in state}
        names, seen = self.saved.get(weights.NAMES), set()
        for key in _likely_weights(state) if names is None else filter(state.__contains__, names):
            tensor = state[key]
            if (identity := _identity(tensor)) not in seen:
                seen.add(identity)
                shape, zeros = tuple(tensor.shape), int((tensor == 0).sum())
                yield LayerReport(key, shape, tensor.numel(), zeros, bits.get(identity))


def _quantized_weights(state: Mapping[str, Any], structure: Structure) -> Iterator[tuple[str, int]]:
    """The key and bits of each weight whose quantizer is on."""
    plans_so_far = Counter[str]()  # a module has one buffer of flags for each of its plans
    for module, _, plan in (structure.quantization or {}).get("plans", ()):
        prefix = f"{module}." if module else ""
        flags = state.get(prefix + flags_key(plans_so_far[module]))
        if flags is not None and flags[0]:
            for name, integers in plan.get("weights", {}).items():
                yield prefix + name, Format(**integers).bits
        plans_so_far[module] += 1


def _identity(tensor: Tensor) -> tuple[int, torch.Size]:
    """Equal for tied weights, which share their memory."""
    return tensor.data_ptr(), tensor.shape


def _likely_weights(state: Mapping[str, Any]) -> Iterator[str]:
    """Guess from the keys, for a file that does not list its weights."""
    for key, tensor in state.items():
        is_matrix = torch.is_tensor(tensor) and tensor.dim() > 1
        if is_matrix and "weight" in key.rpartition(".")[2] and not is_quantizer_key(key):
            bias = state.get(key.removesuffix("weight") + "bias")
            if bias is None or bias.shape != tensor.shape:  # equal shapes mean a LayerNorm
                yield key

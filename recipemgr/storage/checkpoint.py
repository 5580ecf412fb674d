"""One file that holds a model's weights and structure, its recipe, and the state of its run."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr import quantization
from recipemgr.errors import UserError
from recipemgr.manager import ScheduledModifierManager
from recipemgr.model.names import unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.storage import torch_file
from recipemgr.structure.shapes import restore_layout, shrunk_layout
from recipemgr.utils.files import StrPath

__all__ = ["load_checkpoint", "save_checkpoint"]

_VERSION = 1
_OWN_KEYS = (
    *("format_version", "state_dict", "layout", "quantization"),
    *("recipe", "clock", "phase", "manager", "optimizer"),
)


def save_checkpoint(
    path: StrPath,
    model: nn.Module,
    manager: ScheduledModifierManager | None,
    optimizer: Optimizer | None = None,
    **extra: Any,
) -> None:
    """Write ``path`` atomically. Each keyword of ``extra`` becomes a key of the file.

    ``arch_key``, ``class_names`` and ``preprocessing`` are those that the commands read.
    """
    if taken := sorted(extra.keys() & _OWN_KEYS):
        raise UserError(f"a checkpoint has its own {taken[0]!r}: give that value another name")
    torch_file.write(path, contents(model, manager, optimizer) | extra)


def load_checkpoint(
    path: StrPath,
    model: nn.Module,
    manager: ScheduledModifierManager | None = None,
    optimizer: Optimizer | None = None,
) -> dict[str, Any]:
    """Resume a run, or without a manager load only weights and structure. Returns the extras.

    Nothing is changed unless the file fits the model, the recipe and the optimizer.
    """
    checkpoint = read_checkpoint(path)
    checkpoint.restore(model, manager, optimizer)
    return checkpoint.extra


def contents(
    model: nn.Module, manager: ScheduledModifierManager | None, optimizer: Optimizer | None
) -> dict[str, Any]:
    model = unwrap(model)
    if any(map(is_sharded, model.parameters())):
        raise UserError("save a sharded model with torch.distributed.checkpoint")
    own = model.state_dict()
    state = OrderedDict((plain_key(key), value) for key, value in own.items())
    vars(state).update(vars(own))  # the versions of its layers
    saved: dict[str, Any] = dict.fromkeys(_OWN_KEYS) | {
        "format_version": _VERSION,
        "state_dict": state,
        "layout": shrunk_layout(model),
        "quantization": quantization.describe(model),
        "optimizer": None if optimizer is None else _bare(optimizer).state_dict(),
    }
    if manager is not None:
        saved |= {"recipe": str(manager), "manager": manager.state_dict()}
        saved |= {"clock": {"epoch": manager.epoch}, "phase": manager.phase(manager.epoch)}
    return saved


@dataclass(frozen=True)
class Checkpoint:
    """What a file holds. Of a plain state dict there are only the weights."""

    path: Path
    state_dict: Mapping[str, Tensor]
    saved: Mapping[str, Any] = field(default_factory=dict)

    @property
    def extra(self) -> dict[str, Any]:
        return {key: value for key, value in self.saved.items() if key not in _OWN_KEYS}

    @property
    def recipe(self) -> str | None:
        return self.saved.get("recipe")

    @property
    def epoch(self) -> float | None:
        return self.saved["clock"]["epoch"] if self.saved.get("clock") else None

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

    def restore(
        self,
        model: nn.Module,
        manager: ScheduledModifierManager | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        model = unwrap(model)
        # Layers that the recipe has removed for now may come back with the manager's state.
        away = (shrunk_layout(model) or {}).get("removed", ()) if manager is not None else ()
        self._check_weights(self._as_it_would_be(model), tuple(f"{name}." for name in away))
        if optimizer is not None:
            self._check_optimizer(_bare(optimizer))
        if manager is not None:
            self._restore_manager(manager)

        self._restructure(model)
        own = model.state_dict()
        state = OrderedDict(
            (key, self.state_dict[plain])
            for key in own
            if (plain := plain_key(key)) in self.state_dict
        )
        vars(state).update(vars(own))
        model.load_state_dict(state, strict=False)
        if optimizer is not None:
            _bare(optimizer).load_state_dict(self.saved["optimizer"])

    def _restructure(self, model: nn.Module) -> None:
        restore_layout(model, self.saved.get("layout"))
        quantization.rebuild(model, self.saved.get("quantization"))

    def _as_it_would_be(self, model: nn.Module) -> nn.Module:
        """``model`` with the saved structure: if that differs, a copy that shares its weights."""
        present = {"layout": shrunk_layout(model), "quantization": quantization.describe(model)}
        if all(self.saved.get(key) in (None, value) for key, value in present.items()):
            return model
        shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
        trial = copy.deepcopy(model, shared)
        try:
            self._restructure(trial)
        except UserError as error:
            raise self._misfit(str(error)) from error
        return trial

    def _check_weights(self, model: nn.Module, excused: tuple[str, ...]) -> None:
        wanted = {plain_key(key): value for key, value in model.state_dict().items()}
        faults = [
            f"it has {key}, which the model lacks"
            for key in self.state_dict
            if key not in wanted and not key.startswith(excused)
        ]
        for key, value in wanted.items():
            if key not in self.state_dict:
                if not (quantization.is_quantizer_key(key) or key.endswith("num_batches_tracked")):
                    faults.append(f"it lacks {key}")
            elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                shape = tuple(self.state_dict[key].shape)
                if shape != value.shape:
                    faults.append(f"its {key} is {shape}, the model's {tuple(value.shape)}")
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise self._misfit("; ".join(faults[:3]) + more)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        if not self.saved.get("optimizer"):
            raise UserError(f"{self.path} was saved without an optimizer")
        saved, own = self.saved["optimizer"]["param_groups"], optimizer.param_groups
        saved_sizes, sizes = ([len(group["params"]) for group in groups] for groups in (saved, own))
        if saved_sizes != sizes:
            raise UserError(
                f"{self.path} is of an optimizer with groups of {saved_sizes} parameters, "
                f"but this one has {sizes}"
            )
        settings = saved[0].keys() & {"betas", "momentum", "alpha", "history_size"}
        if not settings <= own[0].keys():
            raise UserError(f"{self.path} is of another optimizer than {type(optimizer).__name__}")

    def _restore_manager(self, manager: ScheduledModifierManager) -> None:
        if not self.saved.get("manager"):
            raise UserError(f"{self.path} was saved without a manager, so it holds no run")
        manager.load_state_dict(self.saved["manager"])

    def _misfit(self, problem: str) -> UserError:
        misfit = f"{self.path} does not fit this model, as it is of another architecture"
        return UserError(f"{misfit}: {problem}")


def read_checkpoint(path: StrPath) -> Checkpoint:
    checkpoint = read_weights(path)
    if not checkpoint.saved:
        raise UserError(f"{path} holds weights, but is no checkpoint of recipemgr")
    return checkpoint


def read_weights(path: StrPath) -> Checkpoint:
    """A checkpoint, or a state dict in a torch or safetensors file."""
    path = Path(path).expanduser()
    if path.is_dir() and (path / "checkpoint.pth").is_file():
        path /= "checkpoint.pth"
    saved = torch_file.read(path)
    if not isinstance(saved, Mapping):
        raise UserError(f"{path} holds a {type(saved).__name__}, not a checkpoint")
    if "format_version" in saved:
        version = saved["format_version"]
        if not isinstance(version, int) or version > _VERSION:
            raise UserError(
                f"{path} has format version {version}, but this recipemgr reads up to "
                f"{_VERSION}: upgrade it"
            )
        if not isinstance(saved.get("state_dict"), Mapping):
            raise UserError(f"{path} is damaged: it has no state_dict")
        return Checkpoint(path, saved["state_dict"], saved)

    nests = [saved.get(key) for key in ("state_dict", "model_state_dict", "model")]
    state = next((nest for nest in nests if isinstance(nest, Mapping)), saved)
    if not state or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in state.items()):
        raise UserError(f"{path} holds neither a checkpoint nor a state dict")
    state = {plain_key(key): value for key, value in state.items()}
    for prefix in ("module.", "model."):  # of DDP, and of a LightningModule
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return Checkpoint(path, state)


def plain_key(key: str) -> str:
    """As it is without ``torch.compile``."""
    return key.replace("_orig_mod.", "")


def _bare(optimizer: Optimizer) -> Optimizer:
    """Around a GradScaler, the wrapper's own state is the scaler's."""
    return optimizer if isinstance(optimizer, Optimizer) else optimizer.wrapped_optimizer

"""Thin versions of the helpers that SparseML's users import beside the manager."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from recipemgr.errors import UserError, warn
from recipemgr.model.layers import is_prunable
from recipemgr.recipe.manager import ScheduledModifierManager
from recipemgr.storage import torch_file
from recipemgr.storage.checkpoint import contents
from recipemgr.utils.files import StrPath
from recipemgr.utils.loggers import PythonLogger, SparsificationGroupLogger, TensorBoardLogger

__all__ = [
    "ModuleExporter",
    "PythonLogger",
    "SparsificationGroupLogger",
    "TensorBoardLogger",
    "get_prunable_layers",
    "tensor_sparsity",
]

_OLDEST_OPSET = 13
# Keywords of torch.onnx.export that ask for nothing, or for what every export does.
_NEEDLESS = {"verbose": False, "do_constant_folding": True, "export_params": True}


def __getattr__(name: str) -> Any:
    if name == "ModelRegistry":
        raise ImportError(
            "there is no ModelRegistry, since SparseZoo is gone: build the model with torchvision "
            "or recipemgr.adapters.torchvision.build_model, and load its weights from a file"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def get_prunable_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """List the layers whose ``weight`` is among ``__ALL_PRUNABLE__``.

    Args:
        module: The model.

    Returns:
        Each convolution, linear layer and embedding as ``(name, layer)``, in the model's order.

    Example:
        >>> get_prunable_layers(nn.Sequential(nn.ReLU(), nn.Linear(4, 2)))
        [('1', Linear(in_features=4, out_features=2, bias=True))]
    """
    return [(name, layer) for name, layer in module.named_modules() if is_prunable(layer, "weight")]


def tensor_sparsity(tens: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Measure the share of zeros in a tensor.

    Args:
        tens: The tensor.
        dim: An axis, or several, to get a result for each position along.

    Returns:
        A float tensor with the axes of ``dim``, in that order. Without ``dim`` it has none.

    Raises:
        UserError: The tensor has no such axis, or one is named twice.

    Example:
        >>> import torch
        >>> tensor_sparsity(torch.tensor([[0, 0], [0, 3]]), dim=0)
        tensor([1.0000, 0.5000])
    """
    kept = [] if dim is None else list(dim) if isinstance(dim, Iterable) else [dim]
    try:
        zeros = (tens == 0).movedim(kept, list(range(len(kept))))
    except (IndexError, RuntimeError, TypeError) as error:
        raise UserError(f"dim={dim} does not fit a tensor of shape {list(tens.shape)}") from error
    rest = zeros.unsqueeze(-1).flatten(len(kept))
    return rest.sum(-1) / rest.shape[-1]


class ModuleExporter:
    """Writes a model's ONNX file and checkpoint into a folder.

    Args:
        module: The model. It is never changed.
        output_dir: The folder. It is created when a file is written.

    Example:
        >>> exporter = ModuleExporter(model, "pruned")  # doctest: +SKIP
        >>> exporter.export_onnx(torch.randn(1, 3, 224, 224))  # doctest: +SKIP
        PosixPath('pruned/model.onnx')
    """

    def __init__(self, module: nn.Module, output_dir: StrPath) -> None:
        self._module, self._folder = module, Path(output_dir).expanduser()

    def export_onnx(
        self,
        sample_batch: Any,
        name: str = "model.onnx",
        opset: int | None = None,
        disable_bn_fusing: bool = True,
        convert_qat: bool = True,
        **export_kwargs: Any,
    ) -> Path:
        """Write a checked ONNX file, as ``recipemgr.export_onnx`` does.

        Args:
            sample_batch: An input to trace the model on.
            name: The file's name.
            opset: The ONNX opset, by default 18. One below 13 is raised to 13, with a warning.
            disable_bn_fusing: Accepted, with no effect: folding batch norms keeps every zero.
            convert_qat: Whether quantized weights are stored as integers.
            **export_kwargs: Keywords of ``recipemgr.export_onnx``, such as ``input_names`` and
                ``dynamic_axes``. Any other gets a warning.

        Returns:
            The file's path.

        Raises:
            UserError: The model cannot be exported, or the file would compute something else.
        """
        from recipemgr.export.onnx import export_onnx

        opset = export_kwargs.pop("opset_version", None) or opset
        if opset is not None and opset < _OLDEST_OPSET:
            warn(f"opset {opset} is too old to write, so the file has opset {_OLDEST_OPSET}")
            opset = _OLDEST_OPSET
        taken = inspect.signature(export_onnx).parameters
        for key, value in export_kwargs.items():
            if key not in taken and (key, value) not in _NEEDLESS.items():
                warn(f"export_onnx has no {key}=, so it is left out")
        options = {key: value for key, value in export_kwargs.items() if key in taken}
        options |= {"convert_qat": convert_qat} | ({} if opset is None else {"opset": opset})
        return export_onnx(self._module, sample_batch, self._folder / name, **options).path

    def export_pytorch(
        self,
        optimizer: Optimizer | None = None,
        recipe: ScheduledModifierManager | StrPath | None = None,
        epoch: float | None = None,
        name: str = "model.pth",
    ) -> Path:
        """Write a checkpoint for ``load_checkpoint`` into the subfolder ``training``.

        ``torch.load`` gives a dict with ``state_dict``, ``optimizer``, ``recipe`` and ``epoch``.

        Args:
            optimizer: The optimizer, if its state is to be saved too.
            recipe: The recipe to store. If it is the run's manager, the run can be resumed.
            epoch: The epoch to store.
            name: The file's name.

        Returns:
            The file's path.

        Raises:
            UserError: The model is sharded, or the recipe is faulty.
        """
        manager = recipe if isinstance(recipe, ScheduledModifierManager) else None
        saved = contents(self._module, manager, optimizer) | {"epoch": epoch}
        if recipe and not isinstance(recipe, ScheduledModifierManager):
            saved["recipe"] = str(ScheduledModifierManager.from_yaml(recipe))
        torch_file.write(path := self._folder / "training" / name, saved)
        return path


class ScheduledOptimizer(abc.ABC):  # noqa: B024
    """SparseML's older way to call ``manager.modify``, starting at epoch 0.

    Calling it returns ``optimizer`` itself, with all that ``modify`` adds. It also gains
    ``learning_rate``, ``manager``, ``manager_state_dict()`` and ``load_manager_state_dict(state)``.

    Args:
        optimizer: The optimizer whose steps will follow the recipe.
        module: The model.
        manager: The manager of the recipe.
        steps_per_epoch: The optimizer steps in an epoch.
        loggers: Loggers for the manager's ``initialize_loggers``.
        initialize_kwargs: Keywords for ``modify``, such as ``epoch`` or ``grad_sampler``.

    Raises:
        RecipeError: The recipe does not fit the model or the optimizer.
        UserError: An argument is invalid, or an input that a modifier needs is missing.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(8, 2)
        >>> from recipemgr.modifiers import SetLearningRateModifier
        >>> manager = ScheduledModifierManager([SetLearningRateModifier(learning_rate=0.5)])
        >>> optimizer = ScheduledOptimizer(torch.optim.SGD(model.parameters()), model, manager, 10)
        >>> optimizer.step()
        >>> optimizer.learning_rate
        0.5
    """

    def __new__(
        cls,
        optimizer: Optimizer,
        module: nn.Module,
        manager: ScheduledModifierManager,
        steps_per_epoch: float,
        loggers: Any = None,
        initialize_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = {"epoch": 0.0, "loggers": loggers, **(initialize_kwargs or {})}
        manager.modify(module, optimizer, steps_per_epoch, **options)
        if not isinstance(optimizer, _Additions):
            # Only a class can hold a property, and learning_rate has to be a live one.
            optimizer.__class__ = _with_additions(type(optimizer))  # type: ignore[arg-type]
        return optimizer


@ScheduledOptimizer.register
class _Additions:
    param_groups: list[dict[str, Any]]
    wrapped_manager: ScheduledModifierManager

    @property
    def learning_rate(self) -> float:
        """The learning rate of the first group. Setting it sets that of every group."""
        return float(self.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        for group in self.param_groups:
            group["lr"] = value

    @property
    def manager(self) -> ScheduledModifierManager:
        return self.wrapped_manager

    def manager_state_dict(self) -> dict[str, Any]:
        return self.manager.state_dict()

    def load_manager_state_dict(self, state: Mapping[str, Any]) -> None:
        self.manager.load_state_dict(state)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle is the plain optimizer."""
        return object.__new__, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _with_additions(plain: type) -> type:
    return type(plain.__name__, (plain, _Additions), {})

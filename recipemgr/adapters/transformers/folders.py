"""Hugging Face folders that keep a model's compression and its recipes.

Beside what Transformers writes, a folder has ``recipe.yaml`` to read, and ``recipemgr.state``:
a compact file with the recipes, the quantizers and whatever else the config cannot say.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from recipemgr.adapters.transformers import integers
from recipemgr.errors import UserError, warn
from recipemgr.model.calling import copy_sharing_tensors
from recipemgr.model.history import recipes_followed, remember_recipes
from recipemgr.model.names import Targets, unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.quantization import is_quantized, is_quantizer_key, remove_quantizers
from recipemgr.report import sparsity_report
from recipemgr.storage import weights
from recipemgr.storage.compact import pin_unstable_grids, write_tensors
from recipemgr.storage.reading import read
from recipemgr.storage.saved import SavedModel
from recipemgr.storage.structure import Structure
from recipemgr.structure.depth import has_gaps, is_transformers_model, without_gaps
from recipemgr.utils.files import StrPath
from recipemgr.utils.text import abridged

_STATE = "recipemgr.state"  # not *.safetensors, which servers would take for more weights
_HEADER = (
    "# The model in this folder has followed this recipe. Saving it again replaces this file.\n"
)
_BASE = "base"
_ADAPTER_CONFIG = "adapter_config.json"


def save_pretrained(model: nn.Module, folder: StrPath, **kwargs: Any) -> None:
    """Save a Transformers model with its zeros, quantization, removed layers and recipe.

    Quantized Linear layers are written in the compressed-tensors format, and a model that has
    lost blocks as a shallower one, so plain ``from_pretrained`` loads the folder too.

    Args:
        model: A Transformers model, or a peft model around one. It is not changed.
        folder: Where to write. It is created if need be.
        **kwargs: Keywords for the model's own ``save_pretrained``, such as ``max_shard_size``.

    Raises:
        UserError: The model is of another kind or is sharded, or ``folder`` is a file.

    Example:
        >>> save_pretrained(model, "distilbert-sparse")  # doctest: +SKIP
    """
    if not isinstance(model, nn.Module) or not _has_folder(model := unwrap(model)):
        raise UserError(
            f"save_pretrained takes a Transformers or peft model, not a {type(model).__name__}: "
            "save_compact takes any"
        )
    if any(is_sharded(param) or param.is_meta for param in model.parameters()):
        raise UserError("save_pretrained needs whole weights, not sharded or offloaded ones")
    if (path := Path(folder).expanduser()).is_file():
        raise UserError(f"{path} is a file, not a folder")
    if _is_peft(model):
        model.save_pretrained(str(path), **kwargs)  # type: ignore[operator]
        _complete(model, path)
        return
    twin = without_gaps(model)
    if not is_quantized(twin):  # quantizers that never came on are left out
        remove_quantizers(twin)
    pin_unstable_grids(twin)
    state, config = integers.compressed(twin)
    if config is not None:  # under older names, Transformers takes all experts for integers
        kwargs = {"save_original_format": False, **kwargs}
    type(twin).save_pretrained(twin, path, state_dict=state, **kwargs)
    if config is not None:
        config.update_config(str(path))
    _complete(twin, path)


def load_pretrained(folder: StrPath, model_class: Any = None, **kwargs: Any) -> Any:
    """Load a folder from ``save_pretrained``, or from a Trainer that had a ``RecipeCallback``.

    Args:
        folder: The folder. One that recipemgr did not write loads as with ``from_pretrained``.
        model_class: The class to build. By default, the one that the config names.
        **kwargs: Keywords for ``from_pretrained``, such as ``dtype`` or ``device_map``.

    Returns:
        The model in eval mode, with the saved one's outputs. It can be trained or exported.

    Raises:
        UserError: The folder holds no model, is damaged or of a newer format, or its class is
            not one of Transformers' and ``model_class`` is not given.

    Example:
        >>> model = load_pretrained("distilbert-sparse")  # doctest: +SKIP
    """
    path = Path(folder).expanduser()
    saved = read(path / _STATE, "compact") if (path / _STATE).exists() else SavedModel(path, {})
    if "adapter" in saved.saved or (path / _ADAPTER_CONFIG).is_file():
        model = _load_with_adapter(path, saved.saved.get("adapter", "default"), model_class, kwargs)
    elif (path / "config.json").is_file():
        model = _load_weights(path, saved, model_class, kwargs)
    else:
        raise UserError(f"{path} is not a folder with a model's config.json")
    if saved.kind == "compact":
        saved.structure.apply(model)
        weights.load(model, saved.state_dict)
        remember_recipes(model, saved.saved["recipes"])
    return model


class SavingTrainer:
    """Stands in for a Trainer's ``save_model``, and completes each folder that it writes.

    The weights stay in float, as a resumed run needs them.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.__wrapped__ = trainer, trainer.save_model
        trainer.save_model = self

    def __call__(self, output_dir: StrPath | None = None, *args: Any, **kwargs: Any) -> None:
        self.__wrapped__(output_dir, *args, **kwargs)
        trainer, model = self._trainer, unwrap(self._trainer.model)
        if not trainer.args.should_save or not _has_folder(model):
            return
        folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
        if has_gaps(model) and not trainer.is_in_train and not _is_peft(model):
            model = without_gaps(model)
            type(model).save_pretrained(model, folder)
        _complete(model, folder)


def _is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def _has_folder(model: nn.Module) -> bool:
    return is_transformers_model(model) or _is_peft(model)


def _complete(model: Any, folder: Path) -> None:
    """Add what the model's own ``save_pretrained`` has left out."""
    structure, recipes = Structure.of(model), recipes_followed(model)
    about = {**structure.to_dict(), "recipes": recipes}
    if _is_peft(model):
        about["adapter"] = model.active_adapters[0]
        _save_base(model, folder, about["adapter"])
    resized = (structure.layout or {}).get("resized", ())
    state = {
        key: tensor
        for key, tensor in weights.state_of(model).items()
        if is_quantizer_key(key) or key.rpartition(".")[0] in resized
    }
    write_tensors(folder / _STATE, state, about)
    _write_recipes(recipes, folder)


def _write_recipes(recipes: list[str], folder: Path) -> None:
    """They replace those of an earlier save, but never a file that the user wrote."""
    for file in folder.glob("recipe*.yaml"):
        if file.read_bytes().startswith(_HEADER.strip().encode()):
            file.unlink()
    for number, text in enumerate(recipes, 1):
        file = folder / (
            "recipe.yaml" if number == len(recipes) else f"recipe-before-{number}.yaml"
        )
        if file.exists():
            warn(f"{file} is left as it was, so the model's recipe is only in {_STATE}")
        else:
            file.write_text(_HEADER + text, encoding="utf-8")


def _adapter_folder(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter


def _save_base(model: Any, folder: Path, adapter: str) -> None:
    """peft saves only the name of the base, under which there may be a dense model, or none."""
    adapters, layers = Targets(model).adapters, sparsity_report(model).layers
    is_sparse = any(layer.sparsity > 0.01 for layer in layers if layer.name not in adapters)
    if model.name_or_path and not is_sparse and not any(Structure.of(model)):
        return
    twin = copy_sharing_tensors(model, "saving a model")
    remove_quantizers(twin)
    base = twin.get_base_model() if model.active_peft_config.is_prompt_learning else twin.unload()
    type(base).save_pretrained(base, folder / _BASE)
    _complete(base, folder / _BASE)
    file = _adapter_folder(folder, adapter) / _ADAPTER_CONFIG
    config = json.loads(file.read_text(encoding="utf-8"))
    config["base_model_name_or_path"] = str((folder / _BASE).resolve())
    file.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _load_with_adapter(folder: Path, adapter: str, model_class: Any, kwargs: Any) -> Any:
    import peft  # whoever has adapters has it

    own = _adapter_folder(folder, adapter)
    source = str(peft.PeftConfig.from_pretrained(str(own)).base_model_name_or_path)
    if Path(source).name == _BASE and (folder / _BASE).is_dir():  # the folder may have moved
        source = str(folder / _BASE)
    if Path(source).is_dir():
        base = load_pretrained(source, model_class, **kwargs)
    elif model_class is not None:
        base = model_class.from_pretrained(source, **kwargs)
    else:
        return peft.AutoPeftModel.from_pretrained(str(own), adapter, True, **kwargs).eval()
    return peft.PeftModel.from_pretrained(base, str(own), adapter, is_trainable=True).eval()


def _load_weights(folder: Path, saved: SavedModel, model_class: Any, kwargs: Any) -> Any:
    config = transformers.PretrainedConfig.get_config_dict(folder)[0]
    name = (config.get("architectures") or ["model"])[0]
    if (model_class := model_class or getattr(transformers, name, None)) is None:
        raise UserError(f"Transformers has no class for the {name} in {folder}: pass model_class=")
    layout = saved.structure.layout or {}
    options = {"ignore_mismatched_sizes": bool(layout.get("resized")), **kwargs}
    with _quietly():
        if saved.kind == "compact" and integers.is_compressed(config):
            model, found = integers.decompressed(model_class, folder, options)
        else:
            model, found = model_class.from_pretrained(folder, output_loading_info=True, **options)
    removed = tuple(f"{layer}." for layer in layout.get("removed", ()))
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith(removed)):
        warn(f"{folder} lacks {abridged(missing)}, which got random values")
    if saved.kind != "compact" and any(map(is_quantizer_key, found["unexpected_keys"])):
        warn(f"{folder} has no {_STATE}, so the model is in float although it was quantized")
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Transformers would report the quantizers and the removed layers as faults."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)

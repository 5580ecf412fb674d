"""Opening a Hugging Face folder with its compression and its recipes."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from recipemgr.adapters.transformers import integers
from recipemgr.adapters.transformers.settings import quietly
from recipemgr.adapters.transformers.state import (
    ADAPTER_CONFIG,
    BASE,
    CONFIG,
    REFUSAL,
    STATE,
    adapter_folder,
    read_state,
    refuse_other_weights,
)
from recipemgr.errors import UserError, warn
from recipemgr.model.history import remember_recipes
from recipemgr.quantization import is_quantizer_key
from recipemgr.storage import weights
from recipemgr.storage.saved import SavedModel
from recipemgr.structure.saving import RESCALED
from recipemgr.utils.files import StrPath
from recipemgr.utils.text import abridged


def load_pretrained(folder: StrPath, model_class: Any = None, **kwargs: Any) -> Any:
    """Load a folder from ``save_pretrained``, or from a Trainer that had a ``RecipeCallback``.

    Args:
        folder: The folder. One that recipemgr did not write loads as with ``from_pretrained``.
        model_class: The class to build. By default, the one that the config names. Under another
            head, the base model is the saved one, with its compression.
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
    saved = read_state(path)
    if (saved and "adapter" in saved.saved) or (path / ADAPTER_CONFIG).is_file():
        model = _load_with_adapter(path, saved.saved if saved else {}, model_class, kwargs)
        if saved:
            _restore(model, saved)
    elif (path / CONFIG).is_file():
        model = _load_model(path, saved, model_class, kwargs)
    else:
        raise UserError(f"{path} is not a folder with a model's config.json")
    if saved:
        remember_recipes(model, saved.saved["recipes"])
        for part in model.modules() if saved.saved.get("rescaled") else ():
            if RESCALED in vars(part):
                setattr(part, RESCALED, True)
    return model


def _restore(model: nn.Module, saved: SavedModel) -> None:
    saved.structure.apply(model)
    weights.load(model, saved.state_dict)


def _load_with_adapter(
    folder: Path, about: Mapping[str, Any], model_class: Any, kwargs: Any
) -> Any:
    import peft  # whoever has adapters has it

    adapter = about.get("adapter", "default")
    own = str(adapter_folder(folder, adapter))
    source = str(peft.PeftConfig.from_pretrained(own).base_model_name_or_path)
    if "folder_version" not in about and Path(source).name == BASE and (folder / BASE).is_dir():
        source = str(folder / BASE)  # version 1 names it by the path that it had when saved
    elif about.get("base"):
        source = str(folder / Path(about["base"]).name)
    if about.get("base") or Path(source).is_dir():
        base = load_pretrained(source, model_class, **kwargs)
    elif model_class is not None:
        base = model_class.from_pretrained(source, **kwargs)
    else:
        return peft.AutoPeftModel.from_pretrained(own, adapter, True, **kwargs).eval()
    with warnings.catch_warnings():  # peft has also saved some quantizers, which the state restores
        warnings.filterwarnings(
            "ignore", r"Found unexpected adapter keys: (\S*quantizer_\S* )+while"
        )
        return peft.PeftModel.from_pretrained(base, own, adapter, is_trainable=True).eval()


def _load_model(folder: Path, saved: SavedModel | None, model_class: Any, kwargs: Any) -> Any:
    config = transformers.PretrainedConfig.get_config_dict(folder)[0]
    name = (config.get("architectures") or ["model"])[0]
    if (model_class := model_class or getattr(transformers, name, None)) is None:
        raise UserError(f"Transformers has no class for the {name} in {folder}: pass model_class=")
    with quietly():
        if saved is None:
            model, found = _load_plainly(folder, config, model_class, kwargs)
        else:
            refuse_other_weights(folder, saved)
            model, found, saved = _load_in_float(folder, config, saved, model_class, kwargs)
    is_as_saved = any(kind.__name__ == name for kind in type(model).__mro__)
    if saved is not None:
        _restore(model, saved if is_as_saved else _renamed_for(model, saved))
    present = model.state_dict()  # without the layers that were removed
    if missing := sorted(key for key in found["missing_keys"] if key in present):
        if saved is not None and is_as_saved and not kwargs.keys() & config.keys() - {"dtype"}:
            raise UserError(f"{folder} is damaged: it lacks {abridged(missing)}")
        warn(f"{folder} lacks {abridged(missing)}, which got random values")
    return model


def _load_plainly(folder: Path, config: Any, model_class: Any, kwargs: Any) -> tuple[Any, Any]:
    lost = f"{folder} has no {STATE}, without which the model cannot be compressed as it was"
    if "recipemgr" in config.get(REFUSAL, ""):
        raise UserError(lost)
    model, found = model_class.from_pretrained(folder, output_loading_info=True, **kwargs)
    if any(map(is_quantizer_key, found["unexpected_keys"])):
        raise UserError(f"{lost}: from_pretrained gives it in float")
    return model, found


def _load_in_float(
    folder: Path, fields: Mapping[str, Any], saved: SavedModel, model_class: Any, kwargs: Any
) -> tuple[Any, Any, SavedModel]:
    """Build the model as its config says. Return ``saved`` with weights that may not fit it."""
    resized = (saved.structure.layout or {}).get("resized", {})
    config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
    config, options = config_class.from_pretrained(folder, return_unused_kwargs=True, **kwargs)
    options = {"ignore_mismatched_sizes": bool(resized), **options, "output_loading_info": True}
    options.pop("name_or_path", None)
    if "trust_remote_code" in kwargs:
        options["trust_remote_code"] = kwargs["trust_remote_code"]
    # Without quantizers of ours, the integers are those that the model came with.
    is_packed = integers.is_packed(fields) and bool(saved.structure.quantization)
    _drop_fields(config, REFUSAL, *[integers.FIELD] * is_packed)
    untied = saved.saved.get("untied", {})
    if not (is_packed or resized or untied):
        model, found = model_class.from_pretrained(folder, config=config, **options)
        return model, found, saved

    tensors = _read_tensors(folder, options.pop("variant", None))
    tensors = integers.unpacked(tensors, fields) if is_packed else tensors
    for key, source in untied.items():  # equal tensors are tied again
        tensors[key] = tensors[source]
    unfitting = dict(tensors) if resized else {}
    if not issubclass(model_class, nn.Module):  # an Auto class needs a path to choose by
        with torch.device("meta"):
            trust = {key: options[key] for key in options.keys() & {"trust_remote_code"}}
            model_class = type(model_class.from_config(config, **trust))
    model, found = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model, found, dataclasses.replace(saved, state_dict={**unfitting, **saved.state_dict})


def _drop_fields(config: Any, *fields: str) -> None:
    for field in fields:
        vars(config).pop(field, None)
    for part in vars(config).values():
        if isinstance(part, transformers.PretrainedConfig):
            _drop_fields(part, *fields)


def _read_tensors(folder: Path, variant: str | None) -> dict[str, Tensor]:
    infix = f".{variant}" if variant else ""
    files, index = [f"model{infix}.safetensors"], folder / f"model.safetensors.index{infix}.json"
    try:
        if not (folder / files[0]).exists() and index.exists():
            files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return {key: t for file in files for key, t in load_file(folder / file).items()}
    except (FileNotFoundError, SafetensorError, ValueError, LookupError) as error:
        raise UserError(f"the weights in {folder} are missing or damaged: {error}") from error


def _renamed_for(model: Any, saved: SavedModel) -> SavedModel:
    """Name the saved base model's layers as ``model`` does, and leave out the saved head."""
    layout, quantization = saved.structure
    plans, modules = (quantization or {}).get("plans", []), dict(model.named_modules())
    names = {name for name, *_ in plans} | {*(layout or {}).get("resized", ())}
    names |= {*(layout or {}).get("removed", ())}
    prefix = f"{model.base_model_prefix}."
    was = prefix if any(name.startswith(prefix) for name in names) else ""
    now = "" if model.base_model is model else prefix

    def renamed(name: str) -> str | None:
        new = now + name.removeprefix(was)
        return new if name.startswith(was) and new in modules and new else None

    def rename_all(entries: Any) -> Any:
        if isinstance(entries, Mapping):
            return {new: value for name, value in entries.items() if (new := renamed(name))}
        return list(filter(None, map(renamed, entries))) if isinstance(entries, list) else entries

    if names and not any(map(renamed, names)):
        raise UserError(
            f"a {type(model).__name__} has none of the compressed layers of {saved.path.parent} "
            "under their names: load it as the class that it was saved from"
        )
    kept = []
    for name, policy, plan in plans:
        links = {
            "norm": renamed(plan.get("norm") or ""),
            "repeats": rename_all(plan.get("repeats", [])),
        }
        if new := renamed(name):
            kept.append((new, policy, plan | links))
    about = {
        "layout": layout and {part: rename_all(entries) for part, entries in layout.items()},
        "quantization": quantization and {**quantization, "plans": kept},
    }
    owners = ((key.rpartition("."), tensor) for key, tensor in saved.state_dict.items())
    state = {f"{new}.{own}": t for (name, _, own), t in owners if (new := renamed(name))}
    return dataclasses.replace(saved, state_dict=state, saved={**saved.saved, **about})

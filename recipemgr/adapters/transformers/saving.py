"""Writing Hugging Face folders that keep a model's compression and its recipes.

Plain ``from_pretrained`` either gives the saved model, or raises. ``load_pretrained`` always works.
"""

from __future__ import annotations

import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from recipemgr.adapters.transformers import checking, integers
from recipemgr.adapters.transformers.rounded import RoundedWeights, rounded_weights
from recipemgr.adapters.transformers.settings import setting
from recipemgr.adapters.transformers.state import (
    ADAPTER_CONFIG,
    BASE,
    CONFIG,
    adapter_folder,
    add_to_config,
    forget_sources,
    read_state,
    refuse_plain_loading,
    write_json,
    write_state,
)
from recipemgr.errors import UserError
from recipemgr.model.calling import copy_sharing_tensors
from recipemgr.model.names import Targets, unwrap
from recipemgr.model.ranks import is_sharded
from recipemgr.quantization import is_quantized, remove_quantizers
from recipemgr.quantization.install import quantizers
from recipemgr.report import sparsity_report
from recipemgr.storage.compact import pin_unstable_grids
from recipemgr.storage.structure import Structure
from recipemgr.structure.saving import RESCALED, is_peft_model, is_transformers_model
from recipemgr.utils.files import StrPath, is_absolute

# Transformers would write some layers under older names, which the state does not use.
_PRESENT_NAMES = {"save_original_format": False}


def save_pretrained(model: nn.Module, folder: StrPath, **kwargs: Any) -> None:
    """Save a Transformers model with its zeros, quantization, removed layers and recipe.

    Quantized Linear layers are written in the compressed-tensors format, and a model that has
    lost blocks as a shallower one. The folder is then opened with plain ``from_pretrained``. If
    that cannot read the integers, the weights are written rounded, in float. If it cannot give
    this model at all, the folder makes it raise.

    Args:
        model: A Transformers model, or a peft model around one. It is not changed.
        folder: Where to write. It is created if need be.
        **kwargs: Keywords for the model's own ``save_pretrained``, such as ``max_shard_size``.

    Raises:
        UserError: The model is of another kind or is sharded, or ``folder`` is a file. Or the
            model has adapters and the folder holds one without, or the other way round.

    Example:
        >>> save_pretrained(model, "distilbert-sparse")  # doctest: +SKIP
    """
    if not isinstance(model, nn.Module) or not has_folder(model := unwrap(model)):
        raise UserError(
            f"save_pretrained takes a Transformers or peft model, not a {type(model).__name__}: "
            "save_compact takes any"
        )
    if any(is_sharded(param) or param.is_meta for param in model.parameters()):
        raise UserError("save_pretrained needs whole weights, not sharded or offloaded ones")
    path = Path(folder).expanduser()
    if (path / (other := CONFIG if is_peft_model(model) else ADAPTER_CONFIG)).exists():
        raise UserError(f"{path} has another model's {other}, and would mix the two: use a new one")
    write(model, path, kwargs, pack=True)


def has_folder(model: nn.Module) -> bool:
    return is_transformers_model(model) or is_peft_model(model)


def write(model: Any, folder: Path, kwargs: dict[str, Any], *, pack: bool = False) -> None:
    """Write a finished model. Without ``pack``, layers are packed only if there is no other way."""
    if not _may_write(model, folder, kwargs):
        return
    if is_peft_model(model) or _is_rescaled(model):
        write_as_it_is(model, folder, kwargs)
        return
    twin = checking.shallower_if_alike(model)
    if not is_quantized(twin):  # quantizers that never came on are left out
        remove_quantizers(twin)
    # Only the format of packed layers can say that their inputs are quantized.
    has_inputs = any(quantizer.activations() for _, quantizer in quantizers(twin))
    pack = pack or (has_inputs and find_spec("compressed_tensors") is not None)
    if not any(Structure.of(model)) or (not pack and checking.undescribed(twin, {})):
        write_as_it_is(twin, folder, kwargs)
        return
    pin_unstable_grids(twin)
    rounding = rounded_weights(twin)
    with _staging(folder, kwargs.get("variant")) as stage:
        _write_checked(twin, rounding, stage, kwargs, pack)
    write_state(twin, folder, untied=rounding.untied)


def write_as_it_is(model: Any, folder: Path, kwargs: dict[str, Any], **about: Any) -> None:
    """Write the weights unrounded and under their present names, as a resumed run needs them."""
    if not _may_write(model, folder, kwargs):
        return
    layout = Structure.of(model).layout
    about["rescaled"] = _is_rescaled(model)
    if is_peft_model(model):
        type(model).save_pretrained(model, str(folder), **kwargs)
        about |= {"adapter": model.active_adapters[0], "base": _write_base(model, folder)}
    else:
        with _staging(folder, kwargs.get("variant")) as stage:
            _save_all(model, stage, kwargs | (_PRESENT_NAMES if layout else {}))
            if layout or is_quantized(model) or about["rescaled"]:
                reason = "its quantizers, removed layers or scales are in a file of their own"
                refuse_plain_loading(stage, reason)
    write_state(model, folder, **about)


def _is_rescaled(model: nn.Module) -> bool:
    """Tell whether a call in eval mode has divided some of the weights, as RWKV's does."""
    return any(vars(part).get(RESCALED) for part in model.modules())


def _may_write(model: nn.Module, folder: Path, kwargs: dict[str, Any]) -> bool:
    if folder.is_file():
        raise UserError(f"{folder} is a file, not a folder")
    if kwargs.get("push_to_hub"):
        raise UserError(
            "push_to_hub would upload the folder before it is whole: save it, then upload it "
            "with huggingface_hub.upload_folder"
        )
    return bool(kwargs.get("is_main_process", True))


def _write_checked(
    twin: Any, rounding: RoundedWeights, stage: Path, kwargs: dict[str, Any], pack: bool
) -> None:
    """Write the rounded weights in the first form that ``from_pretrained`` reads rightly."""
    obstacle = rounding.unclear and f"{rounding.unclear} is not rounded alike wherever it is read"
    for packing in (True, False) if pack else (False,):
        stored = integers.stored(twin, rounding, pack=packing)
        obstacle = obstacle or checking.undescribed(twin, stored.schemes, rounding.uncalled)
        names = _PRESENT_NAMES if stored.schemes or rounding.untied or obstacle else {}
        for file in stage.iterdir():
            file.unlink()
        _save_all(twin, stage, {**kwargs, **names, "state_dict": stored.tensors})
        for entry in integers.configs_for(twin, stored.schemes) if stored.schemes else [None]:
            if entry is not None:
                add_to_config(stage, integers.FIELD, entry)
            if not obstacle and checking.opens_alike(twin, rounding, stage, kwargs.get("variant")):
                return
        if obstacle or not stored.schemes:
            break
    refuse_plain_loading(stage, obstacle or "it does not read these weights back as they were")


def _save_all(model: Any, folder: Path, kwargs: dict[str, Any]) -> None:
    """Write even the tables that Transformers would compute anew, as a recipe may change them."""
    with setting("_keys_to_ignore_on_save", None, model):
        type(model).save_pretrained(model, folder, **kwargs)
    forget_sources(folder)


@contextmanager
def _staging(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those of ``folder`` if the block completes."""
    folder.mkdir(parents=True, exist_ok=True)
    infix = re.escape(f".{variant}" if variant else "")
    is_weights = re.compile(
        rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    ).fullmatch
    with tempfile.TemporaryDirectory(".partial", ".", folder) as name:
        yield Path(name)
        written = {file.replace(folder / file.name) for file in list(Path(name).iterdir())}
    for file in set(folder.iterdir()) - written:
        if is_weights(file.name):  # an earlier single file would win over new shards
            file.unlink()


def _write_base(model: Any, folder: Path) -> str | None:
    """Write the base beside its adapters, unless its name will do, and return its subfolder's name.

    peft saves only that name, which may be of a dense model, of none, or a path of this machine.
    """
    adapters, layers = Targets(model).adapters, sparsity_report(model).layers
    is_sparse = any(layer.sparsity > 0.01 for layer in layers if layer.name not in adapters)
    is_local = is_absolute(source := model.name_or_path)
    if source and not is_local and not is_sparse and not any(Structure.of(model)):
        return None
    twin = copy_sharing_tensors(model, "saving a model")
    base = twin.get_base_model() if model.active_peft_config.is_prompt_learning else twin.unload()
    names = itertools.chain([BASE], (f"{BASE}-{number}" for number in itertools.count(2)))
    name = next(name for name in names if _is_free_for_base(folder / name))
    write_as_it_is(base, folder / name, {}, is_base=True)

    # No path leads to it from elsewhere, so peft's loaders quote this in their error.
    pointer = f"./{name} (open its parent with load_pretrained of recipemgr.adapters.transformers)"
    for adapter in model.peft_config:
        if (file := adapter_folder(folder, adapter) / ADAPTER_CONFIG).exists():
            config = json.loads(file.read_text(encoding="utf-8"))
            write_json(file, config | {"base_model_name_or_path": pointer})
    if is_local:
        card = folder / "README.md"
        card.write_bytes(card.read_bytes().replace(source.encode(), name.encode()))
    return name


def _is_free_for_base(folder: Path) -> bool:
    """Tell whether the folder is absent, or holds only the base of an earlier save."""
    saved = read_state(folder) if folder.is_dir() else None
    return not folder.exists() or bool(saved and saved.saved.get("is_base"))

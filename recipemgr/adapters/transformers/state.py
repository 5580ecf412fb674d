"""The files that recipemgr adds to a Hugging Face folder, and its entries in the folder's config.

``recipemgr.state`` is a compact file with the recipes, the quantizers and whatever else the config
cannot say. ``recipe.yaml`` is there for people to read.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from recipemgr.errors import UserError, warn
from recipemgr.model.history import recipes_followed
from recipemgr.quantization import is_quantizer_key
from recipemgr.storage import weights
from recipemgr.storage.compact import write_tensors
from recipemgr.storage.reading import read
from recipemgr.storage.saved import SavedModel
from recipemgr.storage.structure import Structure
from recipemgr.utils.files import is_absolute, replacing
from recipemgr.utils.version import check_version

STATE = "recipemgr.state"  # not *.safetensors, which servers would take for more weights
CONFIG, ADAPTER_CONFIG, BASE = "config.json", "adapter_config.json", "base"
# This field of a config names the weights' file. Transformers quotes a wrong name in its error.
REFUSAL = "transformers_weights"
# A folder of version 1 gives no number, and has the weights of its resized layers in the state.
_VERSION = 2
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # by which a file of weights is known again
_HEADER = (
    "# The model in this folder has followed this recipe. Saving it again replaces this file.\n"
)


def write_state(model: nn.Module, folder: Path, **about: Any) -> None:
    """Write the model's structure, quantizers and recipes, and anything else in ``about``."""
    recipes = recipes_followed(model)
    about |= {"folder_version": _VERSION, **Structure.of(model).to_dict(), "recipes": recipes}
    about["weight_files"] = _fingerprints(folder)
    state = {key: t for key, t in weights.state_of(model).items() if is_quantizer_key(key)}
    write_tensors(folder / STATE, state, about)
    _write_recipes(recipes, folder)


def read_state(folder: Path) -> SavedModel | None:
    """Read what ``write_state`` wrote. Return None for a folder that recipemgr did not write."""
    if not (folder / STATE).exists():
        return None
    saved = read(folder / STATE, "compact")
    check_version(folder, saved.saved.get("folder_version", 1), _VERSION)
    return saved


def refuse_other_weights(folder: Path, saved: SavedModel) -> None:
    """Refuse to give one model's quantizers and gaps to another, which was saved over it."""
    own, found = saved.saved.get("weight_files"), _fingerprints(folder)
    if own and found and any(saved.structure):
        matches = [own[name] == found[name] for name in own.keys() & found.keys()]
        if not (matches and all(matches)):
            raise UserError(
                f"the weights in {folder} are damaged, or were replaced after {STATE} was "
                "written. If you saved another model there, delete that file"
            )


def _fingerprints(folder: Path) -> dict[str, int]:
    """Compute a checksum of each file of weights, from samples so that it takes no time."""
    found = {}
    for path in folder.glob("model*.safetensors"):
        checksum = size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum % 2**32)
        found[path.name] = checksum
    return found


def _write_recipes(recipes: list[str], folder: Path) -> None:
    """Replace the recipes of an earlier save, but never a file that the user wrote."""
    for file in folder.glob("recipe*.yaml"):
        is_our_name = re.fullmatch(r"recipe(-before-\d+)?", file.stem)  # a copy has the header too
        if is_our_name and file.read_bytes().startswith(_HEADER.strip().encode()):
            file.unlink()
    for number, text in enumerate(recipes, 1):
        file = folder / (
            "recipe.yaml" if number == len(recipes) else f"recipe-before-{number}.yaml"
        )
        if file.exists():
            warn(f"{file} is left as it was, so the model's recipe is only in {STATE}")
        else:
            file.write_text(_HEADER + text, encoding="utf-8")


def refuse_plain_loading(folder: Path, reason: str) -> None:
    """Make ``from_pretrained`` raise an error that gives ``reason``, and names the way out."""
    advice = "open it with load_pretrained of recipemgr.adapters.transformers"
    add_to_config(
        folder, REFUSAL, f"from_pretrained would give another model, as {reason}: {advice}"
    )


def add_to_config(folder: Path, field: str, value: Any) -> None:
    """Set a field of the config and of each config in it, since a tower can be loaded alone."""
    config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
    for part in list(_nested_configs(config)):
        part[field] = value
    write_json(folder / CONFIG, config)


def forget_sources(folder: Path) -> None:
    """Drop from the config the local folders that its towers were loaded from."""
    config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
    for part in _nested_configs(config):
        if is_absolute(part.get("_name_or_path")):
            del part["_name_or_path"]
    write_json(folder / CONFIG, config)


def _nested_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:
            yield from _nested_configs(value)


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(data, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def adapter_folder(folder: Path, adapter: str) -> Path:
    """Return the folder in which peft keeps the adapter of this name."""
    return folder if adapter == "default" else folder / adapter

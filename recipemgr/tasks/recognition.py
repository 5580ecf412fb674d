"""From the argument MODEL to a source and its task, before any weights are loaded."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
from pathlib import Path

from recipemgr.errors import UserError
from recipemgr.tasks import TASKS, task_named
from recipemgr.tasks.base import Source
from recipemgr.tasks.hub import ModelFiles

_WEIGHTS = (".safetensors", ".bin", ".pth", ".pt", ".ckpt")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def with_model(source: Source, model: str, trust_remote_code: bool) -> Source:
    """Add a Hub id, a folder, a checkpoint or the name of an architecture to ``source``."""
    path = Path(model).expanduser()
    if path.exists():
        _refuse_onnx(path)
        if not any((path / name).is_file() for name in ("config.json", "modules.json")):
            if source.checkpoint_path is not None:
                raise UserError(f"give either {model} or `checkpoint_path`, not both")
            return dataclasses.replace(source, checkpoint_path=path)
        files = ModelFiles(str(path), path, trust_remote_code)
    elif _is_architecture(model):
        if source.arch_key is not None:
            raise UserError(f"{model} names the architecture: leave out `arch_key` and `model`")
        pretrained = source.pretrained or (source.checkpoint_path is None and ":" not in model)
        return dataclasses.replace(source, arch_key=model, pretrained=pretrained)
    elif _HUB_ID.fullmatch(model) and path.suffix not in (*_WEIGHTS, ".onnx"):
        files = ModelFiles.on_hub(model, trust_remote_code)
    else:
        raise UserError(f"there is no file or folder {model}")
    if source.arch_key or source.checkpoint_path:
        raise UserError(f"{model} is a whole model: leave out `arch_key`, `model` and `weights`")
    _check_usable(files)
    return dataclasses.replace(source, files=files)


def task_of(source: Source) -> str:
    """Name the task that a model was made for, or say what to do if we have none for it."""
    for name in TASKS:
        if task_named(name).recognizes(source):
            return name
    assert source.files is not None  # any other model is taken for an image classifier
    raise UserError(
        f"{source.files.name} is a {source.files.architecture or 'model of no stated class'}, "
        f"which does not say that it is for one of these tasks: {', '.join(TASKS)}. If it is, "
        "give `task`. Otherwise call recipemgr.compress(model, batches) in Python, which takes "
        "any model, or for a language model apply the recipe llm-w4a16"
    )


def _is_architecture(name: str) -> bool:
    if name.startswith("timm/") or re.search(r":[A-Za-z_][\w.]*$", name):  # or a factory
        return True
    if "/" in name or importlib.util.find_spec("torchvision") is None:
        return False
    from recipemgr.tasks.images import models

    try:
        return bool(models.known(name))
    except UserError as error:
        if "-" in name:  # as in the Hub's older ids, such as bert-base-uncased
            return False
        error.setting = None  # the name came as MODEL, and not by a flag
        raise


def _refuse_onnx(path: Path) -> None:
    suffixes = {file.suffix.lower() for file in (path.iterdir() if path.is_dir() else [path])}
    if ".onnx" in suffixes and suffixes.isdisjoint(_WEIGHTS):
        raise UserError(
            f"{path} holds only ONNX, and compressing needs the PyTorch model: give its folder, "
            "checkpoint or Hub id. To time an ONNX file as it is, run `recipemgr benchmark`"
        )


def _check_usable(files: ModelFiles) -> None:
    if "model_type" not in files.config:
        raise UserError(
            f"{files.name} has no config.json of Transformers. For timm's weights in a file, "
            "give `arch_key=timm/NAME` and `weights`"
        )
    if "quantization_config" in files.config:
        raise UserError(f"{files.name} is quantized already: give the model in float")

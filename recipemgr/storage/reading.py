"""What a saved model holds, read without building the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from recipemgr.errors import UserError
from recipemgr.quantization import is_quantizer_key
from recipemgr.quantization.forward import PREFIX
from recipemgr.quantization.policy import Format
from recipemgr.report import LayerReport, SparsityReport
from recipemgr.storage.checkpoint import Checkpoint, read_weights
from recipemgr.storage.onnx_file import read_file


@dataclass(frozen=True)
class SavedModel:
    path: Path
    kind: str
    report: SparsityReport
    recipe: str | None
    phase: str | None
    epoch: float | None
    arch_key: str | None


def read_saved(path: Path) -> SavedModel:
    """An ONNX or compact file, a checkpoint or its folder, or a plain state dict."""
    if exported := read_file(path):
        return SavedModel(path, **vars(exported))
    saved = read_weights(path)
    try:
        report = SparsityReport(tuple(_layers(saved)))
        about = saved.recipe, saved.phase, saved.epoch, saved.arch_key
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{saved.path} is damaged, or is no checkpoint of recipemgr") from error
    return SavedModel(saved.path, "checkpoint" if saved.saved else "weights", report, *about)


def _layers(saved: Checkpoint) -> Iterator[LayerReport]:
    bits, seen = _bits(saved), set()
    for key, tensor in saved.state_dict.items():
        if "weight" not in key.rpartition(".")[2] or is_quantizer_key(key):
            continue
        if torch.is_tensor(tensor) and tensor.dim() > 1:
            place = tensor.data_ptr(), tensor.shape  # which tied weights share
            if place not in seen:
                seen.add(place)
                zeros = int((tensor == 0).sum())
                yield LayerReport(key, tuple(tensor.shape), tensor.numel(), zeros, bits.get(key))


def _bits(saved: Checkpoint) -> dict[str, int]:
    """Of the weights whose quantizers are on. A module has a buffer of flags for each plan."""
    bits, plans_so_far = {}, Counter[str]()
    for module, _, plan in (saved.saved.get("quantization") or {}).get("plans", ()):
        prefix = f"{module}." if module else ""
        if saved.state_dict[f"{prefix}{PREFIX}flags{plans_so_far[module] or ''}"][0]:
            for name, integers in plan.get("weights", {}).items():
                bits[prefix + name] = Format(**integers).bits
        plans_so_far[module] += 1
    return bits

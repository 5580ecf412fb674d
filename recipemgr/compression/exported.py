"""Running batches through a candidate's exported file, in place of the candidate.

That scores what will be deployed, and is many times quicker than simulating INT8 in torch.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipemgr.compression.latency import Feeds
from recipemgr.export.runtime import Runtime, open_file
from recipemgr.export.signature import FlatModel
from recipemgr.model.calibration import Calibration, inputs_of
from recipemgr.model.calling import map_tensors


def feeds_of(model: nn.Module, inputs: Any) -> Feeds:
    """Name the tensors of ``inputs`` as export does, and give them as arrays."""
    named = FlatModel(model, inputs, None).example
    return {name: tensor.numpy(force=True) for name, tensor in named.items()}


class ExportedModel:
    """A ``Calibration.function``. A batch that the file cannot take goes to the model itself.

    Args:
        dense: The dense model, with the example that the file was exported on as its one batch.
        prepare: Turns the dense model's inputs into the file's.
    """

    def __init__(
        self, path: Path, runtime: Runtime, dense: Calibration, prepare: Callable[[Any], Any]
    ) -> None:
        self._session, self._prepare = open_file(path, torch.get_num_threads(), runtime), prepare
        self._names = feeds_of(dense.model, dense.batches[0][0]).keys()
        with dense.inference():
            self._layout = dense.run(dense.batches[0])

    def __call__(self, batch: Any, module: nn.Module) -> Any:
        feeds = feeds_of(module, self._prepare(inputs_of(module, batch)))
        inputs = self._session.get_inputs()
        if feeds.keys() != self._names or not all(_fits(feeds[v.name], v.shape) for v in inputs):
            return Calibration(module, []).run(batch)
        outputs = iter(self._session.run(None, {value.name: feeds[value.name] for value in inputs}))
        return map_tensors(self._layout, lambda like: torch.tensor(next(outputs)).to(like))


def _fits(array: Any, sizes: list[int | str | None]) -> bool:
    fixed = (not isinstance(s, int) or s == n for s, n in zip(sizes, array.shape, strict=True))
    return len(sizes) == array.ndim and all(fixed)

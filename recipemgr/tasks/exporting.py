"""What ``recipemgr export`` does for a Transformers folder: it writes the model as it is."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from recipemgr.errors import UserError
from recipemgr.export.onnx import export_onnx
from recipemgr.report import SparsityReport, sparsity_report
from recipemgr.tasks import results, task_named
from recipemgr.tasks.base import Source
from recipemgr.tasks.hub import ModelFiles
from recipemgr.tasks.loading import ONNX, load
from recipemgr.tasks.recognition import task_of
from recipemgr.utils.onnx_metadata import about_entry

_UNCHANGED: Any = SimpleNamespace(resolution=None)  # stands for the result of a search


def export_to_folder(
    model: Path, data: Path | None, folder: Path, overwrite: bool, options: Mapping[str, Any]
) -> SparsityReport:
    """Write what ``recipemgr.load`` needs. ``data`` serves to check how inputs are prepared."""
    files = ModelFiles(str(model), model, False)
    if "quantization_config" in files.config and not (model / "recipemgr.state").is_file():
        raise UserError(f"{model} was quantized by another library: give the model in float")
    source = Source(dataset_path=data, files=files)
    kind = task_named(task := task_of(source))
    results.check_free(folder, [ONNX, *kind.files], overwrite, model)
    job = kind.open(source)
    with results.staging(folder, overwrite) as staged:
        metadata = about_entry(task, job.save(staged, _UNCHANGED))
        options = {**job.export_options(_UNCHANGED), **options}
        export_onnx(job.model, path=staged / ONNX, metadata=metadata, **options)
        load(staged)
    return sparsity_report(job.model)

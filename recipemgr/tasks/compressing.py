"""What ``recipemgr compress`` does for any task: the search, and the files that it leaves."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from recipemgr.errors import MissingExtraError, warn
from recipemgr.tasks import results, task_named
from recipemgr.tasks.base import Job, Source, check_count
from recipemgr.tasks.images.run_files import REPORT
from recipemgr.tasks.loading import ONNX, load
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_metadata import about_entry

if TYPE_CHECKING:
    from recipemgr.compression.result import Compressed

_SAMPLES, _SAMPLES_TO_TRAIN = 2000, 20_000
_FIGURES = ("speedup", "speedup_over_int8", "score_name", "dense_score", "score", "drop")


class Written(NamedTuple):
    """What the search found, the contents of its report, and whether Ctrl-C cut it short."""

    result: Compressed
    report: dict[str, Any]
    was_stopped: bool


def compress_to_folder(
    task: str,
    source: Source,
    output_dir: StrPath,
    goal: Mapping[str, Any],
    *,
    num_samples: int | None,
    overwrite: bool,
    cache_dir: StrPath | None,
    quiet: bool,
) -> Written:
    """Compress the model of ``source``. ``goal`` holds keywords of ``recipemgr.compress``."""
    if num_samples is None:
        num_samples = _SAMPLES_TO_TRAIN if goal["minutes"] else _SAMPLES
    source = dataclasses.replace(source, num_samples=check_count(num_samples, "num_samples", 2))
    folder, kind = Path(output_dir).expanduser(), task_named(task)
    model = source.files.folder if source.files else source.checkpoint_path
    results.check_free(folder, [*results.FILES, *kind.files], overwrite, model)

    import torch

    from recipemgr.compression.api import check_goal, compress
    from recipemgr.compression.result import Interrupted
    from recipemgr.tasks.images.launch import Ranks
    from recipemgr.tasks.images.training.stopping import Stop

    check_goal(goal["speedup"], goal["max_drop"], goal["minutes"])
    job, was_stopped = kind.open(source), False
    with ExitStack() as finishing, results.staging(folder, overwrite) as staged:
        if goal["max_drop"] and goal["speedup"] is None and (point := job.point()) < 1:
            goal = {**goal, "preferred_drop": float(f"{point * goal['max_drop']:.2g}")}
        try:
            options = {"cache_dir": cache_dir, "quiet": quiet, **job.options, **goal}
            result = compress(job.model, job.batches, **options)
        except Interrupted as stop:
            if stop.result is None:
                raise
            result, was_stopped = stop.result, True
        # The result is seconds from being safe, so only a second Ctrl-C gives it up.
        finishing.enter_context(Stop(Ranks(torch.device("cpu"))).listening())
        report: dict[str, Any] = {"task": task, "goal": {**goal, "batch_size": source.batch_size}}
        report |= {"stopped_early": was_stopped} | _write(staged, task, job, result, was_stopped)
        (staged / REPORT).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return Written(result, report, was_stopped)


def _write(folder: Path, task: str, job: Job, result: Compressed, hurry: bool) -> dict[str, Any]:
    """Write all files but the report, check that the model opens, and return its figures."""
    from recipemgr.export.onnx import export_onnx
    from recipemgr.report import sparsity_report

    metadata = about_entry(task, job.save(folder, result))
    export_onnx(result.model, path=folder / ONNX, metadata=metadata, **job.export_options(result))
    (folder / results.RECIPE).write_text(result.recipe, encoding="utf-8")
    try:
        result.plot(folder / results.PLOT)
    except MissingExtraError as error:
        warn(f"no plot is drawn: {error}")
    model, weights = load(folder), sparsity_report(result.model)
    return {
        **{name: getattr(result, name) for name in (*_FIGURES, "interval", "samples")},
        **({} if hurry else job.review(model)),
        "sparsity": weights.sparsity,
        "quantized": weights.quantized,
        "candidates": [
            {key: value for key, value in vars(candidate).items() if key != "recipe"}
            for candidate in result.candidates
        ],
        "files": sorted([REPORT, *(file.name for file in folder.iterdir())]),
    }

"""``train``: what the command of that name does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipemgr.adapters.torchvision.request import Request, check_request
from recipemgr.adapters.torchvision.scoring import scored
from recipemgr.adapters.torchvision.training import saving
from recipemgr.adapters.torchvision.training.launch import Ranks, joined
from recipemgr.adapters.torchvision.training.loop import Loop
from recipemgr.adapters.torchvision.training.metrics import MetricsLog
from recipemgr.adapters.torchvision.training.outputs import LATEST, REPORT, Outputs
from recipemgr.adapters.torchvision.training.session import Session
from recipemgr.adapters.torchvision.training.stopping import Stop
from recipemgr.report import sparsity_report


@dataclass(frozen=True)
class Result:
    """The model in eval mode, and its scores on the validation images."""

    model: nn.Module = field(repr=False)
    top1: float  # percent
    sparsity: float  # a fraction of all prunable weights
    quantized: bool
    checkpoint: Path | None
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)  # a row an epoch
    losses: list[float] = field(default_factory=list, repr=False)  # of this call's batches


def train(**settings: Any) -> Result:
    """Train an image classifier, by a recipe if one is given.

    The keywords are the flags of ``recipemgr train``, such as ``arch_key="resnet18"``.
    Beyond those, ``dataset`` may be a ``Splits``, ``recipe`` a manager or a recipe's text,
    ``recipe_args`` a dict, and ``resume`` True. Without ``output_dir`` nothing is written.
    """
    request = check_request(settings)
    flags = request.flags
    with joined(flags.device) as ranks, _deterministic(flags.use_deterministic_algorithms):
        outputs = Outputs(flags.output_dir.expanduser()) if flags.output_dir else None
        if flags.test_only:
            return _test(request, ranks, outputs)
        if outputs and not flags.overwrite and not request.continues_in(outputs.folder):
            outputs.check_free()
        return _train(request, ranks, outputs)


def _train(request: Request, ranks: Ranks, outputs: Outputs | None) -> Result:
    run = Session(request, ranks)
    flags, progress = run.flags, run.progress
    writes = outputs if ranks.leads else None
    journal = MetricsLog(writes.folder if writes else None, flags.quiet or not ranks.leads)
    if flags.resume and not request.resumed:
        journal.say(f"there is no {flags.resume} yet, so the run starts from its beginning")
    journal.say(run.summary)
    with Stop(ranks).listening() as stop:
        if writes:
            saving.begin(run, writes)
        with journal.opened(progress.logged_bytes, run.step):
            loop = Loop(run, writes, journal, stop)
            loop.fit()

    last = progress.history[-1]
    path = outputs.folder / LATEST if outputs else None
    if writes:
        report = {key: value for key, value in last.items() if key not in ("kind", "seconds")}
        report |= {"arch_key": run.arch_key, "seed": flags.seed, "best_top1": progress.best}
        writes.write_json(REPORT, report)
    result = Result(
        run.model.eval(),
        last["top1"],
        last["sparsity"],
        last["quantized"],
        checkpoint=path,
        history=progress.history,
        losses=loop.losses,
    )
    journal.say(_outcome(result, last["val_images"]) + (f", saved as {path}" if path else ""))
    return result


def _test(request: Request, ranks: Ranks, outputs: Outputs | None) -> Result:
    found, scores = scored(request, ranks)
    report = sparsity_report(found.model)
    result = Result(found.model, scores.top1, report.sparsity, report.quantized, None)
    if outputs and ranks.leads and not (outputs.folder / LATEST).exists():  # a run keeps its report
        figures = {"top1": scores.top1, "top5": scores.top5, "val_loss": scores.loss}
        figures |= {"val_images": scores.count, "sparsity": report.sparsity}
        outputs.write_json(REPORT, figures | {"quantized": report.quantized})
    MetricsLog(None, request.flags.quiet or not ranks.leads).say(_outcome(result, scores.count))
    return result


def _outcome(result: Result, images: int) -> str:
    kind = "quantized" if result.quantized else "float"
    return f"top-1 {result.top1:.2f}% on {images:,} images, sparsity {result.sparsity:.1%}, {kind}"


@contextmanager
def _deterministic(wanted: bool) -> Iterator[None]:
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)

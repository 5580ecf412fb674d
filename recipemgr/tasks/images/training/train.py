"""``train``: what the command of that name does."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, Protocol, overload

import torch
from torch import nn

from recipemgr.errors import UserError
from recipemgr.report import sparsity_report
from recipemgr.tasks.images.data.folders import Files
from recipemgr.tasks.images.data.layout import quote_names
from recipemgr.tasks.images.flags import Flags
from recipemgr.tasks.images.launch import Ranks, join_ranks
from recipemgr.tasks.images.outputs import STAGING, Outputs
from recipemgr.tasks.images.request import Request, check_request
from recipemgr.tasks.images.run_files import LATEST, REPORT, holds_run, portable_name
from recipemgr.tasks.images.scoring import score_weights
from recipemgr.tasks.images.training import saving
from recipemgr.tasks.images.training.loop import Loop
from recipemgr.tasks.images.training.metrics import MetricsLog
from recipemgr.tasks.images.training.stopping import Stop
from recipemgr.tasks.images.training.trainer import Trainer
from recipemgr.utils.machine import usable_cores

P = ParamSpec("P")


@dataclass(frozen=True)
class Result:
    """What ``train`` returns.

    Attributes:
        model: The trained model, in eval mode.
        top1: Its top-1 accuracy on the validation images, in percent.
        sparsity: The fraction of all prunable weights that are zero.
        quantized: Whether it is quantized.
        checkpoint: The last checkpoint, or None if none was written.
        history: The metrics of each epoch, those before a resume included.
        losses: The training loss of each batch of this call.

    Example:
        >>> result = train(dataset="digits", arch_key="small_cnn", epochs=1, quiet=True)
        >>> [row["epoch"] for row in result.history]
        [1]
    """

    model: nn.Module = field(repr=False)
    top1: float
    sparsity: float
    quantized: bool
    checkpoint: Path | None
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    losses: list[float] = field(default_factory=list, repr=False)


class _Train(Protocol[P]):
    """Editors complete the first form. The second admits values that are converted, like paths."""

    @overload
    def __call__(self, *args: P.args, **settings: P.kwargs) -> Result: ...
    @overload
    def __call__(self, **settings: Any) -> Result: ...


def _keywords_of(flags: Callable[P, Flags]) -> Callable[[Callable[..., Result]], _Train[P]]:
    """Show the fields of ``Flags`` as a function's keywords, to editors and to ``help``."""

    def decorate(function: Any) -> Any:
        function.__signature__ = inspect.signature(flags).replace(return_annotation="Result")
        return function

    return decorate


@_keywords_of(Flags)
def train(**settings: Any) -> Result:
    """Train an image classifier, by a recipe if one is given.

    Args:
        **settings: The flags of ``recipemgr train`` as keywords; its ```help``` explains each.
            Beyond what the flags take, ``dataset`` may be a ``Splits``, ``recipe`` a manager or
            a recipe's text, ``recipe_args`` a dict, and ``resume`` True. Without ``output_dir``
            nothing is written.

    Returns:
        The model, its accuracy and sparsity, and the metrics of each epoch.

    Raises:
        UserError: A setting, the recipe, the data or a checkpoint cannot be used. This is found
            before anything is written. Also if another run is using the folder, the run diverges,
            or the disk is full.

    Example:
        >>> data = {"dataset": "digits", "arch_key": "small_cnn", "quiet": True}
        >>> result = train(recipe="prune-quantize", rescale_epochs=3, **data)
        >>> round(result.sparsity, 2), result.quantized
        (0.9, True)
    """
    request = check_request(settings)
    flags = request.flags
    with (
        join_ranks(flags.device) as ranks,
        _deterministic(flags.use_deterministic_algorithms),
        _threads_within_quota(),
    ):
        outputs = Outputs(flags.output_dir.expanduser()) if flags.output_dir else None
        if flags.test_only:
            return _test(request, ranks, outputs)
        _check_free(request, outputs)
        trainer = Trainer(request, ranks)
        lock = outputs.locked(ranks) if outputs else nullcontext()
        with lock, Stop(ranks).listening() as stop:
            _check_free(request, outputs)  # another run may have come and gone meanwhile
            return _train(trainer, outputs, stop)


def _check_free(request: Request, outputs: Outputs | None) -> None:
    if outputs and not request.flags.overwrite and not request.continues_in(outputs.folder):
        outputs.check_free()


def _train(trainer: Trainer, outputs: Outputs | None, stop: Stop) -> Result:
    request, ranks = trainer.request, trainer.ranks
    flags, progress = request.flags, trainer.progress
    if outputs and request.continues_in(outputs.folder) and (outputs.folder / STAGING).exists():
        problem = (
            f"the run that was to overwrite {outputs.folder} stopped before its first checkpoint, "
            "so the folder still holds the earlier one"
        )
        if progress.finalized:
            raise UserError(f"{problem}, which has finished: start again with `overwrite`")
        ranks.warn(problem)
    writes = outputs if ranks.leads else None
    if writes:
        saving.prepare_folder(trainer, writes)
    metrics = MetricsLog(writes.working if writes else None, flags.quiet or not ranks.leads)
    if flags.resume and not request.resumed:
        metrics.say(f"there is no {flags.resume} yet, so the run starts from its beginning")
    metrics.say(trainer.summary)
    with metrics.opened(progress.logged_bytes, trainer.step):
        loop = Loop(trainer, writes, metrics, stop)
        loop.fit()

    last = progress.history[-1]
    path = outputs.folder / LATEST if outputs else None
    if writes:
        report = {key: value for key, value in last.items() if key not in ("kind", "seconds")}
        report |= {
            "arch_key": portable_name(trainer.arch_key),
            "seed": flags.seed,
            "best_top1": progress.best,
        }
        writes.write_json(REPORT, report)
    result = Result(
        trainer.model.eval(),
        last["top1"],
        last["sparsity"],
        last["quantized"],
        checkpoint=path,
        history=progress.history,
        losses=loop.losses,
    )
    metrics.say(_outcome(result, last["val_images"]) + (f", saved as {path}" if path else ""))
    return result


def _test(request: Request, ranks: Ranks, outputs: Outputs | None) -> Result:
    # Beside a run or a checkpoint, a report would say that it has finished with these figures.
    if outputs and (holds_run(outputs.folder) or (outputs.folder / LATEST).exists()):
        outputs = None
    if outputs and (path := outputs.folder / REPORT).is_file() and not _is_of_a_test(path):
        raise UserError(f"{path} is not the report of an earlier test: give another `output_dir`")
    found, images, scores = score_weights(request, ranks)
    if math.isnan(scores.loss):
        raise UserError("the model gives scores that are not finite, so it has no accuracy")
    report = sparsity_report(found.model)
    result = Result(found.model, scores.top1, report.sparsity, report.quantized, None)
    if outputs and ranks.leads:
        figures = {"top1": scores.top1, "top5": scores.top5, "val_loss": scores.loss}
        figures |= {"val_images": scores.count, "sparsity": report.sparsity}
        with outputs.locked(Ranks(ranks.device)):
            outputs.write_json(REPORT, figures | {"quantized": report.quantized})
    metrics = MetricsLog(None, request.flags.quiet or not ranks.leads)
    if isinstance(images, Files):
        metrics.say(f"validation: {images}\nclasses: {quote_names(images.class_names, 20)}")
    metrics.say(_outcome(result, scores.count))
    return result


def _is_of_a_test(report: Path) -> bool:
    return (text := report.read_bytes()).startswith(b'{\n  "top1"') and b'"val_images"' in text


def _outcome(result: Result, images: int) -> str:
    kind = "quantized" if result.quantized else "float"
    return f"top-1 {result.top1:.2f}% on {images:,} images, sparsity {result.sparsity:.1%}, {kind}"


@contextmanager
def _threads_within_quota() -> Iterator[None]:
    """torch starts a thread for each core of the host, which a container's quota then throttles."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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

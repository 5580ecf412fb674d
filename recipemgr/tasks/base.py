"""The contract between the commands and a task. Nothing here imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from recipemgr.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from recipemgr.compression.result import Compressed
    from recipemgr.tasks.hub import ModelFiles

NUM_SAMPLES = 256  # the samples that `init` measures on, unless told otherwise

About = Mapping[str, Any]  # what a model's file says of its inputs and outputs, as JSON
Answer = tuple[dict[str, Any], str]  # what `predict` prints for one input: as JSON, and as text


@dataclass(frozen=True)
class Source:
    """The flags that name a model and its data.

    Attributes:
        files: Those of a Transformers or sentence-transformers model, which then stand for the
            first three flags.
    """

    arch_key: str | None = None
    pretrained: bool = False
    checkpoint_path: Path | None = None
    dataset: str | None = None
    dataset_path: Path | None = None
    num_samples: int = NUM_SAMPLES
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    files: ModelFiles | None = None
    columns: Sequence[str] = ()
    label_column: str | None = None
    batch_size: int = 1

    @property
    def has_data(self) -> bool:
        return self.dataset is not None or self.dataset_path is not None


@dataclass(frozen=True)
class Job:
    """A model and its data, ready for ``compress``.

    Attributes:
        model: The trained float model.
        batches: Pairs of inputs and labels, in random order. The labels may be None.
        options: Further keywords of ``compress``, such as the kind of the output.
        export_options: Gives the keywords of ``export_onnx`` for a result.
        save: Writes the task's own ``files`` into a folder, and returns what the ONNX file is to
            say about itself.
        review: Measures the finished model, for figures that the report holds beside the score.
        point: Measures how much of the score a point of ``max_drop`` should stand for, if a whole
            one would do much harm.
    """

    model: nn.Module
    batches: Sequence[Any]
    options: Mapping[str, Any]
    export_options: Callable[[Compressed], Mapping[str, Any]]
    save: Callable[[Path, Compressed], About]
    review: Callable[[Task], Mapping[str, Any]] = lambda model: {}
    point: Callable[[], float] = lambda: 1.0


class Task(ABC):
    """One kind of model: how it is loaded, what goes into it, and what comes out.

    The class opens a trained model for ``compress``, and only then imports torch. An instance
    runs the result on a user's inputs. Both prepare inputs with the same code.

    Args:
        engine: The open file: an ``Engine``, or anything with its ``run``.
        about: What ``Job.save`` returned.
        path: The model's file, beside which lies what ``Job.save`` wrote.
    """

    files: ClassVar[Sequence[str]] = ()  # the names of those that ``Job.save`` may write

    def __init__(self, engine: Any, about: About, path: Path) -> None:
        self.engine, self.about, self.path = engine, about, path

    @classmethod
    @abstractmethod
    def recognizes(cls, source: Source) -> bool:
        """Tell from a model's configuration whether it was made for this task."""

    @classmethod
    @abstractmethod
    def open(cls, source: Source) -> Job:
        """Load the model and the data that the flags name."""

    @abstractmethod
    def __call__(self, inputs: Any) -> Any:
        """Run the model, and return an answer for each input."""

    @abstractmethod
    def inputs_from(
        self, arguments: Sequence[str], file: Path | None, columns: Sequence[str]
    ) -> list[Any]:
        """Turn the arguments of ``predict``, and its file, into inputs."""

    @abstractmethod
    def answers(self, inputs: Sequence[Any], top: int) -> Iterator[Answer]:
        """Run the model for ``predict``."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.path}>"

    def _run(self, feed: Mapping[str, Any]) -> Any:
        return self.engine.run(None, feed)[0]


def check_count(count: object, setting: str, least: int = 1) -> int:
    """Return a setting that must be a whole number."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        problem = f"must be a whole number of at least {least}, not {count!r:.80}"
        raise UserError(problem, setting=setting)
    return int(count)

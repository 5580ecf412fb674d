"""The contract between the commands and a task. Nothing here imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from recipemgr.compression.result import Compressed

NUM_SAMPLES = 256  # the samples that `compress` and `init` measure on, unless told otherwise

About = Mapping[str, Any]  # what a model's file says of its inputs and outputs, as JSON


@dataclass(frozen=True)
class Source:
    """The flags that name a model and its data."""

    arch_key: str | None = None
    pretrained: bool = False
    checkpoint_path: Path | None = None
    dataset: str | None = None
    dataset_path: Path | None = None
    num_samples: int = NUM_SAMPLES
    preprocessing: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_data(self) -> bool:
        return self.dataset is not None or self.dataset_path is not None


@dataclass(frozen=True)
class Job:
    """A model and its data, ready for ``compress``.

    Attributes:
        model: The trained float model.
        calibration: Batches of (inputs, labels).
        example_input: The input to export the model on.
        save: Writes what belongs beside the ONNX file into a folder, and returns what the ONNX
            file is to say about itself.
        evaluate: Scores a model on labelled data, if there is any.
        score_name: What ``evaluate`` measures.
    """

    model: nn.Module
    calibration: Sequence[Any]
    example_input: Any
    save: Callable[[Path, Compressed], About]
    evaluate: Callable[[nn.Module], float] | None = None
    score_name: str | None = None


class Task(ABC):
    """One kind of model: how it is loaded, what goes into it, and what comes out.

    The class opens a trained model for ``compress``, and only then imports torch. An instance
    runs the result on a user's inputs. Both prepare inputs with the same code.

    Args:
        engine: The open file: an ``Engine``, or anything with its ``run``.
        about: What ``Job.save`` returned.
        path: The model's file, beside which lies what ``Job.save`` wrote.
    """

    def __init__(self, engine: Any, about: About, path: Path) -> None:
        self.engine, self.about, self.path = engine, about, path

    @classmethod
    @abstractmethod
    def open(cls, source: Source) -> Job:
        """Load the model and the data that the flags name."""

    @abstractmethod
    def __call__(self, inputs: Any) -> Any:
        """Run the model, and return an answer for each input."""

    def _run(self, feed: Mapping[str, Any]) -> Any:
        return self.engine.run(None, feed)[0]

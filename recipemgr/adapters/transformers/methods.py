"""What stands in for the methods of Transformers and peft that would lose a model's compression."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINING_ARGS_NAME

from recipemgr.adapters.transformers import saving
from recipemgr.adapters.transformers.lora import merge
from recipemgr.adapters.transformers.settings import setting
from recipemgr.model.names import unwrap
from recipemgr.utils.files import StrPath, is_absolute


def save_pretrained(model: Any, save_directory: StrPath, **kwargs: Any) -> None:
    """Stand in for the model's own method, whose folder would load as another model."""
    # A Trainer passes state_dict=, and loads its checkpoints back into the same model.
    write = saving.write_as_it_is if "state_dict" in kwargs else saving.write
    write(model, Path(save_directory), kwargs)


def merge_and_unload(
    model: Any, progressbar: bool = False, safe_merge: bool = False, adapter_names: Any = None
) -> Any:
    """Stand in for peft's method, which fills the zeros."""
    return merge(model, {"safe_merge": safe_merge, "adapter_names": adapter_names})


class SavingTrainer:
    """Stands in for a Trainer's ``save_model``, so that each folder keeps the compression."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.__wrapped__ = trainer, trainer.save_model
        trainer.save_model = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = unwrap(self._trainer.model)
        write = saving.write_as_it_is if self._trainer.is_in_train else saving.write
        folders: list[Path] = []

        def save(folder: StrPath, **options: Any) -> None:
            write(model, Path(folder), options)
            folders.append(Path(folder))

        with setting("save_pretrained", save, model if saving.has_folder(model) else None):
            self.__wrapped__(*args, **kwargs)
        for folder in folders:  # nothing reads these arguments back, and they travel with the model
            shared = copy.copy(self._trainer.args)
            vars(shared).update(
                {k: Path(v).name for k, v in vars(shared).items() if is_absolute(v)}
            )
            torch.save(shared, folder / TRAINING_ARGS_NAME)

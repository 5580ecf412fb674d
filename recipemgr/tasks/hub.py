"""The files of a Transformers or sentence-transformers model, in a folder or on the Hub."""

from __future__ import annotations

import contextlib
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError, require


@dataclass(frozen=True)
class ModelFiles:
    """A model's configuration. Its weights are downloaded only when it is loaded.

    Attributes:
        name: The model's folder, or its id on the Hub.
        folder: Where its JSON files are.
        trust_remote_code: Whether code that comes with the model may run.
    """

    name: str
    folder: Path
    trust_remote_code: bool = False

    @classmethod
    def on_hub(cls, name: str, trust_remote_code: bool) -> ModelFiles:
        return cls(
            name,
            _download(name, "*config*.json", "modules.json", "recipemgr.state"),
            trust_remote_code,
        )

    def read(self, *path: str) -> Any:
        """Parse one of the JSON files. One that is missing counts as empty."""
        file = self.folder.joinpath(*path)
        try:
            return json.loads(file.read_bytes()) if file.is_file() else {}
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}") from error

    def fetch(self, subfolder: str) -> Path:
        """Return a subfolder with all its files."""
        if self.folder != Path(self.name):
            _download(self.name, f"{subfolder}/*" if subfolder else "*")
        return self.folder / subfolder

    @functools.cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The class and the subfolder of each step of a sentence-transformers model."""
        return [(step["type"], step["path"]) for step in self.read("modules.json")]

    @property
    def subfolder(self) -> str:
        """Where the Transformers model is. Early sentence-transformers gave it a subfolder."""
        return self.modules[0][1] if self.modules else ""

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return dict(self.read(self.subfolder, "config.json"))

    @functools.cached_property
    def sentence_config(self) -> dict[str, Any]:
        """The settings of sentence-transformers: those of the whole and of its first step."""
        first = sorted((self.folder / self.subfolder).glob("sentence_*_config.json"))
        own = self.read(self.subfolder, first[0].name) if first else {}
        return dict(own | self.read("config_sentence_transformers.json"))

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    def is_text_model_for(self, head: str) -> bool:
        """Tell whether it takes texts, and has a head such as ``TokenClassification``."""
        return self.takes_texts and self.architecture.endswith(f"For{head}")

    @property
    def class_count(self) -> int:
        return len(self.config.get("id2label", ())) or int(self.config.get("num_labels", 2))

    @property
    def has_no_head(self) -> bool:
        return self.architecture.endswith("Model") and "Head" not in self.architecture

    @property
    def takes_texts(self) -> bool:
        """Whether it has a vocabulary of its own, and takes neither images nor sound."""
        return "vocab_size" in self.config and not self.read("preprocessor_config.json")

    @property
    def takes_images(self) -> bool:
        keys = self.read("preprocessor_config.json").keys()
        return bool(keys & {"image_processor_type", "image_mean", "do_resize"})


def _download(name: str, *patterns: str) -> Path:
    hub, bars = (require(f"huggingface_hub{part}", "transformers") for part in ("", ".utils"))
    try:
        with contextlib.ExitStack() as stack:
            if not bars.are_progress_bars_disabled():  # these files are tiny
                stack.callback(bars.enable_progress_bars)
                bars.disable_progress_bars()
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the Hub's client has many kinds
        reason = str(error).strip().partition("\n")[0]
        hint = "" if "/" in name else f" (its ids start with the owner, as in OWNER/{name})"
        problem = f"{name} is no file, folder or architecture, and the Hub does not give it"
        raise UserError(f"{problem}{hint}: {reason}") from error

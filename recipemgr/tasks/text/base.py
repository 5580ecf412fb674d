"""What all tasks for texts share when they run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from recipemgr.errors import UserError
from recipemgr.tasks.base import About, Answer, Task, check_count
from recipemgr.tasks.text.data import Pairs, read_texts
from recipemgr.tasks.text.tokens import TOKENIZER, Text, TextEncoder, groups

BATCH_SIZE = 32
_WINDOW = 1024  # texts that are tokenized, and grouped by length, together


class TextTask(Task):
    """Tokenizes texts, and runs them in groups for which padding costs next to nothing."""

    files = (TOKENIZER,)
    pairs: ClassVar[Pairs] = "never"

    def __init__(self, engine: Any, about: About, path: Path) -> None:
        super().__init__(engine, about, path)
        self._encoder = TextEncoder.beside(path, about["text"])

    def inputs_from(
        self, arguments: Sequence[str], file: Path | None, columns: Sequence[str]
    ) -> list[Any]:
        for argument in arguments:
            if os.path.isfile(argument) and Path(argument).suffix:  # noqa: PTH113 (any text will do)
                raise UserError(f"{argument} is a file: to read its texts, give --input-file")
        return [*arguments, *(read_texts(file, columns, self.pairs)[0] if file else ())]

    def _texts(self, inputs: Any) -> tuple[list[Text], bool]:
        """Check what the user has passed, and tell whether it is a lone input."""
        if hasattr(inputs, "columns"):  # a data frame would give the names of its columns
            raise UserError("give one column of the table, or a list of pairs, and not all of it")
        is_lone = isinstance(inputs, (str, bytes, Mapping)) or not isinstance(inputs, Iterable)
        given = [inputs] if is_lone else list(inputs)
        if self.pairs == "always" and len(given) == 2 and all(isinstance(t, str) for t in given):
            given, is_lone = [given], True
        return [self._checked(text, place) for place, text in enumerate(given)], is_lone

    def _checked(self, text: Any, place: int) -> Text:
        if isinstance(text, Mapping) and isinstance(text.get("text"), str):  # as in a pipeline
            text = (text["text"], text["text_pair"]) if "text_pair" in text else text["text"]
        if isinstance(text, str) and self.pairs != "always":
            return text
        is_pair = isinstance(text, (tuple, list, np.ndarray)) and len(text) == 2
        if is_pair and self.pairs != "never" and all(isinstance(part, str) for part in text):
            return text[0], text[1]
        wanted = {"never": "a text", "maybe": "a text or a pair", "always": "a pair of texts"}
        raise UserError(f"input {place} must be {wanted[self.pairs]}, not {text!r:.60}")

    def _outputs(
        self, texts: Sequence[Text], batch_size: int, prompt: str | None = None
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield each text's tokens and the model's output for it, in order."""
        check_count(batch_size, "batch_size")
        prompt = self._encoder.prompt() if prompt is None else prompt
        packs = getattr(self.engine, "packs_tokens", False)
        for start in range(0, len(texts), _WINDOW):
            encodings = self._encoder.encode(texts[start : start + _WINDOW], prompt)
            rows: dict[int, np.ndarray] = {}
            for group in groups([len(each) for each in encodings], batch_size, packs):
                feed = self._encoder.feed([encodings[place] for place in group], prompt)
                rows.update(zip(group, self._run(feed), strict=True))
            yield from ((encoding, rows[place]) for place, encoding in enumerate(encodings))


def beside_text(text: Text, answer: Answer) -> Answer:
    """Put the input before an answer of ``predict``."""
    shown = text if isinstance(text, str) else " | ".join(text)
    shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
    return {"input": text, **answer[0]}, f"{shown}: {answer[1]}"

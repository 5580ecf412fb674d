"""From texts to a model's inputs, with ``tokenizers``. It serves ``compress`` and ``load``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recipemgr.errors import UserError, nearest, require

TOKENIZER = "tokenizer.json"

Text = str | tuple[str, str]  # one sample: a text, or a pair of them

_CALL_TOKENS = 32  # one more call of a model costs about as much as so many tokens
_MOST_TOKENS = 4096  # in one call, which bounds the memory


class TextEncoder:
    """Tokenizes texts as the model's own tokenizer does, and cuts them to its longest length.

    Args:
        tokenizer: A ``tokenizers.Tokenizer`` that truncates, and does not pad.
        settings: What the model's file holds under ``text``: the names of its ``inputs``, its
            ``pad_id``, its ``prompts`` by name and the name of its ``default_prompt``.
    """

    def __init__(self, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self.tokenizer, self.settings = tokenizer, settings

    @classmethod
    def beside(cls, model: Path, settings: Mapping[str, Any]) -> TextEncoder:
        """Open the tokenizer that belongs to an ONNX file."""
        tokenizers, file = require("tokenizers", "transformers"), model.with_name(TOKENIZER)
        try:
            return cls(tokenizers.Tokenizer.from_file(str(file)), settings)
        except Exception as error:  # it raises no finer kind
            raise UserError(
                f"{file} is missing or damaged, and {model} needs it: {error}"
            ) from error

    def prompt(self, name: str | None = None) -> str:
        """Return the model's prompt of that name, or else its default one, which may be empty."""
        prompts, name = self.settings["prompts"], name or self.settings["default_prompt"]
        if name is not None and name not in prompts:
            problem = f"the model's prompts are {list(prompts)}, and {name!r} is not among them"
            raise UserError(problem, suggestion=nearest(name, prompts), setting="prompt_name")
        return str(prompts.get(name, ""))

    def encode(self, texts: Sequence[Text], prompt: str = "") -> list[Any]:
        """Tokenize on this thread alone, as the caller has chosen how many to use."""
        encode = self.tokenizer.encode
        try:
            return [
                encode(prompt + text)
                if isinstance(text, str)
                else encode(prompt + text[0], text[1])
                for text in texts
            ]
        except (TypeError, UnicodeError) as error:
            raise UserError(
                "a text is not valid Unicode: it holds half a surrogate pair"
            ) from error

    def feed(self, encodings: Sequence[Any], prompt: str = "") -> dict[str, np.ndarray]:
        """Make one batch, padded on the right."""
        lengths = [len(encoding) for encoding in encodings]
        names, shape = self.settings["inputs"], (len(lengths), max(1, *lengths))
        feed = {name: np.zeros(shape, np.int64) for name in names}
        feed["input_ids"][:] = self.settings["pad_id"]
        for row, (encoding, length) in enumerate(zip(encodings, lengths, strict=True)):
            feed["input_ids"][row, :length] = encoding.ids
            feed["attention_mask"][row, : length or 1] = 1  # an empty text may have no token
            if "token_type_ids" in feed:
                feed["token_type_ids"][row, :length] = encoding.type_ids
        if "pooled" in feed:  # the model leaves its prompt out of the pooling
            marks = self.tokenizer.encode(prompt).special_tokens_mask if prompt else [1]
            feed["pooled"][:, len(marks) - marks[-1] :] = 1
        return feed


def groups(lengths: Sequence[int], most: int, pads_for_free: bool) -> Iterator[list[int]]:
    """Share out texts among calls, as lists of at most ``most`` places in ``lengths``.

    Where padding costs time, a call ends once it would add more of it than a new call costs.
    """
    group: list[int] = []
    padding = 0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group:
            padding += len(group) * (lengths[place] - lengths[group[-1]])
            is_full = len(group) == most or (len(group) + 1) * lengths[place] > _MOST_TOKENS
            if is_full or (padding > _CALL_TOKENS and not pads_for_free):
                yield group
                group, padding = [], 0
        group.append(place)
    if group:
        yield group

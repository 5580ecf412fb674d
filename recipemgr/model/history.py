"""The recipes that a Hugging Face model has followed, kept as text for its saved folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

_ATTRIBUTE = "_recipes_followed"


def remember_recipes(model: nn.Module, recipes: Iterable[str]) -> None:
    """Other models are left as they are. A recipe that is attached again counts once."""
    if hasattr(type(model), "save_pretrained"):
        vars(model)[_ATTRIBUTE] = tuple(dict.fromkeys([*vars(model).get(_ATTRIBUTE, ()), *recipes]))


def recipes_followed(model: nn.Module) -> list[str]:
    """In their order, but with those of a part, such as a peft model's base, before the whole's."""
    parts = reversed(list(model.modules()))
    return list(dict.fromkeys(text for part in parts for text in vars(part).get(_ATTRIBUTE, ())))


@contextmanager
def unrecorded(model: nn.Module) -> Iterator[None]:
    """Forget the recipes that the model follows within the block, as they are parts of another."""
    before = vars(model).get(_ATTRIBUTE)
    yield
    if _ATTRIBUTE in vars(model):
        vars(model)[_ATTRIBUTE] = before or ()

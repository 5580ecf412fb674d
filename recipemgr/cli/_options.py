"""The options that several commands share, and the model that two of them name."""

from __future__ import annotations

import contextlib
import importlib
import json
import re
import shlex
import sys
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recipemgr.adapters.torchvision.flags import RULES
from recipemgr.errors import UserError

if TYPE_CHECKING:
    from torch import nn

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A file, or the name of a bundled recipe.")
]
RecipeArgs = Annotated[
    str | None, typer.Option(help="Other values for the recipe's variables: a=1,b=2 or JSON.")
]
ArchKey = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A torchvision classifier, small_cnn or lenet_300_100."),
]
Factory = Annotated[
    str | None,
    typer.Option("--model", metavar="MODULE:FACTORY", help="A function that builds your model."),
]
NumClasses = Annotated[int | None, typer.Option(min=1, help="The classes of --arch-key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def spell_flags(message: str) -> str:
    """Show the keywords in a message, `seed` or `seed=1`, as flags."""

    def spell(keyword: re.Match[str]) -> str:
        value = [shlex.quote(keyword[2].strip("'"))] if keyword[2] else []
        return " ".join([flag_name(keyword[1]), *value])

    return re.sub(rf"`({'|'.join(RULES)})(?:=([^`]+))?`", spell, message)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def build_named_model(
    arch_key: str | None, factory: str | None, num_classes: int | None
) -> nn.Module | None:
    if arch_key is not None and factory is not None:
        raise UserError("give --arch-key or --model, not both")
    if arch_key is None and num_classes is not None:
        raise UserError("--num-classes needs --arch-key")
    if arch_key is None:
        return None if factory is None else _build_from_factory(factory)
    from recipemgr.adapters.torchvision import build_model

    return build_model(arch_key, num_classes)


def _build_from_factory(factory: str) -> nn.Module:
    from torch import nn

    source, _, name = factory.rpartition(":")
    if not source or not name:
        raise UserError(f"--model: expected module:factory or file.py:factory, not {factory!r}")
    file = Path(source).absolute()
    folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path.cwd(), source)
    sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints would spoil --json
            found = attrgetter(name)(importlib.import_module(module))
            model = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise UserError(f"--model {factory}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(folder))
    if not isinstance(model, nn.Module):
        raise UserError(f"--model {factory} gives a {type(model).__name__}, not a torch.nn.Module")
    return model

"""``recipemgr train``. Its options are made from the fields of ``Flags``."""

from __future__ import annotations

import dataclasses
import inspect
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand

from recipemgr.adapters import torchvision
from recipemgr.cli._options import flag_name
from recipemgr.tasks.images.flags import TYPES, Flags, choices

# Each is a switch here, and takes a value in SparseML.
_OPTIONAL_VALUE = ("--pretrained", "--resume")


class Command(TyperCommand):
    """Lets the flags of ``_OPTIONAL_VALUE`` stand without a value, which typer cannot."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            f"{arg}=true" if arg in _OPTIONAL_VALUE and following.startswith("-") else arg
            for arg, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(ctx, filled)


def train(**flags: Any) -> None:
    """Train an image classifier by a recipe, resume, or transfer.

    \b
    recipemgr train --recipe prune-quantize --dataset digits --arch-key small_cnn --output-dir run
    recipemgr train --resume run
    recipemgr train --recipe transfer --checkpoint-path sparse.pth --dataset-path photos
    """
    if (flags["pretrained"] or "").lower() == "none":
        flags["pretrained"] = None
    if flags["resume"] == "true":
        flags["resume"] = True
    elif flags["output_dir"] is None and not (flags["resume"] or flags["test_only"]):
        flags["output_dir"] = Path()
    torchvision.train(**flags)


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Every default is None, so that ``train`` can tell which flags were given."""
    flag, text = flag_name(field.name), field.metadata["description"]
    kind, metavar = get_args(TYPES[field.name])[0], None
    if flag in _OPTIONAL_VALUE:
        kind, metavar = str, "[PATH]" if flag == "--resume" else ""
    elif allowed := choices(field.name):
        kind, metavar, text = str, "NAME", f"{text} One of {', '.join(allowed)}."
    if field.default is not None and field.default is not False:
        text += f" [default: {field.default}]"
    names = filter(None, (flag, field.metadata.get("short")))
    option = typer.Option(*names, help=text, metavar=metavar, hidden=not text)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


_PARAMETERS = [_parameter(field) for field in dataclasses.fields(Flags)]
vars(train)["__signature__"] = inspect.Signature(_PARAMETERS)
train.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}

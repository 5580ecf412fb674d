"""The options that several commands share, and the model that two of them name."""

from __future__ import annotations

import enum
import json
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from recipemgr.errors import UserError
from recipemgr.utils import files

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
    typer.Option(
        metavar="NAME", help="A torchvision model, timm/NAME, small_cnn or lenet_300_100."
    ),
]
Factory = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODULE:FACTORY", help="The function that builds your own model."
    ),
]
NumClasses = Annotated[int | None, typer.Option(min=1, help="The classes of --arch-key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Of the commands that search.
Speedup = Annotated[
    float | None,
    typer.Option(help="How many times as fast as the dense float model in ONNX Runtime."),
]
Weights = Annotated[
    Path | None,
    typer.Option("--checkpoint-path", "--weights", help="Trained weights to start from."),
]
Pretrained = Annotated[
    bool, typer.Option("--pretrained", help="Start from torchvision's or timm's weights.")
]
CropSize = Annotated[
    int | None, typer.Option(min=1, help="Side of the images. [default: the model's]")
]
Threads = Annotated[int, typer.Option(min=1, help="The threads that the file will run on.")]
CacheDir = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="Keeps measurements. [default: ~/.cache/recipemgr]"),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--text-column",
        "--image-column",
        metavar="NAME",
        help="The column of inputs. Give it twice for pairs of texts. [default: by its name]",
    ),
]
Mean = Annotated[
    tuple[float, float, float] | None,
    typer.Option(help="Subtracted from 0-1 pixels, for weights that do not say so."),
]
Deviation = Annotated[
    tuple[float, float, float] | None, typer.Option(help="Then they are divided by this.")
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]


class Runtime(enum.StrEnum):
    ENGINE = "engine"
    ONNXRUNTIME = "onnxruntime"


def cache_folder(given: Path | None) -> Path:
    return given.expanduser() if given else files.cache_folder()


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def spell_flags(message: str, settings: Iterable[str]) -> str:
    """Show the ``settings`` that a message names, as `seed` or `seed=1`, as flags."""

    def spell(keyword: re.Match[str]) -> str:
        value = [shlex.quote(keyword[2].strip("'"))] if keyword[2] else []
        return " ".join([flag_name(keyword[1]), *value])

    return re.sub(rf"`({'|'.join(settings)})(?:=([^`]+))?`", spell, message)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def architecture(arch_key: str | None, factory: str | None) -> str | None:
    """Whichever of --arch-key and --model was given."""
    if factory is None:
        return arch_key
    if arch_key is not None:
        raise UserError("give --arch-key or --model, not both")
    from recipemgr.model.factories import check_factory

    return check_factory(factory)


def build_named_model(
    arch_key: str | None, factory: str | None, num_classes: int | None
) -> nn.Module | None:
    name = architecture(arch_key, factory)
    if arch_key is None and num_classes is not None:
        raise UserError("--num-classes needs --arch-key")
    if name is None:
        return None
    if factory is not None:  # it may be any model, and needs no torchvision
        from recipemgr.model.factories import build_from_factory

        return build_from_factory(factory)
    from recipemgr.adapters.torchvision import build_model

    return build_model(name, num_classes)

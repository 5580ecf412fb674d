"""``recipemgr predict``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recipemgr.adapters import torchvision
from recipemgr.cli._options import ArchKey, AsJson, Factory, architecture, print_json
from recipemgr.utils.text import one_line


def predict(
    file: Annotated[Path, Argument(help="An ONNX file, a checkpoint, or its run's folder.")],
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="The images to classify.")],
    top: Annotated[int, Option(min=1, help="How many classes to show for each.")] = 1,
    arch_key: ArchKey = None,
    model: Factory = None,
    as_json: AsJson = False,
) -> None:
    """Classify images with a checkpoint or an ONNX file.

    \b
    recipemgr predict fast/model.onnx rex.jpg tom.jpg --top 3
    """
    paths = [image.expanduser() for image in images]
    predictions = torchvision.predict(file, paths, top, architecture(arch_key, model))
    if as_json:
        print_json([vars(prediction) for prediction in predictions])
        return
    for found in predictions:
        each = zip(found.classes, found.probabilities, strict=True)
        print(one_line(f"{found.image}: {', '.join(f'{name} {p:.1%}' for name, p in each)}"))

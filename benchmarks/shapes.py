"""A generated detection dataset, and Ultralytics set up to train on it without the network."""

from __future__ import annotations

import json
import os
import random
import shutil
from pathlib import Path
from typing import Any

import matplotlib
import yaml
from PIL import Image, ImageDraw

NAMES = ("ellipse", "rectangle", "triangle")
# Flags of YOLO.train. With amp, Ultralytics would download a model to try it on.
QUIET = {"amp": False, "plots": False, "workers": 0, "cache": "ram", "verbose": False}
_SERVICES = ("sync", "clearml", "comet", "dvc", "mlflow", "raytune", "wandb")


def offline_yolo(folder: Path) -> Any:
    """The ``YOLO`` class, with its settings in ``folder``, no analytics and no downloads."""
    config = folder / "Ultralytics"
    config.mkdir(parents=True, exist_ok=True)
    settings = dict.fromkeys(_SERVICES, False) | {"runs_dir": str(folder / "runs")}
    (config / "settings.json").write_text(json.dumps(settings))
    # Even offline, it downloads this font if its folder has none.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), config / "Arial.ttf")
    os.environ.update(YOLO_CONFIG_DIR=str(folder), YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    from ultralytics import YOLO

    return YOLO


def write_dataset(folder: Path, size: int, train: int, val: int) -> Path:
    """Write images of ``size`` pixels with their labels. Return the file that describes them."""
    for split, count in {"train": train, "val": val}.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image, lines = _scene(random.Random(f"{split} {index}"), size)
            image.save(images / f"{index}.png")
            (labels / f"{index}.txt").write_text("\n".join(lines))
    about = {"path": str(folder), "train": "images/train", "val": "images/val", "names": [*NAMES]}
    (folder / "shapes.yaml").write_text(yaml.safe_dump(about))
    return folder / "shapes.yaml"


def _scene(chance: random.Random, size: int) -> tuple[Image.Image, list[str]]:
    """One to three bright shapes, which may overlap, on dark noise."""
    noise = Image.frombytes("RGB", (size, size), chance.randbytes(3 * size * size))
    image, lines = noise.point(lambda value: value // 3), []
    draw = ImageDraw.Draw(image)
    for _ in range(chance.randint(1, 3)):
        width, height = (chance.randint(size // 5, size // 2) for _ in range(2))
        left, top = chance.randrange(size - width), chance.randrange(size - height)
        right, bottom = left + width, top + height
        name, color = chance.choice(NAMES), tuple(chance.randint(90, 255) for _ in range(3))
        if name == "triangle":
            draw.polygon([(left, bottom), (right, bottom), (left + width / 2, top)], color)
        else:
            getattr(draw, name)((left, top, right, bottom), color)
        box = (left + width / 2, top + height / 2, width, height)
        lines.append(" ".join([str(NAMES.index(name)), *(f"{value / size:.5f}" for value in box)]))
    return image, lines

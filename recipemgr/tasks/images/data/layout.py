"""Which folders of a dataset are its splits, and which its classes."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from recipemgr.errors import UserError, warn
from recipemgr.tasks.images.run_files import ARGS, BOARD, LATEST, REPORT, holds_run
from recipemgr.utils.text import abridged

_JPEG = (".jfif", ".jpeg", ".jpg")
_SUFFIXES = (*_JPEG, ".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SYSTEM_FILES = frozenset({"__macosx", "__pycache__", "@eadir", "desktop.ini", "thumbs.db"})
_OUTPUTS = (ARGS, REPORT, ".ckpt", ".onnx", ".pt", ".pth", ".safetensors")  # how their names end
# As a word of a folder's name: "Training", "seg_train", "val2017", "testset". The best come first.
_TRAIN = ("train", "training")
_VALIDATION = ("val", "valid", "validation")
_HELD_OUT = (*_VALIDATION, "test", "dev", "eval", "evaluation", "testing", "holdout")
_UNLIKELY_CLASSES = ("val", "validation", "test", "testing")
_FILLER = r"(?:[ _-]?(?:set|data|dataset|images|imgs))?"
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_TRAIN + _HELD_OUT)}){_FILLER}(?![a-z])")


def split_roots(root: Path) -> tuple[Path, Path | None]:
    """The folder of the training classes, and that of the validation classes if there is one."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder", setting="dataset_path")
    folders = _image_folders(root)
    held_out = _named(folders, _HELD_OUT)
    # Beside "bus" and "car", a folder called "train" or "bullet train" is a class.
    trains = [
        folder
        for folder in _named(folders, _TRAIN)
        if _image_folders(folder)
        and (held_out or not any(map(_is_image, _visible(folder))))
        and (held_out or folder.name.lower() in _TRAIN or len(folders) == 1)
    ]
    if not trains:
        _check_classes(root, folders)
        return root, None
    if len(trains) > 1 and trains[0].name.lower() not in _TRAIN:
        raise UserError(f"{root} has several training folders, {_quoted(trains)}: call one train")

    train = _unpacked(trains[0])
    labelled = [folder for folder in held_out if _is_labelled(_unpacked(folder), train)]
    if held_out and not labelled:
        warn(
            f"{_quoted(held_out)} in {root} has no folder for each class, so validation takes "
            "a part of the training images"
        )
    if others := [f for f in folders if f != trains[0] and f not in held_out]:
        warn(f"{root} is read as splits, so these are not used: {_quoted(others)}")
    return train, _unpacked(labelled[0]) if labelled else None


def is_test_set(split: Path) -> bool:
    """Tell whether a split's name says that it is for the final score alone."""
    return bool(_named([split], ("test", "testing", "holdout")))


def _named(folders: Sequence[Path], words: Sequence[str]) -> list[Path]:
    """The folders that have one of ``words`` in their names, those that are just the word first."""
    ranked = [
        (match[1] != folder.name.lower(), words.index(match[1]), folder)
        for folder in folders
        if (match := _SPLIT.search(folder.name.lower())) and match[1] in words
    ]
    return [folder for *_, folder in sorted(ranked)]


def _unpacked(split: Path) -> Path:
    """Unpacking ``train.zip`` often gives ``train/train/``."""
    inner = _image_folders(split)
    return inner[0] if [folder.name for folder in inner] == [split.name] else split


def _is_labelled(split: Path, train: Path) -> bool:
    """Unlabelled images lie in the split itself, in ``unknown``, or in a test set's batches."""
    names, known = _folder_names(split), _folder_names(train)
    return bool(names & known or (len(names) > 1 and _named([split], _VALIDATION)))


def _check_classes(root: Path, folders: Sequence[Path]) -> None:
    """Refuse ``folders`` as classes if they look more like splits, or like parts of a dataset."""
    if len(folders) < 2:
        return
    # Splits differ in one word only, as train2017 and val2017 do.
    rests = {f: _SPLIT.sub("", f.name.lower()) for f in _named(folders, _TRAIN + _HELD_OUT)}
    twins = [folder for folder, rest in rests.items() if [*rests.values()].count(rest) > 1]
    if len(twins) == len(folders):
        raise UserError(
            f"{_quoted(folders)} in {root} are splits, not classes: training needs a folder "
            "train, with a folder of images for each class"
        )
    inner = {folder: _folder_names(folder) for folder in folders}
    first = inner[folders[0]]
    suspects = [
        folder
        for folder, names in inner.items()
        if folder in twins
        or folder.name.lower() in _UNLIKELY_CLASSES
        or (names and folder in rests)
    ]
    arrange = f"arrange {root} as train/CLASS and val/CLASS"
    split_inside = [
        f for f, names in inner.items() if any(map(_SPLIT.fullmatch, map(str.lower, names)))
    ]
    suspects += split_inside if len(split_inside) < len(folders) else []
    are_alike = len(first) > 1 and all(names == first for names in inner.values())
    if suspects:
        raise UserError(f"{_quoted(suspects)} may be a split, not a class: {arrange}")
    if split_inside:
        warn(f"the splits inside the classes are not followed, and a new one is made: {arrange}")
    elif are_alike:
        raise UserError(
            f"each of {_quoted(folders)} has the folders {quote_names(sorted(first))}, so either "
            f"may be the classes: {arrange}"
        )


def loose_images(root: Path) -> list[str]:
    """The images of a folder that has no folders of images."""
    is_flat = root.is_dir() and not _image_folders(root)
    return [entry.path for entry in _visible(root) if _is_image(entry)] if is_flat else []


def classes_in(root: Path, output: Path | None = None) -> dict[str, list[str]]:
    """The images of each class. The folder of a run, or of ``output`` to come, is no class."""
    classes: dict[str, list[str]] = {}
    left_out: list[str] = []
    for entry in _visible(root):
        if not entry.is_dir():
            left_out += [entry.path] * _is_image(entry)
            continue
        folder = Path(entry)
        if _holds_outputs(folder):
            continue
        files = list(_walk(folder))
        has_images = any(map(_is_image, files))
        if has_images and output is not None and output.resolve() == folder.resolve():
            raise UserError(f"{folder} holds the images of a class", setting="output_dir")
        if has_images or not _leads_to_outputs(folder, output):
            paths = classes.setdefault(_normalize(entry.name), [])
            for file in files:
                (paths if _is_image(file) else left_out).append(file.path)
    if left_out and classes:
        warn(f"left out, as not an image in a class: {quote_names(left_out)}")
    return classes


def _holds_outputs(folder: Path) -> bool:
    """Whether it is the folder of ``train`` or ``compress``, whose images are plots."""
    has_model = any((folder / name).is_file() for name in (LATEST, "model.onnx"))
    return holds_run(folder) or (has_model and (folder / REPORT).is_file())


def _leads_to_outputs(folder: Path, output: Path | None) -> bool:
    if output is not None and output.resolve().is_relative_to(folder.resolve()):
        return True
    names = (name for _, _, files in os.walk(folder) for name in files)
    return folder.name == BOARD or any(name.endswith(_OUTPUTS) for name in names)


def _image_folders(root: Path) -> list[Path]:
    folders = (Path(entry) for entry in _visible(root) if entry.is_dir())
    return [folder for folder in folders if any(map(_is_image, _walk(folder)))]


def _folder_names(root: Path) -> set[str]:
    return {_normalize(folder.name) for folder in _image_folders(root)}


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """The files at any depth, outputs aside. A run may be kept in a split, beside its classes."""
    real, has_outputs = folder.resolve(), _holds_outputs(folder)
    if real not in above and not (has_outputs and above):  # a link may lead back up
        for entry in _visible(folder):
            if entry.is_dir():
                yield from _walk(Path(entry), above | {real})
            elif not has_outputs:
                yield entry


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    """The entries that are neither hidden nor system files, in one order on any file system."""
    with os.scandir(folder) as entries:
        shown = [
            e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FILES
        ]
    return sorted(shown, key=lambda entry: _normalize(entry.name))


def _normalize(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return not entry.is_dir() and Path(entry.name).suffix.lower() in _SUFFIXES


def _quoted(folders: Sequence[Path]) -> str:
    return quote_names([folder.name for folder in folders])


def quote_names(names: Sequence[str], most: int = 5) -> str:
    return abridged([f"'{name}'" for name in names], most)

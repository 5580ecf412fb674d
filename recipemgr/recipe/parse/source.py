"""Finding a recipe's text: given as it is, in a file, or bundled with the package."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from recipemgr.errors import RecipeError, nearest
from recipemgr.recipe.parse.limits import MAX_BYTES
from recipemgr.utils.files import StrPath

_SUFFIXES = (".yaml", ".yml", ".md")
# What each byte that is not UTF-8 means in Windows-1252, by the surrogate that stands for it.
_WINDOWS_1252 = dict(enumerate(bytes(range(128, 256)).decode("cp1252", "replace"), 0xDC80))


class Source(NamedTuple):
    text: str
    file: str | None


def read(source: StrPath) -> Source:
    """The text of a recipe, and the name of its file, if ``source`` is not the text itself."""
    if isinstance(source, str) and ("\n" in source or "\r" in source or source.startswith("- !")):
        _check_size(len(source), None)
        return Source(source.lstrip("\ufeff"), None)
    if not isinstance(source, (str, os.PathLike)):
        kind = type(source).__name__
        raise RecipeError(f"a recipe is a path, a bundled recipe's name or YAML text, not {kind}")
    name = os.fspath(source)
    try:
        with _locate(name).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"cannot be read: {error.strerror}", file=name[:4096]) from None
    _check_size(len(data), name)
    return Source(_decode(data).lstrip("\ufeff"), name)


def bundled_names() -> list[str]:
    return sorted(path.stem for path in _bundled_folder().glob("*.yaml"))


def _bundled_folder() -> Path:
    return Path(__file__).parents[2] / "recipes"


def _locate(name: str) -> Path:
    if not name.strip():
        raise RecipeError("the recipe is empty")
    if name.startswith("zoo:"):
        raise RecipeError("SparseZoo is gone; use a local file", file=name)
    if name in bundled_names():
        return _bundled_folder() / f"{name}.yaml"
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)
    if path.is_dir():
        raise RecipeError("this is a folder, not a recipe file", file=name)
    if not path.exists():
        raise _missing(name, path)
    if path.suffix.lower() not in _SUFFIXES:
        raise RecipeError("the name of a recipe file ends in .yaml, .yml or .md", file=name)
    return path


def _missing(name: str, path: Path) -> RecipeError:
    problem, bundled = "no such file", bundled_names()
    if "://" in name:
        problem += "; recipes are not downloaded, so save this one and give its path"
    elif path.suffix.lower() not in _SUFFIXES:
        problem += f", and no such bundled recipe (there are: {', '.join(bundled) or 'none'})"
    beside = [p.name for p in path.parent.glob("*") if p.suffix.lower() in _SUFFIXES]
    neighbour = nearest(path.name, beside)
    guess = str(path.with_name(neighbour)) if neighbour else nearest(path.stem, bundled)
    return RecipeError(problem, file=name, suggestion=guess)


def _check_size(size: int, file: str | None) -> None:
    if size > MAX_BYTES:
        limit = f"{MAX_BYTES // 2**20} MiB"
        raise RecipeError(f"the recipe is too large: the limit on its size is {limit}", file=file)


def _decode(data: bytes) -> str:
    # JSON's rule is YAML's too: UTF-8, -16 or -32, told by a byte order mark or by zero bytes.
    encoding = json.detect_encoding(data)
    # A Windows editor may have touched only one line, so the rest must still read as UTF-8.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return data.decode(encoding, errors).translate(_WINDOWS_1252)

"""Building a user's model from the name of the function that makes it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from torch import nn

from recipemgr.errors import UserError
from recipemgr.model.calling import copy_model


def is_factory(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def check_factory(factory: object) -> str:
    source, _, name = str(factory).rpartition(":")
    if not (is_factory(factory) and source and name):
        problem = f"expected module:factory or file.py:factory, not {factory!r:.80}"
        raise UserError(problem, setting="model")
    return str(factory)


def refuse_stored_factory(name: object, file: Path, setting: str = "model") -> None:
    if is_factory(name):
        raise UserError(
            f"{file} was made with your own model, and a file is never trusted to name code to "
            f"run: give `{setting}={name}` again"
        )


def build_from_factory(factory: str) -> nn.Module:
    """This runs the user's code, so ``factory`` must never come from a stored file."""
    source, _, name = check_factory(factory).rpartition(":")
    file = Path(source).expanduser().absolute()
    is_file = file.suffix == ".py"
    folder = file.parent if is_file else Path.cwd()
    sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints would spoil --json
            module = _import_file(file) if is_file else importlib.import_module(source)
            found = attrgetter(name)(module)
            model = copy_model(found, "building") if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise UserError(f"{factory}: {type(error).__name__}: {error}", setting="model") from error
    finally:
        sys.path.remove(str(folder))
    if not isinstance(model, nn.Module):
        problem = f"{factory} gives a {type(model).__name__}, not a torch.nn.Module"
        raise UserError(problem, setting="model")
    return model


def _import_file(file: Path) -> ModuleType:
    """Import that very file, even if a module of its name has come from elsewhere."""
    module = importlib.import_module(file.stem)
    if Path(getattr(module, "__file__", None) or "").resolve() != file.resolve():
        spec = importlib.util.spec_from_file_location(file.stem, file)
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module

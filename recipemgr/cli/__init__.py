"""The command line: it parses, calls and prints."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Sequence
from inspect import signature
from typing import Annotated, NoReturn

import typer

from recipemgr.cli import (
    benchmark,
    check,
    compress,
    export,
    init,
    inspect,
    plan,
    predict,
    schema,
    train,
)
from recipemgr.cli._options import flag_name, spell_flags
from recipemgr.errors import UserError, printable
from recipemgr.utils.version import __version__

__all__ = ["main"]

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain text: it starts sooner, and brackets stay brackets
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"recipemgr {__version__}")
        raise typer.Exit


@_app.callback()
def _recipemgr(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Prune, quantize and schedule a PyTorch model from one YAML recipe."""


_COMMANDS = (
    compress.compress,
    predict.predict,
    train.train,
    export.export,
    benchmark.benchmark,
    check.check,
    plan.plan,
    init.init,
    inspect.inspect,
    schema.schema,
)
for _command in _COMMANDS:
    _app.command(cls=train.Command if _command is train.train else None)(_command)

# The keywords that a message may name. Those of the library's functions are among them.
SETTINGS = [*signature(train.train).parameters, *signature(compress.compress).parameters, "weights"]
_ONLY_WITH_TORCH = (
    "torch",
    "pydantic",
    "yaml",
    "markdown_it",
    "regex",
    "safetensors",
    "simpleeval",
)


def main(args: Sequence[str] | None = None) -> None:
    """Run one command, and exit: with status 2 after a user's mistake."""
    usual_format, warnings.formatwarning = warnings.formatwarning, _short_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a user's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _app(args, prog_name="recipemgr")
    except UserError as error:
        error.setting = error.setting and flag_name(error.setting)
        _fail(spell_flags(str(error), SETTINGS))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        if error.name not in _ONLY_WITH_TORCH:
            raise
        _fail(f"this needs {error.name}: run `pip install .` in a clone of recipemgr")
    finally:
        warnings.formatwarning = usual_format


def _short_warning(message: Warning | str, *place: object, **more: object) -> str:
    return f"warning: {printable(spell_flags(str(message), SETTINGS))}\n"


def _fail(message: str) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    raise SystemExit(2)

"""``recipemgr inspect``."""

from __future__ import annotations

import math
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from recipemgr.cli._options import AsJson, print_json
from recipemgr.errors import printable
from recipemgr.utils.text import one_line


def inspect(
    file: Annotated[Path, typer.Argument(help="A checkpoint, a compact file or an ONNX file.")],
    as_json: AsJson = False,
) -> None:
    """Show a saved model's sparsity, bits, phase, recipe and size."""
    from recipemgr.storage.reading import read

    saved = read(file)
    size, report = saved.path.stat().st_size, saved.report
    # After a one-shot recipe the epoch is infinite.
    epoch = (
        saved.epoch if isinstance(saved.epoch, (int, float)) and saved.epoch < math.inf else None
    )
    about = {"file": str(saved.path), "kind": saved.kind, "size": size, "arch_key": saved.arch_key}
    about |= {"epoch": epoch, "phase": saved.phase}
    if as_json:
        print_json({**about, "recipe": saved.recipe, **report.to_dict()})
        return
    about["size"] = f"{size / 1e6:.3g} MB ({size:,} bytes)"
    if epoch is not None:
        about |= {"epoch": f"{epoch:g}", "phase": saved.phase or "between phases"}
    for name, value in about.items():
        if value is not None:
            print(f"{name + ':':9} {one_line(str(value))}")
    print(f"\n{report}")
    if saved.recipe:
        print(f"\nrecipe:\n{textwrap.indent(printable(str(saved.recipe)).rstrip(), '  ')}")

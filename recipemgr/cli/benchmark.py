"""``recipemgr benchmark``."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recipemgr.cli._options import AsJson, print_json
from recipemgr.errors import UserError
from recipemgr.utils.text import counted, one_line


def benchmark(
    file: Annotated[Path, Argument(help="An ONNX file, or a folder of compress.")],
    batch_size: Annotated[
        int | None, Option("--batch-size", "-b", min=1, help="[default: 1]")
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        Option(
            "--input-shape",
            "--input-shapes",
            metavar="[NAME=]1,3,224,224",
            help="Once for each input to set. [default: 224 px, or 128 tokens, where it may vary]",
        ),
    ] = None,
    threads: Annotated[int, Option(min=1, help="For each runtime.")] = 1,
    seconds: Annotated[float, Option(min=0, help="How long to measure.")] = 2.0,
    layers: Annotated[bool, Option(help="Show what runs where, and its time.")] = True,
    as_json: AsJson = False,
) -> None:
    """Time an ONNX file in the engine, in ONNX Runtime and, if installed, in OpenVINO.

    \b
    recipemgr benchmark model.onnx
    recipemgr benchmark model.onnx --batch-size 8 --threads 2 --no-layers
    recipemgr benchmark text.onnx --input-shape input_ids=1,64 --json
    """
    from recipemgr.engine import Engine, compare, made_up_inputs
    from recipemgr.tasks.loading import onnx_in

    if not math.isfinite(seconds):
        raise UserError(f"--seconds must be a finite number, not {seconds}")
    file = onnx_in(file) or file.expanduser()
    engine = Engine(file, threads)
    shapes = _shapes(input_shape or [], [value.name for value in engine.get_inputs()])
    feeds = made_up_inputs(engine.get_inputs(), batch_size, shapes)
    found = compare(engine, file, feeds, threads, seconds)
    speedup = found.runtime / found.engine
    inputs = {name: list(array.shape) for name, array in feeds.items()}
    if as_json:
        print_json(
            {
                "file": str(file),
                "inputs": inputs,
                "threads": threads,
                "target": found.profile.target,
                "engine_ms": 1000 * found.engine,
                "onnxruntime_ms": 1000 * found.runtime,
                "openvino_ms": found.openvino and 1000 * found.openvino,
                "speedup": speedup,
                "relative_error": found.error,
                "layers": [dataclasses.asdict(row) for row in found.profile.rows],
            }
        )
        return
    if layers:
        print(f"{found.profile}\n")
    given = ", ".join(f"{name} {shape}" for name, shape in inputs.items())
    print(one_line(f"{file} on {given}, {counted(threads, 'thread')}"))
    print(f"ONNX Runtime: {1000 * found.runtime:9.3f} ms")
    summary = f"{speedup:.2f} times as fast"
    if found.openvino:
        print(f"OpenVINO:     {1000 * found.openvino:9.3f} ms")
        summary += f" as ONNX Runtime, and {found.openvino / found.engine:.2f} as OpenVINO"
    print(f"engine:       {1000 * found.engine:9.3f} ms, {summary}")
    print(f"Its outputs differ from ONNX Runtime's by a relative L2 error of {found.error:.2g}.")


def _shapes(given: Sequence[str], inputs: Sequence[str]) -> dict[str, list[int]]:
    """Shapes with no name go to the inputs in order, also as DeepSparse's ``[1,128],[1,128]``."""
    shapes, unnamed = {}, list(inputs)
    for text in (part for option in given for part in re.split(r"(?<=\])\s*,", option)):
        name, _, sizes = text.rpartition("=")
        numbers = re.split(r"\s*[,x]\s*", sizes.strip("[]() "))
        if not all(number.isdecimal() and int(number) for number in numbers):
            raise UserError(f"--input-shape: expected sizes such as 1,3,224,224, not {text!r}")
        if not name and not unnamed:
            raise UserError(f"--input-shape: the model has only {counted(len(inputs), 'input')}")
        name = name.strip() or unnamed[0]
        if name in shapes:
            raise UserError(f"--input-shape: {name!r} is given twice")
        shapes[name] = list(map(int, numbers))
        unnamed = [other for other in unnamed if other != name]
    return shapes

"""Timing a file in the engine, in ONNX Runtime and in OpenVINO, on made-up inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from recipemgr.engine.kernels.views import Array
from recipemgr.engine.runtime.profile import Profile
from recipemgr.engine.runtime.regions import run_session
from recipemgr.engine.runtime.signature import ValueInfo
from recipemgr.engine.session import Engine
from recipemgr.errors import MissingExtraError, UserError, nearest, warn
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_runtime import open_session
from recipemgr.utils.openvino import open_in_openvino
from recipemgr.utils.timing import in_turns

_USUAL_SIDE, _USUAL_LENGTH = 224, 128  # of an image, and of a sequence


@dataclass(frozen=True)
class Comparison:
    """The median seconds of a call in each runtime.

    Attributes:
        openvino: None if it is not installed, or cannot run the file.
        error: The relative L2 distance between the engine's outputs and ONNX Runtime's.
    """

    engine: float
    runtime: float
    openvino: float | None
    error: float
    profile: Profile


def made_up_inputs(
    inputs: Sequence[ValueInfo], batch_size: int | None, shapes: Mapping[str, Sequence[int]]
) -> dict[str, Array]:
    """Make normal noise for floats, and ones for the rest, which suit both tokens and masks."""
    names = [value.name for value in inputs]
    for name in shapes.keys() - set(names):
        raise UserError(f"the model has no input {name!r}", suggestion=nearest(name, names))
    named_sizes = {
        axis: size
        for value in inputs
        for axis, size in zip(value.shape, shapes.get(value.name, ()), strict=False)
        if isinstance(axis, str)
    }
    random, feeds = np.random.default_rng(0), {}
    for value in inputs:
        if value.dtype is None:
            raise UserError(f"cannot make up the input {value.name!r}, which is a {value.type}")
        shape = list(shapes.get(value.name) or _usual_shape(value, named_sizes, batch_size))
        filled = random.standard_normal if value.dtype.kind == "f" else np.ones
        try:
            feeds[value.name] = filled(shape).astype(value.dtype)
        except (MemoryError, ValueError) as error:
            raise UserError(f"cannot make up {value.name!r} of shape {shape}: {error}") from error
    if batch_size and not any(array.shape[:1] == (batch_size,) for array in feeds.values()):
        given = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
        raise UserError(f"a batch of {batch_size} does not fit the inputs' fixed shapes: {given}")
    return feeds


def _usual_shape(value: ValueInfo, named: Mapping[str, int], batch_size: int | None) -> list[int]:
    others = _USUAL_SIDE if len(value.shape) > 3 else _USUAL_LENGTH
    usual = [batch_size or 1, *[others] * len(value.shape)]
    return [
        axis if isinstance(axis, int) else named.get(axis or "", default)
        for axis, default in zip(value.shape, usual, strict=False)
    ]


def compare(
    engine: Engine, path: StrPath, feeds: Mapping[str, Array], threads: int, seconds: float
) -> Comparison:
    """Time the engine and the other runtimes in turns, on the same file and inputs."""
    session = open_session(path, threads, shares_cores=True)
    outputs = zip(engine.run(None, feeds), run_session(session, None, feeds), strict=True)
    errors = [_distance(*pair) for pair in outputs if isinstance(pair[0], np.ndarray)]
    runs = [lambda: engine.run(None, feeds), lambda: session.run(None, feeds)]
    ours, theirs, *others = in_turns([*runs, *_in_openvino(path, feeds, threads)], seconds)
    error, profile = max(errors, default=0.0), engine.profile(**feeds)
    return Comparison(ours, theirs, next(iter(others), None), error, profile)


def _in_openvino(
    path: StrPath, feeds: Mapping[str, Array], threads: int
) -> list[Callable[[], object]]:
    """Return a call of the file in OpenVINO, or nothing if that cannot be timed."""
    try:
        run = open_in_openvino(path, threads, like=feeds)
        run(feeds)
    except MissingExtraError:
        return []
    except Exception as error:  # its errors have no base of their own
        warn(f"OpenVINO cannot run this file: {str(error).strip().splitlines()[-1]}")
        return []
    return [lambda: run(feeds)]


def _distance(ours: Array, theirs: Array) -> float:
    if ours.shape != theirs.shape or ours.dtype.kind not in "fiub":
        return float(not np.array_equal(ours, theirs))
    ours, theirs = (np.nan_to_num(a.astype(np.float32)).astype(float) for a in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))

"""Loggers with SparseML's names and arguments, for ``loggers=``."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError, require, warn
from recipemgr.utils.files import StrPath
from recipemgr.utils.text import one_line

_FIELDS = ("tag", "value", "values", "step", "wall_time", "level")


class _Logger:
    def __init__(self, name: str, enabled: bool) -> None:
        self.name, self.enabled = name, enabled

    def log_scalar(
        self,
        tag: str,
        value: float,
        step: int | None = None,
        wall_time: float | None = None,
        level: int | None = None,
    ) -> bool:
        """Log one value, and say whether the logger is enabled."""
        if self.enabled:
            self._write(tag, float(value), step, wall_time or time.time(), level)
        return self.enabled

    def log_scalars(self, tag: str, values: Mapping[str, float], *args: Any, **kwargs: Any) -> bool:
        """Log each value as ``tag/key``. The other arguments are those of ``log_scalar``."""
        for key, value in values.items():
            self.log_scalar(f"{tag}/{key}", value, *args, **kwargs)
        return self.enabled

    def _write(
        self, tag: str, value: float, step: int | None, wall_time: float, level: int | None
    ) -> None:
        raise NotImplementedError


class PythonLogger(_Logger):
    """Writes a line through ``logging`` for each value that has changed since its last line.

    Args:
        logger: Where to write. By default ``recipemgr.progress``, which prints to stderr unless
            you have configured ``logging``.
        log_level: The level of the lines. By default, INFO.
        name: A name of your choice.
        enabled: Whether it logs. It may be changed at any time.

    Raises:
        UserError: ``logger`` is no logger, or ``log_level`` is no level.

    Example:
        >>> manager.initialize_loggers([PythonLogger()])  # doctest: +SKIP
    """

    def __init__(
        self,
        logger: logging.Logger | None = None,
        log_level: int | None = None,
        name: str = "python",
        enabled: bool = True,
    ) -> None:
        super().__init__(name, enabled)
        if logger is not None and not hasattr(logger, "log"):
            raise UserError(f"logger must be a logging.Logger, not {logger!r:.80}")
        if not isinstance(log_level, int | None):
            raise UserError(
                f"the log level must be one such as logging.INFO, not {log_level!r:.80}"
            )
        self._level = log_level or logging.INFO
        self._latest: dict[str, float] = {}
        self.logger = logger or logging.getLogger("recipemgr.progress")
        if logger is None:
            self.logger.setLevel(min(self._level, self.logger.getEffectiveLevel()))
            if not self.logger.hasHandlers():
                self.logger.addHandler(logging.StreamHandler())

    def _write(
        self, tag: str, value: float, step: int | None, wall_time: float, level: int | None
    ) -> None:
        if self._latest.get(tag) != value:
            self._latest[tag] = value
            when = "" if step is None else f"step {step}: "
            self.logger.log(level or self._level, "%s%s %g", when, one_line(tag), value)


class TensorBoardLogger(_Logger):
    """Writes each value as a TensorBoard scalar. Needs the ``vision`` extra, or ``writer``.

    Args:
        log_path: The folder to write to. By default, ``tensorboard``.
        writer: A ``SummaryWriter`` to use instead.
        name: A name of your choice.
        enabled: Whether it logs. It may be changed at any time.

    Raises:
        UserError: Both ``log_path`` and ``writer`` are given, or one is not what its name says.

    Example:
        >>> manager.initialize_loggers([TensorBoardLogger("runs/pruning")])  # doctest: +SKIP
    """

    def __init__(
        self,
        log_path: StrPath | None = None,
        writer: Any = None,
        name: str = "tensorboard",
        enabled: bool = True,
    ) -> None:
        super().__init__(name, enabled)
        if log_path is not None and writer is not None:
            raise UserError("a writer has its own folder: give log_path or writer, not both")
        if not isinstance(log_path, str | os.PathLike | None):
            raise UserError(f"log_path must be a folder, not a {type(log_path).__name__}")
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise UserError(f"writer must be a SummaryWriter, not a {type(writer).__name__}")
        self._folder = Path(log_path or "tensorboard").expanduser()
        self._writer = writer

    @property
    def writer(self) -> Any:
        """The ``SummaryWriter``. Its folder is created on first use."""
        if self._writer is None:
            tensorboard = require("torch.utils.tensorboard", "vision")
            self._writer = tensorboard.SummaryWriter(str(self._folder))
        return self._writer

    def _write(
        self, tag: str, value: float, step: int | None, wall_time: float, level: int | None
    ) -> None:
        self.writer.add_scalar(tag, value, step, wall_time)

    def flush(self) -> None:
        """Write out what is still buffered. A manager does this when it finalizes."""
        if self._writer is not None:
            self._writer.flush()


class SparsificationGroupLogger(_Logger):
    """Passes each value to several places.

    Args:
        lambda_func: A function to call with those that it takes of ``tag``, ``value``,
            ``values`` (always None), ``step``, ``wall_time`` and ``level``: by these names if it
            has them, or else in this order.
        python: True, or a ``logging.Logger``, for a ``PythonLogger``.
        python_log_level: The level of that logger's lines.
        tensorboard: True, a folder or a ``SummaryWriter``, for a ``TensorBoardLogger``.
        wandb_: True to log to the present run of Weights & Biases, or keywords for ``wandb.init``.
        name: A name of your choice.
        enabled: Whether it logs. It may be changed at any time.

    Raises:
        UserError: An argument is not of a kind listed here.

    Example:
        >>> logger = SparsificationGroupLogger(lambda tag, value: print(tag, value))
        >>> logger.log_scalar("loss", 0.5)
        loss 0.5
        True
    """

    def __init__(
        self,
        lambda_func: Callable[..., object] | None = None,
        python: bool | logging.Logger | None = None,
        python_log_level: int = logging.INFO,
        tensorboard: Any = None,
        wandb_: bool | Mapping[str, Any] | None = None,
        name: str = "sparsification",
        enabled: bool = True,
    ) -> None:
        super().__init__(name, enabled)
        self.loggers: list[_Logger] = []
        if lambda_func is not None:
            self.loggers.append(_FunctionLogger(lambda_func))
        if python:
            self.loggers.append(PythonLogger(None if python is True else python, python_log_level))
        if hasattr(tensorboard, "add_scalar"):
            self.loggers.append(TensorBoardLogger(writer=tensorboard))
        elif tensorboard:
            self.loggers.append(TensorBoardLogger(None if tensorboard is True else tensorboard))
        if wandb_ and importlib.util.find_spec("wandb") is None:
            warn("wandb is not installed, so nothing is logged to it")
        elif wandb_:
            self.loggers.append(_WandbLogger(None if wandb_ is True else wandb_))

    def _write(
        self, tag: str, value: float, step: int | None, wall_time: float, level: int | None
    ) -> None:
        for logger in self.loggers:
            logger.log_scalar(tag, value, step, wall_time, level)

    def flush(self) -> None:
        """Write out what is still buffered. A manager does this when it finalizes."""
        flush_all(self.loggers)


class _FunctionLogger(_Logger):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__("lambda", enabled=True)
        if not callable(function):
            raise UserError(f"lambda_func must be a function, not a {type(function).__name__}")
        self._function = function
        self._by_position, self._by_name = _fields_taken_by(function)

    def _write(
        self, tag: str, value: float, step: int | None, wall_time: float, level: int | None
    ) -> None:
        entry = (tag, value, None, step, wall_time, level or logging.INFO)
        named = {k: v for k, v in zip(_FIELDS, entry, strict=True) if k in self._by_name}
        self._function(*entry[: self._by_position], **named)


def _fields_taken_by(function: Callable[..., object]) -> tuple[int, list[str]]:
    """How many fields it takes in order, or else which by name. Scripts' functions differ."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a builtin, such as print
        return len(_FIELDS), []
    takes_all = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
    named = [field for field in _FIELDS if takes_all or field in signature.parameters]
    for count, names in [(0, named), *((count, []) for count in range(len(_FIELDS), 0, -1))]:
        with suppress(TypeError):
            if signature.bind(*_FIELDS[:count], **dict.fromkeys(names)).arguments:
                return count, names
    raise UserError(f"lambda_func{signature} cannot be called with {', '.join(_FIELDS)}")


class _WandbLogger(_Logger):
    def __init__(self, init_keywords: Mapping[str, Any] | None) -> None:
        super().__init__("wandb", enabled=True)
        self._wandb = importlib.import_module("wandb")
        if init_keywords or self._wandb.run is None:
            self._wandb.init(**(init_keywords or {}))

    def _write(
        self, tag: str, value: float, step: int | None, wall_time: float, level: int | None
    ) -> None:
        self._wandb.log({tag: value}, step=step)


def flush_all(loggers: list[Any]) -> None:
    for logger in loggers:
        if hasattr(logger, "flush"):
            logger.flush()

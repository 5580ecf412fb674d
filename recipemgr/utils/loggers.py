"""Loggers with SparseML's names and arguments, for ``loggers=``."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from recipemgr.errors import UserError, require, warn
from recipemgr.utils.files import StrPath
from recipemgr.utils.text import one_line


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
        UserError: Both ``log_path`` and ``writer`` are given.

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
        lambda_func: A function to call with those that it takes of the keywords ``tag``,
            ``value``, ``values`` (always None), ``step``, ``wall_time`` and ``level``.
        python: True, or a ``logging.Logger``, for a ``PythonLogger``.
        python_log_level: The level of that logger's lines.
        tensorboard: True, a folder or a ``SummaryWriter``, for a ``TensorBoardLogger``.
        wandb_: True to log to the present run of Weights & Biases, or keywords for ``wandb.init``.
        name: A name of your choice.
        enabled: Whether it logs. It may be changed at any time.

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
        self._function = function
        # Scripts' functions differ, as SparseML's releases added keywords.
        self._taken = inspect.signature(function).parameters
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in self._taken.values())

    def _write(
        self, tag: str, value: float, step: int | None, wall_time: float, level: int | None
    ) -> None:
        entry = {"tag": tag, "value": value, "values": None, "step": step}
        entry |= {"wall_time": wall_time, "level": level or logging.INFO}
        self._function(**{k: v for k, v in entry.items() if self._takes_all or k in self._taken})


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

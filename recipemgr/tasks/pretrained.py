"""Loading the weights of a Transformers model, and what goes with them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from recipemgr.errors import UserError, require
from recipemgr.tasks.hub import ModelFiles
from recipemgr.utils.text import abridged


def load_part(files: ModelFiles, auto_class: str, **options: Any) -> Any:
    """Call ``from_pretrained`` of a class of Transformers, such as ``AutoTokenizer``."""
    transformers = require("transformers", "transformers")
    options |= {"subfolder": files.subfolder, "trust_remote_code": files.trust_remote_code}
    try:
        with _quietly(transformers.logging):
            return getattr(transformers, auto_class).from_pretrained(files.name, **options)
    except Exception as error:  # each of its loaders, and the Hub's client, has its own kinds
        if "trust_remote_code" in str(error) and not files.trust_remote_code:
            raise _untrusted(files) from error
        reason = str(error).strip().partition("\n")[0]
        if "model.safetensors" in reason:  # as for a repository that holds only ONNX
            reason += " Compressing needs the PyTorch weights: give the original model"
        raise UserError(f"{auto_class} cannot load {files.name}: {reason}") from error


def load_model(files: ModelFiles, auto_class: str, needs_head: bool = True) -> Any:
    """Load a model in float32. Refuse one with a part that was not trained.

    Unless it ``needs_head``, it may lack its pooler, which is then removed.
    """
    if auto_class in files.config.get("auto_map", ()) and not files.trust_remote_code:
        raise _untrusted(files)  # Transformers might silently build a class of its own instead
    if (files.folder / "recipemgr.state").is_file():  # it may have lost heads or channels
        return _load_saved(files, auto_class, needs_head)
    model, found = load_part(files, auto_class, output_loading_info=True)
    missing = sorted(key for key in found["missing_keys"] if needs_head or "pooler." not in key)
    if missing:
        raise UserError(
            f"{files.name} has no weights for {abridged(missing)}, so it was not trained for this "
            "task: fine-tune it first, or give another `task`"
        )
    if found["missing_keys"]:
        drop_pooler(model)
    return model.float().eval()


def _load_saved(files: ModelFiles, auto_class: str, needs_head: bool) -> Any:
    from recipemgr.adapters.transformers import load_pretrained

    model_class = getattr(require("transformers", "transformers"), auto_class)
    model = load_pretrained(files.fetch(""), model_class, trust_remote_code=files.trust_remote_code)
    if needs_head and type(model).__name__ != files.architecture:
        raise UserError(f"{files.name} is a {files.architecture}, and not trained for this task")
    return model.float().eval()


def drop_pooler(model: Any) -> None:
    """Remove the layer that BERT and its kin put on their first token, where nothing reads it."""
    if "add_pooling_layer" in inspect.signature(type(model).__init__).parameters:
        model.pooler = None


def _untrusted(files: ModelFiles) -> UserError:
    return UserError(
        f"{files.name} needs code of its own: if you trust it, give `trust_remote_code`"
    )


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    """Hide the report of missing weights, which we judge ourselves, and keep bars out of logs."""
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield

"""Every private API of torch that recipemgr uses.

``tests/model/test_torch_compat.py`` has a test for each, which fails by name when torch changes
it. That includes the private attributes of ``nn.Module`` and ``Tensor`` that are read in place.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import platform
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils import _python_dispatch, _pytree

# Keeps torch.compile out of code that reads the clock, or each step would recompile. It is
# torch.compiler.disable without the second that it takes to import the compiler.
uncompiled = _disable_dynamo

# How torch.export takes inputs apart, classes that users have registered included.
pytree = _pytree

# Sees each operator that runs, below autograd and inside scripted code too.
TorchDispatchMode = _python_dispatch.TorchDispatchMode

# Within it, no function mode and no tensor subclass sees torch's functions.
DisableTorchFunction = torch._C.DisableTorchFunction

Conv = nn.modules.conv._ConvNd
BatchNorm = nn.modules.batchnorm._BatchNorm
RunningNorm = nn.modules.batchnorm._NormBase  # batch norms and instance norms


def force_eager() -> AbstractContextManager[Any]:
    """Run compiled code eagerly. If the compiler was never imported, there is none."""
    compiled = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()


def drop_compiled_call(module: nn.Module) -> None:
    """Undo ``module.compile()``."""
    module._compiled_call_impl = None


def in_backward_pass() -> bool:
    """Whether autograd is running, as it is when a checkpointed forward pass is repeated."""
    return torch._C._current_graph_task_id() != -1


ReplicaId = tuple[int, int]
_replica_numbers = itertools.count()


def replica_id(module: nn.Module) -> ReplicaId | None:
    """None, unless DataParallel made ``module``. Ids sort as the parts of the batch do."""
    if not getattr(module, "_is_replica", False):
        return None
    # The threads end in any order, but are made, and so numbered, in that of the parts.
    thread = re.match(r"Thread-(\d+)", threading.current_thread().name)
    fresh = int(thread[1]) if thread else 0, next(_replica_numbers)
    known: ReplicaId = vars(module).setdefault("_replica_id", fresh)
    return known


def checkpoint_scope() -> object:
    """A value that changes on entering a checkpointed function that will be run again."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    is_checkpoint = getattr(pack, "__module__", None) == "torch.utils.checkpoint"
    # The reentrant kind runs inside an autograd function, which turns forward gradients off.
    is_reentrant = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return pack if is_checkpoint else None, is_reentrant


def function_modes() -> list[Any]:
    """This thread's ``TorchFunctionMode`` objects, outermost first."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def gradient_hooks(param: Tensor) -> list[Callable[..., Any]]:
    """The hooks that ``register_post_accumulate_grad_hook`` has added."""
    return list((param._post_accumulate_grad_hooks or {}).values())


def optimizer_step_depth() -> int:
    """How many calls of an optimizer's ``step`` are in progress: 2 within ``super().step()``."""
    # The function that torch puts around each class's step, and that calls the hooks.
    wrapper = torch.optim.Optimizer.profile_hook_step(len).__code__
    return sum(frame.f_code is wrapper for frame, _ in traceback.walk_stack(sys._getframe()))


def in_distributed_checkpoint() -> bool:
    """Whether ``torch.distributed.checkpoint`` is among the callers."""
    modules = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("torch.distributed.checkpoint") for name in modules)


def is_view(value: Any) -> bool:
    return getattr(value, "_base", None) is not None


def output_shape(grad_fn: Any, index: int = 0) -> list[int]:
    """The shape of an output of the operation that an autograd node differentiates."""
    return list(grad_fn._input_metadata[index].shape)


def cat_axis(grad_fn: Any) -> int:
    """The axis of a ``torch.cat``, from its autograd node, which stores it unsigned."""
    return ctypes.c_int64(grad_fn._saved_dim).value % len(output_shape(grad_fn))


def shut_down_workers(batches: Any) -> None:
    """End the worker processes behind the iterator of a ``DataLoader``."""
    batches._shutdown_workers()


def cpu_has_bfloat16() -> bool:
    """Tell whether the CPU multiplies in bfloat16 itself. On x86, oneDNN would also emulate it."""
    if platform.machine() in ("aarch64", "arm64"):
        is_available = torch.backends.mkldnn.is_available()
        return bool(is_available and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported()


def quick_products() -> AbstractContextManager[None]:
    """Multiply float32 matrices in oneDNN, which on AMD's CPUs is nearly twice as fast as MKL.

    Torch hands them over only if they may be rounded to bfloat16. So this does nothing where they
    would then be rounded, as on a GPU or with AMX, or if the user has chosen a precision.
    """
    is_default = all(settings.fp32_precision == "none" for settings in _matmul_settings())
    return _allowing_bfloat16() if is_default and _stays_exact() else nullcontext()


def _matmul_settings() -> list[Any]:
    return [torch.backends.mkldnn.matmul, torch.backends.cuda.matmul]  # type: ignore[attr-defined]


@contextmanager
def _allowing_bfloat16() -> Iterator[None]:
    torch.set_float32_matmul_precision("medium")  # set for oneDNN alone, its getter would raise
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for settings in _matmul_settings():
            settings.fp32_precision = "none"


@functools.cache
def _stays_exact() -> bool:
    may_round = torch.accelerator.is_available() or torch.cpu._is_amx_tile_supported()
    if may_round or not torch.cpu._is_avx512_bf16_supported():
        return False
    fine = torch.full((256, 256), 1 + 2**-12, dtype=torch.float32, device="cpu")
    with _allowing_bfloat16(), torch.autocast("cpu", enabled=False):
        return bool((fine @ fine).min() > len(fine))

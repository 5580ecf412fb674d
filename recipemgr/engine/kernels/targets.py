"""The instruction sets that there are kernels for, and which of them this CPU has."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm
import numpy as np

_USUAL_CACHE = 2**15


@dataclass(frozen=True)
class Target:
    """An instruction set.

    Attributes:
        features: What the CPU must have, by LLVM's names. Code uses nothing else.
        lanes: The floats in a vector.
        registers: The number of vector registers.
        dot: How four products of bytes are added into 32 bits. ``pairs`` adds two at a time
            in 16 bits, which can saturate. None leaves INT8 layers to ONNX Runtime.
        cache: The bytes of a core's first-level data cache.
        amx: Whether the CPU and the system offer AMX, which multiplies bytes far faster.
        quick_shuffles: Whether a core does several shuffles a cycle, as AMD's do.
    """

    name: str
    triple: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    dot: Literal["vnni", "pairs", "sdot"] | None
    cache: int = _USUAL_CACHE
    amx: bool = False
    quick_shuffles: bool = False

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


def _triple(architecture: str) -> str:
    """Prefer the system's own triple for its architecture, as it decides how calls are made."""
    host: str = llvm.get_process_triple()
    is_host = host.replace("arm64", "aarch64").startswith(architecture)
    return host if is_host else f"{architecture}-unknown-linux-gnu"


_X86, _ARM = _triple("x86_64"), _triple("aarch64")
_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# The best comes first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512-vbmi", _X86, (*_AVX512, "avx512vnni", "avx512vbmi"), 16, 32, "vnni"),
        Target("avx512-vnni", _X86, (*_AVX512, "avx512vnni"), 16, 32, "vnni"),
        Target("avx512", _X86, _AVX512, 16, 32, "pairs"),
        Target("avx2-vnni", _X86, (*_AVX2, "avxvnni"), 8, 16, "vnni"),
        Target("avx2", _X86, _AVX2, 8, 16, "pairs"),
        Target("neon-dotprod", _ARM, ("neon", "dotprod"), 4, 32, "sdot"),
        Target("neon", _ARM, ("neon",), 4, 32, None),
    )
}


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """List the targets that this CPU can run, best first. Any other would abort the process."""
    triple = llvm.get_process_triple()
    try:
        llvm.check_jit_execution()
        present = _arm_features() if triple == _ARM else _x86_features()
    except (OSError, RuntimeError):  # the system forbids generated code, or the CPU is unknown
        return ()
    usable = (t for t in TARGETS.values() if t.triple == triple and present >= set(t.features))
    is_zen = llvm.get_host_cpu_name().startswith("znver")
    return tuple(
        dataclasses.replace(
            target,
            features=(*target.features, *present & {"prfchw"}),  # to prefetch for writing
            cache=_cache_size(),
            amx="amx-int8" in present and "avx512vbmi" in target.features and _may_use_amx(),
            quick_shuffles=is_zen,
        )
        for target in usable
    )


def _may_use_amx() -> bool:
    """Ask Linux for the tile registers, which a process may not touch before that."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    call = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*call)


def _x86_features() -> set[str]:
    return {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}


def _arm_features() -> set[str]:
    """Ask numpy, which looks for the dot product on every system. LLVM does not on Linux."""
    package = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    found = importlib.import_module(f"{package}._multiarray_umath").__cpu_features__
    return {"neon", "dotprod"} if found.get("ASIMDDP") else {"neon"}


def _cache_size() -> int:
    """Read the size of the first-level data cache, which only Linux tells."""
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text()
        return 1024 * int(size.strip().removesuffix("K"))
    except (OSError, ValueError):
        return _USUAL_CACHE

"""From a kernel's spec to machine code."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm
import numpy as np

from recipemgr.engine.kernels.code import Code
from recipemgr.engine.kernels.targets import Target
from recipemgr.engine.kernels.views import View

Argument = int | np.generic | View
"""An integer, a 32-bit scalar, or the address of a view."""


class Kernel(Protocol):
    """A hashable description of some code. Sizes, addresses and weights are no part of it."""

    @property
    def family(self) -> str:
        """What it is called in a profile. The kernels of a family pass their check together."""

    def write(self, code: Code) -> None: ...

    def __hash__(self) -> int: ...


class KernelCall(NamedTuple):
    """One call of a kernel.

    Attributes:
        scratch: The bytes of scratch memory that it needs.
        reach: How far it may read before or after a view in the arena. What it reads there
            ends in lanes that are masked or never used.
    """

    kernel: Kernel
    arguments: Sequence[Argument]
    scratch: int = 0
    reach: int = 0


class Compiled(NamedTuple):
    address: int
    owner: Any


@functools.lru_cache(maxsize=512)
def compiled(kernel: Kernel, target: Target) -> Compiled:
    owner = llvm.create_mcjit_compiler(*_optimized(kernel, target))
    owner.finalize_object()
    return Compiled(owner.get_function_address("kernel"), owner)


def assembly(kernel: Kernel, target: Target) -> str:
    """Return a kernel's assembly code, for any target."""
    module, machine = _optimized(kernel, target)
    return str(machine.emit_assembly(module))


def _optimized(kernel: Kernel, target: Target) -> tuple[Any, Any]:
    _initialize()
    code = Code(target)
    kernel.write(code)
    features = ",".join(f"+{feature}" for feature in target.features)
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        features=features, opt=2, jit=True
    )
    module = llvm.parse_assembly(code.finish(), llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The IR is already what we want, once its variables are in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return module, machine


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()

"""The instruction sets that this CPU may lack."""

import dataclasses
import importlib
import re

import numpy as np
import pytest

from recipemgr.engine.kernels import amx, int8, targets
from recipemgr.engine.kernels.code import I8, I32, Code
from recipemgr.engine.kernels.jit import Compiled, assembly
from recipemgr.engine.kernels.runner import RunnerKernel
from recipemgr.engine.kernels.targets import TARGETS, Target, host_targets
from recipemgr.engine.lowering.families import FAMILIES
from recipemgr.engine.runtime import programs, selfcheck
from tests.engine.graphs import (
    Net,
    assert_close,
    general_plan_of,
    in_kernels,
    in_runtime,
    plan_of,
    run_plan,
    types_of,
)

INSTRUCTIONS = {
    "avx512-vnni": ("vpdpbusd", "zmm"),
    "avx512": ("vpmaddubsw", "zmm"),
    "avx2-vnni": ("vpdpbusd", "ymm"),
    "avx2": ("vpmaddubsw", "ymm"),
    "neon-dotprod": ("sdot", ".16b"),
}


class Emulated(Target):
    """Another target's layout and arithmetic, in the instructions of this CPU."""

    is_x86 = False


def plain_dot4(code, sums, activations, weights):
    signed = int8.takes_signed_activations(code.target)
    products = activations.view(I8).to(I32, signed) * weights.view(I8).to(I32)
    parts = [products.shuffle(range(start, products.lanes, 4)) for start in range(4)]
    return sum(parts, start=sums)


@pytest.fixture(params=["avx512-vnni", "neon-dotprod"])
def emulated(request, monkeypatch):
    monkeypatch.setattr(int8, "add_dot4", plain_dot4)
    monkeypatch.setattr(Code, "in_register", lambda _, value: value)  # none may be wide enough
    host = host_targets()[-1]
    fields = dataclasses.asdict(TARGETS[request.param])
    return Emulated(**fields | {"triple": host.triple, "features": host.features})


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_right_with_the_intrinsic_spelt_out(emulated, family):
    assert selfcheck.passes(family, emulated)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_either_type_of_activation_is_exact(emulated, dtype):
    random, net = np.random.default_rng(0), Net()
    x = random.choice([np.iinfo(dtype).min, np.iinfo(dtype).max], (21, 40)).astype(dtype)
    weights = random.choice([-128, 0, 0, 0, 127], (40, 6)).astype(np.int8)
    model = net.model(net.MatMulInteger(net.input(x), weights, net.input(np.array(9, dtype))))

    (ours,) = in_kernels(model, net.feeds, emulated)

    np.testing.assert_array_equal(ours, (x.astype(int) - 9) @ weights)


class PlainTileRegisters:
    """AMX's registers on the stack, and its instructions spelt out."""

    def __init__(self, code, shapes):
        self.code, self.first = code, code.local_bytes(8 * 1024)

    def lines(self):
        return self.code.range(0, self.first.like(16))

    def line(self, register, number):
        return self.first + number * 64 + 1024 * register

    def zero(self, register):
        for n in self.lines():
            self.code.store(self.code.constant(self.code.integers, 0), self.line(register, n))

    def load(self, register, address, pitch):
        for n in self.lines():
            self.code.store(
                self.code.load(self.code.bytes, address + n * pitch), self.line(register, n)
            )

    def store(self, register, address, pitch):
        for n in self.lines():
            self.code.store(
                self.code.load(self.code.bytes, self.line(register, n)), address + n * pitch
            )

    def multiply(self, sums, weights, inputs):
        code = self.code
        for n in self.lines():
            for k in self.lines():
                total, row = (
                    code.load(code.integers, self.line(*at)) for at in ((sums, n), (inputs, k))
                )
                cell = code.load(I32, self.line(weights, n) + k * 4).splat()
                code.store(plain_dot4(code, total, row, cell), self.line(sums, n))

    def release(self):
        pass


@pytest.mark.parametrize(("side", "threads"), [(5, 2), (10, 1), (23, 2)])
def test_the_amx_kernel_is_exact_with_its_instructions_spelt_out(side, threads, monkeypatch):
    monkeypatch.setattr(amx, "TileRegisters", PlainTileRegisters)
    monkeypatch.setattr(Code, "in_register", lambda _, value: value)
    host, random, net = host_targets()[-1], np.random.default_rng(0), Net()
    target = Emulated("emulated AMX", host.triple, host.features, 16, 32, "vnni", amx=True)
    x = net.input(random.integers(256, size=(1, 20, side, side), dtype=np.uint8), [1, 20, "h", "w"])
    weights = random.integers(-128, 128, (70, 20, 3, 3), np.int8)
    model = net.model(net.ConvInteger(x, weights, np.uint8(5), pads=[1] * 4))

    own = plan_of(model, net.feeds, target, threads, "dense INT8 by AMX")
    ((general, _),) = general_plan_of(model, target, threads).at(types_of(net.feeds)).pieces

    for plan in (own, general):
        assert list(plan.kernels.values()) == ["dense INT8 by AMX"]
        assert_close(run_plan(plan, model, net.feeds, threads), in_runtime(model, net.feeds), 0)


def test_the_dot_product_of_an_arm_cpu_is_found_whatever_numpy_was_built_for(monkeypatch):
    package = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    features = importlib.import_module(f"{package}._multiarray_umath").__cpu_features__
    monkeypatch.setitem(features, "ASIMDDP", True)

    assert "dotprod" in targets._arm_features()


@pytest.mark.parametrize(
    ("name", "triple"),
    [
        pytest.param("avx512-vbmi", "x86_64-pc-windows-msvc", marks=pytest.mark.slow),
        ("avx2", "x86_64-pc-windows-msvc"),
        pytest.param("neon-dotprod", "aarch64-pc-windows-msvc", marks=pytest.mark.slow),
        pytest.param("neon-dotprod", "arm64-apple-macosx", marks=pytest.mark.slow),
    ],
)
def test_no_kernel_probes_the_stack_or_calls_a_library(name, triple, monkeypatch):
    """Generated code is linked with nothing, and Windows probes a frame of 4 KiB or more."""
    target = dataclasses.replace(TARGETS[name], triple=triple, amx="vbmi" in name)
    kernels = set()
    monkeypatch.setattr(programs, "compiled", lambda k, _: kernels.add(k) or Compiled(1, None))
    for family in FAMILIES:
        net = Net()
        x = net.rounded(net.input(np.ones((1, 8, 10, 13), np.float32)), 0.1, np.uint8(3))
        shape = (8, 1, 7, 7) if "window" in family else (32, 8, 3, 3)
        weights = np.ones(shape, np.float32)
        if "INT8" in family:
            weights = net.DequantizeLinear(np.int8(weights), np.float32(0.1))
        y = net.Conv(x, weights, group=8 // shape[1], pads=[shape[2] // 2] * 4)
        y = net.rounded(net.Gelu(y) if "dense" in family else net.Round(y), 0.1, np.uint8(3))
        net.opset = 20
        model = net.model(net.rounded(net.Sigmoid(y), 0.01, np.uint8(0)))
        plan_of(model, net.feeds, target, family=family)

    for kernel in kernels - {RunnerKernel()}:  # whose calls are those of the other kernels
        assert not re.search(r"\t(call\w*|blr?)\t", assembly(kernel, target)), kernel


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_target_compiles_to_its_own_instruction(name, monkeypatch):
    listings = []

    def listed(kernel, target):
        listings.append(assembly(kernel, target))
        return Compiled(1, None)

    monkeypatch.setattr(programs, "compiled", listed)
    net = Net()
    sums = net.ConvInteger(
        net.input(np.ones((1, 8, 9, 9), np.uint8)), np.ones((8, 8, 3, 3), np.int8)
    )
    pooled = net.MaxPool(net.Cast(sums, to=1), kernel_shape=[2, 2])
    plan_of(
        net.model(net.QuantizeLinear(net.Softmax(pooled), np.float32(1))), net.feeds, TARGETS[name]
    )

    assert all(word in "".join(listings) for word in INSTRUCTIONS[name])
    # The runner calls kernels. A call in any of those would be an operation that LLVM emulates.
    assert not re.search(r"\t(call|bl)\w*\t", "".join(listings[1:]))

"""The instruction sets that this CPU may lack."""

import dataclasses
import re

import numpy as np
import pytest

from recipemgr.engine.kernels import int8
from recipemgr.engine.kernels.code import I8, I32
from recipemgr.engine.kernels.jit import Compiled, assembly
from recipemgr.engine.kernels.targets import TARGETS, Target, host_targets
from recipemgr.engine.lowering.families import FAMILIES
from recipemgr.engine.runtime import programs, selfcheck
from tests.engine.graphs import Net, in_kernels, plan_of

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

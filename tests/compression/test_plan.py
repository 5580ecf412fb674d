"""The solver against brute force, and the search along a route against made-up clocks."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipemgr.compression.latency import is_precise, match_layers
from recipemgr.compression.plan import UNSTRUCTURED, Allocation, Cut, Option, least_harmful
from recipemgr.compression.routes import Route, fast_widths, timed_cuts, zero_options

OPTIONS = st.lists(
    st.builds(Option, st.none(), st.integers(-20, 20), st.integers(0, 99)), min_size=1, max_size=4
)


@given(st.lists(OPTIONS, min_size=1, max_size=4), st.integers(-40, 40))
def test_the_solver_finds_the_optimum(layers, budget):
    chosen = least_harmful(dict(enumerate(layers)), budget).values()
    totals = [
        (sum(o.cost for o in some), sum(o.harm for o in some))
        for some in itertools.product(*layers)
    ]
    limit = max(budget, min(totals)[0])
    assert sum(o.cost for o in chosen) <= limit
    assert sum(o.harm for o in chosen) == min(harm for cost, harm in totals if cost <= limit)


def route(harms):
    """Layers that each take 0.25, and gain nothing below 60% sparsity."""
    times = [0.25 * min(1, 2.5 * (1 - cut.sparsity)) if cut else 0.25 for cut in timed_cuts(["u"])]
    curves = {n: {UNSTRUCTURED: [h, 8 * h, 40 * h, 200 * h]} for n, h in harms.items()}
    options = zero_options([UNSTRUCTURED], dict.fromkeys(harms, times), curves)
    return Route(Allocation(), 1.0, options)


def test_no_layer_is_pruned_too_little_to_gain_and_the_robust_ones_lose_more():
    cuts = route({"fragile": 1, "usual": 0.01, "robust": 0.001}).saving(0.3).cuts
    assert "fragile" not in cuts
    assert 0.65 <= cuts["usual"].sparsity < cuts["robust"].sparsity


@pytest.mark.parametrize("realized", [0.6, 1, 1.4])
def test_the_clock_has_the_last_word(realized):
    def timed(allocation):
        saved = sum(0.25 * (1 - 2.5 * (1 - cut.sparsity)) for cut in allocation.cuts.values())
        return 1 - realized * saved * (saved > 0.2)

    way = route(dict(zip("abcd", (1, 0.3, 0.1, 0.03), strict=True)))
    allocation, time = way.reach(0.6, timed)
    assert 0.57 <= time == timed(allocation) <= 0.6
    if realized < 1:
        allocation, time = way.reach(0.2, timed)
        assert time > 0.2
        assert set(allocation.cuts.values()) == {Cut(UNSTRUCTURED, 0.97)}


def test_widths_fill_vectors():
    assert fast_widths(100) == [16, 32, 48, 64, 80, 96]
    assert fast_widths(20) == [4, 8, 12, 16]
    assert fast_widths(3) == []
    assert all(width % 16 == 0 for width in fast_widths(3072))


def test_weights_find_their_nodes():
    weights = {"qkv": (24, 8), "out": (8, 8), "folded away": (5, 5), "head": (2, 8)}
    nodes = [(8, 8)] * 4 + [(2, 8)]
    assert match_layers(weights, nodes) == {"qkv": [0, 1, 2], "out": [3], "head": [4]}


def test_timing_goes_on_until_its_rounds_agree():
    steady, unsteady = [[3.0], [3.02], [2.98]], [[2.4], [3.2], [2.7]]
    assert is_precise(steady)
    assert not is_precise(steady[:2])
    assert not is_precise(unsteady)
    assert is_precise(20 * unsteady)
    assert not is_precise([one + other for one, other in zip(steady, unsteady, strict=True)])

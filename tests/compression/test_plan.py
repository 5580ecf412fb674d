"""The solver against brute force, and the search on a table of costs, with no model or clock."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipemgr import UserError
from recipemgr.compression import search
from recipemgr.compression.levers.channels import fast_widths
from recipemgr.compression.levers.zeros import TIMED, zero_options
from recipemgr.compression.plan import REST, UNCHANGED, CostTable, Option, least_sensitive
from recipemgr.compression.sensitivity import UNSTRUCTURED
from recipemgr.export.runtime import is_precise

OPTIONS = st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 99)), min_size=1, max_size=4)


@given(st.lists(OPTIONS, min_size=1, max_size=4), st.integers(-40, 40))
def test_the_solver_finds_the_optimum(layers, budget):
    arrays = {n: tuple(np.array(own, float).T) for n, own in enumerate(layers)}
    chosen = [layers[n][index] for n, index in least_sensitive(arrays, budget).items()]
    totals = [tuple(map(sum, zip(*some, strict=True))) for some in itertools.product(*layers)]
    limit = max(budget, min(totals)[0])
    assert sum(cost for cost, _ in chosen) <= limit
    assert sum(loss for _, loss in chosen) == min(loss for cost, loss in totals if cost <= limit)


def table_of(sensitivities, shapes=None):
    """Layers that take equal shares of 0.9, and gain nothing below 60% sparsity."""
    shares = [min(1, 2.5 * (1 - sparsity)) for sparsity in TIMED[UNSTRUCTURED]]
    options = {
        ("zeros", n): [
            UNCHANGED,
            *zero_options(n, UNSTRUCTURED, shares, [2 * s, 20 * s, 200 * s]),
        ]
        for n, s in sensitivities.items()
    }
    latencies = dict.fromkeys(sensitivities, 0.9 / len(sensitivities)) | {REST: 0.1}
    return CostTable(latencies, options | (shapes or {}), ["shape"])


TABLE = table_of({"a": 1, "b": 0.3, "c": 0.1, "d": 0.03})


def test_no_layer_is_pruned_too_little_to_gain_and_the_robust_ones_lose_more():
    zeros = (
        table_of({"fragile": 1, "usual": 0.01, "robust": 0.001}).within_latency(0.65).of("zeros")
    )
    assert "fragile" not in zeros
    assert 0.7 <= zeros["usual"].sparsity < zeros["robust"].sparsity


def test_levers_combine_and_each_is_used_only_where_it_pays():
    shapes = {
        ("shape", "idle"): [UNCHANGED, Option("half", {"a": 0.5}, 1e-4)],
        ("shape", "vital"): [UNCHANGED, Option("half", {"b": 0.5}, 1e3)],
        ("shape", "dear"): [UNCHANGED, Option("tenth", {"c": 0.1}, 0.05)],
    }
    table = table_of(dict.fromkeys("abc", 0.01), shapes)
    assert table.lightest.settings == {}
    assert table.within_latency(0.85).settings == {"shape": {"idle": "half"}}
    plan = table.within_latency(0.3)
    assert plan.of("shape") == {"idle": "half", "dear": "tenth"}
    assert plan.of("zeros").keys() == {"a", "b"}
    assert plan.latency == pytest.approx(0.3, abs=0.01)


def test_a_fragile_layer_stays_in_float_until_time_is_short():
    options = {
        ("precision", name): [Option("INT8", {}, loss), Option("float", {name: 3}, 0)]
        for name, loss in (("fragile", 1), ("robust", 1e-4))
    }
    table = CostTable({"fragile": 0.1, "robust": 0.1, REST: 0.05}, options)
    assert table.within_sensitivity(0.01).of("precision") == {"fragile": "float", "robust": "INT8"}
    assert table.fastest == table.plan_of({"precision": {"fragile": "INT8", "robust": "INT8"}})


@pytest.mark.parametrize("realized", [0.6, 1, 1.4])
def test_the_clock_has_the_last_word(realized):
    built = []

    def measured(plan):
        built.append(plan)
        return 1 - realized * (1 - plan.latency)

    plan = search.for_speedup(TABLE, 1.6, lambda p: 0.99 - realized * (1 - p.latency), measured)
    assert len(built) <= 2
    assert 0.57 <= measured(plan) <= 1 / 1.6


def test_a_speedup_beyond_the_table_is_refused_after_one_build():
    built = []
    with pytest.raises(UserError, match=r"nearest is 6\."):
        search.for_speedup(TABLE, 9, lambda p: p.latency, lambda p: built.append(p) or p.latency)
    assert built == [TABLE.fastest]


@pytest.mark.parametrize("power", [0.7, 1, 1.4])
@pytest.mark.parametrize("budget", [0.5, 3, 20])
def test_a_budget_is_nearly_used_up_in_a_few_trials(budget, power):
    tried = []

    def usage_of(plan):
        tried.append(plan)
        return (plan.sensitivity / budget) ** power

    first = TABLE.within_sensitivity(0.15)
    trials = search.for_budget(TABLE, search.Trial(first, usage_of(first)), usage_of)
    plan = min((t.plan for t in trials if t.usage <= 1), key=lambda plan: plan.latency)
    assert len(tried) <= 5
    assert plan.sensitivity <= budget
    assert plan.latency <= 1.1 * TABLE.within_sensitivity(budget * 0.9 ** (1 / power)).latency


def test_the_search_strides_further_where_part_of_the_loss_is_not_in_the_table():
    def usage_of(plan):
        return 0.9 + 0.2 * plan.sensitivity

    heavy = TABLE.within_sensitivity(8)
    trials = search.for_budget(TABLE, search.Trial(heavy, usage_of(heavy)), usage_of)
    assert any(trial.usage <= 1 for trial in trials[:5])


@pytest.mark.parametrize("overstated", [2, 4])
def test_a_first_trial_whose_sensitivity_is_overstated_does_not_hold_the_search_back(overstated):
    unpruned = replace(TABLE.lightest, sensitivity=3 * overstated)
    trials = search.for_budget(TABLE, search.Trial(unpruned, 0.85), lambda p: p.sensitivity / 3)
    assert trials[1].usage > 1
    assert 0.7 < trials[2].usage <= 1


def test_the_search_does_not_settle_while_it_is_slower_than_dense_int8():
    def fastest(peer):
        first = search.Trial(TABLE.within_sensitivity(20), 3)
        trials = search.for_budget(TABLE, first, lambda p: 1.3 if p.sensitivity > 2 else 0.2, peer)
        return min(trial.plan.latency for trial in trials if trial.usage <= 1)

    assert fastest(peer=0.1) < fastest(peer=1)


@pytest.mark.parametrize("won_back", [0.8, 3, 10])
def test_recovery_goes_as_far_as_it_helps(won_back):
    safe, rounds = TABLE.within_sensitivity(1), []

    def usage_of(plan, share):
        rounds.append(search.Trial(plan, plan.sensitivity / won_back))
        return rounds[-1].usage

    search.with_recovery(TABLE, [search.Trial(safe, safe.sensitivity)], usage_of)
    if won_back < 1:
        assert len(rounds) == 2  # the short one, and a last bet on longer training
        assert safe.latency / rounds[1].plan.latency == pytest.approx(1.03, abs=0.02)
    else:
        assert max(usage for _, usage in rounds if usage <= 1) > 0.7


def test_a_first_round_of_recovery_that_fails_badly_does_not_end_the_search():
    safe, rounds = TABLE.within_sensitivity(1), []

    def usage_of(plan, share):
        rounds.append(plan)
        return 4 if len(rounds) == 1 else 0.9

    search.with_recovery(TABLE, [search.Trial(safe, 0.5 * safe.sensitivity)], usage_of)
    assert rounds[0].latency < rounds[1].latency < safe.latency


@pytest.mark.parametrize("has_time", [True, False])
def test_the_last_round_leaves_out_a_lever_that_failed_or_was_never_tried(has_time):
    widths = [Option(n, {"a": 1 - n / 20}, (n / 10) ** 2) for n in range(1, 11)]
    options = {
        ("resolution", "images"): [UNCHANGED, Option(96, dict.fromkeys(["a", "b"], 0.2), 0.5)],
        ("channels", "a"): [UNCHANGED, *widths],
    }
    table, rounds = CostTable({"a": 0.9, "b": 0.1}, options, ["resolution", "channels"]), []

    def usage_of(plan, share):
        if rounds and share < 1 and not has_time:
            return None
        rounds.append(plan)
        return 3 if plan.of("resolution") else plan.sensitivity

    search.with_recovery(table, [search.Trial(table.within_sensitivity(0.25), 0.9)], usage_of)
    assert [bool(plan.of("resolution")) for plan in rounds] == [False, *[True] * has_time, False]
    assert rounds[-1].sensitivity > 0.7


def test_a_resolution_that_costs_too_much_hides_no_smaller_step():
    options = {
        ("resolution", "images"): [UNCHANGED, Option(96, dict.fromkeys(["a", "b"], 0.2), 1.0)],
        ("channels", "a"): [UNCHANGED, Option(8, {"a": 0.6}, 0.5)],
    }
    table = CostTable({"a": 0.5, "b": 0.5}, options, ["resolution", "channels"])
    assert table.within_sensitivity(0.6).settings == {"channels": {"a": 8}}
    assert table.within_sensitivity(1.2).settings == {"resolution": {"images": 96}}


def test_widths_fill_vectors():
    assert fast_widths(100) == [16, 32, 48, 64, 80, 96]
    assert fast_widths(20) == [4, 8, 12, 16]
    assert fast_widths(3) == []
    assert all(width % 16 == 0 for width in fast_widths(3072))


def test_timing_goes_on_until_its_rounds_agree():
    steady, unsteady = [[3.0], [3.02], [2.98]], [[2.4], [3.2], [2.7]]
    assert is_precise(steady)
    assert not is_precise(steady[:2])
    assert not is_precise(unsteady)
    assert is_precise(20 * unsteady)
    assert not is_precise([one + other for one, other in zip(steady, unsteady, strict=True)])

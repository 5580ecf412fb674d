"""Selection against a full stable sort."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipemgr.model.ranks import Shards
from recipemgr.pruning.scores import Saliency
from recipemgr.pruning.select import prune_lowest

DISTRIBUTIONS = {
    "normal": lambda x: x,
    "few values": lambda x: x.round(),
    "mostly zero": lambda x: x * (x.abs() > 1.5),
    "equal": torch.ones_like,
    "sorted": lambda x: x.sort().values,
    "infinite": lambda x: x / x.round().abs(),
    "denormal": lambda x: x * 1e-42,
}


def by_sorting(scores, masks, number):
    flat, kept = (torch.cat([t.flatten() for t in part]).double() for part in (scores, masks))
    keep = torch.ones(len(flat), dtype=torch.uint8)
    keep[np.lexsort((kept.numpy(), flat.numpy()))[:number]] = 0
    return keep


def assert_selects_as_a_sort(values, masks, number, absolute=True):
    expected = by_sorting([v.abs() if absolute else v for v in values], masks, number)
    ranked = [(Saliency("w", v, absolute), keep) for v, keep in zip(values, masks, strict=True)]
    prune_lowest(ranked, number, Shards(values[0]))
    assert torch.equal(torch.cat([keep.flatten() for keep in masks]), expected)


@given(
    sizes=st.lists(st.sampled_from([0, 1, 7, 300, 40_000, 70_001]), min_size=1, max_size=3),
    distribution=st.sampled_from(sorted(DISTRIBUTIONS)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    share=st.sampled_from([0, 1e-4, 0.3, 0.5, 0.866, 0.99, 0.9999, 1]),
    absolute=st.booleans(),
)
def test_the_lowest_go_then_the_pruned_then_the_earliest(
    sizes, distribution, dtype, share, absolute
):
    torch.manual_seed(0)
    values = [DISTRIBUTIONS[distribution](torch.randn(size)).to(dtype) for size in sizes]
    masks = [(torch.rand(size) < 0.7).to(torch.uint8) for size in sizes]
    assert_selects_as_a_sort(values, masks, round(share * sum(sizes)), absolute)


def test_a_misleading_sample_costs_only_time():
    size = 100_000
    values = torch.rand(size) + 1
    values[np.random.default_rng(0).integers(size, size=3000)] -= 1  # all that the sample sees
    assert_selects_as_a_sort([values], [torch.ones(size, dtype=torch.uint8)], size // 2)


def test_earliest_means_in_index_order_whatever_the_memory_format():
    values = torch.randn(64, 64, 3, 3).round().contiguous(memory_format=torch.channels_last)
    assert_selects_as_a_sort([values], [torch.ones_like(values, dtype=torch.uint8)], 20_000)


@pytest.mark.parametrize("size", [10, 100_000])
@pytest.mark.parametrize("make", [torch.randn, torch.ones], ids=["random", "tied"])
def test_nan_is_an_error_that_names_the_tensor(size, make):
    good, bad = make(2, size)
    bad[3] = torch.nan
    masks = torch.ones(2, size, dtype=torch.uint8)
    ranked = [(Saliency("good", good), masks[0]), (Saliency("bad", bad), masks[1])]
    with pytest.raises(ValueError, match="bad: it has NaN"):
        prune_lowest(ranked, size, Shards(good))
    assert masks.all()

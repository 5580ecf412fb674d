"""What a drop in the cosine does to the nearest neighbours."""

import numpy as np
import pytest

from recipemgr.tasks.embeddings import cosine_of_a_neighbour, neighbours_kept


@pytest.mark.parametrize("offset", [0, 2])  # as in E5, whose cosines are all near 0.8
def test_the_drop_that_costs_one_neighbour(offset):
    draw = np.random.default_rng(1)
    dense, noise = draw.normal(size=(2, 1000, 64))
    dense += offset
    drop = cosine_of_a_neighbour(dense)
    moved = dense + noise * np.sqrt(drop / 50 * (1 + offset**2))
    assert 88.5 < neighbours_kept(dense, moved)["neighbours_kept"] < 92
    assert cosine_of_a_neighbour(dense[:300]) == pytest.approx(drop, rel=0.5)


def test_too_few_samples_set_no_limit():
    assert cosine_of_a_neighbour(np.eye(1)) == cosine_of_a_neighbour(np.eye(2)) == np.inf

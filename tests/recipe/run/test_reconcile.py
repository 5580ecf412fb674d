import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipemgr import ScheduledModifierManager
from tests.toys import STEPS, Training, assert_same, backward, falling_rate, pruning, sparsity

RECIPE = pruning() + falling_rate()


def train(run, loader, stop_after=None):
    seen = []
    for number in run.manager.reconcile(loader):
        backward(run.model, number)
        run.optimizer.step()
        seen.append(number)
        if number == stop_after:
            break
    return seen


@given(
    st.sampled_from([1, 4, 7, Fraction(5, 2), Fraction(10, 3)]),
    st.integers(1, 11),
    st.lists(st.integers(0, 2), min_size=1, max_size=5),
)
def test_the_clock_follows_the_batches_however_many_steps_they_take(steps, length, pattern):
    run = Training(RECIPE, steps_per_epoch=float(steps))
    for epoch in range(3):
        for finished in run.manager.reconcile(range(length)):
            expected = math.floor((epoch + Fraction(finished, length)) * steps)
            assert run.optimizer.wrapped_steps == expected
            for _ in range(pattern[finished % len(pattern)]):
                run.optimizer.step()
        assert run.optimizer.wrapped_steps == math.floor((epoch + 1) * steps)


def test_a_loader_of_the_right_length_changes_nothing():
    torch.manual_seed(0)
    plain = Training(RECIPE).until(3 * STEPS)
    torch.manual_seed(0)
    run = Training(RECIPE)
    for epoch in range(3):
        train(run, range(epoch * STEPS, (epoch + 1) * STEPS))
    assert_same(run.model.state_dict(), plain.model.state_dict())


def test_masks_apply_while_the_clock_is_held():
    run = Training(pruning(init_sparsity=0.75), steps_per_epoch=1)
    for number in run.manager.reconcile(range(5)):
        backward(run.model, number)
        run.optimizer.step()
        assert sparsity(run.model.fc1.weight) == 0.75


@pytest.mark.parametrize("length", [2, STEPS, 9])
def test_a_loader_with_no_length_is_counted_and_padded(length):
    run = Training(RECIPE)
    for epoch in range(2):
        for finished in run.manager.reconcile(iter(range(length))):
            assert run.optimizer.wrapped_steps == epoch * STEPS + min(finished, STEPS)
            run.optimizer.step()
        assert run.optimizer.wrapped_epoch == epoch + 1


@pytest.mark.parametrize("length", [3, STEPS, 10])
@pytest.mark.parametrize("kind", [list, iter])
def test_a_resume_in_mid_epoch_skips_the_batches_seen(length, kind):
    run = Training(RECIPE)
    train(run, kind(range(length)))
    train(run, kind(range(length)), stop_after=1)
    resumed = Training(RECIPE).load(run.save())
    for each in (run, resumed):
        assert train(each, kind(range(length))) == list(range(2, length))
        assert train(each, kind(range(length))) == list(range(length))
        assert each.optimizer.wrapped_epoch == 3
    assert_same(resumed.model.state_dict(), run.model.state_dict())


def test_a_state_saved_on_the_last_batch_resumes_with_the_next_epoch():
    run = Training(RECIPE)
    train(run, range(6), stop_after=5)
    resumed = Training(RECIPE).load(run.save())
    assert train(resumed, range(6)) == list(range(6))
    assert resumed.optimizer.wrapped_epoch == 2


def test_a_resume_with_smaller_batches_skips_the_same_share_of_the_epoch():
    run = Training(RECIPE)
    train(run, range(4), stop_after=0)
    resumed = Training(RECIPE, steps_per_epoch=8).load(run.save())
    assert train(resumed, range(8)) == [2, 3, 4, 5, 6, 7]
    assert resumed.optimizer.wrapped_epoch == 1


def test_it_takes_over_from_plain_steps_and_hands_back():
    run = Training(RECIPE).until(STEPS)
    assert train(run, range(7)) == list(range(7))
    run.step()
    assert run.optimizer.wrapped_steps == 2 * STEPS + 1


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="call modify first"):
        ScheduledModifierManager.from_yaml(RECIPE).reconcile(range(3))
    with pytest.raises(ValueError, match="no batches"):
        Training(RECIPE).manager.reconcile([])

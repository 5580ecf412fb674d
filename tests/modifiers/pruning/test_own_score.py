import pytest
import torch

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.errors import UserError
from recipemgr.modifiers import register_score
from recipemgr.modifiers.base import REGISTRY
from tests.modifiers.pruning.common import gradients, highest, sampler
from tests.toys import MLP, Training, assert_same, one_shot, pruning, snapshot, sparsity


@pytest.fixture(autouse=True)
def _own_tags_are_forgotten():
    known = set(REGISTRY)
    yield
    for tag in set(REGISTRY) - known:
        del REGISTRY[tag]


def test_the_function_becomes_a_tag_and_a_class_that_prints():
    @register_score
    def Smallest(weight):
        return weight.abs_().neg_()

    manager = ScheduledModifierManager.from_yaml(pruning("Smallest", global_sparsity=True))
    assert type(manager.modifiers[0]) is Smallest
    model = MLP()
    before = snapshot(model)["fc1.weight"]
    one_shot(str(manager), model)
    assert_same(model.fc1.weight, before * highest(-before.abs(), 128))


def test_it_can_take_the_name_and_the_mean_gradient():
    seen = {}

    @register_score
    def Taylor(name, weight, gradient):
        seen[name] = gradient
        return (weight * gradient).abs()

    model = MLP()
    wanted = sum(gradients(model, number)["fc1.weight"] for number in (100, 101)) / 2
    with pytest.raises(RecipeError, match="grad_sampler="):
        one_shot(pruning("Taylor"), model)
    one_shot(pruning("Taylor", num_grads=2, mask_type="block4"), model, grad_sampler=sampler(model))
    torch.testing.assert_close(seen, {"fc1.weight": wanted})
    assert sparsity(model.fc1.weight.view(-1, 4).abs().sum(1)) == 0.75


def test_a_random_score_resumes_exactly():
    @register_score
    def Random(weight):
        return torch.rand_like(weight) * (weight != 0)

    run = Training(pruning("Random")).until(3)
    resumed = Training(pruning("Random")).load(run.save())
    assert_same(snapshot(resumed.until(10).model), snapshot(run.until(10).model))
    assert sparsity(run.model.fc1.weight) == 0.75


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w: w.sum(1), r"Faulty must return a tensor of shape \[32, 16\] .*, not \[32\]"),
        (lambda w: None, "not NoneType"),
        (lambda w: w.sqrt(), "fc1.weight: it has NaN"),
    ],
)
def test_a_faulty_result_is_named(result, message):
    @register_score
    def Faulty(weight):
        return result(weight)

    with pytest.raises(UserError, match=message):
        one_shot(pruning("Faulty"), MLP())


def test_a_function_that_cannot_be_a_score_is_refused():
    def Misspelt(w):
        return w

    def GMPruningModifier(weight):
        return weight

    with pytest.raises(TypeError, match="may take weight, gradient, name, but not w"):
        register_score(Misspelt)
    with pytest.raises(TypeError, match="whose name becomes the tag"):
        register_score("Tag")
    with pytest.raises(ValueError, match="is taken"):
        register_score(GMPruningModifier)

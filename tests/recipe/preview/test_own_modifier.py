"""``plan`` and ``check`` show what a user's own modifier tells them."""

import pytest

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.modifiers import Action, Modifier, Planned, register_score
from recipemgr.modifiers.base import REGISTRY
from recipemgr.recipe import Recipe
from recipemgr.recipe.preview import overview
from recipemgr.recipe.preview.effects import effects
from recipemgr.recipe.preview.plot import figure
from recipemgr.recipe.run.forecast.timeline import timeline
from tests.toys import MLP, one_shot, pruning


class Halving(Modifier):
    def planned(self):
        yield Planned("dropout", lambda epoch: epoch / 10, stays=False)
        yield Planned("sparsity", lambda epoch: 0.5, ["fc1.weight"])

    def attach(self, context):
        return Action(self, context)


RECIPE = Recipe.of([Halving(start_epoch=1, end_epoch=3)])


def test_plan_shows_its_values():
    plan = timeline(RECIPE, 4)
    rows = overview.as_data(plan)["rows"]
    assert [row["dropout"] for row in rows] == [[None], [0.1], [0.2], [None]]
    assert [row["sparsity"] for row in rows] == [[None], [0.5], [0.5], [0.5]]
    assert "dropout" in str(overview.table(plan))
    assert "dropout" in [axes.get_ylabel() for axes in figure(plan).axes]


def test_check_shows_its_effect():
    model = MLP()
    found = effects(RECIPE, model, 4)
    assert [(share.tensors, share.sparsity) for share in found.shares] == [(["fc1.weight"], 0.5)]
    assert found.final_sparsity == model.fc1.weight.numel() / 2 / found.weights
    assert "fc1.weight" not in found.unpruned


def test_a_misspelt_keyword_is_refused_beside_a_registered_score(monkeypatch):
    def Squared(weight):
        return weight**2

    modifier = register_score(Squared)
    del REGISTRY["Squared"]
    monkeypatch.setitem(REGISTRY, "Squared", modifier)  # for this test only
    with pytest.raises(RecipeError, match="did you mean 'calibration_dataloader'"):
        one_shot(pruning("Squared"), MLP(), calibration_loader=[])


@pytest.mark.filterwarnings("error")
def test_it_may_take_any_keyword():
    ScheduledModifierManager(RECIPE).apply(MLP(), own_input=1)

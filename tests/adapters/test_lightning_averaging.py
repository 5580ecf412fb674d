"""Lightning's weight averaging replaces the model by a copy, which must be compressed too."""

import pytest
import torch
from lightning.pytorch import LightningModule, callbacks
from torch.optim.swa_utils import AveragedModel

from recipemgr import UserError, load_checkpoint, sparsity_report
from recipemgr.adapters.lightning import RecipeCallback
from tests.adapters.test_lightning import Classifier, fit, pytestmark, saving, trainer
from tests.recipe.run.pairing import PRUNED, QUANTIZATION, RECIPE, assert_on_target, network, zeros
from tests.toys import STEPS, ConvNet, assert_same, batch, entry, predict, pruning, sgd, sparsity

__all__ = ["pytestmark"]

either_order = pytest.mark.parametrize("order", [1, -1], ids=["recipe first", "average first"])


def moving_average():
    if not hasattr(callbacks, "EMAWeightAveraging"):
        pytest.skip("it came with Lightning 2.6")
    return callbacks.EMAWeightAveraging(decay=0.9)


class Validated(Classifier):
    def validation_step(self, *_):
        self.validated = zeros(self), predict(self)


@either_order
def test_the_average_is_compressed_when_validated_saved_and_kept(order, tmp_path):
    model, both = network(kind=Validated), [RecipeCallback(RECIPE), moving_average()][::order]
    trainer(*both, saving(tmp_path)).fit(model, range(STEPS), range(1))
    assert_on_target(model)
    assert_same(model.validated[1], predict(model))
    assert not torch.equal(model.conv.weight, fit(RecipeCallback(RECIPE)).conv.weight)
    load_checkpoint(tmp_path / f"{4 * STEPS}.ckpt", loaded := network(1))
    assert_same(predict(loaded), predict(model))


@either_order
@pytest.mark.parametrize("stop", [STEPS, 3 * STEPS])  # before and after quantization starts
def test_an_averaged_run_resumes_exactly(order, stop, tmp_path):
    model = fit(*[RecipeCallback(RECIPE), moving_average()][::order], saving(tmp_path))
    both = [RecipeCallback(RECIPE), moving_average()][::order]
    assert_same(predict(fit(*both, resume=tmp_path / f"{stop}.ckpt")), predict(model))


@either_order
def test_stochastic_weight_averaging_ends_compressed(order):
    average = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)
    recipe = RecipeCallback(pruning(params=PRUNED) + QUANTIZATION)
    assert_on_target(fit(*[recipe, average][::order]))


@either_order
@pytest.mark.parametrize("end", [-1, 3])
def test_the_average_loses_and_regains_layers_with_the_model(order, end):
    recipe = RecipeCallback(
        entry("LayerPruningModifier", layers=["mix"], start_epoch=1, end_epoch=end)
    )
    model = fit(*[recipe, moving_average()][::order])
    assert hasattr(model.mix, "weight") == (end == 3)
    assert predict(model).isfinite().all()


class Averaging(LightningModule):
    """Keeps an average of its network by itself."""

    def __init__(self):
        super().__init__()
        self.net = ConvNet()
        self.averages = torch.nn.ModuleList([AveragedModel(self.net)])

    def training_step(self, _, index):
        x, y = batch(self.net, index)
        return torch.nn.functional.cross_entropy(self.net(x), y)

    def on_train_batch_end(self, *_):
        for average in self.averages:
            average.update_parameters(self.net)

    def configure_optimizers(self):
        return sgd(self.net)


def test_an_average_that_the_module_keeps_beside_its_network_is_found():
    model = network(kind=Averaging)
    fit(RecipeCallback(RECIPE, module=model.net), model=model)
    assert_on_target(model.averages[0].module)


class OwnAveraging(callbacks.Callback):
    def on_fit_start(self, trainer, model):
        self.average = AveragedModel(model.net)

    def on_train_batch_end(self, trainer, model, *_):
        self.average.update_parameters(model.net)


@pytest.mark.parametrize("params", ["__ALL_PRUNABLE__", ["net.conv.weight"]], ids=str)
def test_an_average_of_a_part_gets_that_parts_own_zeros(params, tmp_path):
    def run(resume=None):
        model, own = network(1 if resume else 0, Averaging), OwnAveraging()
        recipe = RecipeCallback(pruning(params=params) + QUANTIZATION)
        fit(recipe, own, saving(tmp_path), model=model, resume=resume)
        return model, own.average

    model, of_callback = run()
    assert sparsity(model.net.conv.weight) == 0.75
    for average in (model.averages[0], of_callback):
        assert torch.equal(average.module.conv.weight == 0, model.net.conv.weight == 0)
        assert sparsity_report(average).quantized
    for stop in (STEPS, 3 * STEPS):
        assert_same(run(tmp_path / f"{stop}.ckpt")[0].state_dict(), model.state_dict())


def test_an_average_that_two_parts_fit_is_named():
    model = network(kind=Averaging)
    model.teacher = ConvNet()
    with pytest.raises(UserError, match=r"may be of net or of teacher.*module="):
        fit(RecipeCallback(pruning(params=["net.conv.weight"])), model=model)
    model.teacher.requires_grad_(False)
    fit(RecipeCallback(pruning(params=["net.conv.weight"])), model=model)
    assert torch.equal(model.averages[0].module.conv.weight == 0, model.net.conv.weight == 0)


def test_a_recipe_may_name_an_averages_own_layers():
    model = network(kind=Averaging)
    fit(RecipeCallback(pruning(params=["averages.0.module.conv.weight"])), model=model)
    assert sparsity(model.averages[0].module.conv.weight) == 0.75
    assert sparsity(model.net.conv.weight) == 0

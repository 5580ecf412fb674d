import copy
import csv
import pickle
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from recipemgr import (
    RecipeError,
    ScheduledModifierManager,
    UserError,
    load_checkpoint,
    sparsity_report,
)
from recipemgr.adapters.lightning import RecipeCallback
from tests.modifiers.contract.examples import EXAMPLES, example, supplies
from tests.recipe.run.pairing import (
    EPOCHS,
    LAST,
    PRUNED,
    RECIPE,
    STOPS,
    assert_on_target,
    network,
    scheduled_rate,
    scheduled_zeros,
    zeros,
)
from tests.toys import STEPS, ConvNet, assert_same, batch, entry, predict, pruning, sgd, snapshot

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Checkpoint directory",
    "ignore:Be aware that when using `ckpt_path`",
    "error:the recipe",
)


class Classifier(ConvNet, lightning.LightningModule):
    """Its batches are numbers, and it makes its data from the step, so it resumes anywhere."""

    overflows = ()

    def __init__(self):
        super().__init__()
        self.rates, self.zeros = [], []

    def training_step(self, _, index):
        x, y = batch(self, 100 * self.current_epoch + index)
        outputs = self(x)
        loss = F.cross_entropy(outputs, y)
        loss = self.optimizers().loss_update(loss, student_outputs=outputs, student_inputs=x)
        return loss * torch.inf if self.global_step in self.overflows else loss

    def on_train_batch_end(self, *_):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.zeros.append(zeros(self) if hasattr(self.mix, "weight") else None)

    def test_step(self, *_):
        self.tested = predict(self)

    def configure_optimizers(self):
        return sgd(self)


def trainer(*callbacks, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    flags = {"max_epochs": EPOCHS, "accelerator": "cpu", **quiet, **flags}
    return lightning.Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **flags)


def fit(*callbacks, model=None, batches=STEPS, resume=None, **flags):
    model = network(1 if resume else 0, Classifier) if model is None else model
    trainer(*callbacks, **flags).fit(model, range(batches), ckpt_path=resume)
    return model


def saving(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return fit(RecipeCallback(RECIPE), saving(folder, every_n_train_steps=1)), folder


def test_each_step_is_on_schedule(unbroken):
    model, _ = unbroken
    assert model.zeros == [scheduled_zeros(step) for step in range(LAST)]
    assert model.rates == pytest.approx([scheduled_rate(step) for step in range(LAST)])
    assert_on_target(model)


def test_it_finalizes_and_leaves_an_ordinary_module(unbroken):
    model, _ = unbroken
    assert not model.conv.weight._post_accumulate_grad_hooks
    assert "on_load_checkpoint" not in vars(model)
    assert_same(predict(pickle.loads(pickle.dumps(model))), predict(model))


@pytest.mark.parametrize("stop", [*STOPS, LAST])
def test_it_resumes_exactly(unbroken, stop):
    model, folder = unbroken
    resumed = fit(RecipeCallback(RECIPE), resume=folder / f"{stop}.ckpt")
    assert resumed.rates == model.rates[stop:]
    assert_same(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(version):
    stored = Path(__file__).with_name(f"callback-version-{version}.ckpt")
    resumed = fit(RecipeCallback(RECIPE), resume=stored)
    assert resumed.rates == pytest.approx([scheduled_rate(step) for step in range(12, LAST)])
    assert_on_target(resumed)


@pytest.mark.parametrize("tag", [tag for tag in EXAMPLES if tag != "HeadPruningModifier"])
def test_every_modifier_resumes_exactly(tag, tmp_path):
    def run(*others, resume=None):
        model = network(1 if resume else 0, Classifier)
        callback = RecipeCallback(example(tag), **supplies(model))
        return fit(callback, *others, model=model, resume=resume).state_dict()

    expected = run(saving(tmp_path))
    for stop in (STEPS, 2 * STEPS, 3 * STEPS):
        assert_same(run(resume=tmp_path / f"{stop}.ckpt"), expected)


def test_a_newer_checkpoint_is_refused(unbroken, tmp_path):
    torch.save(torch.load(unbroken[1] / "3.ckpt") | {"format_version": 99}, tmp_path / "new.ckpt")
    with pytest.raises(UserError, match="version 99"):
        trainer(RecipeCallback(RECIPE)).test(Classifier(), range(1), tmp_path / "new.ckpt")


def test_a_checkpoint_of_weights_alone_keeps_the_quantizers(tmp_path):
    model = fit(RecipeCallback(RECIPE), saving(tmp_path, save_weights_only=True))
    load_checkpoint(path := tmp_path / f"{LAST}.ckpt", loaded := Classifier())
    trainer(RecipeCallback(RECIPE)).test(tested := Classifier(), range(1), ckpt_path=path)
    assert_same([predict(loaded), tested.tested], [predict(model)] * 2)


def test_checkpoints_load_without_training(unbroken):
    model, folder = unbroken
    assert zeros(Classifier.load_from_checkpoint(folder / "3.ckpt")) == scheduled_zeros(2)

    loaded, tested = Classifier(), Classifier()
    load_checkpoint(folder / f"{LAST}.ckpt", loaded)
    assert_same(predict(loaded), predict(model))

    tester = trainer(RecipeCallback(RECIPE))
    tester.test(tested, range(1), ckpt_path=folder / f"{LAST}.ckpt")
    assert_same(tested.tested, predict(model))
    tester.test(tested, range(1), ckpt_path=folder / "3.ckpt")
    assert not sparsity_report(tested).quantized


@pytest.mark.parametrize("stop", [2 * STEPS, LAST])
def test_a_checkpoint_with_a_layer_removed_loads(stop, tmp_path):
    recipe = entry("LayerPruningModifier", layers=["mix"], start_epoch=1) + entry(
        "QuantizationModifier", start_epoch=1
    )
    model = fit(RecipeCallback(recipe), saving(tmp_path))
    resumed = fit(RecipeCallback(recipe), resume=tmp_path / f"{stop}.ckpt")
    assert_same(resumed.state_dict(), model.state_dict())
    tested = Classifier()
    trainer(RecipeCallback(recipe)).test(tested, range(1), ckpt_path=tmp_path / f"{LAST}.ckpt")
    assert_same(tested.tested, predict(model))


def test_the_last_checkpoint_holds_a_ramp_that_ends_with_the_run(tmp_path):
    fit(RecipeCallback(pruning(params=PRUNED, end_epoch=EPOCHS)), saving(tmp_path))
    assert zeros(Classifier.load_from_checkpoint(tmp_path / f"{LAST}.ckpt")) == [216, 48]


def test_accumulation_that_does_not_divide_the_loader():
    model = fit(RecipeCallback(RECIPE), batches=11, accumulate_grad_batches=3)
    stepping = [11 * epoch + index for epoch in range(EPOCHS) for index in (2, 5, 8, 10)]
    assert [model.rates[i] for i in stepping] == pytest.approx([*map(scheduled_rate, range(LAST))])
    assert [model.zeros[i] for i in stepping] == [*map(scheduled_zeros, range(LAST))]


def test_accumulation_that_varies_keeps_the_epochs():
    callback = RecipeCallback(RECIPE)
    model = fit(GradientAccumulationScheduler({0: 2, 1: 1, 2: 8}), callback, batches=8)
    assert model.rates[7::8] == pytest.approx([scheduled_rate(n / 2) for n in (7, 15, 23, 31)])
    assert callback.manager.state_dict()["step"] == 8 * EPOCHS
    assert_on_target(model)


def test_steps_that_the_scaler_skips():
    model, scaler = network(0, Classifier), torch.amp.GradScaler("cpu", init_scale=2.0**8)
    model.overflows = (1, 2 * STEPS)
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    fit(RecipeCallback(RECIPE), model=model, plugins=[precision], gradient_clip_val=1.0)
    assert scaler.get_scale() == 2.0**6
    assert model.zeros == [scheduled_zeros(step) for step in range(LAST)]
    assert_on_target(model)


def test_manual_optimization_follows_the_batches():
    class Manual(Classifier):
        automatic_optimization = False

        def training_step(self, number, index):
            self.manual_backward(super().training_step(number, index))
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    model = fit(RecipeCallback(RECIPE), model=Manual())
    assert model.zeros == [scheduled_zeros(step) for step in range(LAST)]
    assert_on_target(model)


class Endless:
    def __iter__(self):
        return iter(range(1000))


@pytest.mark.parametrize("stated", [{}, {"steps_per_epoch": STEPS}])
def test_data_with_no_length(stated):
    model, steps = Classifier(), LAST + 4 * len(stated)
    trainer(RecipeCallback(RECIPE, **stated), max_epochs=None, max_steps=steps).fit(
        model, Endless()
    )
    assert model.zeros == [scheduled_zeros(step) for step in range(steps)]


def test_data_with_no_length_and_no_end_is_refused():
    with pytest.raises(ValueError, match=r"no length.*steps_per_epoch"):
        trainer(RecipeCallback(RECIPE)).fit(Classifier(), Endless())


def test_the_logger_gets_the_sparsity_and_the_recipes_rate(tmp_path):
    logger, monitor = CSVLogger(tmp_path), LearningRateMonitor("step")
    model = fit(RecipeCallback(RECIPE), monitor, logger=logger, log_every_n_steps=1)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    logged = {int(row["step"]): float(row["sparsity"]) for row in rows if row["sparsity"]}
    assert logged == pytest.approx({step: sum(z) / 384 for step, z in enumerate(model.zeros)})
    assert [float(row["lr-SGD"]) for row in rows if row["lr-SGD"]] == model.rates


def test_a_manager_a_teacher_and_a_part_of_the_module(tmp_path):
    class Student(lightning.LightningModule):
        def __init__(self, seed=0):
            super().__init__()
            self.net, self.teacher = network(seed), network(7).requires_grad_(False)
            self.manager = ScheduledModifierManager.from_yaml(
                RECIPE + entry("DistillationModifier", hardness=1.0)
            )

        def configure_callbacks(self):
            return RecipeCallback(self.manager, module=self.net, distillation_teacher=self.teacher)

        def training_step(self, _, index):
            x = batch(self.net, index)[0]
            outputs = self.net(x)
            return self.manager.loss_update(0, student_outputs=outputs, student_inputs=x)

        validation_step = training_step

        def configure_optimizers(self):
            return sgd(self.net)

    student, resumed = Student(), Student(seed=1)
    teacher, before = snapshot(student.teacher), copy.deepcopy(student.net.fc.weight)
    trainer(saving(tmp_path)).fit(student, range(STEPS), range(1))
    assert_on_target(student.net)
    assert_same(student.teacher.state_dict(), teacher)
    assert not torch.equal(student.net.fc.weight, before)
    trainer().fit(resumed, range(STEPS), range(1), ckpt_path=tmp_path / f"{3 * STEPS}.ckpt")
    assert_same(resumed.state_dict(), student.state_dict())


def test_fitting_again_carries_on():
    model, callback = Classifier(), RecipeCallback(RECIPE)
    short = trainer(callback, max_epochs=1)
    with (
        pytest.warns(UserWarning, match="runs to epoch 4, but the trainer stops at epoch 1"),
        pytest.warns(UserWarning, match="was to reach 75"),
    ):
        short.fit(model, range(STEPS))
    short.fit_loop.max_epochs = EPOCHS
    short.fit(model, range(STEPS))
    assert model.zeros == [scheduled_zeros(step) for step in range(LAST)]


def test_a_checkpoint_from_before_the_recipe_is_joined_late(tmp_path):
    class Plain(Classifier):
        def training_step(self, _, index):
            return self(batch(self, index)[0]).sum()

    fit(saving(tmp_path), model=Plain(), max_epochs=1)
    with pytest.warns(UserWarning, match=r"no state of the recipe.*epoch 1 "):
        model = fit(RecipeCallback(RECIPE), resume=tmp_path / f"{STEPS}.ckpt")
    assert model.zeros == [scheduled_zeros(step) for step in range(STEPS, LAST)]


def test_mistakes_are_named(unbroken):
    class Adversarial(Classifier):
        automatic_optimization = False

        def configure_optimizers(self):
            return [sgd(self.conv), sgd(self.fc)]

    with pytest.raises(ValueError, match="one optimizer, not 2"):
        fit(RecipeCallback(RECIPE), model=Adversarial())
    with pytest.raises(RecipeError, match=r"'fc1\.weight' matches no parameter"):
        fit(RecipeCallback(pruning()))
    with pytest.raises(RecipeError, match="another recipe"):
        fit(RecipeCallback(pruning(params=PRUNED)), resume=unbroken[1] / "3.ckpt")


class Worsening(Classifier):
    def on_train_epoch_end(self):
        self.log("error", float(self.current_epoch))


@pytest.mark.parametrize("kept", [1, 2])
def test_the_last_model_is_the_best_if_no_compressed_one_was_scored(kept, tmp_path):
    best = ModelCheckpoint(tmp_path, "best", "error", save_top_k=kept, every_n_epochs=2)
    recipe = RecipeCallback(entry("QuantizationModifier", start_epoch=2))
    model = fit(recipe, best, model=network(0, Worsening), max_epochs=3)
    load_checkpoint(best.best_model_path, loaded := Classifier())
    assert_same(predict(loaded), predict(model))
    assert len(list(tmp_path.iterdir())) == kept


@pytest.mark.parametrize("stop", [None, 1, 2, 3])
def test_better_scores_before_the_compression_neither_win_nor_stop_the_run(stop, tmp_path):
    def run(resume=None):
        best = ModelCheckpoint(tmp_path / "best", monitor="error")
        others = EarlyStopping("error", patience=2), saving(tmp_path, every_n_epochs=1)
        recipe, model = RecipeCallback(RECIPE), network(0, Worsening)
        fit(recipe, best, *others, model=model, resume=resume, max_epochs=2 * EPOCHS)
        return best, recipe.manager

    best, manager = run()
    if stop:
        best, manager = run(tmp_path / f"{stop * STEPS}.ckpt")
    first = manager.quantization_modifiers[0].start_epoch
    assert (best.best_model_score, manager.epoch) == (first, first + 3)
    load_checkpoint(best.best_model_path, model := network(1))
    assert_on_target(model)


def test_a_score_that_is_good_enough_stops_only_a_compressed_model():
    stopper = EarlyStopping("error", stopping_threshold=100)
    recipe = RecipeCallback(RECIPE)
    model = fit(recipe, stopper, model=network(0, Worsening), max_epochs=2 * EPOCHS)
    assert_on_target(model)
    assert recipe.manager.epoch == recipe.manager.quantization_modifiers[0].start_epoch + 1
    assert stopper.stopping_threshold == 100


def test_a_longer_recipe_replaces_the_default_length():
    class Stopping(Classifier):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = True

    run = trainer(
        RecipeCallback(entry("EpochRangeModifier", start_epoch=0, end_epoch=1200)), max_epochs=None
    )
    run.fit(Stopping(), range(STEPS))
    assert run.max_epochs == 1200


def test_a_recipe_that_distils_needs_its_teacher():
    with pytest.raises(UserError, match="teacher"):
        fit(RecipeCallback(entry("DistillationModifier")))


@pytest.mark.slow
def test_a_spawning_strategy_hands_back_the_quantized_model_or_is_refused():
    def spawn():
        loader = torch.utils.data.DataLoader(range(STEPS))
        trainer(RecipeCallback(RECIPE), strategy="ddp_spawn", devices=1).fit(model, loader)

    model = network(0, Classifier)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="left in float"):
        spawn()
    ScheduledModifierManager.from_yaml(RECIPE).apply_structure(model, 0)
    spawn()
    assert_on_target(model)
    torch.testing.assert_close(predict(model), predict(fit(RecipeCallback(RECIPE))))

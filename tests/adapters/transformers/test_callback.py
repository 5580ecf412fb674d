import shutil

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    DistilBertConfig,
    DistilBertForSequenceClassification,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from recipemgr import (
    ScheduledModifierManager,
    UserError,
    load_checkpoint,
    save_checkpoint,
    sparsity_report,
)
from recipemgr.adapters.transformers import RecipeCallback
from tests.modifiers.contract.examples import EXAMPLES, example, supplies
from tests.recipe.run.pairing import (
    EPOCHS,
    LAST,
    PRUNED,
    QUANTIZATION,
    RECIPE,
    STOPS,
    assert_on_target,
    network,
    scheduled_rate,
    scheduled_zeros,
    zeros,
)
from tests.toys import (
    STEPS,
    Training,
    assert_same,
    batch,
    entry,
    falling_rate,
    pruning,
    sgd,
    sparsity,
)

pytestmark = pytest.mark.filterwarnings("error:the recipe")

BATCH = 4


class Student(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["x"])
        loss = F.cross_entropy(outputs, inputs["labels"])
        if model.training:
            loss = self.optimizer.loss_update(
                loss, student_outputs=outputs, student_inputs=inputs["x"]
            )
        return (loss, {"logits": outputs}) if return_outputs else loss


class Recorder(TrainerCallback):
    def __init__(self):
        self.rates, self.zeros = [], []

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.zeros.append(zeros(model))


def examples(model, batches=STEPS):
    pairs = (pair for number in range(batches) for pair in zip(*batch(model, number), strict=True))
    return [{"x": x, "labels": y} for x, y in pairs][: batches * BATCH]


def arguments(folder, **changes):
    defaults = {
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": BATCH,
        "save_strategy": "no",
        "label_names": ["labels"],
        "remove_unused_columns": False,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return TrainingArguments(folder, **defaults | changes)


def train(folder, *callbacks, model=None, data=None, resume=None, **changes):
    model = network(1 if resume else 0) if model is None else model
    trainer = Student(
        model,
        arguments(folder, **changes),
        train_dataset=examples(model) if data is None else data,
        eval_dataset=examples(model),
        callbacks=list(callbacks),
    )
    trainer.train(resume and str(resume))
    return trainer


def saving(every):
    return {"save_strategy": "steps", "save_steps": every}


def assert_on_schedule(recorder):
    assert recorder.zeros == [scheduled_zeros(step) for step in range(LAST)]
    assert recorder.rates == pytest.approx([scheduled_rate(step) for step in range(LAST)])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder, recorder = tmp_path_factory.mktemp("run"), Recorder()
    flags = {"logging_steps": 1, "report_to": ["tensorboard"], **saving(1)}
    return train(folder, RecipeCallback(RECIPE), recorder, **flags), recorder, folder


def test_each_step_is_on_schedule_whatever_the_default_scheduler_sets(unbroken):
    trainer, recorder, _ = unbroken
    assert_on_schedule(recorder)
    assert_on_target(trainer.model)
    assert not trainer.model.conv.weight._post_accumulate_grad_hooks
    assert "recipemgr" not in trainer.optimizer.state_dict()["param_groups"][0]


def test_the_loggers_get_the_sparsity_and_the_recipes_rate(unbroken):
    trainer, recorder, folder = unbroken
    sparsities = [sum(counts) / 384 for counts in recorder.zeros]
    history = trainer.state.log_history[:LAST]
    assert [line["sparsity"] for line in history] == sparsities
    assert [line["learning_rate"] for line in history] == recorder.rates

    events = EventAccumulator(str(next(folder.rglob("events.out.*")))).Reload()
    for name, values in {"sparsity": sparsities, "learning_rate": recorder.rates}.items():
        assert [e.value for e in events.Scalars(f"train/{name}")[:LAST]] == pytest.approx(values)


@pytest.mark.parametrize("stop", [*STOPS, LAST])
def test_it_resumes_exactly_from_a_checkpoint_that_has_been_moved(unbroken, stop, tmp_path):
    trainer, _, folder = unbroken
    moved = shutil.copytree(folder / f"checkpoint-{stop}", tmp_path / "elsewhere")
    resumed = train(tmp_path / "new", RecipeCallback(RECIPE), resume=moved)
    assert_same(resumed.model.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("tag", [tag for tag in EXAMPLES if tag != "HeadPruningModifier"])
def test_every_modifier_resumes_exactly(tag, tmp_path):
    def run(resume=None, **flags):
        model = network(1 if resume else 0)
        model._keys_to_ignore_on_save = None  # the Trainer reads it when a layer is missing
        callback = RecipeCallback(example(tag), **supplies(model))
        return train(tmp_path, callback, model=model, resume=resume, **flags).model.state_dict()

    expected = run(**saving(STEPS))
    for stop in (STEPS, 2 * STEPS, 3 * STEPS):
        assert_same(run(tmp_path / f"checkpoint-{stop}"), expected)


def test_accumulation_that_does_not_divide_the_loader(tmp_path):
    recorder, data = Recorder(), examples(network(), batches=11)
    train(tmp_path, RecipeCallback(RECIPE), recorder, data=data, gradient_accumulation_steps=3)
    assert_on_schedule(recorder)


def test_steps_that_the_scaler_skips(tmp_path):
    class Overflowing(Student):
        def compute_loss(self, *args, **kwargs):
            factor = torch.inf if self.state.global_step in (1, 2 * STEPS) else 1
            return factor * super().compute_loss(*args, **kwargs)

    model, recorder = network(), Recorder()
    args, callbacks = arguments(tmp_path, max_grad_norm=0), [RecipeCallback(RECIPE), recorder]
    trainer = Overflowing(model, args, train_dataset=examples(model), callbacks=callbacks)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # fp16=True needs a GPU
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() == 2.0**14
    assert_on_schedule(recorder)
    assert_on_target(model)


def test_data_with_no_length_spreads_the_recipe_over_max_steps(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    recorder, data = Recorder(), examples(network(), batches=7)
    train(tmp_path, RecipeCallback(RECIPE), recorder, data=Stream(), max_steps=LAST)
    assert_on_schedule(recorder)


def test_a_scheduler_that_was_asked_for_loses_with_a_warning(tmp_path):
    recorder = Recorder()
    with pytest.warns(UserWarning, match="so does an LR scheduler"):
        train(tmp_path, RecipeCallback(RECIPE), recorder, lr_scheduler_type="cosine")
    assert_on_schedule(recorder)


def test_a_rate_that_is_set_once_stays(tmp_path):
    recorder, recipe = Recorder(), entry("SetLearningRateModifier", learning_rate=0.02)
    train(tmp_path, RecipeCallback(recipe), recorder)
    assert recorder.rates == [0.02] * LAST


def test_the_scheduler_rules_if_the_recipe_sets_no_rate(tmp_path):
    recorder = Recorder()
    train(tmp_path, RecipeCallback(pruning(params=PRUNED)), recorder, learning_rate=0.016)
    assert recorder.rates == pytest.approx([0.001 * (LAST - step) for step in range(LAST)])


def test_the_last_checkpoint_holds_a_ramp_that_ends_with_the_run(tmp_path):
    train(tmp_path, RecipeCallback(pruning(params=PRUNED, end_epoch=EPOCHS)), **saving(LAST))
    model = network()
    Student(model, arguments(tmp_path))._load_from_checkpoint(tmp_path / f"checkpoint-{LAST}")
    assert zeros(model) == [216, 48]


@pytest.mark.parametrize("strategy", ["steps", "best"])
def test_better_scores_before_the_compression_neither_win_nor_stop_the_run(strategy, tmp_path):
    flags = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    flags |= {"metric_for_best_model": "epoch", "greater_is_better": False, **saving(1)}

    class Earliest(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_epoch"] = state.epoch

    callbacks = RecipeCallback(RECIPE), Earliest(), EarlyStoppingCallback(2)
    trainer = train(tmp_path, *callbacks, **flags | {"save_strategy": strategy})
    first = callbacks[0].manager.quantization_modifiers[0].start_epoch * STEPS + 1
    assert (trainer.state.best_global_step, trainer.state.global_step) == (first, first + 2)
    assert_on_target(trainer.model)


def test_the_default_length_gives_way_to_a_longer_recipe(tmp_path):
    trainer = train(tmp_path, RecipeCallback(RECIPE), num_train_epochs=3.0)
    assert trainer.state.global_step == LAST
    assert_on_target(trainer.model)

    late = Student(
        network(), arguments(tmp_path, num_train_epochs=3.0), train_dataset=examples(network())
    )
    late.add_callback(RecipeCallback(RECIPE))
    with pytest.raises(UserError, match=f"num_train_epochs={EPOCHS}"):
        late.train()


def test_a_recipe_that_distils_needs_its_teacher(tmp_path):
    with pytest.raises(UserError, match="teacher"):
        train(tmp_path, RecipeCallback(entry("DistillationModifier")))


def test_a_checkpoint_of_the_model_alone_is_joined_late(tmp_path):
    train(tmp_path, RecipeCallback(RECIPE), save_only_model=True, **saving(STEPS))
    with pytest.warns(UserWarning, match=r"no state of the recipe.*epoch 1 "):
        trainer = train(tmp_path, RecipeCallback(RECIPE), resume=tmp_path / f"checkpoint-{STEPS}")
    assert_on_target(trainer.model)


@pytest.mark.parametrize("flags", [{}, {"bf16": True}, {"gradient_checkpointing": True}], ids=str)
def test_a_transformer_with_a_teacher_resumes_exactly(flags, tmp_path):
    sizes = {"vocab_size": 32, "dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    data = [{"input_ids": torch.randint(32, (6,)), "labels": i % 2} for i in range(STEPS * BATCH)]
    recipe = pruning(params=["re:.*lin\\d.weight"]) + falling_rate() + QUANTIZATION
    recipe += entry("DistillationModifier", distill_output_keys=["logits"])

    def distilbert(seed):
        torch.manual_seed(seed)
        return DistilBertForSequenceClassification(DistilBertConfig(**sizes))

    class Distiller(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
            return self.optimizer.loss_update(loss, student_outputs=outputs, student_inputs=inputs)

    def run(seed, resume=None):
        model, manager = distilbert(seed), ScheduledModifierManager.from_yaml(recipe)
        callbacks = [RecipeCallback(manager, distillation_teacher=distilbert(9))]
        args = arguments(tmp_path, **saving(10), **flags)
        Distiller(model, args, train_dataset=data, callbacks=callbacks).train(resume)
        return model, manager

    model, manager = run(0)
    assert sparsity(model.distilbert.transformer.layer[0].ffn.lin1.weight) == 0.75
    assert sparsity_report(model).quantized
    assert_same(run(1, str(tmp_path / "checkpoint-10"))[0].state_dict(), model.state_dict())

    save_checkpoint(tmp_path / "final.pth", model, manager)
    loaded, tokens = distilbert(2), data[0]["input_ids"][None]
    load_checkpoint(tmp_path / "final.pth", loaded)
    with torch.autocast("cpu", enabled="bf16" in flags):
        assert_same(loaded.eval()(tokens).logits.float(), model.eval()(tokens).logits)


# Plain Accelerate


@pytest.mark.parametrize("prepared_first", [True, False])
def test_accelerate_trains_as_a_plain_loop_does_and_resumes(prepared_first, tmp_path):
    def run(seed, resume=False):
        accelerator = Accelerator(cpu=True)
        model, manager = network(seed), ScheduledModifierManager.from_yaml(RECIPE)
        optimizer = sgd(model)
        if not prepared_first:
            manager.modify(model, optimizer, STEPS)
        model, optimizer = accelerator.prepare(model, optimizer)
        if prepared_first:
            assert manager.modify(model, optimizer, STEPS) is optimizer
        accelerator.register_for_checkpointing(manager)
        if resume:
            accelerator.load_state(tmp_path)
        for step in range(10 * resume, LAST):
            if step == 10:
                accelerator.save_state(tmp_path)
            x, y = batch(model, step)
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
        return model.state_dict()

    expected = Training(RECIPE, network()).until(LAST).model.state_dict()
    assert_same(run(0), expected)
    assert_same(run(1, resume=True), expected)


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_accumulates(precision):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, mixed_precision=precision)
    model, manager = network(), ScheduledModifierManager.from_yaml(RECIPE)
    loader = torch.utils.data.DataLoader(examples(model, batches=11), BATCH)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    manager.modify(model, optimizer, STEPS)
    seen = []
    for _ in range(EPOCHS):
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(inputs["x"]), inputs["labels"]))
                optimizer.step()
                optimizer.zero_grad()
            seen += [zeros(model)] * accelerator.sync_gradients
    assert seen == [scheduled_zeros(step) for step in range(LAST)]
    assert_on_target(model)

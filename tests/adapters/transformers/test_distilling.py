import pytest
import torch
import transformers as hf

from recipemgr import ScheduledModifierManager, UserError
from recipemgr.adapters.transformers import RecipeCallback
from tests.adapters.transformers.tiny import WORDS, bert, llama, texts, trainer_for
from tests.toys import assert_same

RECIPE = "- !DistillationModifier {hardness: 0.5}\n"
ON_LAYERS = "- !PerLayerDistillationModifier {}\n"
PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
PLAIN_SGD |= {"logging_steps": 1}  # so that the loss is averaged over the ranks


class CallsLossUpdate(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        (recipe,) = [c for c in self.callback_handler.callbacks if isinstance(c, RecipeCallback)]
        loss = recipe.manager.loss_update(loss, student_outputs=outputs, student_inputs=inputs)
        return (loss, outputs) if return_outputs else loss


def distilled(student, teacher, batch, recipe=RECIPE):
    manager = ScheduledModifierManager.from_yaml(recipe)
    manager.modify(student, torch.optim.SGD(student.parameters()), 1, distillation_teacher=teacher)
    outputs = student(**batch)
    task = torch.zeros(()) if outputs.loss is None else outputs.loss
    return manager.loss_update(task, student_outputs=outputs, student_inputs=batch)


@pytest.mark.parametrize("kind", [hf.Trainer, CallsLossUpdate])
@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (2, 4), (3, 3)])
@pytest.mark.parametrize("build", [llama, bert])
def test_a_step_is_that_of_a_plain_loop_at_any_accumulation(
    build, size, accumulation, kind, tmp_path
):
    assert_step_of_a_plain_loop(build, size, accumulation, tmp_path, kind=kind)


def assert_step_of_a_plain_loop(build, size, accumulation, folder, **options):
    data, expected, model = texts(classes=build is bert), build(), build()
    batch = hf.default_data_collator(data)
    if build is llama and hf.__version__ < "5":  # its Trainer counts each text's first label too
        batch["num_items_in_batch"] = (batch["labels"] != -100).sum()
    loss = distilled(expected, build(1), batch)
    loss.backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()

    recipe = RecipeCallback(RECIPE, distillation_teacher=build(1))
    flags = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    trainer = trainer_for(model, folder, recipe, data=data, **options, **flags, **PLAIN_SGD)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_the_same_where_the_trainer_counts_no_labels(tmp_path):
    losses = []
    for size, accumulation in ((8, 1), (3, 3)):
        flags = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        trainer = trainer_for(bert(), tmp_path, data=texts(classes=True), **flags, **PLAIN_SGD)
        trainer.model_accepts_loss_kwargs = False
        trainer.add_callback(RecipeCallback(RECIPE, distillation_teacher=bert(1)))
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("kind", [hf.Trainer, CallsLossUpdate])
def test_evaluation_gives_the_loss_of_the_task_at_any_time(kind, tmp_path):
    expected = trainer_for(llama(), tmp_path).evaluate()["eval_loss"]
    recipe = RecipeCallback(RECIPE, distillation_teacher=llama(1))
    flags = {"learning_rate": 0, "eval_strategy": "steps", "eval_steps": 1}
    trainer = trainer_for(llama(), tmp_path, recipe, kind=kind, **flags)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.evaluate()
    later = [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line]
    assert [before, *later] == [expected] * 4


def t5(seed, width=8):
    torch.manual_seed(seed)
    sizes = {"vocab_size": WORDS, "d_model": width, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0)).eval()


@pytest.mark.parametrize(
    ("build", "left_out"),
    [
        (llama, ""),
        (llama, "attention_mask"),
        (llama, "labels"),
        (lambda seed: bert(seed, head=hf.BertForQuestionAnswering), "labels"),
        (t5, ""),
    ],
)
@pytest.mark.parametrize("recipe", [RECIPE, ON_LAYERS], ids=["logits", "layers"])
def test_padding_does_not_change_the_loss(build, left_out, recipe):
    def loss(length):
        batch = hf.default_data_collator(texts(length=length))
        batch.pop(left_out, None)
        if build is t5:  # its inputs are padded otherwise than its targets
            batch["labels"] = batch["labels"].flip(0)
        return distilled(build(0), build(1), batch, recipe).item()

    assert loss(7) == pytest.approx(loss(20), rel=1e-5)


def test_by_default_only_the_predictions_are_compared():
    batch = hf.default_data_collator(texts())
    named = RECIPE.replace("}", ", distill_output_keys: [logits]}")
    pairs = (t5(0), t5(1, width=16)), (llama(output_hidden_states=True), llama(1, layers=2))
    for student, teacher in pairs:
        assert distilled(student, teacher, batch) == distilled(student, teacher, batch, named)


def test_a_trainer_that_was_interrupted_trains_and_saves_again(tmp_path):
    class Interruption(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    recipe = RecipeCallback(ON_LAYERS, distillation_teacher=llama(1))
    trainer = trainer_for(llama(), tmp_path, recipe, Interruption(), save_strategy="epoch")
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interruption)
    assert trainer.train().global_step == 2
    assert "recipemgr" not in trainer.optimizer.state_dict()["param_groups"][0]


def test_projections_with_8_bit_moments_resume_exactly(tmp_path):
    pytest.importorskip("torchao")

    def weights(resume=None):
        # Below 4,096 values, the moments of a projection would stay in float.
        model, teacher = (t5(seed, width=64) for seed in (0, 1))
        recipe = RecipeCallback(ON_LAYERS, distillation_teacher=teacher)
        flags = {"optim": "adamw_torch_8bit", "save_strategy": "epoch", "max_steps": 3}
        with torch.compiler.set_stance("force_eager"):
            trainer_for(model, tmp_path, recipe, **flags).train(resume)
        return model.state_dict()

    assert_same(weights(), weights(str(tmp_path / "checkpoint-1")))


def test_a_loss_without_outputs_is_refused(tmp_path):
    class LossOnly(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    recipe = RecipeCallback(RECIPE, distillation_teacher=llama(1))
    with pytest.raises(UserError, match=r"must return \(loss, outputs\)"):
        trainer_for(llama(), tmp_path, recipe, kind=LossOnly).train()

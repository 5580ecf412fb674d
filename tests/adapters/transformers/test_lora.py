import pytest
import torch
from peft import LoraConfig, get_peft_model

from recipemgr import UserError
from recipemgr.adapters.transformers import RecipeCallback, merge_lora
from recipemgr.model.names import Targets, without_peft
from tests.adapters.transformers.tiny import bert, llama, logits, texts, trainer_for
from tests.toys import assert_same, entry, one_shot, pruning, sparsity

PROJECTIONS = ["re:model.layers.*_proj.weight"]


def lora(model):
    is_bert = hasattr(model, "bert")
    task, layer = ("SEQ_CLS", "query") if is_bert else ("CAUSAL_LM", "q_proj")
    return get_peft_model(model, LoraConfig(r=2, target_modules=[layer], task_type=task))


def sparse_llama():
    one_shot(pruning(params=PROJECTIONS), model := llama())
    return model


@pytest.mark.parametrize(
    "params",
    [
        "__ALL_PRUNABLE__",
        "__ALL__",
        "re:.*weight",
        r"re:bert\.encoder.*query\.weight",
        "bert.encoder.layer.0.attention.self.query.weight",
        "classifier.weight",
    ],
)
def test_a_recipe_takes_the_same_weights_with_and_without_adapters(params):
    found = Targets(lora(bert())).select([params])
    assert list(map(without_peft, found)) == list(Targets(bert()).select([params]))


def test_adapters_are_taken_when_they_are_named():
    assert len(Targets(lora(llama())).select(["re:.*(lora_A|base_layer)"])) == 2


def test_adapters_learn_on_a_sparse_base_and_merge_into_its_kept_weights(tmp_path):
    model = lora(sparse_llama())
    recipe = RecipeCallback(entry("ConstantPruningModifier", params="__ALL_PRUNABLE__"))
    trainer_for(model, tmp_path, recipe, learning_rate=0.01).train()
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    before, update = layer.base_layer.weight.clone(), layer.get_delta_weight("default")
    assert update.all()

    weight = merge_lora(model).model.layers[0].self_attn.q_proj.weight
    assert sparsity(weight) == 0.75
    assert torch.equal(weight, (before + update) * (before != 0))


def test_merging_into_a_dense_base_keeps_the_outputs(tmp_path):
    model = lora(bert())
    trainer_for(model, tmp_path, data=texts(classes=True), learning_rate=0.01).train()
    expected = logits(model)
    torch.testing.assert_close(logits(merge_lora(model)), expected)


def test_a_model_without_adapters_cannot_be_merged():
    with pytest.raises(UserError, match="not a LlamaForCausalLM"):
        merge_lora(llama())


@pytest.mark.parametrize("stop", [2, 4])
def test_a_run_that_prunes_the_base_resumes_exactly(stop, tmp_path):
    def run(resume=None):
        model, recipe = lora(llama()), RecipeCallback(pruning(params=PROJECTIONS))
        flags = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
        trainer_for(model, tmp_path, recipe, **flags).train(resume)
        return model.state_dict()

    expected = run()
    assert_same(run(str(tmp_path / f"checkpoint-{stop}")), expected)

import shutil

import pytest
import torch

from recipemgr import ScheduledModifierManager, UserError, sparsity_report
from recipemgr.adapters.transformers import (
    RecipeCallback,
    load_pretrained,
    merge_lora,
    save_pretrained,
)
from recipemgr.model.names import Targets, without_peft
from tests.adapters.transformers.tiny import IDS, bert, llama, logits, lora, texts, trainer_for
from tests.toys import assert_same, entry, one_shot, pruning, snapshot, sparsity

PROJECTIONS = ["re:model.layers.*_proj.weight"]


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
    layer = query_of(model)
    before, update = layer.base_layer.weight.clone(), layer.get_delta_weight("default")
    assert update.all()

    weight = merge_lora(model).model.layers[0].self_attn.q_proj.weight
    assert sparsity(weight) == 0.75
    torch.testing.assert_close(weight, (before + update / 0.25) * (before != 0))


def test_merging_into_a_dense_base_keeps_the_outputs(tmp_path):
    model = lora(bert())
    trainer_for(model, tmp_path, data=texts(classes=True), learning_rate=0.01).train()
    expected = logits(model)
    torch.testing.assert_close(logits(merge_lora(model)), expected)


def test_pruned_channels_stay_pruned_and_the_others_get_their_whole_update():
    model = lora(llama())
    layer = query_of(model)
    layer.base_layer.weight.data[:4] = 0
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    expected = layer.base_layer.weight + layer.get_delta_weight("default")
    weight = merge_lora(model).model.layers[0].self_attn.q_proj.weight
    assert not weight[:4].any()
    torch.testing.assert_close(weight[4:], expected[4:])


def test_layers_answer_to_their_old_names_and_adapters_stay_in_float():
    recipe = entry("LayerPruningModifier", layers=["model.layers.0"]) + entry(
        "QuantizationModifier",
        ignore=["model.layers.1.mlp", "lm_head", "Embedding"],
        scheme_overrides={"model.layers.1.self_attn.q_proj": {"weights": {"num_bits": 4}}},
    )
    model = lora(llama(layers=2))
    ScheduledModifierManager.from_yaml(recipe).apply(model, calibration_dataloader=[IDS])
    bits = {
        row.name.split(".", 6)[-1]: row.bits for row in sparsity_report(model).layers if row.bits
    }
    assert bits == {"q_proj.base_layer.weight": 4} | {f"{p}_proj.weight": 8 for p in "kvo"}


def test_pefts_own_merge_keeps_the_zeros_after_a_recipe(tmp_path):
    model = lora(sparse_llama())
    recipe = RecipeCallback(entry("ConstantPruningModifier", params=PROJECTIONS))
    trainer_for(model, tmp_path, recipe, learning_rate=0.01).train()
    merged = model.merge_and_unload()
    assert sparsity(merged.model.layers[0].self_attn.q_proj.weight) == 0.75
    before = snapshot(merged)
    recipe.manager.apply_masks(merged)
    assert_same(merged.state_dict(), before)


def tuned(bits, size):
    scheme = {"weights": {"num_bits": bits, "symmetric": True}, "input_activations": None}
    one_shot(entry("QuantizationModifier", scheme=scheme), base := llama())
    model = lora(base)
    layer = base.model.layers[0].self_attn.q_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=size)
    return model


@pytest.mark.parametrize("reopen", [False, True])
def test_pefts_own_methods_keep_the_zeros_of_a_base_that_was_pruned_before(reopen, tmp_path):
    save_pretrained(base := sparse_llama(), tmp_path / "sparse")
    model = lora(load_pretrained(tmp_path / "sparse") if reopen else base)
    torch.nn.init.normal_(query_of(model).lora_B["default"].weight)
    model.eval().save_pretrained(tmp_path / "tuned")
    assert_same(logits(load_pretrained(tmp_path / "tuned")), logits(model))
    assert sparsity(model.merge_and_unload().model.layers[0].self_attn.q_proj.weight) == 0.75


def query_of(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


def test_a_model_that_followed_no_recipe_keeps_pefts_methods():
    sparse_llama()
    assert not {"merge_and_unload", "save_pretrained"} & vars(lora(llama())).keys()


def test_adapters_of_a_dense_base_hold_no_path_of_it(tmp_path):
    llama().save_pretrained(private := tmp_path / "private")
    save_pretrained(model := lora(load_pretrained(private)).eval(), tmp_path / "tuned")
    files = [file for file in (tmp_path / "tuned").rglob("*") if file.is_file()]
    assert not [file for file in files if bytes(private) in file.read_bytes()]
    shutil.rmtree(private)
    assert_same(logits(load_pretrained(tmp_path / "tuned")), logits(model))


def test_pefts_own_merge_does_not_round_the_tuning_away():
    with pytest.raises(UserError, match="dequantize=True"):
        tuned(bits=4, size=0.05).merge_and_unload()


def test_a_merge_that_rounding_would_undo_is_refused_or_made_in_float():
    model = tuned(bits=4, size=0.05)
    before, wanted = snapshot(model), logits(model)
    with pytest.raises(UserError, match="dequantize=True"):
        merge_lora(model)
    assert_same(model.state_dict(), before)
    assert_same(logits(model), wanted)

    merged = merge_lora(model, dequantize=True)
    torch.testing.assert_close(logits(merged), wanted, atol=1e-4, rtol=1e-4)
    in_float = [row.name for row in sparsity_report(merged).layers if not row.bits]
    assert in_float == ["model.layers.0.self_attn.q_proj.weight"]


@pytest.mark.parametrize(("bits", "size"), [(8, 0.05), (4, 2.0), (4, 0.0)])
def test_a_merge_that_the_grid_can_hold_stays_quantized(bits, size):
    model = tuned(bits, size)
    wanted = logits(model)
    with model.disable_adapter():
        gain = (wanted - logits(model)).norm()
    merged = merge_lora(model)
    assert (logits(merged) - wanted).norm() <= gain / 2
    assert {row.bits for row in sparsity_report(merged).layers} == {bits}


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


@pytest.mark.parametrize("tag", ["GMPruningModifier", "MovementPruningModifier"])
def test_a_state_of_the_first_release_resumes_without_its_adapters_masks(tag):
    def attached(params):
        model = lora(llama())
        manager = ScheduledModifierManager.from_yaml(pruning(tag, params=params))
        optimizer = manager.modify(model, torch.optim.SGD(model.parameters(), 0.1), 2)
        return model, manager, optimizer

    # To that release, __ALL_PRUNABLE__ meant both of these.
    _, old, optimizer = attached(["__ALL_PRUNABLE__", "re:.*lora_"])
    optimizer.step()
    model, manager, optimizer = attached("__ALL_PRUNABLE__")
    state = old.state_dict() | {"recipe": manager.state_dict()["recipe"]}
    with pytest.warns(UserWarning, match="resumes without its masks of .*lora_A"):
        manager.load_state_dict(state)
    for _ in range(4):
        optimizer.step()
    layer = query_of(model)
    assert sparsity(layer.base_layer.weight) == 0.75 and layer.lora_A["default"].weight.all()


def test_the_watch_for_peft_leaves_other_modules_alone():
    class Unsized(torch.nn.Module):  # as a compiled model is
        def __len__(self):
            raise TypeError

    sparse_llama()
    assert "base_model" in torch.nn.ModuleDict({"base_model": Unsized()})

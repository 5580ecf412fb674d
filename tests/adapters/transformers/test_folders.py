import functools
import json
import pickle
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from recipemgr import ScheduledModifierManager, UserError, shrink, sparsity_report
from recipemgr.adapters.transformers import (
    RecipeCallback,
    load_pretrained,
    merge_lora,
    save_pretrained,
)
from recipemgr.storage.compact import write_tensors
from tests.adapters.transformers.tiny import (
    IDS,
    SIZES,
    WORDS,
    bert,
    llama,
    logits,
    lora,
    texts,
    trainer_for,
)
from tests.toys import assert_same, entry, pruning, snapshot

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("error:.*random")

SPARSE = pruning(params=["re:.*(_proj|dense|c_fc).weight"])
INT8 = entry("QuantizationModifier")
INT4 = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 8}
BY_TOKEN = {"strategy": "token", "symmetric": True}


def quantization(weights, inputs=None, **fields):
    scheme = {"weights": weights, "input_activations": inputs}
    return entry("QuantizationModifier", scheme=scheme, **fields)


def removal(*layers):
    return entry("LayerPruningModifier", layers=list(layers))


def compressed(model, recipe):
    manager = ScheduledModifierManager.from_yaml(recipe)
    manager.apply(model, calibration_dataloader=[{"input_ids": IDS}])
    return model


def gpt2(**options):
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=3, n_head=2, **options)
    return hf.GPT2LMHeadModel(config).eval()


def bfloat16():
    return hf.AutoModelForCausalLM.from_config(llama().config, dtype=torch.bfloat16).eval()


def mixtral():
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_local_experts": 2}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **sizes)).eval()


def plain(model, folder):
    return type(model).from_pretrained(folder)


def own_save(model, folder):
    model.save_pretrained(folder)


def assert_refused(model, folder):
    with pytest.raises(ValueError, match="open it with load_pretrained"):
        plain(model, folder)


def assert_loads(folder, model):
    loaded = load_pretrained(folder)
    assert_same(logits(loaded), logits(model))
    mine, theirs = (sparsity_report(each).layers for each in (loaded, model))
    assert [row.bits for row in mine] == [row.bits for row in theirs]
    assert all(a.zeros >= b.zeros for a, b in zip(mine, theirs, strict=True))
    return loaded


@pytest.mark.parametrize(
    ("build", "recipe"),
    [
        (llama, ""),
        (llama, INT8),
        (bert, INT8),
        (gpt2, INT8),
        (mixtral, INT8),
        (lambda: llama(tie_word_embeddings=True), quantization(INT4)),
        (bfloat16, quantization(INT4)),
        (bfloat16, INT8),
        (llama, quantization({**INT4, "symmetric": False, "group_size": 12})),
    ],
)
def test_a_folder_gives_the_same_bits(build, recipe, tmp_path):
    model = compressed(build(), SPARSE + recipe)
    before, config = snapshot(model), model.config.to_dict()
    save_pretrained(model, tmp_path / "first")
    assert_same(model.state_dict(), before)
    assert model.config.to_dict() == config

    save_pretrained(assert_loads(tmp_path / "first", model), tmp_path / "again")
    assert assert_loads(tmp_path / "again", model).dtype == model.dtype
    saved = ScheduledModifierManager.from_yaml(tmp_path / "again" / "recipe.yaml")
    assert saved.modifiers == ScheduledModifierManager.from_yaml(SPARSE + recipe).modifiers


@pytest.mark.parametrize(
    ("recipe", "stored"),
    [
        (quantization(INT4), "pack-quantized"),
        (quantization({**INT4, "symmetric": False, "num_bits": 3}), "pack-quantized"),
        (quantization({"strategy": "tensor", "symmetric": False}), "pack-quantized"),
        (quantization({"symmetric": True}, {"symmetric": False}), "int-quantized"),
        (
            quantization(INT4, scheme_overrides={"lm_head": {"weights": {"symmetric": True}}}),
            "mixed-precision",
        ),
    ],
)
def test_plain_from_pretrained_reads_the_integers(recipe, stored, tmp_path):
    model = compressed(llama(), SPARSE + recipe)
    save_pretrained(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["format"]) == ("compressed-tensors", stored)
    tensors = load_file(tmp_path / "model.safetensors")
    weights = [
        t for key, t in tensors.items() if key.endswith(("proj.weight", "proj.weight_packed"))
    ]
    assert [weight.is_floating_point() for weight in weights] == [False] * 7

    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(loaded), logits(model))
    assert_loads(tmp_path, model)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("strategy", "bits"), [("token", 8), ("token", 4), ("tensor", 8)])
def test_plain_from_pretrained_rounds_dynamically_as_we_do(strategy, bits, symmetric, tmp_path):
    inputs = {"strategy": strategy, "dynamic": True, "num_bits": bits, "symmetric": symmetric}
    model = compressed(llama(), quantization({"symmetric": True}, inputs))
    save_pretrained(model, tmp_path)
    torch.testing.assert_close(logits(plain(model, tmp_path)), logits(model))


@pytest.mark.parametrize("build", [llama, bfloat16])
@pytest.mark.parametrize(
    ("recipes", "tolerance"),
    [
        (["llm-2-4"], 0),
        (["llm-2-4", entry("GPTQModifier", scheme={"weights": INT4})], 1e-5),
        ([entry("GPTQModifier", scheme={"weights": INT4 | {"symmetric": False}})], 1e-5),
        (["llm-w8a8"], 1e-5),
    ],
)
def test_a_model_from_sparsegpt_or_gptq_loads_both_ways(build, recipes, tolerance, tmp_path):
    model = functools.reduce(compressed, recipes, build())
    save_pretrained(model, tmp_path)
    assert_loads(tmp_path, model)
    if tolerance and build is bfloat16:  # Transformers casts the scales to the model's type
        tolerance = 0.05
    wanted, found = (logits(each).float() for each in (model, plain(model, tmp_path)))
    assert (found - wanted).norm() <= tolerance * wanted.norm()


def test_weights_that_the_format_cannot_hold_are_written_rounded(tmp_path):
    model = compressed(gpt2(), quantization(INT4))
    save_pretrained(model, tmp_path)
    assert_same(logits(plain(model, tmp_path)), logits(model))


def qwen():
    kinds = ["full_attention", "full_attention", "sliding_attention"]
    window = {"layer_types": kinds, "use_sliding_window": True, "sliding_window": 2}
    config = hf.Qwen2Config(**SIZES, num_hidden_layers=3, num_key_value_heads=2, **window)
    return hf.Qwen2ForCausalLM(config).eval()


@pytest.mark.parametrize("save", [save_pretrained, own_save])
@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (lambda: llama(layers=3), "model.layers.0"),
        (lambda: bert(layers=3), "bert.encoder.layer.1"),
        (gpt2, "transformer.h.1"),
        (qwen, "model.layers.1"),
    ],
)
def test_a_model_that_lost_a_block_is_saved_as_a_shallower_one(build, layer, save, tmp_path):
    model = pickle.loads(pickle.dumps(compressed(build(), removal(layer))))
    save(model, tmp_path)
    assert model.config.num_hidden_layers == 3
    loaded = plain(model, tmp_path)
    assert loaded.config.num_hidden_layers == 2
    assert_same(logits(loaded), logits(model))


def test_quantizers_follow_their_blocks_to_new_numbers(tmp_path):
    model = compressed(compressed(llama(layers=3), removal("model.layers.1")), INT8)
    save_pretrained(model, tmp_path)
    assert_loads(tmp_path, model)
    assert "LayerPruningModifier" in (tmp_path / "recipe-before-1.yaml").read_text()


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (llama, "model.layers.0.mlp"),
        (lambda: gpt2(scale_attn_by_inverse_layer_idx=True), "transformer.h.1"),
    ],
)
@pytest.mark.parametrize("save", [save_pretrained, own_save])
def test_a_gap_that_no_config_describes_is_refused_by_plain_loading(build, layer, save, tmp_path):
    save(model := compressed(build(), removal(layer)), tmp_path)
    assert_loads(tmp_path, model)
    assert_refused(model, tmp_path)


@pytest.mark.parametrize("save", [save_pretrained, own_save])
@pytest.mark.parametrize("recipe", ["", INT8])
def test_cut_channels_are_stored_once(save, recipe, tmp_path):
    pytest.importorskip("torch_pruning")
    model = bert()
    model.bert.encoder.layer[0].output.dense.weight.data[:, :16] = 0
    model = shrink(model, {"input_ids": IDS})
    assert model.bert.encoder.layer[0].output.dense.in_features == 16
    save(compressed(model, recipe) if recipe else model, tmp_path)
    assert_loads(tmp_path, model)
    assert_refused(model, tmp_path)
    assert not any(key.endswith("weight") for key in load_file(tmp_path / "recipemgr.state"))


@pytest.mark.parametrize("recipe", [quantization(INT4), quantization({}, {"symmetric": False})])
def test_the_models_own_method_keeps_the_quantization(recipe, tmp_path):
    model = compressed(llama(), recipe)
    model.save_pretrained(tmp_path / "whole")
    assert_loads(tmp_path / "whole", model).model.save_pretrained(tmp_path / "base")
    torch.testing.assert_close(logits(plain(model, tmp_path / "whole")), logits(model))
    for base in (
        load_pretrained(tmp_path / "base"),
        hf.AutoModel.from_pretrained(tmp_path / "base"),
    ):
        torch.testing.assert_close(base(IDS)[0], model.model(IDS)[0])


def test_the_narrow_grids_of_an_old_model_are_refused_by_plain_loading(tmp_path):
    model = compressed(llama(), quantization(INT4, BY_TOKEN))
    model.load_state_dict(
        {k: t.abs() if "flags" in k else t for k, t in model.state_dict().items()}
    )
    save_pretrained(model, tmp_path)
    assert_loads(tmp_path, model)
    assert_refused(model, tmp_path)


def test_balanced_channels_are_refused_by_plain_loading(tmp_path):
    model = llama()
    model.model.layers[0].input_layernorm.weight.data[0] = 100
    save_pretrained(
        compressed(model, entry("QuantizationModifier", balance_channels=True)), tmp_path
    )
    assert_loads(tmp_path, model)
    assert_refused(model, tmp_path)


def test_the_config_is_as_vllm_expects(tmp_path):
    spared = ["model.layers.0.mlp.down_proj", "lm_head"]
    save_pretrained(compressed(llama(), quantization(INT4, BY_TOKEN, ignore=spared)), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["ignore"], config["format"]) == (spared, "int-quantized")
    (group,) = config["config_groups"].values()
    patterns = "|".join(target.removeprefix("re:") for target in group["targets"])
    assert re.match(patterns, "model.layers.0.self_attn.q_proj")
    assert not re.match(patterns, "model.layers.0.self_attn.qkv_proj")
    assert not re.match(patterns, "model.layers.10.self_attn.q_proj")


@pytest.mark.parametrize("options", [{"max_shard_size": 2000}, {"variant": "small"}])
def test_no_weights_of_an_earlier_save_win(options, tmp_path):
    save_pretrained(llama(seed=1), tmp_path)
    (tmp_path / "tokenizer.json").write_text("mine")
    save_pretrained(model := compressed(llama(), quantization(INT4)), tmp_path, **options)
    variant = {"variant": options.get("variant")}
    for load in (load_pretrained, hf.AutoModelForCausalLM.from_pretrained):
        torch.testing.assert_close(logits(load(tmp_path, **variant)), logits(model))
    assert (tmp_path / "tokenizer.json").read_text() == "mine"


def test_a_save_that_fails_leaves_the_folder_as_it_was(tmp_path):
    save_pretrained(model := compressed(llama(), SPARSE), tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="lots"):
        save_pretrained(compressed(bert(), INT8), tmp_path, max_shard_size="lots")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert_loads(tmp_path, model)


@pytest.mark.parametrize("recipe", [INT8, quantization(INT4)])
def test_the_trainers_folders_load_the_same_way(recipe, tmp_path):
    model, callback = llama(layers=2), RecipeCallback(SPARSE + recipe + removal("model.layers.0"))
    flags = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    trainer = trainer_for(model, tmp_path, callback, **flags)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    for folder in ("checkpoint-4", "final"):
        assert sparsity_report(assert_loads(tmp_path / folder, model)).quantized
        assert "GMPruningModifier" in (tmp_path / folder / "recipe.yaml").read_text()
    assert_refused(model, tmp_path / "checkpoint-4")
    found, wanted = logits(plain(model, tmp_path / "final")), logits(model)
    assert (found - wanted).norm() <= (0.05 if recipe == INT8 else 0) * wanted.norm()


def test_a_trainer_without_a_callback_keeps_the_quantization(tmp_path):
    model = compressed(llama(), quantization(INT4))
    trainer_for(model, tmp_path, save_strategy="steps", save_steps=2).train()
    assert_loads(tmp_path / "checkpoint-2", model)
    assert_refused(model, tmp_path / "checkpoint-2")


def test_an_adapter_names_no_path_and_replaces_no_folder_of_the_users(tmp_path):
    folder = tmp_path / "private-name"
    save_pretrained(compressed(llama(), SPARSE + quantization(INT4)), folder / "base")
    before = (folder / "base" / "model.safetensors").read_bytes()
    model = lora(load_pretrained(folder / "base"))
    for _ in range(2):
        save_pretrained(model, folder)
    assert sorted(path.name for path in folder.glob("base*")) == ["base", "base-2"]
    assert (folder / "base" / "model.safetensors").read_bytes() == before
    assert [f for f in folder.rglob("*.*") if b"private-name" in f.read_bytes()] == []
    assert_loads(folder, model)
    with pytest.raises(UserError, match="would mix the two"):
        save_pretrained(llama(), folder)


@pytest.mark.parametrize("build", [llama, bert])
@pytest.mark.parametrize("recipe", ["", INT8])
def test_adapters_are_saved_with_their_compressed_base(build, recipe, tmp_path):
    model = lora(compressed(build(), SPARSE))
    callback = RecipeCallback(entry("ConstantPruningModifier", params=[]) + recipe)
    data = texts(classes=build is bert)
    trainer = trainer_for(model, tmp_path, callback, data=data, learning_rate=0.01)
    trainer.train()
    trainer.save_model(tmp_path / "trained")
    assert_loads(shutil.move(tmp_path / "trained", tmp_path / "moved"), model)
    save_pretrained(model, tmp_path / "own")
    assert_loads(tmp_path / "own", model)

    merged = merge_lora(model)
    save_pretrained(merged, tmp_path / "merged")
    assert sparsity_report(assert_loads(tmp_path / "merged", merged)).quantized == bool(recipe)
    assert "ConstantPruningModifier" in (tmp_path / "merged" / "recipe.yaml").read_text()


def test_adapters_on_a_dense_base_refer_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained("dense")
    model = lora(load_pretrained("dense"))
    save_pretrained(model, tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "base").exists()
    assert_loads(tmp_path / "adapter", model)


def test_a_loaded_model_trains_on_and_keeps_its_zeros(tmp_path):
    save_pretrained(compressed(llama(), SPARSE + INT8), tmp_path)
    model = load_pretrained(tmp_path)
    before, zeros = logits(model), sparsity_report(model).zeros
    recipe = RecipeCallback(entry("ConstantPruningModifier", params=[]))
    trainer_for(model, tmp_path, recipe, learning_rate=0.01).train()
    assert sparsity_report(model).zeros == zeros
    assert not torch.equal(logits(model), before)


def test_a_class_of_ones_own_is_asked_for(tmp_path):
    class Mine(hf.LlamaForCausalLM):
        pass

    save_pretrained(model := compressed(Mine(llama().config), INT8), tmp_path)
    with pytest.raises(UserError, match="no class for the Mine"):
        load_pretrained(tmp_path)
    assert_same(logits(load_pretrained(tmp_path, Mine)), logits(model))


def test_saving_again_replaces_our_recipes_but_not_the_users(tmp_path):
    save_pretrained(compressed(compressed(llama(), SPARSE), INT8), tmp_path)
    save_pretrained(model := compressed(llama(), SPARSE), tmp_path)
    assert [file.name for file in tmp_path.glob("*.yaml")] == ["recipe.yaml"]
    assert_loads(tmp_path, model)
    copied = shutil.copy(tmp_path / "recipe.yaml", tmp_path / "recipe-next.yaml")
    (tmp_path / "recipe.yaml").write_text("# mine")
    with pytest.warns(UserWarning, match="left as it was"):
        save_pretrained(model, tmp_path)
    assert (tmp_path / "recipe.yaml").read_text() == "# mine" and copied.exists()


def test_a_folder_names_no_path(tmp_path):
    bert(head=hf.BertModel).save_pretrained(source := str(tmp_path / "tower"))
    towers = hf.EncoderDecoderModel.from_encoder_decoder_pretrained(source, source)
    save_pretrained(towers, tmp_path / "towers")
    trainer_for(llama(), tmp_path / "trained", RecipeCallback(SPARSE)).save_model()
    assert torch.load(tmp_path / "trained/training_args.bin", weights_only=False).max_steps == 2
    assert not [
        file for file in tmp_path.glob("*/*") if tmp_path.name.encode() in file.read_bytes()
    ]


def test_a_stored_folder_opens():
    model = load_pretrained(Path(__file__).with_name("folder-version-2"))
    assert {row.bits for row in sparsity_report(model).layers} == {4}
    assert logits(model)[0, -1, :3].tolist() == pytest.approx([-1.8713, 1.378, -0.0122], abs=1e-3)


@pytest.mark.parametrize("name", ["t5-of-0.1.0", "t5-of-0.2.0"])
def test_a_stored_t5_with_4_bits_and_a_rounded_tied_head_opens(name):
    model = load_pretrained(Path(__file__).with_name(name))
    found = model(IDS, decoder_input_ids=IDS).logits[0, -1, :3].tolist()
    assert found == pytest.approx([-0.44684, 1.46925, 0.13024], abs=1e-4)


def test_a_folder_of_a_newer_version_is_refused(tmp_path):
    save_pretrained(llama(), tmp_path)
    write_tensors(tmp_path / "recipemgr.state", {}, {"folder_version": 3})
    with pytest.raises(UserError, match="format version 3"):
        load_pretrained(tmp_path)


def test_a_folder_that_lost_its_state_or_a_weight_is_refused(tmp_path):
    save_pretrained(compressed(gpt2(), INT8), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["transformer.ln_f.bias"]
    save_file({key: t.clone() for key, t in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="are damaged, or were replaced"):
        load_pretrained(tmp_path)
    (tmp_path / "recipemgr.state").unlink()
    with pytest.raises(UserError, match=r"has no recipemgr\.state"):
        load_pretrained(tmp_path)


def test_mistakes(tmp_path):
    with pytest.raises(UserError, match="upload_folder"):
        save_pretrained(llama(), tmp_path, push_to_hub=True)
    with pytest.raises(UserError, match="not a Linear"):
        save_pretrained(torch.nn.Linear(1, 1), tmp_path)
    with pytest.raises(UserError, match="not a folder with a model"):
        load_pretrained(tmp_path)
    save_pretrained(llama(), tmp_path)
    with pytest.raises(UserError, match="is a file"):
        save_pretrained(llama(), tmp_path / "config.json")
    (tmp_path / "recipemgr.state").write_bytes((tmp_path / "recipemgr.state").read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("recipe", [pruning(params=[]), "int8"], ids=["pruned", "int8"])
def test_weights_that_a_call_has_divided_are_not_divided_again(recipe, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "context_length": 16}
    model = hf.RwkvForCausalLM(hf.RwkvConfig(**sizes, rescale_every=1)).eval()
    with warnings.catch_warnings(action="ignore"):  # that the outputs have moved
        ScheduledModifierManager.from_yaml(recipe).apply(model, calibration_dataloader=[IDS])
    model.save_pretrained(tmp_path)
    assert_same(logits(load_pretrained(tmp_path)), logits(model))
    with pytest.raises(ValueError, match="open it with load_pretrained"):
        type(model).from_pretrained(tmp_path)

"""Each loader gives the saved model's outputs, or raises, whatever the architecture."""

import json

import pytest
import torch
import transformers as hf

from recipemgr import ScheduledModifierManager, UserError
from recipemgr.adapters.transformers import load_pretrained, save_pretrained
from tests.adapters.transformers.architectures import ARCHITECTURES, TEXT, build, inputs_for, output
from tests.toys import entry

pytest.importorskip("compressed_tensors")

FOUR_BITS = {"weights": {"num_bits": 4, "symmetric": True, "group_size": 16}}
SCHEME = FOUR_BITS | {"input_activations": None}
WEIGHTS = entry("QuantizationModifier", scheme=SCHEME)
NO_EMBEDDINGS = entry("QuantizationModifier", scheme=SCHEME, ignore=["Embedding"], strict=False)
REFUSED = "open it with load_pretrained"


def saved(name, recipe, folder):
    model, inputs = build(name)
    ScheduledModifierManager.from_yaml(recipe).apply(model, calibration_dataloader=[inputs])
    save_pretrained(model, folder)
    return model, inputs


def assert_alike(loaded, model, inputs):
    torch.testing.assert_close(output(loaded, inputs), output(model, inputs))


def is_packed(folder):
    return "quantization_config" in json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_weights_of_4_bits_open_both_ways(name, tmp_path):
    # A tied head then rounds the weight that its embedding reads in float.
    model, inputs = saved(name, NO_EMBEDDINGS, tmp_path)
    assert_alike(loaded := load_pretrained(tmp_path), model, inputs)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert_alike(type(model).from_pretrained(tmp_path), model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("recipe", [WEIGHTS, "int8"], ids=["embeddings too", "int8"])
def test_plain_loading_is_refused_only_for_the_activations_of_other_layers(name, recipe, tmp_path):
    model, inputs = saved(name, recipe, tmp_path)
    assert_alike(load_pretrained(tmp_path), model, inputs)
    has_others = any(word in name for word in ("Albert", "GPT2", "Whisper"))
    if recipe == "int8" and (has_others or "pixel_values" in inputs):
        with pytest.raises(ValueError, match=REFUSED):
            type(model).from_pretrained(tmp_path)
    else:
        found, wanted = (output(m, inputs) for m in (type(model).from_pretrained(tmp_path), model))
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("name", ["BartForConditionalGeneration", "T5ForConditionalGeneration"])
def test_packed_weights_are_there_when_generate_calls_the_encoder(name, tmp_path):
    model, inputs = saved(name, WEIGHTS, tmp_path)
    options = {"inputs": inputs["input_ids"], "max_new_tokens": 3, "decoder_start_token_id": 1}
    assert is_packed(tmp_path)
    plain = type(model).from_pretrained(tmp_path)
    assert torch.equal(plain.generate(**options), model.generate(**options))


@pytest.mark.parametrize(("name", "packed"), [("BertForMaskedLM", True), ("T5EncoderModel", False)])
def test_two_schemes_are_packed_where_the_architecture_can_read_that(name, packed, tmp_path):
    wider = {r"re:.*\.(query|q)$": {"weights": {"symmetric": True}, "input_activations": None}}
    recipe = entry("QuantizationModifier", scheme=SCHEME, scheme_overrides=wider)
    model, inputs = saved(name, recipe, tmp_path)
    assert is_packed(tmp_path) == packed
    assert_alike(type(model).from_pretrained(tmp_path), model, inputs)


@pytest.mark.parametrize("recipe", [WEIGHTS, "int8"], ids=["weights", "int8"])
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("BertForMaskedLM", hf.AutoModel),
        ("BertForSequenceClassification", hf.AutoModelForMaskedLM),
        ("MPNetModel", hf.AutoModelForTokenClassification),
        ("LlamaForCausalLM", hf.LlamaForSequenceClassification),
    ],
)
def test_the_base_is_the_saved_one_under_another_head(name, other, recipe, tmp_path):
    model, inputs = saved(name, recipe, tmp_path)
    with pytest.warns(UserWarning, match="random values"):
        ours = load_pretrained(tmp_path, other)
    assert_alike(ours.base_model, model.base_model, inputs)
    plain = other.from_pretrained(tmp_path)
    assert output(plain, inputs).isfinite().all()  # the first call unpacks the weights
    assert_alike(plain.base_model, model.base_model, inputs)


@pytest.mark.parametrize("ignored", [[], ["vision_model"], ["text_model"]])
def test_each_tower_opens_alone(ignored, tmp_path):
    recipe = entry("QuantizationModifier", scheme=SCHEME, ignore=ignored)
    model, _ = saved("CLIPModel", recipe, tmp_path)
    for kind, tower in {hf.CLIPTextModel: "text_model", hf.CLIPVisionModel: "vision_model"}.items():
        plain = kind.from_pretrained(tmp_path)
        assert_alike(plain, model.get_submodule(tower), inputs_for(plain))


def test_a_tower_is_refused_with_its_folder(tmp_path):
    saved("CLIPModel", "int8", tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        hf.CLIPVisionModel.from_pretrained(tmp_path)
    with pytest.raises(UserError, match="the class that it was saved from"):
        load_pretrained(tmp_path, hf.CLIPVisionModel)


@pytest.mark.parametrize(
    ("name", "layer", "opens"),
    [
        ("BartForConditionalGeneration", "model.decoder.layers.0", True),
        ("T5ForConditionalGeneration", "encoder.block.1.layer.1", False),
        ("CLIPModel", "vision_model.encoder.layers.0", True),
        ("Gemma2ForCausalLM", "model.layers.1.mlp", False),
    ],
)
def test_removed_layers_never_come_back_at_random(name, layer, opens, tmp_path):
    model, inputs = saved(name, entry("LayerPruningModifier", layers=[layer]) + WEIGHTS, tmp_path)
    inputs |= {"use_cache": False} if "decoder_input_ids" in inputs else {}
    assert_alike(load_pretrained(tmp_path), model, inputs)
    if opens:
        assert_alike(type(model).from_pretrained(tmp_path), model, inputs)
    else:
        with pytest.raises(ValueError, match=REFUSED):
            type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("recipe", ["", WEIGHTS], ids=["float", "4 bits"])
@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel", "T5EncoderModel"])
def test_a_model_with_fewer_heads_opens_with_them(name, recipe, tmp_path):
    fewer = entry("HeadPruningModifier", sparsity=0.5) + recipe
    model, inputs = saved(name, fewer, tmp_path / "ours")
    model.save_pretrained(tmp_path / "own")
    assert model.num_parameters() < build(name)[0].num_parameters()
    for folder in tmp_path.iterdir():
        assert_alike(load_pretrained(folder), model, inputs)
        with pytest.raises(ValueError, match=REFUSED):
            type(model).from_pretrained(folder)
    if name.startswith("Bert"):
        with pytest.warns(UserWarning, match="lacks pooler"):
            assert_alike(load_pretrained(folder, hf.AutoModel), model.bert, inputs)


def test_blocks_keep_their_numbers_where_the_code_reads_them(tmp_path):
    model, inputs = build("DebertaV2ForTokenClassification", conv_kernel_size=3)
    recipe = entry("LayerPruningModifier", layers=["deberta.encoder.layer.0"])
    ScheduledModifierManager.from_yaml(recipe).apply(model)
    save_pretrained(model, tmp_path)
    assert_alike(load_pretrained(tmp_path), model, inputs)
    with pytest.raises(ValueError, match=REFUSED):
        type(model).from_pretrained(tmp_path)


def test_a_list_of_windows_loses_that_of_a_removed_block(tmp_path):
    model = hf.LongformerModel(hf.LongformerConfig(**TEXT, attention_window=[2, 4])).eval()
    recipe = entry("LayerPruningModifier", layers=["encoder.layer.0"])
    ScheduledModifierManager.from_yaml(recipe).apply(model)
    save_pretrained(model, tmp_path)
    assert_alike(plain := type(model).from_pretrained(tmp_path), model, inputs_for(model))
    assert plain.config.attention_window == [4]


def test_a_model_that_is_saved_over_another_does_not_get_its_quantizers(tmp_path):
    saved("BertForSequenceClassification", WEIGHTS, tmp_path)
    dense, inputs = build("BertForSequenceClassification")
    dense.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="were replaced after"):
        load_pretrained(tmp_path)
    (tmp_path / "recipemgr.state").unlink()
    assert_alike(load_pretrained(tmp_path), dense, inputs)


def test_a_model_that_transformers_has_opened_in_integers_is_saved_again(tmp_path):
    model, inputs = saved("BertForSequenceClassification", "int8", tmp_path / "first")
    plain = type(model).from_pretrained(tmp_path / "first")
    expected = output(plain, inputs)
    save_pretrained(plain, tmp_path / "second")
    torch.testing.assert_close(output(load_pretrained(tmp_path / "second"), inputs), expected)

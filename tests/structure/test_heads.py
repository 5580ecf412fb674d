"""Heads, channels and blocks that are taken out from calibration data, in many transformers."""

import copy
import pickle

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from recipemgr import RecipeError, export_onnx, load_compact, save_compact, shrink
from recipemgr.model.calibration import Calibration
from recipemgr.model.calling import call_model, tensors_in
from recipemgr.structure.blocks import all_blocks
from recipemgr.structure.heads import heads_of
from tests.toys import entry, one_shot

pytestmark = pytest.mark.filterwarnings("ignore:the recipe changes")

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 64}
TEXT = SIZES | {"intermediate_size": 48, "pad_token_id": 0, "initializer_range": 0.2}
IMAGE = TEXT | {"image_size": 16, "patch_size": 4}


def hub(kind, **fields):
    config = transformers.AutoConfig.for_model(kind, **fields)
    return lambda: transformers.AutoModel.from_config(copy.deepcopy(config))


def from_timm(name, **fields):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}
    return lambda: timm.create_model(name, num_classes=5, **sizes | fields)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(64, 32)
        layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids, attention_mask):
        return self.encoder(self.tokens(input_ids), src_key_padding_mask=attention_mask == 0)


T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 4, "vocab_size": 64}
TEXT_MODELS = {
    "bert": hub("bert", **TEXT),
    "distilbert": hub("distilbert", **SIZES, hidden_dim=48),
    "mpnet": hub("mpnet", **TEXT),
    "deberta": hub("deberta-v2", **TEXT, relative_attention=True),
    "modernbert": hub("modernbert", **TEXT),
    "gpt2": hub("gpt2", **SIZES, initializer_range=0.2),
    "neox": hub("gpt_neox", **TEXT),
    "llama": hub("llama", **TEXT, num_key_value_heads=2),
    "t5": lambda: transformers.T5EncoderModel(transformers.T5Config(**T5)),
    "torch": Encoder,
}
IMAGE_MODELS = {
    "dinov2": hub("dinov2", **IMAGE),
    "beit": hub("beit", **IMAGE, use_relative_position_bias=True),
    "clip": hub("clip_vision_model", **IMAGE),
    "timm-vit": from_timm("vit_tiny_patch16_224"),
    "timm-beit": from_timm("beit_base_patch16_224"),
    "timm-swin": lambda: timm.models.SwinTransformer(
        16, 4, embed_dim=32, depths=(2,), num_heads=(4,), window_size=2
    ),
    "torchvision-vit": lambda: torchvision.models.VisionTransformer(16, 4, 2, 4, 32, 48),
    "torchvision-swin": lambda: torchvision.models.SwinTransformer([4, 4], 32, [2], [4], [2, 2]),
}
MODELS = TEXT_MODELS | IMAGE_MODELS
# Their forward reshapes the heads to the width of its input.
FIXED_WIDTH = ["timm-beit", "torchvision-swin"]


def built(name):
    """A model with no weight left at zero, and batches for it."""
    model = MODELS[name]().eval()
    for param in model.parameters():
        param.data += 0.05 * torch.randn_like(param)
    if name in IMAGE_MODELS:
        return model, [torch.randn(8, 3, 16, 16) for _ in range(2)]
    mask = (torch.arange(12) < torch.arange(5, 13)[:, None]).long()
    return model, [{"input_ids": torch.randint(2, 64, (8, 12)), "attention_mask": mask}] * 2


@torch.no_grad()
def output(model, batch):
    return next(tensors_in(call_model(model.eval(), batch)))


def size(model):
    return sum(param.numel() for param in model.parameters())


def test_later_layers_make_up_for_a_cut_unless_they_are_ignored():
    dense, (batch, _) = built("bert")
    batches = [{**batch, "input_ids": ids} for ids in torch.randint(2, 64, (17, 8, 12))]
    keep, errors = {"encoder.layer.0.attention": 2}, []
    for ignore in (None, ["encoder.layer.1"]):
        recipe = entry("HeadPruningModifier", keep=keep, ignore=ignore)
        model = one_shot(recipe, copy.deepcopy(dense), calibration_dataloader=batches[1:])
        ours, theirs = (m.encoder.layer[1].output.dense.weight for m in (model, dense))
        assert torch.equal(ours, theirs) == bool(ignore)
        change = output(model, batches[0]) - output(dense, batches[0])
        errors.append(change[batch["attention_mask"] == 1].square().mean())
    assert errors[0] < errors[1]


@pytest.mark.parametrize("name", FIXED_WIDTH)
def test_heads_that_cannot_be_cut_are_refused(name):
    model, batches = built(name)
    with pytest.raises(RecipeError, match="finds no heads that can be removed"):
        one_shot(entry("HeadPruningModifier", sparsity=0.5), model, calibration_dataloader=batches)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in FIXED_WIDTH])
def test_heads_that_nothing_reads_are_the_ones_cut_and_the_result_loads(name, tmp_path):
    model, batches = built(name)
    found = heads_of(Calibration(model, batches))
    assert len(found) == 2
    for attention in found:
        reader = attention.group.ports[0]
        layer = model.get_submodule(reader.layer)
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
        weight[:, reader.positions[::2].flatten()] = 0
    dense = copy.deepcopy(model)
    one_shot(entry("HeadPruningModifier", sparsity=0.5), model, calibration_dataloader=batches)
    wanted = output(model, batches[0])
    assert size(model) < size(dense)
    torch.testing.assert_close(wanted, output(dense, batches[0]), atol=1e-4, rtol=1e-3)

    save_compact(model, tmp_path / "small.safetensors")
    load_compact(fresh := MODELS[name](), tmp_path / "small.safetensors")
    assert torch.equal(output(fresh, batches[0]), wanted)
    assert torch.equal(output(pickle.loads(pickle.dumps(model)), batches[0]), wanted)
    assert size(shrink(dense, batches[0])) == size(model)


@pytest.mark.parametrize("name", MODELS)
def test_the_last_block_can_be_removed(name):
    model, batches = built(name)
    *_, last = all_blocks(model)
    before, shape = size(model), output(model, batches[0]).shape
    one_shot(entry("LayerPruningModifier", layers=[last]), model)
    assert size(model) < before and output(model, batches[0]).shape == shape


def everything(model, batches):
    recipe = entry("SparseGPTModifier", sparsity=0.5, mask_structure="block4")
    recipe += entry("QuantizationModifier") + entry("HeadPruningModifier", sparsity=0.5)
    recipe += entry("LayerPruningModifier", layers=all_blocks(model)[-1:])
    recipe += entry("ChannelPruningModifier", sparsity=0.5)
    return one_shot(recipe, model, calibration_dataloader=batches)


@pytest.mark.filterwarnings("error", "ignore:the recipe changes", "ignore:quantization changes")
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "torchvision-vit"])
def test_one_recipe_cuts_first_and_then_prunes_and_quantizes_what_is_left(name, tmp_path):
    model, batches = built(name)
    everything(model, batches)
    matrices = [
        p for n, p in model.named_parameters() if p.dim() == 2 and (".0." in n or "_0." in n)
    ]
    assert all(p.shape not in ((32, 32), (32, 96), (96, 32)) for p in matrices)
    assert all(float((p == 0).float().mean()) == pytest.approx(0.5, abs=0.02) for p in matrices)
    save_compact(model, tmp_path / "small.safetensors")
    load_compact(fresh := MODELS[name](), tmp_path / "small.safetensors")
    torch.testing.assert_close(output(fresh, batches[0]), output(model, batches[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "mpnet", "torchvision-vit", "timm-swin"])
def test_it_exports(name, tmp_path):
    model, batches = built(name)
    one_shot(entry("HeadPruningModifier", sparsity=0.5), model, calibration_dataloader=batches)
    export_onnx(model, batches[0], tmp_path / "small.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "small.onnx")
    names = [each.name for each in session.get_inputs()]
    found = session.run(None, dict(zip(names, map(np.array, tensors_in(batches[0])), strict=True)))
    np.testing.assert_allclose(found[0], output(model, batches[0]), atol=1e-3)


def test_a_channel_that_another_repeats_goes_at_no_loss():
    model, x = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 4)), torch.randn(4096, 8)
    for param in model[0].parameters():
        param.data[5] = 2 * param.data[0]
    wanted = output(model, x)
    one_shot(entry("ChannelPruningModifier", keep={"0": 5}), model, calibration_dataloader=[x])
    assert model[2].in_features == 5
    torch.testing.assert_close(output(model, x), wanted, atol=0.02, rtol=0)


def test_a_residual_stream_loses_the_channels_that_no_layer_reads():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1]).eval()
    for reader in (model.layer3[0].conv1, model.layer3[0].downsample[0]):
        reader.weight.data[:, 1::2] = 0
    wanted = output(model, x := torch.randn(4, 3, 32, 32))
    recipe = entry("ChannelPruningModifier", keep={"layer2.0.conv2": 64})
    one_shot(recipe, model, calibration_dataloader=[x])
    assert model.layer2[0].downsample[0].out_channels == 64
    torch.testing.assert_close(output(model, x), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("keep", "problem"),
    [({"blocks.0.attn": 5}, "has only 4 heads"), ({"blocks.0.mlp": 1}, "no heads can be removed")],
)
def test_a_count_that_cannot_be_kept_is_refused(keep, problem):
    model, batches = built("timm-vit")
    with pytest.raises(RecipeError, match=problem):
        one_shot(entry("HeadPruningModifier", keep=keep), model, calibration_dataloader=batches)

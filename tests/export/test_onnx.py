import sys

import onnx
import pytest
import torch
from torch import nn

from recipemgr import export_onnx
from recipemgr.errors import UserError
from recipemgr.storage.reading import read
from tests.export.graphs import error, interface, operations, optimized, weights
from tests.quantization.nets import (
    FAMILIES,
    Block,
    Detector,
    LanguageModel,
    Siamese,
    UNet3d,
    bert,
    qat,
    quantized,
    sentences,
    settled,
    torchvision_model,
)
from tests.toys import MLP, Training, assert_same, one_shot, pruning, snapshot

FLOAT_KERNELS = {"Conv", "FusedConv", "Add", "Gemm", "GlobalAveragePool", "ReduceMean"}


def pruned_block():
    return one_shot(pruning(params="__ALL_PRUNABLE__"), settled(Block(), Block.input()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_norms_are_folded_zeros_stay_and_the_model_is_untouched(dtype, path):
    model, x = pruned_block(), Block.input()
    if dtype == torch.int8:
        quantized(model, x)
    before, random_state = snapshot(model.train()), torch.get_rng_state()
    done = export_onnx(model, x[:1], path)
    assert_same((model.state_dict(), torch.get_rng_state()), (before, random_state))
    assert model.training

    assert (done.size, done.quantized) == (path.stat().st_size, dtype == torch.int8)
    assert error(model, path, Block.input(5)) < (0.01 if done.quantized else 1e-5)
    assert interface(path) == {"input": ["batch", 3, 8, 8], "output": ["batch", 10]}
    assert "BatchNormalization" not in operations(path)
    assert weights(path).keys() == {"stem.weight", "conv.weight", "fc.weight"}
    for name, stored in weights(path).items():
        assert stored.dtype == dtype
        assert_same(stored == 0, before[name] == 0)
    report = read(path).report
    assert (report.sparsity, report.quantized) == (0.75, done.quantized)
    assert b"nets.py" not in path.read_bytes()


def form(**fields):
    return {"scheme": {name: dict(value) for name, value in fields.items()}}


@pytest.mark.parametrize(
    "fields",
    [
        {"activation_bits": 4, "weight_bits": 2},
        {"scheme": "tensorrt"},
        {"tensorrt": True},
        {"ignore": ["conv"]},
        form(weights={"symmetric": False}),
        form(weights={"symmetric": False, "strategy": "tensor", "num_bits": 6}),
        form(weights={"symmetric": True, "strategy": "tensor"}, output_activations={}),
        form(input_activations={"strategy": "channel", "symmetric": True, "num_bits": 7}),
        {"scheme": {"input_activations": None}},
    ],
    ids=str,
)
def test_every_format_exports_with_pruned_channels_and_dead_gains(fields, path):
    model, x = pruned_block(), Block.input(32)
    with torch.no_grad():
        model.stem.weight[1] = model.fc.weight[2] = model.norm.weight[3] = 0
        model.norm.weight[4] = 1e-9
    export_onnx(quantized(model, x, **fields), x, path)
    found = error(model, path, Block.input(32), is_guarded="tensorrt" not in str(fields))
    assert found < (0.2 if "weight_bits" in fields else 0.01)
    assert read(path).report.sparsity > 0.74


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_torchvision_exports(family, path):
    x = torch.randn(16, 3, 32, 32)
    model = quantized(settled(torchvision_model(family), x), x)
    export_onnx(model, x[:1], path)
    # With random weights, these two amplify every value that rounds the other way.
    assert error(model, path, x[:3]) < (0.3 if family in ("resnet", "mobilenet_v3") else 0.05)
    assert all(layer.bits == 8 for layer in read(path).report.layers)
    if family in ("resnet", "mobilenet_v2"):
        kernels = optimized(path)
        assert not FLOAT_KERNELS & kernels.keys()
        assert kernels["QuantizeLinear"] == 1


def test_the_legacy_fields_leave_no_float_kernel_either(path):
    x = Block.input()
    export_onnx(quantized(pruned_block(), x, submodules=None), x, path)
    assert not FLOAT_KERNELS & optimized(path).keys()


@pytest.mark.parametrize(
    ("net", "names"),
    [
        (UNet3d, ["input", "output"]),
        (Siamese, ["left", "right", "output_0", "output_1"]),
        (LanguageModel, ["input", "output"]),
        (Detector, ["image", "extra", "boxes", "scores"]),
    ],
)
def test_hand_written_models_export(net, names, path):
    x = net.input()
    model = quantized(settled(net(), x), x)
    export_onnx(model, net.input(1), path)
    assert error(model, path, x) < 0.02
    assert list(interface(path)) == names
    assert "BatchNormalization" not in operations(path)
    assert {stored.dtype for stored in weights(path).values() if stored.dim() > 1} == {torch.int8}


def test_bert_with_any_length_of_sentence(path):
    model, x = bert(), sentences()
    axes = {name: {1: "tokens"} for name in x}
    export_onnx(quantized(model, x), x, path, dynamic_axes=axes)
    assert interface(path)["attention_mask"] == ["batch", "tokens"]
    assert interface(path)["logits"] == ["batch", 2]
    assert error(model, path, sentences(5, 11)) < 0.05
    assert len([layer for layer in read(path).report.layers if layer.bits == 8]) == 10


def test_names_axes_an_old_opset_and_float_storage(path):
    x = Block.input()
    model = quantized(pruned_block(), x)
    names = {"input_names": ["image"], "output_names": ["fc.weight"]}
    options = {"dynamic_axes": {"image": {2: "h", -1: "w"}}, "opset": 14, "convert_qat": False}
    export_onnx(torch.compile(model, backend="eager"), x, path, **names, **options)
    assert interface(path) == {"image": ["batch", 3, "h", "w"], "fc.weight": ["batch", 10]}
    assert onnx.load(path).opset_import[0].version == 14
    assert weights(path)["conv.weight"].dtype == torch.float32
    assert error(model, path, torch.randn(2, 3, 12, 6)) < 0.01


@pytest.mark.parametrize("portable", [None, True])
def test_large_activations_times_large_weights_do_not_overflow(portable, path):
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16))
    model.extend([nn.ReLU(), nn.Flatten(), nn.Linear(64, 4)])
    for layer in model[0], model[2], model[5]:
        nn.init.uniform_(layer.weight, 0.9, 1)
    x = torch.rand(4, 16, 4, 4) / 10 + 0.9
    export_onnx(quantized(model, x), x, path, portable=portable)
    assert error(model, path, x) < 0.005
    assert not FLOAT_KERNELS & optimized(path).keys()


def test_a_model_exports_at_any_step_of_its_run_which_then_goes_on(path):
    recipe, x = pruning() + qat(2), torch.randn(3, 16)
    run = Training(recipe)
    unbroken = Training(recipe).load(run.save()).until(12)
    for step, is_quantized in (3, False), (10, True):
        assert export_onnx(run.until(step).model, x, path).quantized == is_quantized
    assert run.until(12).losses == unbroken.losses


def test_bfloat16_is_exported_in_float32(path):
    model, x = MLP().bfloat16(), torch.randn(2, 16)
    export_onnx(model, x.bfloat16(), path)
    assert error(model.float(), path, x) < 1e-5


def test_a_quantizer_that_has_seen_no_data_stays_in_float_with_a_warning(path):
    model, x = Training(qat()).model, torch.randn(1, 16)
    with pytest.warns(UserWarning, match=r"input0 of fc1.* has never seen data.*calibration_data"):
        export_onnx(model, x, path)
    assert error(model, path, x) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_input": torch.ones(1, 5)}, "cannot take example_input"),
        ({"example_input": "text"}, "must be a tensor"),
        ({"example_input": torch.full((1, 16), torch.nan)}, "holds NaN"),
        ({"input_names": ["a", "b"]}, "input_names needs"),
        ({"output_names": ["input"]}, "both an input and an output"),
        ({"dynamic_axes": {"inputs": [0]}}, "did you mean 'input'"),
        ({"dynamic_axes": {"input": [2]}}, "no axis 2"),
        ({"dynamic_axes": {"input": 1}}, r"list of axes, such as \[1\]"),
        ({"metadata": {"epoch": 3}}, "text to text, not 'epoch' to 3"),
        ({"opset": 9}, "opset must be from 13"),
    ],
)
def test_bad_arguments(options, message, path):
    with pytest.raises(UserError, match=message):
        export_onnx(MLP(), path=path, **{"example_input": torch.ones(1, 16)} | options)


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"recipemgr\[onnx\]"):
        export_onnx(MLP(), torch.ones(1, 16), path)


def test_a_text_model_takes_any_length_by_default(path):
    model = bert().eval()
    export_onnx(model, sentences(1, 7), path)
    assert interface(path)["attention_mask"] == ["batch", "sequence"]
    assert error(model, path, sentences(3, 12)) < 1e-4


def test_embedded_columns_whose_number_cannot_vary_stay_fixed(path, recwarn):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 2))
    export_onnx(model, torch.randint(9, (2, 3)), path)
    assert interface(path)["input"] == ["batch", 3]
    assert not [w for w in recwarn if w.category is UserWarning]


def test_a_model_that_picks_among_equal_scores_passes_the_check(tmp_path):
    class Picker(nn.Module):
        def forward(self, scores):
            return scores.round().topk(20, dim=1).indices

    scores = torch.linspace(0, 90, 100).sin()[None]
    assert export_onnx(Picker(), scores, tmp_path / "model.onnx", dynamic_batch=False).error == 0

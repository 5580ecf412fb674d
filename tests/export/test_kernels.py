"""What ONNX Runtime computes in integers, and what it must leave in float."""

import onnx
import pytest
import torch
from torch import nn
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, SqueezeExcitation

from recipemgr import export_onnx, sparsity_report
from recipemgr.storage.reading import read
from tests.export.graphs import error, operations, optimized
from tests.quantization.nets import Block, quantized, settled

FLOAT_LAYERS = {"Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "MatMulNBits"}


def kernels(model, x, path, options=None, **fields):
    """Those of the quantized model's export, once that has agreed with it."""
    export_onnx(quantized(model, x, **fields), x, path, **options or {})
    assert error(model, path, x, is_guarded=fields.get("scheme") != "tensorrt") < 0.03
    return optimized(path)


def test_smooth_activations_and_gates(path):
    model = nn.Sequential(
        Conv2dNormActivation(3, 8, activation_layer=nn.SiLU),
        SqueezeExcitation(8, 4, nn.SiLU),
        Conv2dNormActivation(8, 8, activation_layer=nn.Hardswish),
        SqueezeExcitation(8, 4, scale_activation=nn.Hardsigmoid),
        nn.Conv2d(8, 4, 1),
    )
    found = kernels(settled(model, Block.input()), Block.input(), path)
    floats = FLOAT_LAYERS | {"Sigmoid", "HardSigmoid", "HardSwish", "Mul", "QuickGelu"}
    assert not floats & found.keys()
    assert found["QuantizeLinear"] == 1


def test_a_yolo_block_with_one_activation_for_all_its_layers(path):
    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            shared, widths = nn.SiLU(), [(3, 8), (4, 4), (12, 4)]
            layers = (nn.Sequential(nn.Conv2d(*pair, 1), shared) for pair in widths)
            self.split, self.inner, self.join = layers

        def forward(self, x):
            parts = list(self.split(x).chunk(2, 1))
            return self.join(torch.cat([*parts, self.inner(parts[1])], 1))

    assert not FLOAT_LAYERS & kernels(nn.Sequential(Stage()), Block.input(), path).keys()


def test_layer_scales_and_frozen_norms_are_folded(path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 8, 3), FrozenBatchNorm2d(8)
            self.mix, self.gain = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 1, 1))
            self.norm.weight.normal_()

        def forward(self, x):
            x = self.norm(self.conv(x)).relu().permute(0, 2, 3, 1)
            return self.gain * self.mix(x).permute(0, 3, 1, 2)

    assert not (FLOAT_LAYERS | {"Mul", "Add"}) & kernels(Scaled(), Block.input(), path).keys()


@pytest.mark.parametrize(
    "last",
    [
        nn.Conv1d(4, 3, 4, stride=3, padding=2, dilation=2),
        nn.Conv2d(4, 3, (3, 2), stride=(1, 2), padding=(1, 0)),
        nn.Conv2d(4, 3, (2, 8), stride=(2, 8)),
        nn.Conv1d(4, 3, 8, stride=8),
        nn.Conv2d(4, 4, 3, groups=2),
        nn.ConvTranspose1d(4, 3, 2, stride=3, output_padding=2, bias=False),
        nn.ConvTranspose2d(4, 3, (3, 4), stride=2, padding=1, output_padding=(1, 0)),
    ],
    ids=str,
)
def test_a_convolution_with_no_quantizer_behind_it(last, path):
    x = torch.randn(2, 4, *[9] * len(last.kernel_size))
    options = {"dynamic_axes": {"input": [-1]}, "portable": True}
    assert not FLOAT_LAYERS & kernels(last, x, path, options).keys()


@pytest.mark.parametrize(
    "scheme",
    [
        {"input_activations": {"dynamic": True}},
        {"input_activations": {"dynamic": True, "num_bits": 6}},
        {"input_activations": {"strategy": "token"}},
        {"input_activations": {"strategy": "token", "symmetric": False}},
        {"input_activations": {"strategy": "token", "num_bits": 4}},
        {"input_activations": {"dynamic": True, "symmetric": True}},
        {
            "input_activations": {"strategy": "token", "symmetric": False, "num_bits": 6},
            "weights": {"group_size": 6},
        },
        {"weights": {"strategy": "group", "group_size": 8, "num_bits": 4}},
        None,
    ],
    ids=str,
)
def test_linear_layers_on_tokens(scheme, path):
    from transformers.pytorch_utils import Conv1D

    model = nn.Sequential(
        nn.Linear(20, 16), nn.GELU(), Conv1D(16, 16), nn.Linear(16, 4, bias=False)
    )
    nn.init.normal_(model[2].bias, std=0.02)
    options = {"dynamic_batch": False}  # with fixed shapes, ONNX Runtime rewrites more
    found = kernels(model, torch.randn(2, 5, 20), path, options, scheme=scheme)
    assert not FLOAT_LAYERS & found.keys()
    assert read(path).report.sparsity == pytest.approx(sparsity_report(model).sparsity, abs=0.15)


def test_the_readers_of_a_norm_share_one_balanced_rounding(path):
    class Readers(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.left, self.right = nn.LayerNorm(20), nn.Linear(20, 8), nn.Linear(20, 8)
            self.norm.weight.data[0], self.left.weight.data[0, 0] = 100, 9

        def forward(self, x):
            return self.left(x := self.norm(x)) * -3 + self.right(x)

    found = kernels(Readers(), torch.randn(2, 5, 20), path, balance_channels=True)
    assert found["Slice"] == 2  # the outliers
    assert not FLOAT_LAYERS & found.keys()
    assert found["ReduceMax"] == 1


@pytest.mark.parametrize(
    ("axis", "opset", "is_kept"), [(1, 18, False), (-3, 13, False), (3, 18, True)]
)
def test_a_softmax_across_rows_is_spelled_out(axis, opset, is_kept, path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Softmax(axis)), torch.randn(2, 3, 8, 8)
    assert ("Softmax" in kernels(model, x, path, {"opset": opset})) == is_kept


def test_a_float_layer_between_quantizers_is_not_quantized_by_the_runtime(path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    found = kernels(model, Block.input(), path, scheme={"weights": None})
    assert found["Conv"] + found["FusedConv"] == 2


@pytest.mark.parametrize("convert_qat", [True, False])
def test_a_weight_only_model_keeps_its_activations_exact(convert_qat, path):
    model, ids = nn.Sequential(nn.Embedding(9, 40), nn.Linear(40, 32)), torch.randint(9, (2, 7))
    weights = {"num_bits": 4, "strategy": "group", "group_size": 16}
    quantized(model, ids, scheme={"input_activations": None, "weights": weights})
    export_onnx(model, ids, path, convert_qat=convert_qat)
    assert error(model, path, ids) < 1e-5
    assert [layer.bits for layer in read(path).report.layers] == [4, 4]


class Padding(nn.Conv2d):
    """It pads its own input, as timm's ``Conv2dSame`` does."""

    def __init__(self, filler):
        super().__init__(4, 4, 3)
        self.filler = filler

    def forward(self, x):
        return super().forward(nn.functional.pad(x, [0, 1, 0, 1], value=self.filler))


class Standardizing(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight / self.weight.std((1, 2, 3), keepdim=True))


@pytest.mark.parametrize(
    "first",
    [
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
        Padding(0),
    ],
    ids=["reflect", "circular", "zeros"],
)
def test_a_convolution_that_pads_its_rounded_input(first, path):
    model = nn.Sequential(first, nn.ReLU(), nn.Conv2d(4, 2, 1))
    assert not FLOAT_LAYERS & kernels(model, torch.randn(2, 4, 5, 5), path).keys()


@pytest.mark.parametrize(
    "layer",
    [nn.ConvTranspose2d(4, 4, 2, groups=2), Padding(0.37), Standardizing(4, 4, 3, bias=False)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_with_no_integer_kernel_is_named(layer, path):
    with pytest.warns(UserWarning, match=r"will compute 0.weight in float"):
        assert FLOAT_LAYERS & kernels(nn.Sequential(layer), torch.randn(2, 4, 3, 3), path).keys()


def test_tensorrt_gets_signed_codes_with_no_zero_point_and_float_biases(path):
    model = settled(Block(), Block.input())
    with pytest.warns(UserWarning, match="no effect"):
        kernels(model, Block.input(), path, {"portable": True}, scheme="tensorrt")
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    pairs = [node for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(pairs) > 6
    for node in pairs:
        scale, zero = stored[node.input[1]], stored[node.input[2]]
        assert zero.dtype == "int8" and not zero.any() and (scale > 0).all()
    assert not {"Cast", "MatMulInteger", "ConvInteger"} & operations(path).keys()

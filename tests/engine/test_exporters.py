"""Real architectures, as real exporters write them."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from torchvision.models import EfficientNet, ResNet
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.resnet import BasicBlock
from transformers import DistilBertConfig, DistilBertForSequenceClassification

from recipemgr import ScheduledModifierManager, export_onnx
from recipemgr.engine.runtime.programs import Program
from recipemgr.utils.onnx_runtime import onnxruntime
from tests.engine.graphs import in_runtime, plan_of, run_plan


def pruned(model):
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight).data *= 1.5 * (torch.rand_like(weight) < 0.3)
        else:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def images(batch, size):
    return {"x": torch.randn(batch, 3, size, size + 3)}


def tokens(batch, size):
    mask = torch.ones(batch, size, dtype=torch.long)
    mask[-1, size // 2 :] = 0
    return {"input_ids": torch.randint(50, (batch, size)), "attention_mask": mask}


def resnet():
    model = ResNet(BasicBlock, [1, 1, 1, 1], 10)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 10)
    return model


def efficientnet():
    blocks = [MBConvConfig(1, 3, 1, 16, 16, 1), MBConvConfig(4, 5, 2, 16, 24, 1)]
    return EfficientNet(blocks, 0.1, num_classes=10)


def distilbert():
    sizes = {"vocab_size": 50, "dim": 48, "n_heads": 4, "hidden_dim": 64, "n_layers": 2}
    return DistilBertForSequenceClassification(DistilBertConfig(**sizes, num_labels=10))


def by_onnx_runtime(source, target, how, example):
    onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{name: tensor.numpy() for name, tensor in example.items()}])

        def get_next(self):
            return next(self.batches, None)

    if how == "dynamic":
        operators = ["MatMul", "Conv"]
        quantization.quantize_dynamic(source, target, operators, reduce_range=True)
    else:
        form = quantization.QuantFormat[how]
        unsigned = {"activation_type": quantization.QuantType.QUInt8} if how == "QOperator" else {}
        options = {"per_channel": True, "reduce_range": True, **unsigned}
        quantization.quantize_static(source, target, Reader(), form, **options)


@pytest.fixture(scope="module", params=[resnet, efficientnet, distilbert])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("exported"), pruned(request.param())
    inputs = tokens if request.param is distilbert else images
    example = inputs(2, 24)
    axes = {name: {1: "s"} if inputs is tokens else {2: "h", 3: "w"} for name in example}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (),
            folder / "torch",
            kwargs=example,
            input_names=list(example),
            dynamic_axes={name: {0: "b", **own} for name, own in axes.items()},
            opset_version=14,
            dynamo=False,
        )
        for how in ("QDQ", "QOperator", "dynamic"):
            by_onnx_runtime(folder / "torch", folder / how, how, example)
        quantized = copy.deepcopy(model)
        manager = ScheduledModifierManager.from_yaml("- !QuantizationModifier {start_epoch: 0}\n")
        manager.apply(quantized, calibration_dataloader=[example])
        export_onnx(
            quantized, example, folder / "ours", input_names=list(example), dynamic_axes=axes
        )
    return folder, inputs


@pytest.mark.parametrize("writer", ["torch", "ours", "QDQ", "QOperator", "dynamic"])
def test_every_layer_runs_in_the_engine_at_other_sizes(exported, writer):
    folder, inputs = exported
    model = onnx.load(folder / writer)
    for batch, size in ((1, 40), (3, 17)):
        feeds = {name: tensor.numpy() for name, tensor in inputs(batch, size).items()}
        plan = plan_of(model, feeds, threads=2)

        (ours,), (theirs,) = run_plan(plan, model, feeds, threads=2), in_runtime(model, feeds)

        # One value that rounds the other way moves a few others by a step.
        bound = 1e-5 if writer == "torch" else 0.08
        assert np.linalg.norm(ours - theirs) <= bound * np.linalg.norm(theirs)
        outside = [n.op for s in plan.stages if not isinstance(s, Program) for n in s.nodes]
        assert plan.stages
        assert not [op for op in outside if "Conv" in op or "MatMul" in op or "Gemm" in op]

"""torchvision's detectors and segmentation models, from the user's own loop to the engine."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import detection, segmentation
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, MultiScaleRoIAlign

from recipemgr import ScheduledModifierManager, export_onnx, sparsity_report
from recipemgr.engine import Engine
from tests.toys import entry, pruning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RECIPE = pruning(params="__ALL_PRUNABLE__") + entry("QuantizationModifier", start_epoch=2)
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Backbone(nn.Sequential):
    out_channels = 16

    def __init__(self, norm):
        sizes = ((3, 16), (16, 16))
        super().__init__(*(Conv2dNormActivation(*s, stride=2, norm_layer=norm) for s in sizes))

    def forward(self, images):
        return {"out": super().forward(images)}


def compress(model, loss):
    manager = ScheduledModifierManager.from_yaml(RECIPE)
    optimizer = manager.modify(model, torch.optim.SGD(model.parameters(), 0.01), 2)
    for _ in range(6):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    manager.finalize(model)
    report = sparsity_report(model.eval())
    assert report.sparsity == pytest.approx(0.75, abs=0.001)
    assert all(layer.quantized for layer in report.layers)


def in_engine(model, example, path):
    assert export_onnx(model, example, path).quantized
    engine = Engine(path)
    (given,) = engine.get_inputs()
    assert given.shape[-3:] == [3, 32, 32]
    return [torch.from_numpy(a) for a in engine.run(None, {given.name: example[0].numpy()})]


def test_a_detector_finds_the_same_boxes_in_the_engine(tmp_path):
    model = detection.RetinaNet(
        Backbone(FrozenBatchNorm2d),
        num_classes=2,
        min_size=32,
        max_size=32,
        anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        score_thresh=0.0,
        detections_per_img=5,
    )
    for layer in model.head.modules():  # or every score would be the prior, and their order chance
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    targets = [{"boxes": torch.tensor([[8.0, 8, 24, 24]]), "labels": torch.tensor([1])}] * 2
    compress(model, lambda: sum(model(list(IMAGES), targets).values()))

    boxes, scores, labels = in_engine(model, [IMAGES[0]], tmp_path / "detector.onnx")
    (wanted,) = model([IMAGES[0]])
    torch.testing.assert_close(scores, wanted["scores"], rtol=0.05, atol=0)
    torch.testing.assert_close(boxes[0], wanted["boxes"][0], rtol=0, atol=0.5)
    assert labels[0] == wanted["labels"][0]


def test_a_quantized_two_stage_detector_exports(tmp_path):
    model = detection.FasterRCNN(
        Backbone(FrozenBatchNorm2d),
        num_classes=2,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["out"], 2, 2),
        rpn_post_nms_top_n_test=4,
    )
    targets = [{"boxes": torch.tensor([[8.0, 8, 24, 24]]), "labels": torch.tensor([1])}] * 2
    compress(model, lambda: sum(model(list(IMAGES), targets).values()))

    _, _, scores = in_engine(model, [IMAGES[0]], tmp_path / "detector.onnx")
    torch.testing.assert_close(scores[0], model([IMAGES[0]])[0]["scores"][0], rtol=0.05, atol=0)


def test_a_segmentation_model_gives_the_same_map_in_the_engine(tmp_path):
    head = segmentation.deeplabv3.ASPP(16, (2,), out_channels=8), nn.Conv2d(8, 3, 1)
    model = segmentation.DeepLabV3(Backbone(nn.BatchNorm2d), nn.Sequential(*head))
    compress(model, lambda: F.cross_entropy(model(IMAGES)["out"], IMAGES.argmax(1)))

    (logits,) = in_engine(model, (IMAGES,), tmp_path / "segmenter.onnx")
    wanted = model(IMAGES)["out"]
    assert (logits - wanted).norm() < 0.01 * wanted.norm()

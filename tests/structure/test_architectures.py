"""Every kind of network shrinks to the same outputs, or says why some of it cannot."""

import pytest
import torch
from torch import nn
from torch.nn import Conv2d, Linear, Sequential
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from recipemgr import RecipeError, load_checkpoint, save_checkpoint, shrink
from tests.structure.nets import IMAGES, UNet, Wired, assert_same_outputs, block, pruned, size

pytestmark = pytest.mark.filterwarnings("error")


def small_vgg():
    features = models.vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True)
    classifier = Linear(16 * 7 * 7, 32), nn.ReLU(True), nn.Dropout(), Linear(32, 10)
    return Sequential(features, nn.AdaptiveAvgPool2d(7), nn.Flatten(), *classifier)


def small_resnet(**options):
    return models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1], 10, **options)


CLASSIFIERS = {
    "resnet18": lambda: models.resnet18(num_classes=10),
    "resnext": lambda: small_resnet(groups=4, width_per_group=4),
    "mobilenet_v2": lambda: models.mobilenet_v2(num_classes=10),
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=10),
    "efficientnet": lambda: models.efficientnet_b0(num_classes=10),
    "densenet": lambda: models.DenseNet(8, (3, 3), 16, num_classes=10),
    "regnet": lambda: models.regnet_y_400mf(num_classes=10),
    "squeezenet": lambda: models.squeezenet1_1(num_classes=10),
    "vgg": small_vgg,
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_half_the_channels_leave_a_quarter_of_a_classifier(name):
    x, other = torch.randn(2, 2, 3, 32, 32)
    model = pruned(CLASSIFIERS[name](), x)
    small = shrink(model, x)
    assert 0.25 <= size(small) / size(model) < 0.3
    assert_same_outputs(model, small, other)
    assert small.train()(other).shape == (2, 10)


def conv(inputs, outputs):
    return Conv2d(inputs, outputs, 1)


def cat(*parts):
    return torch.cat(parts, 1)


def excited(m, x):
    x = m.a(x)
    return m.d(x * m.c(m.b(x.mean((2, 3))).relu()).sigmoid()[:, :, None, None])


# Each with the number of channels that its layers then put out.
WIRINGS = {
    "u-net": (UNet, [4, 8, 6, 4, 2]),
    "instance norm": (lambda: UNet(nn.InstanceNorm2d), [4, 8, 6, 4, 2]),
    "linear layers on the last axis": (
        lambda: Sequential(Linear(16, 8), nn.ReLU(inplace=True), Linear(8, 2)),
        [4, 2],
    ),
    "slopes": (
        lambda: Sequential(conv(3, 8), nn.PReLU(), conv(8, 6), nn.PReLU(6), conv(6, 2)),
        [4, 3, 2],
    ),
    "flatten": (lambda: Sequential(Conv2d(3, 8, 8, 8), nn.Flatten(), Linear(32, 2)), [4, 2]),
    "one dimension": (
        lambda: Sequential(nn.Flatten(2), nn.Conv1d(3, 8, 3), nn.Tanh(), nn.Conv1d(8, 2, 3)),
        [4, 2],
    ),
    "a softmax at the end": (lambda: Sequential(conv(3, 8), conv(8, 4), nn.Softmax(1)), [4, 4]),
    "cat with the input": (
        lambda: Wired(lambda m, x: m.b(cat(x, m.a(x))), a=conv(3, 6), b=conv(9, 2)),
        [3, 2],
    ),
    "cat with itself": (
        lambda: Wired(lambda m, x: m.b(cat(y := m.a(x), y.relu(), y)), a=conv(3, 6), b=conv(18, 2)),
        [3, 2],
    ),
    "cat, then flatten": (
        lambda: Wired(
            lambda m, x: m.c(cat(m.a(x), m.b(x)).flatten(1)),
            a=Conv2d(3, 6, 8, 8),
            b=Conv2d(3, 4, 8, 8),
            c=Linear(40, 2),
        ),
        [3, 2, 2],
    ),
    "a layer called twice": (
        lambda: Wired(
            lambda m, x: m.c(m.b(m.b(m.a(x)).relu())), a=conv(3, 6), b=conv(6, 6), c=conv(6, 2)
        ),
        [3, 3, 2],
    ),
    "a gate over all channels": (
        lambda: Wired(
            lambda m, x: m.c((y := m.a(x)) * m.b(y).sigmoid()),
            a=conv(3, 8),
            b=conv(8, 1),
            c=conv(8, 2),
        ),
        [4, 1, 2],
    ),
    "squeeze and excite": (
        lambda: Wired(excited, a=conv(3, 8), b=Linear(8, 4), c=Linear(4, 8), d=conv(8, 2)),
        [4, 2, 4, 2],
    ),
}


def outputs_of(model):
    sizes = [vars(m).get("out_channels") or vars(m).get("out_features") for m in model.modules()]
    return [width for width in sizes if width]


@pytest.mark.parametrize("name", WIRINGS)
def test_each_wiring_loses_half_of_every_inner_layer(name):
    build, widths = WIRINGS[name]
    model = pruned(build())
    small = shrink(model, IMAGES)
    assert outputs_of(small) == widths
    assert_same_outputs(model, small, torch.randn(3, 3, 16, 16))


OBSTACLES = {
    "GroupNorm": lambda: Sequential(conv(3, 8), nn.GroupNorm(2, 8)),
    "LayerNorm": lambda: Sequential(conv(3, 8), nn.LayerNorm([8, 16, 16])),
    "softmax": lambda: Sequential(conv(3, 8), nn.Softmax(1)),
    "has only one of them": lambda: Sequential(conv(3, 4), Conv2d(4, 8, 1, groups=4)),
    "change its results": lambda: Sequential(conv(3, 8), nn.ChannelShuffle(2)),
    "break the forward pass": lambda: Wired(lambda m, x: m.a(x).view(-1, 8, 16, 16), a=conv(3, 8)),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_channels_that_cannot_go_stay_with_a_reason(reason):
    model = Sequential(OBSTACLES[reason](), conv(8, 6), conv(6, 2))
    name, first = next(model.named_parameters())
    with pytest.raises(RecipeError, match=f"{name} cannot be removed: .*{reason}"):
        pruned(model, params=[name])
    with pytest.warns(UserWarning, match=rf"{name} \(.*{reason}"):
        pruned(model)
    assert first.all()
    small = shrink(model, IMAGES)
    assert small[1].out_channels == 3
    assert_same_outputs(model, small)


def test_tied_weights_stay():
    model = Sequential(Linear(16, 16), Linear(16, 16), Linear(16, 6), Linear(6, 2))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="tied to another"):
        pruned(model)
    assert outputs_of(shrink(model, IMAGES)) == [16, 16, 3, 2]


def test_a_model_with_nothing_to_remove_is_refused():
    with pytest.raises(RecipeError, match=r"names no layer .* 0.weight \(.*LayerNorm"):
        pruned(Sequential(Linear(16, 8), nn.LayerNorm(8), Linear(8, 2)))


def test_convnext_loses_the_inside_of_its_blocks():
    stages = [models.convnext.CNBlockConfig(8, 16, 2), models.convnext.CNBlockConfig(16, None, 1)]
    with pytest.warns(UserWarning, match="LayerNorm2d"):
        model = pruned(models.ConvNeXt(stages, layer_scale=1.0, num_classes=10))
    small = shrink(model, IMAGES)
    assert [m.out_features for m in small.modules() if type(m) is Linear] == [
        16,
        8,
        16,
        8,
        32,
        16,
        10,
    ]
    assert_same_outputs(model, small)


def test_a_transformer_loses_the_inside_of_its_feed_forward_layers():
    model = models.VisionTransformer(16, 4, 2, 2, 16, 64, num_classes=10)
    nn.init.normal_(model.heads.head.weight)
    with pytest.warns(UserWarning, match="cannot be removed"):
        pruned(model)
    small = shrink(model, IMAGES)
    assert [layer.mlp[0].out_features for layer in small.encoder.layers] == [32, 32]
    assert_same_outputs(model, small)


def with_extra_head(wanted):
    def wiring(m, x, extra=False):
        x = m.body(x)
        return (m.head(x), m.extra(x)) if wanted(m, extra) else m.head(x)

    return Wired(wiring, body=block(3, 8), head=conv(8, 2), extra=conv(8, 5))


def test_a_head_that_only_training_uses_shrinks_too():
    small = shrink(pruned(with_extra_head(lambda m, _: m.training)), IMAGES)
    assert small.extra.in_channels == 4
    assert small.train()(IMAGES)[1].shape == (2, 5, 16, 16)


def test_a_head_that_the_example_misses_still_works():
    model = pruned(with_extra_head(lambda _, extra: extra))
    with pytest.warns(UserWarning, match="example_input never reaches extra"):
        small = shrink(model, IMAGES)
    torch.testing.assert_close(small(IMAGES, True), model(IMAGES, True))


@pytest.mark.parametrize("example", [(IMAGES, True), {"x": IMAGES, "extra": True}])
def test_a_tuple_or_mapping_is_spread_as_arguments(example):
    small = shrink(pruned(with_extra_head(lambda _, extra: extra), example), example)
    assert small.extra.in_channels == 4


def yolo_head(m, x):
    x = m.body(x)
    bins = m.box(x).view(len(x), 4, 8, -1).transpose(2, 1).softmax(1)
    near, far = m.decoder(bins).view(len(x), 4, -1).chunk(2, 1)
    return cat(cat(far - near, far + near) * 8, m.classes(x).flatten(2).sigmoid())


def test_a_detectors_body_shrinks_behind_a_box_decoder():
    decoder = Conv2d(8, 1, 1, bias=False)
    decoder.weight.data = torch.arange(8.0).view(1, 8, 1, 1)
    model = Wired(yolo_head, body=block(3, 8), box=conv(8, 32), decoder=decoder, classes=conv(8, 3))
    with pytest.warns(UserWarning, match=r"box.weight \(.*softmax"):
        pruned(model)
    small = shrink(model, IMAGES)
    assert outputs_of(small) == [4, 32, 1, 3]
    assert_same_outputs(model, small)


def test_frozen_batch_norms_shrink_and_load_again(tmp_path):
    def build():
        return UNet(FrozenBatchNorm2d)

    model = build()
    for buffer in model.buffers():
        buffer.uniform_(0.2, 1.0)
    small = shrink(pruned(model), IMAGES)
    assert outputs_of(small) == [4, 8, 6, 4, 2]
    assert_same_outputs(model, small)
    save_checkpoint(tmp_path / "small.pth", small, None)
    load_checkpoint(tmp_path / "small.pth", fresh := build())
    assert_same_outputs(model, fresh)

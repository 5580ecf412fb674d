"""Pillow and numpy give the pixels and the answers that each library's own code gives."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from recipemgr import UserError
from recipemgr.tasks.hub import ModelFiles
from recipemgr.tasks.images.pixels import ImagePreprocessor
from recipemgr.tasks.images.preprocessing import Preprocessing, default_preprocessing
from recipemgr.tasks.images.processors import preprocessor_of
from tests.tasks.tiny import assert_alike, dense, opened, pictures, vit

CROP = {"crop_size": {"height": 32, "width": 32}}


@pytest.fixture
def files(tmp_path):
    return pictures(tmp_path / "photos", 8)


def both_ways(preprocessing, file):
    pixels = preprocessing.with_channels(pil_to_tensor(Image.open(file)))
    in_torch = preprocessing.normalize(preprocessing.fit(pixels)).numpy()
    return in_torch, ImagePreprocessor.of(vars(preprocessing))([file])[0]


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timms_crop_modes(files, mode):
    config = timm.models.get_pretrained_cfg("convnext_tiny.fb_in22k_ft_in1k_384").to_dict()
    stated = default_preprocessing("timm/convnext_tiny.fb_in22k_ft_in1k_384", None, True)
    assert stated.crop_mode == config["crop_mode"] == "squash"
    sizes = {"val_crop_size": 32, "val_resize_size": 40}
    preprocessing = dataclasses.replace(stated, crop_mode=mode, **sizes)
    theirs = timm.data.create_transform(32, interpolation="bicubic", crop_pct=0.8, crop_mode=mode)
    for file in files:
        for ours in both_ways(preprocessing, file):
            np.testing.assert_allclose(ours, theirs(Image.open(file)), atol=0.04)


@pytest.mark.parametrize("interpolation", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("channels", [1, 3])
def test_training_and_predicting_see_the_same_pixels(files, interpolation, channels):
    preprocessing = Preprocessing(32, 37, 32, interpolation, (0,) * channels, (1,) * channels)
    for file in files:
        assert np.abs(np.subtract(*both_ways(preprocessing, file))).mean() < 1 / 255


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Bit", {"size": {"shortest_edge": 37}, **CROP}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        ("DeiT", {"size": {"height": 37, "width": 37}, **CROP}),
        ("MobileViT", {"size": {"shortest_edge": 36}, **CROP}),
        ("ViT", {"size": {"height": 32, "width": 32}, "do_rescale": False}),
    ],
)
def test_the_processors_of_transformers(tmp_path, files, name, options):
    theirs = getattr(transformers, f"{name}ImageProcessor")(**options)
    folder = vit(tmp_path / "m", processor=theirs)
    ours = preprocessor_of(ModelFiles(str(folder), folder), {})
    wanted = theirs([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    assert np.abs(ours(files) - wanted.numpy()).max() < 2.5 / 255 / min(ours.rgb_std)


def test_a_processor_that_cannot_be_matched_is_refused(tmp_path, files):
    uncropped = transformers.BitImageProcessor(size={"shortest_edge": 32}, do_center_crop=False)
    with pytest.raises(UserError, match="prepares images in a way"):
        opened(vit(tmp_path / "m", processor=uncropped), tmp_path / "photos")


def test_image_classification(tmp_path, files):
    folder = vit(tmp_path / "m", "ForImageClassification", id2label=dict(enumerate("abc")))
    ours = dense(folder, tmp_path / "photos", tmp_path)
    theirs = transformers.pipeline("image-classification", str(folder))
    assert_alike(ours(files, batch_size=3), [best for (best,) in theirs(files, top_k=1)], 0.01)
    assert_alike(ours(files[0], top_k=3), theirs(files[0]), 0.01)
    image = Image.open(files[0])
    forms = [Path(files[0]), Path(files[0]).read_bytes(), image, np.asarray(image)]
    assert ours(forms) == ours(files[:1]) * 4 == [ours(form)[0] for form in forms]
    with pytest.raises(UserError, match="must be a path"):
        ours([np.zeros((8, 8, 3))])


@pytest.mark.parametrize("head", ["Model", "ForImageClassification"])
def test_image_embeddings(tmp_path, files, head):
    folder = vit(tmp_path / "m", head)
    task = None if head == "Model" else "image-embedding"
    ours = dense(folder, tmp_path / "photos", tmp_path, task)
    theirs = transformers.pipeline("image-feature-extraction", str(folder))
    found = torch.cat(theirs(files, pool=head == "Model", return_tensors=True))
    wanted = found if head == "Model" else found[:, 0]  # a classifier has no trained pooler
    np.testing.assert_allclose(ours.encode(files), wanted, atol=0.1)
    assert ours([]).shape == (0, 32)


@pytest.mark.parametrize("names", [("Dog", "cat"), ("1", "0")])
def test_class_folders_are_matched_to_the_models_classes(tmp_path, names):
    folder = vit(tmp_path / "m", "ForImageClassification", id2label={0: "cat, puss", 1: "dog"})
    for name, count in zip(names, (3, 5), strict=True):
        pictures(tmp_path / "pets" / name, count)
    _, job = opened(folder, tmp_path / "pets")
    assert sum(int(labels.sum()) for _, labels in job.batches) == 3

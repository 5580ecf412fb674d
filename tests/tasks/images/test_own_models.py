"""Models from a user's function or from timm go from training to a prediction."""

import json
import sys

import pytest
import torch
from PIL import Image

from recipemgr import UserError, export_onnx
from recipemgr.adapters.torchvision import build_model, load_classifier, predict
from recipemgr.tasks.images.classifier import named_classifier
from recipemgr.tasks.images.pixels import ImagePreprocessor
from tests.tasks.images.runs import album, command, short

NETS = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(6, 7)  # the head comes first
        self.stem = nn.Conv2d(3, 6, 3)

    def forward(self, x):
        return self.scores(self.stem(x).relu().mean((2, 3)))

def no_classifier():
    return nn.Conv2d(3, 2, 1)
"""
OWN = ("--model", "album_nets.py:Net")
SMALL = ("--dataset-path", "album", "--val-crop-size", 16, "-j", 0, "--quiet")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "album_nets.py").write_text(NETS)
    album(tmp_path / "album")
    yield tmp_path
    sys.modules.pop("album_nets", None)


def succeeds(*args):
    done = command(*args)
    assert done.status == 0, done.err
    return done.out


def test_your_own_model_is_trained_exported_and_asked(folder):
    succeeds("train", *OWN, *SMALL, "--epochs", 6, "-b", 4, "--output-dir", "run")
    assert load_classifier("run", OWN[1]).model.scores.out_features == 2
    succeeds("export", "run", *OWN)
    images = ("album/dark/0.png", "album/light/0.png")
    stored, exported = (
        json.loads(succeeds("predict", *source, *images, "--top", 5, "--json"))
        for source in (("run", *OWN), ("run/model.onnx",))
    )
    assert [row["classes"] for row in exported] == [["dark", "light"], ["light", "dark"]]
    for ours, theirs in zip(stored, exported, strict=True):
        assert ours["probabilities"] == pytest.approx(theirs["probabilities"], abs=1e-5)
    assert succeeds("predict", "run/model.onnx", images[0]).startswith(f"{images[0]}: dark ")


def test_a_file_never_gets_code_run(folder):
    succeeds("train", *OWN, *SMALL, "--epochs", 1, "--output-dir", "run")
    del sys.modules["album_nets"]
    for args in (
        ("predict", "run", "album/dark/0.png"),
        ("export", "run"),
        ("train", "--resume", "run"),
        ("train", "--checkpoint-path", "run", *SMALL, "--output-dir", "next"),
    ):
        assert "--model album_nets.py:Net again" in command(*args).err
    assert "album_nets" not in sys.modules
    succeeds("train", "--resume", "run", *OWN, "--epochs", 2, "--quiet")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("--model", "album_nets"), "module:factory"),
        ((*OWN, "--arch-key", "resnet18"), "not both"),
        ((*OWN, "--pretrained"), "no pretrained weights"),
        (("--model", "album_nets:no_classifier"), "[images, classes]"),
        (("--arch-key", "timm/resnet18.a1_in1"), "timm/resnet18.a1_in1k"),
    ],
)
def test_bad_models(folder, args, cause):
    done = command("train", *args, *SMALL, "--output-dir", "run")
    assert (done.status, cause in done.err) == (2, True), done.err


def test_a_timm_model_trains_and_loads_back(tmp_path):
    root = album(tmp_path / "album")
    flags = {"dataset_path": root, "val_crop_size": 32, "workers": 0, "epochs": 1}
    result = short(arch_key="test_vit", output_dir=tmp_path / "run", **flags)
    found = load_classifier(tmp_path / "run")
    assert found.arch_key == "timm/test_vit"
    assert found.model(found.example_input).equal(result.model(found.example_input))
    assert build_model("timm/test_resnet", 3).get_classifier().out_features == 3


def test_images_are_prepared_as_timm_prepares_them():
    timm = pytest.importorskip("timm")
    found = named_classifier("timm/test_resnet", pretrained=False)
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(model=found.model))
    image = Image.radial_gradient("L").convert("RGB").resize((300, 200))
    pixels = torch.tensor(bytearray(image.tobytes()), dtype=torch.uint8).view(200, 300, 3)
    ours = found.preprocessing.normalize(found.preprocessing.fit(pixels.permute(2, 0, 1)))
    torch.testing.assert_close(ours, theirs(image), atol=0.05, rtol=0)


def test_predictions_match_the_validation_of_the_run(finished, tmp_path):
    found = load_classifier(finished)
    images = found.images(None)
    for number in range(8):
        Image.fromarray(images.pixels[number, 0].numpy()).save(tmp_path / f"{number}.png")
    wanted = found.model(next(iter(found.loader(batch_size=8)))[0]).softmax(1).max(1)
    predictions = predict(finished, sorted(tmp_path.iterdir()))
    assert [int(p.classes[0]) for p in predictions] == wanted.indices.tolist()
    assert [p.probabilities[0] for p in predictions] == pytest.approx(wanted.values.tolist(), 0.03)

    with pytest.raises(UserError, match="cannot read the image"):
        predict(finished, finished / "args.json")
    prepare = ImagePreprocessor(8, 8, "bilinear", [0], [1])
    for image, cause in ((b"<html>", "b'<html>': not"), (Image.new("L", (0, 4)), "no pixels")):
        with pytest.raises(UserError, match=cause):
            prepare([image])
    export_onnx(torch.nn.Linear(2, 2), torch.ones(1, 2), tmp_path / "bare.onnx")
    with pytest.raises(UserError, match="how to prepare images"):
        predict(tmp_path / "bare.onnx", tmp_path / "0.png")

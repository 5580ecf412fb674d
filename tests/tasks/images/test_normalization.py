"""A normalization that nobody has stated is never stored or used as a fact."""

import pytest
import torch

from recipemgr import UserError, load
from recipemgr.adapters.torchvision import load_classifier, predict, train
from recipemgr.storage.reading import read
from recipemgr.tasks.images.normalization import check_guess
from tests.tasks.images.runs import album, short

PLAIN = ("plain.pth", "--arch-key", "small_cnn", "--img-crop-size", 16)
OWN = {"rgb_mean": (0, 0, 0), "rgb_std": (1, 1, 1)}


@pytest.fixture
def plain(cli, tmp_path):
    """A state dict that was trained on pixels from 0 to 1."""
    root = album(tmp_path / "album", count=12)
    sizes = {"val_crop_size": 16, "batch_size": 2, "workers": 0}
    torch.save(short(dataset_path=root, epochs=4, **OWN, **sizes).model.state_dict(), "plain.pth")
    return root / "light/0.png"


def test_a_guess_is_marked_and_not_predicted_with(cli, plain):
    cli("export", *PLAIN, "-o", "a.safetensors")
    stored = read("a.safetensors").preprocessing
    assert (stored["rgb_mean"], stored["assumed"]["calibrated"]) == (None, False)
    for file in ("plain.pth", "a.safetensors"):
        with pytest.raises(UserError, match="how its images are normalized"):
            predict(file, plain, arch_key="small_cnn")
    assert predict("a.safetensors", plain, **OWN)[0].classes == ["1"]


@pytest.mark.slow
def test_a_stated_one_is_stored(cli, plain):
    cli("export", *PLAIN, "--rgb-mean", 0, 0, 0, "--rgb-std", 1, 1, 1, "-o", "a.onnx")
    assert read("a.onnx").preprocessing["rgb_std"] == [1, 1, 1]
    assert load("a.onnx")(plain)[0]["label"] == "1"


def test_batch_norm_shows_a_wrong_guess(plain):
    found = load_classifier("plain.pth", "small_cnn")
    images, _ = next(iter(found.loader("album", "train")))
    with pytest.raises(UserError, match="perhaps 0 0 0 and 1 1 1"):
        check_guess(found, images, None)
    for _ in range(40):  # now its statistics are those of the guess
        found.model.train()(images)
    found.model.eval()
    check_guess(found, images, None)


def test_no_score_is_given_under_a_guess_that_the_data_shows_wrong(plain):
    flags = {"checkpoint_path": "plain.pth", "arch_key": "small_cnn", "dataset_path": "album"}
    flags |= {"test_only": True, "val_crop_size": 16, "workers": 0}
    assert train(**flags, **OWN).top1 == 100
    state = torch.load("plain.pth")
    first = next(key for key in state if state[key].dim() == 4)
    torch.save(state | {first: state[first] / 255}, "plain.pth")  # as if trained on 0 to 255
    with pytest.raises(UserError, match=r"perhaps 0 0 0 and 0\.003922"):
        train(**flags)

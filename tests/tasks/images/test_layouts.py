"""Data and weights as people keep them."""

import argparse
import shutil
from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from recipemgr.adapters.torchvision import build_model, load_classifier, load_dataset, train
from recipemgr.errors import UserError
from tests.tasks.images.runs import album, assert_same, photograph, short

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def trained(root, **settings):
    return short(dataset_path=root, **{"workers": 0, "epochs": 1, "train_crop_size": 8} | settings)


@pytest.mark.parametrize(
    ("training", "val"),
    [
        ("training", "validation"),
        ("Training", "Testing"),
        ("training_set", "test_set"),
        ("train", "eval"),
        ("TrainSet", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_are_known_by_their_names(training, val, tmp_path, capsys):
    album(tmp_path / training, count=2)
    album(tmp_path / val, count=1)
    trained(tmp_path, quiet=False)
    assert capsys.readouterr().out.splitlines()[:3] == [
        f"training: all 4 of the images in {tmp_path / training}",
        f"validation: all 2 of the images in {tmp_path / val}",
        "classes: 'dark', 'light'",
    ]


def test_classes_may_have_the_words_of_splits(tmp_path):
    names = ["bullet train", "test_tube", "valley"]
    assert load_dataset(path=album(tmp_path, names, count=2)).class_names == names


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown", "test/test", "test/a test/b"])
def test_an_unlabelled_split_stops_nothing(unlabelled, tmp_path):
    album(tmp_path / "train", count=5)
    for folder in unlabelled.split():
        photograph(tmp_path / folder / "0.png", 30)
    with pytest.warns(UserWarning, match="'test' in .* has no folder for each class"):
        assert len(load_dataset(path=tmp_path).val) == 2
    album(tmp_path / "dev", count=3)
    assert len(load_dataset(path=tmp_path).val) == 6


def test_parts_that_may_be_the_classes_are_refused(tmp_path):
    for part in ("learn", "check"):
        album(tmp_path / part, count=2)
    with pytest.raises(UserError, match="each of 'check', 'learn' has the folders 'dark'"):
        load_dataset(path=tmp_path)
    (tmp_path / "learn").rename(tmp_path / "train")
    with pytest.warns(UserWarning, match="not used: 'check'"):
        assert load_dataset(path=tmp_path).class_names == ["dark", "light"]


@pytest.mark.parametrize(
    "names", [("train", "test"), ("train", "test_images"), ("train2017", "val2017")]
)
def test_splits_without_classes_are_refused(names, tmp_path):
    with pytest.raises(UserError, match="are splits, not classes"):
        load_dataset(path=album(tmp_path, names, count=2))


@pytest.mark.parametrize("other", ["test", "val/dark", "Training Data/dark", "all/train/dark"])
def test_a_split_among_the_classes_is_refused(other, tmp_path):
    photograph(album(tmp_path, count=2) / other / "0.png", 30)
    with pytest.raises(UserError, match=f"'{other.split('/')[0]}' may be a split"):
        load_dataset(path=tmp_path)


def test_exports_and_plots_in_the_data_are_no_classes(tmp_path):
    trained(album(tmp_path, count=3), output_dir=tmp_path / "run")
    for plot in ("run/plots/loss.png", "small/candidates.png"):
        photograph(tmp_path / plot, 30)
    (tmp_path / "fast").mkdir()
    for name in ("fast/model.onnx", "small/checkpoint.pth", "small/report.json"):
        (tmp_path / name).touch()
    assert load_dataset(path=tmp_path).class_names == ["dark", "light"]
    with pytest.raises(UserError, match="holds the images of a class"):
        trained(tmp_path, output_dir=tmp_path / "dark")


def test_training_images_that_were_split_anew_are_not_validated_on(tmp_path, capsys):
    trained(album(tmp_path / "photos", count=5), output_dir=tmp_path / "run")
    album(tmp_path / "split" / "train", count=5)
    shutil.copytree(tmp_path / "photos", tmp_path / "split" / "val")
    again = {"dataset_path": tmp_path / "split", "checkpoint_path": tmp_path / "run", "workers": 0}
    for more in ({"epochs": 1}, {"test_only": True}):
        train(**again, **more)
        assert "validation: 2 of the images" in capsys.readouterr().out


@pytest.mark.parametrize("output", [".", "run", "runs/first"])
def test_the_output_folder_may_lie_in_the_data(output, tmp_path):
    folder = album(tmp_path, count=3) / output
    folder.mkdir(parents=True, exist_ok=True)
    trained(tmp_path, output_dir=folder)
    if output != ".":
        photograph(folder / "plot.png", 30)
    assert len(trained(tmp_path, resume=folder, epochs=2).history) == 2
    assert load_dataset(path=tmp_path).class_names == ["dark", "light"]


def test_validation_takes_no_training_image_whatever_is_renamed(tmp_path):
    photos, first, second = album(tmp_path / "photos", count=10), tmp_path / "a", tmp_path / "b"
    trained(photos, output_dir=first)
    held_out = {Path(path).read_bytes() for path in load_dataset(path=photos).val.paths}
    (photos / "dark" / "0.png").rename(photos / "dark" / "zero.png")
    trained(photos, checkpoint_path=first, output_dir=second, seed=1)
    assert trained(photos, resume=second, epochs=2).history[-1]["val_images"] == 4
    for run in (first, second):
        images = load_classifier(run).images(None)
        assert {Path(path).read_bytes() for path in images.paths} == held_out


def test_files_that_trade_names_are_noticed(tmp_path):
    photos, run = album(tmp_path / "photos"), tmp_path / "run"
    trained(photos, output_dir=run)
    data = load_dataset(path=photos)
    seen, unseen = Path(data.train.paths[0]), Path(data.val.paths[0])
    contents = seen.read_bytes()
    unseen.replace(seen)
    unseen.write_bytes(contents)
    assert set(load_classifier(run).images(None).paths) == {str(seen), *data.val.paths[1:]}
    with pytest.raises(UserError, match="have changed"):
        trained(photos, resume=run, epochs=2)


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": under("net.backbone.", state)},
        lambda state: {"weights": under("module.", state), "acc": np.float64(91.2)},
        lambda state: {"model": state, "args": argparse.Namespace(data=Path("a"), lr=0.1)},
        lambda state: {"run": {"best": state}, "curve": np.ones(3)},
        lambda state: {
            "pytorch-lightning_version": "2.5.2",
            "state_dict": under("net.", state),
            "hyper_parameters": {"loss": torch.nn.MSELoss(), "opt": partial(torch.optim.Adam)},
        },
    ],
)
def test_weights_load_from_under_any_key_or_prefix(wrap, tmp_path):
    state = build_model("small_cnn", 2, shape=(3, 32, 32)).state_dict()
    torch.save(wrap(state), tmp_path / "file.pth")
    assert_same(load_classifier(tmp_path / "file.pth", "small_cnn").model.state_dict(), state)


def test_what_else_a_file_of_weights_holds_is_said(tmp_path):
    state, path = build_model("small_cnn", 2).state_dict(), tmp_path / "file.ckpt"
    torch.save({"state_dict": under("model.", state) | {"loss.weight": torch.ones(2)}}, path)
    with pytest.warns(UserWarning, match=r"not used: loss\.weight"):
        assert_same(load_classifier(path, "small_cnn").model.state_dict(), state)
    torch.save({"student": state, "teacher": state}, path)
    with pytest.raises(UserError, match=r"several such models, under student\., teacher\."):
        load_classifier(path, "small_cnn")


def wrapper():
    return torch.nn.Sequential(OrderedDict(model=build_model("small_cnn", 2)))


def test_a_prefix_of_the_model_s_own_stays(tmp_path):
    torch.save(state := wrapper().state_dict(), tmp_path / "file.pth")
    found = load_classifier(tmp_path / "file.pth", f"{__name__}:wrapper")
    assert_same(found.model.state_dict(), state)

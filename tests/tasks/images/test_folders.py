import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from recipemgr.adapters.torchvision import Splits, load_classifier, load_dataset
from recipemgr.errors import UserError
from tests.tasks.images.runs import (
    album,
    assert_same,
    needs_fashion_mnist,
    photograph,
    short,
)


def trained(root, **settings):
    return short(dataset_path=root, batch_size=4, **{"workers": 0} | settings)


def test_a_folder_as_people_keep_it(tmp_path):
    for part in ("Train", "val"):
        for name, shade in (("café noir", 30), ("white [bold]", 220)):
            # macOS writes accents apart.
            folder = (
                tmp_path / part / unicodedata.normalize("NFD" if part == "val" else "NFC", name)
            )
            photograph(folder / "IMG 1.JPG", shade, size=(90, 40))
            photograph(folder / "grey.png", shade, "L")
            photograph(folder / "alpha.PNG", shade, "RGBA", size=(3, 50))
            photograph(folder / "print.jpeg", shade, "CMYK")
            photograph(folder / "2019" / "é.gif", shade, "P")
            photograph(folder / "web.webp", shade)
            photograph(folder / ".ipynb_checkpoints" / "copy.png", shade)
            for litter in (".DS_Store", "._IMG 1.JPG", "Thumbs.db"):
                (folder / litter).write_bytes(b"\0")
        photograph(tmp_path / part / ".hidden" / "a.png", 30)
        photograph(tmp_path / part / "__MACOSX" / "a.png", 30)

    data = load_dataset(path=tmp_path)
    assert data.class_names == ["café noir", "white [bold]"]
    assert data.train.labels.tolist() == data.val.labels.tolist() == [0] * 6 + [1] * 6
    assert trained(tmp_path, epochs=6, lr=0.01).top1 == 100


def test_an_image_reads_as_a_viewer_shows_it(tmp_path):
    folder = album(tmp_path / "train", count=1) / "dark"
    album(tmp_path / "val", count=1)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(folder / "1-clear.png")
    Image.fromarray(np.full((2, 2), 128 * 256, np.uint16)).save(folder / "2-deep.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    photograph(folder / "3-turned.jpg", 30, size=(20, 10), exif=turned)
    clear, deep, upright = (load_dataset(path=tmp_path).train[i][0] for i in (1, 2, 3))
    assert (clear.getpixel((0, 0)), deep.getpixel((0, 0))) == ((255,) * 3, (128,) * 3)
    assert upright.size == (10, 20)


def test_other_files_are_named_and_left_out(tmp_path):
    (album(tmp_path) / "dark" / "phone.heic").write_bytes(b"\0")
    with pytest.warns(UserWarning, match="phone.heic"):
        assert len(load_dataset(path=tmp_path).train) == 12


def test_every_unreadable_image_is_named_before_training(tmp_path):
    photos = album(tmp_path / "photos")
    (photos / "dark" / "page.jpg").write_text("<html>")
    photograph(cut := photos / "light" / "cut.jpg", 200, size=(200, 200))
    cut.write_bytes(cut.read_bytes()[:2000])
    with pytest.raises(UserError) as error:
        trained(photos, output_dir=tmp_path / "run")
    assert "page.jpg: not an image" in str(error.value)
    assert "cut.jpg" in str(error.value)
    assert not (tmp_path / "run").exists()


def test_labels_do_not_shift_when_val_lacks_a_class(tmp_path):
    album(tmp_path / "train", "abc")
    album(tmp_path / "val", "bc", count=1)
    assert load_dataset(path=tmp_path).val.labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [("ab", "az", "has a class that .*train lacks: 'z'"), ("a", "a", "at least two; it has 'a'")],
)
def test_classes_that_cannot_work_are_named(train, val, message, tmp_path):
    album(tmp_path / "train", train, count=1)
    album(tmp_path / "val", val, count=1)
    with pytest.raises(UserError, match=message):
        load_dataset(path=tmp_path)


def test_one_folder_is_split_by_seed_within_each_class(tmp_path):
    album(tmp_path, ("bus", "car", "train"), count=10)
    first, again, other = (load_dataset(path=tmp_path, seed=seed) for seed in (0, 0, 1))
    assert first.val.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert len({*first.train.paths, *first.val.paths}) == 30
    assert first.val.paths == again.val.paths != other.val.paths


def test_a_checkpoint_finds_its_own_validation_images_again(tmp_path):
    photos = album(tmp_path / "photos", count=10)
    result = trained(photos, seed=3, output_dir=tmp_path)
    found = load_classifier(result.checkpoint)
    assert found.images(None).paths == load_dataset(path=photos, seed=3).val.paths
    more = album(tmp_path / "more", count=3)
    shutil.copy(load_dataset(path=photos, seed=3).train.paths[0], more / "dark" / "copy.png")
    assert len(found.images(more)) == 6


@pytest.mark.parametrize("augment", ["none", "crop"])
@pytest.mark.parametrize("faster", [{"workers": 2}, {"cache_dataset": True}])
def test_workers_and_the_cache_change_nothing(augment, faster, tmp_path):
    common = {"augment": augment, "val_resize_size": 18, "val_crop_size": 16}
    plain, fast = (trained(album(tmp_path), **common, **more) for more in ({}, faster))
    assert_same(fast.model.state_dict(), plain.model.state_dict())
    assert fast.history[-1]["val_loss"] == plain.history[-1]["val_loss"]


def test_any_torch_dataset_will_do():
    images = torch.utils.data.TensorDataset(torch.randn(33, 3, 6, 6), torch.arange(33) % 2)
    result = short(dataset=Splits(images, images, ["even", "odd"]), workers=0)
    assert len(result.losses) == 2  # the odd image joins the batch before it
    assert result.model.conv1.in_channels == 3


@needs_fashion_mnist
def test_fashion_mnist_comes_from_debian():
    data = load_dataset("fashion-mnist")
    assert (len(data.train), len(data.val), data.class_names[9]) == (60_000, 10_000, "Ankle boot")
    assert data.train.labels[:4].tolist() == [9, 0, 0, 3]
    assert data.train.pixels.float().mean() / 255 == pytest.approx(data.mean[0], abs=1e-4)


def test_mnist_is_read_through_torchvision(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = np.array([0x803, 4, 28, 28], ">i4").tobytes() + bytes(range(4)) * 784
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        labels = np.array([0x801, 4], ">i4").tobytes() + bytes([7, 2, 1, 0])
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    data = load_dataset("mnist", tmp_path)
    assert (data.train.pixels.shape, data.val.labels.tolist()) == ((4, 1, 28, 28), [7, 2, 1, 0])
    assert data.class_names == list("0123456789")

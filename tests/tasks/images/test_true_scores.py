"""What is validated on, which checkpoint counts as the best, and what a checkpoint gives away."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from recipemgr.adapters.torchvision import Images, Splits, load_classifier, load_dataset, train
from recipemgr.errors import UserError
from tests.tasks.images.runs import album, assert_same, few_digits, saved, short

BLANK = Images(torch.zeros(8, 1, 8, 8, dtype=torch.uint8), torch.arange(8) % 2)
TIES = Splits(BLANK, BLANK, ["a", "b"])  # every epoch scores alike


def trained(root, **settings):
    return short(dataset_path=root, **{"workers": 0, "epochs": 1, "train_crop_size": 8} | settings)


def pixels(run, split):
    batches = load_classifier(run).loader(split=split)
    return {image.numpy().tobytes() for images, _ in batches for image in images}


def test_copies_fall_on_one_side_of_a_split(tmp_path):
    for file in [*album(tmp_path / "photos", count=10).glob("*/*.png")]:
        for number in range(3):
            shutil.copy(file, file.with_stem(f"{file.stem} ({number})"))
    result = trained(tmp_path / "photos", output_dir=(run := tmp_path / "run"))
    assert result.history[-1]["val_images"] == len(pixels(run, "val")) == 4
    assert pixels(run, "val").isdisjoint(pixels(run, "train"))


def test_copies_in_memory_do_too():
    images = few_digits().train.subset(torch.arange(96).repeat(2))
    data = Splits(images, images, few_digits().class_names).holding_out(0.2, seed=0)
    assert not torch.isin(data.val.digests(), data.train.digests()).any()


def test_a_copy_in_another_format_is_not_validated_on(tmp_path):
    album(tmp_path / "photos/train", count=3)
    val = album(tmp_path / "photos/val", count=2)
    Image.open(tmp_path / "photos/train/dark/0.png").save(val / "dark/again.bmp")
    trained(tmp_path / "photos", output_dir=(run := tmp_path / "run"))
    history = train(resume=run, epochs=2, quiet=True, workers=0).history
    assert [row["val_images"] for row in history] == [4, 4]
    assert len(load_classifier(run).images(None)) == 4


@pytest.mark.parametrize(("spread", "left"), [(255, 4), (2, 6)], ids=["photographs", "all alike"])
def test_a_resized_copy_is_not_validated_on(spread, left, tmp_path):
    random = np.random.default_rng(0)
    scene = random.integers(0, 256 - spread, (6, 6, 3))
    for split, count in (("train", 4), ("val", 2)):
        for name in ("cat", "dog"):
            (folder := tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                values = (scene + random.integers(0, spread, scene.shape)).astype(np.uint8)
                Image.fromarray(values).resize((200, 160)).save(folder / f"{number}.png")
    original = Image.open(tmp_path / "train/cat/0.png")
    original.resize((125, 100)).save(tmp_path / "val/cat/smaller.jpg")
    original.save(tmp_path / "val/cat/lossy.jpg", quality=50)
    assert trained(tmp_path).history[-1]["val_images"] == left


def test_a_validation_folder_of_copies_gives_way_to_a_split(tmp_path):
    shutil.copytree(album(tmp_path / "photos/train", count=5), tmp_path / "photos/val")
    with pytest.warns(UserWarning, match="only copies"):
        trained(tmp_path / "photos", output_dir=(run := tmp_path / "run"))
    assert (len(pixels(run, "train")), len(pixels(run, "val"))) == (8, 2)
    assert pixels(run, "val").isdisjoint(pixels(run, "train"))


def test_the_best_has_lost_its_layers(tmp_path):
    recipe = "- !LayerPruningModifier {layers: [bn2], start_epoch: 2}"
    result = short(recipe=recipe, dataset=TIES, output_dir=tmp_path)
    assert len(result.history) == 3  # two epochs would end before the recipe has acted
    assert "bn2.weight" not in saved(tmp_path / "checkpoint-best.pth")["state_dict"]


def test_quantization_that_is_due_after_the_last_step_gets_an_epoch():
    result = short(recipe="- !QuantizationModifier {start_epoch: 0.9}")
    assert (result.quantized, len(result.history)) == (True, 2)


@pytest.mark.parametrize(("is_test", "epoch"), [(False, 1), (True, 2)])
def test_the_best_is_never_chosen_by_the_test_set(is_test, epoch, tmp_path):
    short(dataset=replace(TIES, val_is_test=is_test), output_dir=tmp_path)
    assert saved(tmp_path / "checkpoint-best.pth")["clock"]["epoch"] == epoch


@pytest.mark.parametrize(("name", "is_test"), [("val", False), ("Testing", True)])
def test_a_test_set_is_known_by_its_name(name, is_test, tmp_path):
    for part in ("train", name):
        album(tmp_path / part, count=2)
    assert load_dataset(path=tmp_path).val_is_test == is_test
    assert not load_dataset(path=tmp_path, val_fraction=0.5).val_is_test


def test_only_args_json_holds_paths(tmp_path):
    home = tmp_path / "private-home"
    photos, run = album(home / "photos", count=4), home / "run"
    (home / "recipe.yaml").write_text("- !DistillationModifier {}")
    (home / "private_net.py").write_text(
        "from recipemgr.adapters.torchvision import build_model\n"
        "def make(): return build_model('small_cnn', 2, shape=(3, 8, 8))"
    )
    own = {"model": f"{home}/private_net.py:make", "arch_key": None}
    first = trained(photos, output_dir=home / "first", **own).checkpoint
    taught = {"distill_teacher": first, "teacher_arch_key": own["model"]}
    trained(
        photos, checkpoint_path=first, recipe=home / "recipe.yaml", output_dir=run, **own, **taught
    )
    files = [path for path in run.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"private-home" in path.read_bytes()] == ["args.json"]

    again = {"epochs": 2, "quiet": True, "workers": 0, "teacher_arch_key": own["model"], **own}
    elsewhere = shutil.copy(run / "checkpoint.pth", tmp_path / "checkpoint.pth")
    with pytest.raises(UserError, match="holds no paths"):
        train(resume=elsewhere, **again)
    moved = train(resume=elsewhere, dataset_path=photos, distill_teacher=first, **again)
    assert_same(moved.model.state_dict(), train(resume=run, **again).model.state_dict())


def test_a_run_of_a_later_release_is_refused(finished, tmp_path):
    checkpoint = saved(finished)
    checkpoint["run"]["format_version"] += 1
    torch.save(checkpoint, tmp_path / "checkpoint.pth")
    with pytest.raises(UserError, match="upgrade recipemgr"):
        train(resume=tmp_path)

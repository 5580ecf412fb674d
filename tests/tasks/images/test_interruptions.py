import shutil
import signal

import pytest

from recipemgr.adapters.torchvision import train
from recipemgr.errors import UserError
from tests.tasks.images.mishaps import (
    exit_status,
    full_disk,
    kill_while_writing,
    signal_at_step,
)
from tests.tasks.images.runs import (
    DIGITS,
    PRUNE_QUANTIZE,
    album,
    assert_same,
    command,
    metrics,
    saved,
    short,
)

RUN = ("train", *DIGITS, *PRUNE_QUANTIZE, "--logging-steps", 1, "--quiet")


def stopped(number, step, folder, *args):
    return exit_status((signal_at_step, number, step), *args, "--output-dir", folder)


def scores(folder):
    return [(row["step"], row["val_loss"], row["top1"]) for row in metrics(folder, "epoch")]


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(finished, tmp_path):
    # Before the first checkpoint, while pruning, while one is written, and in INT8.
    assert stopped(signal.SIGKILL, 1, tmp_path, *RUN) == -signal.SIGKILL
    for mishap in (
        (signal_at_step, signal.SIGKILL, 29),
        (kill_while_writing, "checkpoint.pth"),
        (signal_at_step, signal.SIGKILL, 69),
    ):
        assert exit_status(mishap, "train", "--resume", "--output-dir", tmp_path) == -signal.SIGKILL
    assert command("train", "--resume", tmp_path).status == 0

    assert_same(saved(tmp_path)["state_dict"], saved(finished)["state_dict"])
    assert scores(tmp_path) == scores(finished)
    assert [row["step"] for row in metrics(tmp_path, "train")] == list(range(1, 73))
    assert not list(tmp_path.glob(".*partial"))


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 64), (signal.SIGINT, 24)])
def test_a_signal_saves_the_very_step_that_was_reached(number, step, finished, tmp_path):
    assert stopped(number, step, tmp_path, *RUN) == 128 + number
    assert saved(tmp_path)["manager"]["step"] == step

    assert command(*RUN, "--resume", "--output-dir", tmp_path).status == 0
    assert_same(saved(tmp_path)["state_dict"], saved(finished)["state_dict"])
    assert scores(tmp_path) == scores(finished)


def test_augmentation_dropout_workers_and_the_average_resume_too(tmp_path):
    run = (
        *("train", "--dataset-path", album(tmp_path / "photos", count=15), "-b", 4, "--epochs", 3),
        *("--arch-key", "squeezenet1_1", "--val-crop-size", 32, "--lr", 0.01, "--mixup-alpha", 1),
        *("--gradient-accum-steps", 2, "--model-ema", "--model-ema-steps", 1, "--logging-steps", 1),
    )
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert command(*run, "-j", 0, "--output-dir", whole).status == 0
    assert stopped(signal.SIGTERM, 1, broken, *run, "-j", 2) == 143
    assert command("train", "--resume", broken, "-j", 1).status == 0
    for key in ("state_dict", "model_ema"):
        assert_same(saved(broken)[key], saved(whole)[key])


def test_a_smaller_batch_carries_on_from_the_same_epoch(tmp_path):
    stopped(signal.SIGTERM, 15, tmp_path, *RUN)
    result = train(resume=tmp_path, batch_size=64, quiet=True)
    assert len(result.losses) == 6 * 23 - round(15 / 12 * 23)
    assert [row["epoch"] for row in result.history] == [1, 2, 3, 4, 5, 6]
    assert (result.sparsity, result.quantized) == (0.9, True)


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(finished, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "log"
    stopped(signal.SIGTERM, 15, folder, *RUN)
    before = (folder / "checkpoint.pth").read_bytes()

    assert exit_status((full_disk, log), "train", "--resume", folder) == 2
    assert log.read_text().startswith(f"error: {folder}")
    assert "not saved: File too large" in log.read_text()
    assert (folder / "checkpoint.pth").read_bytes() == before
    assert not list(folder.glob(".*partial"))

    assert command("train", "--resume", folder).status == 0
    assert_same(saved(folder)["state_dict"], saved(finished)["state_dict"])


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--recipe", "transfer"), "the recipe has changed"),
        (("--recipe-args", "sparsity=0.5"), "the recipe has changed"),
        (("--seed", 1), "--seed is 1, but the run in"),
        (("--overwrite",), "either --resume or --overwrite"),
        (("--checkpoint-path", "x.pth"), "either --resume or --checkpoint-path"),
    ],
)
def test_resuming_refuses_to_become_another_run(more, message, copy, finished):
    done = command("train", "--resume", copy, *more)
    assert done.status == 2
    assert message in done.err
    assert (copy / "checkpoint.pth").read_bytes() == (finished / "checkpoint.pth").read_bytes()


def test_a_damaged_checkpoint_is_named_and_the_best_one_resumes(copy, finished):
    path = copy / "checkpoint.pth"
    path.write_bytes(path.read_bytes()[:5000])
    done = command("train", "--resume", copy)
    assert (done.status, done.err.count(f"{path} is damaged")) == (2, 1)
    assert f"--resume {copy / 'checkpoint-best.pth'}" in done.err

    assert command("train", "--resume", copy / "checkpoint-best-dense.pth").status == 0
    assert_same(saved(copy)["state_dict"], saved(finished)["state_dict"])


def test_resuming_a_finished_run_changes_nothing(copy, finished):
    result = train(resume=copy / "checkpoint.pth", quiet=True)
    assert (result.losses, result.top1) == ([], saved(finished)["top1"])
    assert_same(result.model.state_dict(), saved(finished)["state_dict"])


def test_a_run_with_no_recipe_can_be_extended(tmp_path):
    short(output_dir=tmp_path)
    longer = short(resume=tmp_path, epochs=3)
    assert_same(longer.model.state_dict(), short(epochs=3).model.state_dict())


def test_resuming_notices_other_images(tmp_path):
    photos = album(tmp_path / "photos")
    short(dataset_path=photos, output_dir=tmp_path, workers=0)
    (photos / "dark" / "0.png").unlink()
    with pytest.raises(UserError, match="images or their classes have changed"):
        train(resume=tmp_path)


def test_a_folder_with_a_run_needs_resume_or_overwrite(copy):
    again = ("train", *DIGITS, "--epochs", 1, "--output-dir", copy)
    (copy / "notes.txt").write_text("mine")
    done = command(*again)
    assert done.status == 2
    assert "--resume" in done.err
    assert "--overwrite" in done.err

    assert command(*again, "--overwrite").status == 0
    assert len(metrics(copy, "epoch")) == 1
    assert not (copy / "checkpoint-best-pruned_quantized.pth").exists()
    assert (copy / "notes.txt").read_text() == "mine"


def test_weights_that_blow_up_are_not_saved(tmp_path):
    with pytest.raises(UserError, match="no longer finite"):
        short(lr=1e30, output_dir=tmp_path)
    assert not (tmp_path / "checkpoint.pth").exists()

"""A user's files are never lost or mixed."""

import json

import pytest
import torch

from recipemgr.adapters.torchvision import train
from recipemgr.adapters.torchvision.training.launch import Ranks
from recipemgr.adapters.torchvision.training.outputs import Outputs
from recipemgr.errors import UserError
from tests.adapters.torchvision.runs import few_digits, metrics, saved, short
from tests.toys import entry


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*.*")}


def rate(value, start):
    return entry("SetLearningRateModifier", learning_rate=value, start_epoch=start)


def test_an_overwrite_that_fails_leaves_the_earlier_run_whole(tmp_path):
    short(output_dir=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="diverged"):
        short(output_dir=tmp_path, checkpoint_path=tmp_path, overwrite=True, lr=1e30)
    assert contents(tmp_path) == before
    with pytest.raises(UserError, match="stopped before its first checkpoint"):
        short(resume=tmp_path)
    assert short(output_dir=tmp_path, overwrite=True, epochs=1).history == [
        {key: value for key, value in row.items() if key != "layers"} for row in metrics(tmp_path)
    ]
    assert short(resume=tmp_path).checkpoint == tmp_path / "checkpoint.pth"


def test_a_late_divergence_keeps_the_source_and_the_last_good_checkpoint(tmp_path):
    short(output_dir=tmp_path)
    source = (tmp_path / "checkpoint.pth").read_bytes()
    again = {"output_dir": tmp_path, "checkpoint_path": tmp_path, "overwrite": True, "epochs": 3}
    with pytest.raises(UserError, match="diverged"):
        short(
            recipe=rate(0.01, 0)
            + rate(1e30, 2)
            + entry("EpochRangeModifier", start_epoch=0, end_epoch=3),
            **again,
        )
    assert (tmp_path / "source-checkpoint.pth").read_bytes() == source
    assert saved(tmp_path)["run"]["progress"]["epoch"] == len(metrics(tmp_path, "epoch")) == 2
    assert not (tmp_path / "report.json").exists()


def test_a_teacher_that_is_overwritten_is_still_the_teacher_on_resuming(tmp_path):
    short(output_dir=tmp_path)
    recipe = entry("DistillationModifier", start_epoch=0)
    teacher = tmp_path / "checkpoint.pth"
    short(recipe=recipe, epochs=1, distill_teacher=teacher, output_dir=tmp_path, overwrite=True)
    assert saved(tmp_path)["args"]["distill_teacher"] == str(tmp_path / "source-checkpoint.pth")


@pytest.mark.parametrize("lr", [1e12, 1e30])
def test_a_diverged_run_writes_valid_json(lr, tmp_path):
    with pytest.raises(UserError, match="no longer finite"):
        short(lr=lr, weight_decay=0, logging_steps=1, eval_steps=1, output_dir=tmp_path)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    with Outputs(tmp_path).locked(Ranks(torch.device("cpu"))):
        with pytest.raises(UserError, match="another run is using"):
            train(dataset=few_digits(), arch_key="small_cnn", output_dir=tmp_path, overwrite=True)
        assert not contents(tmp_path)
    assert short(output_dir=tmp_path).checkpoint.exists()

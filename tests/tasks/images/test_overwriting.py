"""A user's files are never lost or mixed."""

import json

import pytest
import torch
from torch import nn

from recipemgr.adapters.torchvision import predict, train
from recipemgr.errors import UserError
from recipemgr.tasks.images.launch import Ranks
from recipemgr.tasks.images.outputs import Outputs
from recipemgr.tasks.images.request import check_request
from tests.tasks.images.runs import few_digits, metrics, photograph, saved, short
from tests.toys import entry, pruning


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
    resumed = check_request({"resume": tmp_path})
    assert resumed.flags.distill_teacher == str(tmp_path / "source-checkpoint.pth")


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


def test_a_second_overwrite_keeps_the_first_source_too(tmp_path):
    short(output_dir=tmp_path)
    sources = []
    for _ in range(2):
        sources.append((tmp_path / "checkpoint.pth").read_bytes())
        short(output_dir=tmp_path, checkpoint_path=tmp_path, overwrite=True)
    assert [contents(tmp_path)[f"source{n}-checkpoint.pth"] for n in ("", 2)] == sources
    with pytest.raises(UserError, match="is not of the run in that folder"):
        short(resume=tmp_path / "source-checkpoint.pth", epochs=3)


def test_the_files_of_another_program_are_kept(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    for name in ("args.json", "report.json", "tensorboard/events.out.tfevents.1"):
        (tmp_path / name).write_text(name)
    with pytest.warns(UserWarning, match="is kept as"):
        short(resume=tmp_path, epochs=1)
    for name in ("args.json", "report.json"):
        assert (tmp_path / f"earlier-{name}").read_text() == name
    assert (tmp_path / "tensorboard/events.out.tfevents.1").exists()


def test_resuming_without_the_latest_checkpoint_keeps_the_best(tmp_path):
    short(output_dir=tmp_path)
    best = (tmp_path / "checkpoint-best.pth").read_bytes()
    (tmp_path / "checkpoint.pth").unlink()
    with pytest.warns(UserWarning, match="is kept as"):
        short(resume=tmp_path, epochs=1)
    assert (tmp_path / "earlier-checkpoint-best.pth").read_bytes() == best


def test_a_run_resumes_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    short(output_dir="teacher")
    recipe = entry("DistillationModifier", start_epoch=0)
    short(recipe=recipe, epochs=1, distill_teacher="teacher", output_dir="run")
    monkeypatch.chdir("run")
    assert short(resume="~/run", epochs=2).checkpoint == tmp_path / "run" / "checkpoint.pth"


def test_a_finished_run_that_is_resumed_elsewhere_has_its_checkpoint_there(tmp_path):
    first = short(output_dir=tmp_path / "a").checkpoint
    second = short(resume=first, output_dir=tmp_path / "b").checkpoint
    assert second.read_bytes() == first.read_bytes()


def test_a_pruner_does_not_hide_a_divergence_and_no_report_follows(finished, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        short(recipe=pruning(params=[], update_frequency=-1), lr=1e30, output_dir=tmp_path)
    train(test_only=True, checkpoint_path=finished, output_dir=tmp_path, quiet=True)
    assert not (tmp_path / "report.json").exists()


def masked_and_lazy():
    model = nn.Sequential(nn.LazyConv2d(2, 3), nn.Flatten(), nn.LazyLinear(10))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return model


def test_an_infinite_constant_is_no_divergence():
    result = short(arch_key=None, model=f"{__name__}:masked_and_lazy")
    assert len(result.history) == 2


def test_scores_that_are_not_finite_are_said(finished, tmp_path):
    checkpoint, path = saved(finished), tmp_path / "diverged.pth"
    checkpoint["state_dict"]["fc.bias"].fill_(torch.nan)
    torch.save(checkpoint, path)
    photograph(tmp_path / "a.png", 30)
    with pytest.raises(UserError, match="not finite"):
        predict(path, tmp_path / "a.png")
    with pytest.raises(UserError, match="not finite"):
        train(test_only=True, checkpoint_path=path, quiet=True)


def test_scoring_replaces_only_its_own_report(finished, tmp_path):
    settings = {"test_only": True, "checkpoint_path": finished, "output_dir": tmp_path}
    assert train(**settings).top1 == train(**settings).top1
    (tmp_path / "report.json").write_text("{}")
    with pytest.raises(UserError, match="not the report of an earlier test"):
        train(**settings)
    assert (tmp_path / "report.json").read_text() == "{}"

import copy
import errno
from pathlib import Path

import pytest
import torch
from torch import nn

from recipemgr import (
    ScheduledModifierManager,
    load_checkpoint,
    save_checkpoint,
    shrink,
    sparsity_report,
)
from recipemgr.errors import UserError

RECIPE = """
- !LearningRateFunctionModifier
  {lr_func: cosine, init_lr: 0.1, final_lr: 0.01, start_epoch: 0, end_epoch: 4}
- !GMPruningModifier
  params: [0.weight, 5.weight]
  init_sparsity: 0.25
  final_sparsity: 0.5
  start_epoch: 1
  end_epoch: 2
  update_frequency: 0.5
- !QuantizationModifier {start_epoch: 3}
"""
IMAGES = torch.linspace(-1, 1, 128).mul(37).sin().view(8, 1, 4, 4)


def network(classes=3):
    convolution = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*convolution, nn.Identity(), nn.Flatten(), nn.Linear(16, classes))


class Run:
    """Two steps an epoch."""

    def __init__(self, seed=0, recipe=RECIPE, attach=True):
        torch.manual_seed(seed)
        self.model, self.manager = network(), ScheduledModifierManager.from_yaml(recipe)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        if attach:
            self.attach()

    def attach(self):
        self.manager.modify(self.model, self.optimizer, steps_per_epoch=2)

    def train(self, until):
        while self.optimizer.wrapped_steps < until:
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(IMAGES), torch.arange(8) % 3).backward()
            self.optimizer.step()
        return self

    def save(self, path, **extra):
        save_checkpoint(path, self.model, self.manager, self.optimizer, **extra)
        return path

    def load(self, path):
        return load_checkpoint(path, self.model, self.manager, self.optimizer)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "checkpoint.pth"


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("attach_first", [True, False])
@pytest.mark.parametrize("stop", [0, 3, 6, 7])
def test_a_run_resumes_exactly(stop, attach_first, path):
    Run().train(stop).save(path)
    resumed = Run(seed=1, attach=attach_first)
    resumed.load(path)
    if not attach_first:
        resumed.attach()
    assert_same(resumed.train(9).model, Run().train(9).model)


@pytest.mark.parametrize("finalized", [True, False])
@pytest.mark.parametrize("stop", [5, 8])
def test_a_fresh_model_gets_weights_and_structure(stop, finalized, path):
    run, fresh = Run().train(stop), network()
    if finalized:
        run.manager.finalize(run.model)
    load_checkpoint(run.save(path), fresh)
    assert torch.equal(fresh.eval()(IMAGES), run.model.eval()(IMAGES))
    assert sparsity_report(fresh).quantized == (stop == 8)


def test_a_shrunk_model_loads_into_a_fresh_one(path):
    model, fresh = network().eval(), network()
    ScheduledModifierManager.from_yaml(
        "- !StructuredPruningModifier {params: [0.weight], param_groups: auto, init_sparsity: 0.5,"
        " final_sparsity: 0.5, start_epoch: 0, end_epoch: 0, update_frequency: 1}\n"
    ).apply(model, example_input=IMAGES)
    save_checkpoint(path, small := shrink(model, IMAGES), None)
    load_checkpoint(path, fresh)
    assert fresh[0].out_channels == 2
    assert torch.equal(fresh.eval()(IMAGES), small(IMAGES))


def test_the_file_is_plain_data_with_plain_keys(path):
    run = Run(recipe=RECIPE.rpartition("- !Q")[0]).train(5)
    save_checkpoint(path, nn.DataParallel(run.model), run.manager, class_names=["a", "b", "c"])
    saved = torch.load(path, weights_only=True)
    network().load_state_dict(saved["state_dict"])
    assert (saved["recipe"], saved["phase"]) == (str(run.manager), "pruned")
    assert (saved["clock"], saved["format_version"]) == ({"epoch": 2.5}, 3)
    assert load_checkpoint(path, network()) == {"class_names": ["a", "b", "c"]}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_file_of_each_version_resumes(version):
    stored, run = Path(__file__).with_name(f"version-{version}.pth"), Run(seed=1)
    extra = run.load(stored)
    assert run.optimizer.wrapped_steps == 7
    torch.testing.assert_close(run.model.eval()(IMAGES), extra["outputs"])
    run.model.train()
    report = sparsity_report(run.train(9).model)
    assert (report.sparsity, report.quantized) == (0.5, True)


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"place": Path()}, "could not be read back safely"), ({"clock": 3}, "its own 'clock'")],
)
def test_a_save_that_fails_leaves_the_earlier_file(extra, message, path):
    before = Run().save(path).read_bytes()
    with pytest.raises(UserError, match=message):
        Run().train(2).save(path, **extra)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_a_full_disk_leaves_the_earlier_file(path):
    resource = pytest.importorskip("resource")
    before, run = Run().save(path).read_bytes(), Run().train(2)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="the earlier file is intact") as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, usual[1]))
        try:
            run.save(path, ballast=torch.zeros(2**21))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert error.value.errno == errno.EFBIG
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def flip_a_weight(data):
    place = data.index(Run().model[5].weight.detach().numpy().tobytes())
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-200], lambda data: b"", lambda data: b"<html>", flip_a_weight]
)
def test_a_damaged_file_is_named(damage, path):
    path.write_bytes(damage(Run().save(path).read_bytes()))
    with pytest.raises(UserError, match=r"checkpoint\.pth is damaged"):
        load_checkpoint(path, network())


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"format_version": 4}, "format version 4.*upgrade"),
        (network(), "holds a Python object"),
        (network().state_dict(), "state dict, not a checkpoint"),
        ([1, 2], "holds a list"),
    ],
)
def test_another_kind_of_file_is_refused(contents, message, tmp_path):
    torch.save(contents, tmp_path / "file.pth")
    with pytest.raises(UserError, match=message):
        load_checkpoint(tmp_path / "file.pth", network())


def test_a_misfit_changes_nothing(path):
    Run().train(8).save(path)
    other = network(classes=5)
    before = copy.deepcopy(other)
    with pytest.raises(UserError, match=r"5\.weight is \(3, 16\), the model's \(5, 16\)"):
        load_checkpoint(path, other)
    assert_same(other, before)

    changed = RECIPE.replace("final_sparsity: 0.5", "final_sparsity: 0.6")
    run = Run(recipe=changed)
    with pytest.raises(UserError, match=r"another recipe.*final_sparsity 0\.5, not 0\.6"):
        run.load(path)
    with pytest.raises(UserError, match="another optimizer than Adam"):
        load_checkpoint(path, run.model, None, torch.optim.Adam(run.model.parameters()))
    assert_same(run.train(3).model, Run(recipe=changed).train(3).model)


def test_a_tilde_is_the_home_folder_when_saving_too(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    Run().save("~/run.pth")
    assert (tmp_path / "home" / "run.pth").is_file()


OTHER_OPTIMIZERS = [
    ("SGD", "RMSprop"),
    ("Adagrad", "SGD"),
    ("Adagrad", "Adam"),
    ("Adam", "AdamW"),
    ("Adam", "NAdam"),
    ("Adamax", "Adam"),
    ("Rprop", "ASGD"),
]


@pytest.mark.parametrize("named", [True, False], ids=["named", "older file"])
@pytest.mark.parametrize(("saved", "given"), OTHER_OPTIMIZERS)
def test_another_optimizer_is_refused_before_anything_changes(saved, given, named, path):
    def run_with(name, seed):
        run = Run(seed, attach=False)
        run.optimizer = getattr(torch.optim, name)(run.model.parameters(), lr=0.01)
        run.attach()
        return run

    contents = torch.load(run_with(saved, 0).train(2).save(path))
    if not named:
        del contents["recipemgr.optimizer"]
        torch.save(contents, path)
    other = run_with(given, 1)
    with pytest.raises(UserError, match=f"another optimizer than {given}"):
        other.load(path)
    assert_same(other.train(3).model, run_with(given, 1).train(3).model)
    same = run_with(saved, 1)
    same.load(path)
    assert_same(same.train(3).model, run_with(saved, 0).train(3).model)


def test_an_optimizer_of_the_parameters_in_another_order_is_refused(path):
    model = network()
    optimizer = torch.optim.Adagrad(model.parameters())
    save_checkpoint(path, model, None, optimizer)
    with pytest.raises(UserError, match="or in another order"):
        load_checkpoint(path, model, None, torch.optim.Adagrad([*model.parameters()][::-1]))


def test_a_subclass_takes_the_state_of_its_torch_optimizer(path):
    class Logged(torch.optim.SGD):
        pass

    model = network()
    optimizer = Logged(model.parameters(), lr=1.0)
    load_checkpoint(Run().train(2).save(path), model, None, optimizer)
    assert optimizer.param_groups[0]["momentum"] == 0.9


def test_the_optimizer_of_a_twin_layer_is_refused(path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    first, second = (torch.optim.Adam(layer.parameters()) for layer in model)
    save_checkpoint(path, model, None, first)
    with pytest.raises(UserError, match=r"it has 0\.weight in the place of 1\.weight"):
        load_checkpoint(path, model, None, second)
    with pytest.raises(UserError, match="Optimizer, not a list"):
        save_checkpoint(path, model, None, [first, second])
    with pytest.raises(UserError, match="a manager or None, not a Adam"):
        save_checkpoint(path, model, first)

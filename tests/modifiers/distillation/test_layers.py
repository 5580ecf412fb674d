import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from recipemgr import RecipeError
from recipemgr.errors import UserError
from recipemgr.modifiers import PerLayerDistillationModifier as PerLayer
from tests.modifiers.distillation.classroom import (
    assert_same_weights,
    attach,
    batch,
    distilled,
    net,
    train,
)


def projections(manager):
    return list(manager.state_dict()["modifiers"]["0"]["state"]["projections"].values())


def features(model, x, layer):
    return model[: layer + 1](x).movedim(1, -1)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ({}, [(0, 0), (3, 3), (7, 7)]),
        ({"student_layer_names": [1, 4]}, [(1, 1), (4, 4)]),
        ({"teacher_layer_names": "module.3"}, [(3, 3)]),
        ({"student_layer_names": [0, 3], "teacher_layer_names": [3, 2]}, [(0, 3), (3, 2)]),
    ],
)
def test_the_loss_follows_the_formula(normalize, names, pairs):
    student, teacher = net(), net(6, seed=1).eval()
    spec = PerLayer(gain=0.7, normalize=normalize, epsilon=0.01, **names)
    manager, optimizer = attach([spec], student, teacher)
    initial = projections(manager)
    train(student, optimizer, range(3))
    loss, got, _ = distilled(student, optimizer, 9)

    x, wanted = batch(9)[0], loss
    for (own, taught), trained, start in zip(pairs, projections(manager), initial, strict=True):
        s, t = features(student, x, own), features(teacher, x, taught)
        divisor = t.square().mean() + 0.01 if normalize else 1
        wanted = wanted + 0.7 * (s @ trained.T - t).square().mean() / divisor
        assert trained.shape == start.shape
        assert not torch.equal(trained, start)
    torch.testing.assert_close(got, wanted)


def test_without_projections_the_outputs_are_compared_as_they_are():
    student, teacher = net(), net(seed=1).eval()
    spec = PerLayer(student_layer_names=["3"], project_features=False)
    _, optimizer = attach([spec], student, teacher)
    loss, got, _ = distilled(student, optimizer, 0)
    s, t = (features(model, batch(0)[0], 3) for model in (student, teacher))
    torch.testing.assert_close(
        got, loss + 1.5 * (s - t).square().mean() / (t.square().mean() + 1e-6)
    )
    assert optimizer.param_groups[0]["params"] == list(student.parameters())


class Doubles(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(2, width, 1)

    def forward(self, x):
        return torch.cat([self.conv(x), x], 1)


def test_a_block_that_is_wider_than_its_last_layer_gets_a_fitting_projection():
    def model(width):
        return nn.Sequential(Doubles(width), nn.Flatten(), nn.Linear((width + 2) * 16, 3))

    student = model(3)
    manager, optimizer = attach([PerLayer(student_layer_names=[0])], student, model(5))
    train(student, optimizer, range(2))
    assert projections(manager)[0].shape == (7, 5)


def test_a_loop_may_zero_the_models_gradients_instead_of_the_optimizers():
    model, twin, teacher = net(), net(), net(6, seed=1)
    train(model, attach([PerLayer()], model, teacher)[1], range(4), model.zero_grad)
    train(twin, attach([PerLayer()], twin, teacher)[1], range(4))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
def test_projections_join_the_optimizer_for_the_run_only(kind):
    if kind is torch.optim.Adagrad and torch.__version__ < "2.10":
        pytest.skip("this Adagrad takes no parameters after it is built")
    model, teacher = net(), net(6, seed=1)
    optimizer = kind(model.named_parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    before, random = copy.deepcopy(optimizer.state_dict()), torch.get_rng_state()
    manager, _ = attach([PerLayer()], model, teacher, optimizer)
    train(model, optimizer, range(2))
    scheduler.step()
    assert torch.equal(torch.get_rng_state(), random)
    assert not torch.equal(projections(manager)[0], torch.eye(6, 4))
    manager.finalize()
    for key in ("params", "param_names"):
        assert optimizer.state_dict()["param_groups"][0][key] == before["param_groups"][0][key]


def test_layers_that_do_not_pair_are_named():
    with pytest.raises(RecipeError, match="teacher_layer_names"):
        PerLayer(student_layer_names=[0, 1], teacher_layer_names=[0])
    with pytest.raises(RecipeError, match="teacher_layer_names: no layer is called 'fc'"):
        attach([PerLayer(student_layer_names=[0], teacher_layer_names="fc")], net(), net())
    with pytest.raises(RecipeError, match=r"has 3 Conv2d and Linear layers.*has 1"):
        attach([PerLayer()], net(), nn.Linear(2, 2))
    for spec, message in [
        (PerLayer(project_features=False), r"0 gives \[6, 4, 4, 4\].*0 gives \[6, 6, 4, 4\]"),
        (PerLayer(student_layer_names=[0], teacher_layer_names=[7]), "but the channels"),
    ]:
        model = net()
        with pytest.raises(UserError, match=message):
            distilled(model, attach([spec], model, net(6))[1], 0)


def test_loss_update_before_the_students_forward_pass_is_an_error():
    _, optimizer = attach([PerLayer(student_layer_names=[3])], net(), net())
    with pytest.raises(UserError, match="student's layer 3 gave no tensor"):
        optimizer.loss_update(torch.tensor(1.0), student_inputs=batch(0)[0])


def _linear_net(width, seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 3))


def _three_steps(wrap, rows):
    model = _linear_net(4, seed=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wrapped = wrap(model)
    manager, _ = attach([PerLayer(normalize=False)], wrapped, _linear_net(6, seed=1), optimizer)
    for step in range(3):
        x = batch(step)[0][rows]
        optimizer.zero_grad()
        optimizer.loss_update(wrapped(x).square().mean(), student_inputs=x).backward()
        optimizer.step()
    return projections(manager), model.state_dict()


def _rank(rank, folder):
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2
    )
    result = _three_steps(nn.parallel.DistributedDataParallel, slice(3 * rank, 3 * rank + 3))
    torch.save(result, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_train_the_projections_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, _three_steps(lambda model: model, slice(None)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.encoder, self.head = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask):
        return self.head(self.encoder(self.tokens(input_ids)))


def test_padding_does_not_count():
    student = Tagger()
    _, optimizer = attach([PerLayer()], student, Tagger())

    def loss(*rows):
        inputs = {"input_ids": torch.tensor(rows), "attention_mask": torch.tensor(rows) != 0}
        return optimizer.loss_update(0 * student(**inputs).sum(), student_inputs=inputs)

    torch.testing.assert_close(loss([1, 2, 3, 0], [4, 0, 0, 0]), loss([1, 2, 3, 4]))

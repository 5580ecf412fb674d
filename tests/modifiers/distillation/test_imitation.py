"""The loss of recovery, and the batches that it is taken on."""

import copy
from itertools import islice

import pytest
import torch
from torch import nn

from recipemgr.model.augmentation import training_batches
from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Reference
from recipemgr.modifiers.distillation.imitation import Imitation
from tests.layerwise.common import bert, texts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return x + self.second(self.first(x).relu())


def imitation(teacher, damaged, batches, factor=0.5):
    student = copy.deepcopy(teacher)
    student.get_parameter(damaged).data *= factor
    metrics = Reference.of(Calibration(teacher, batches)).metrics
    return student, Imitation(Calibration(student, batches), teacher, metrics)


def moved(student, loss):
    loss.backward()
    return {n for n, p in student.named_parameters() if p.grad is not None and p.grad.any()}


def test_a_block_of_tokens_learns_only_from_its_own_outputs():
    batches, damaged = texts(), "bert.encoder.layer.1.output.dense.weight"
    student, own = imitation(bert(), damaged, batches)
    names = moved(student, own.loss(batches[0]))
    assert {damaged, "classifier.weight"} <= names
    assert not any("layer.0" in name for name in names)


def test_a_block_of_feature_maps_also_learns_from_the_later_ones():
    teacher = nn.Sequential(Block(), nn.ReLU(inplace=True), Block())
    batches = [torch.randn(4, 3, 8, 8)]
    student, own = imitation(teacher, "2.second.weight", batches)
    assert {"0.first.weight", "2.second.weight"} <= moved(student, own.loss(batches[0]))


def test_the_relative_error_grows_with_the_square_of_the_damage():
    teacher, batches = nn.Sequential(Block(), Block()), [torch.randn(4, 3, 8, 8)]
    none, little, more = (
        imitation(teacher, "1.second.weight", batches, factor)[1].relative_error(batches)
        for factor in (1, 0.8, 0.4)
    )
    assert none == 0 < little
    assert more == pytest.approx(9 * little, rel=1e-3)
    plain = nn.Sequential(nn.Conv2d(3, 3, 1))
    assert imitation(plain, "0.weight", batches)[1].relative_error(batches) is None


def test_rounding_noise_is_not_scaled_up_to_a_large_gradient():
    teacher, batches, sizes = nn.Sequential(Block(), Block()), [torch.randn(4, 3, 8, 8)], []
    for factor in (0.9999, 0.5):
        student, own = imitation(teacher, "1.second.weight", batches, factor)
        own.loss(batches[0]).backward()
        sizes.append(student[1].second.weight.grad.norm())
    assert 0 < sizes[0] < sizes[1]


def test_half_of_the_training_batches_keep_their_pixels_sharp():
    images = torch.randint(2, (8, 3, 32, 32)).float()
    data = Calibration(nn.Conv2d(3, 3, 1), [images])
    batches = [x for x, _ in islice(training_batches(data, 8, torch.Generator().manual_seed(0)), 4)]
    assert [bool((x == x.round()).all()) for x in batches] == [False, True, False, True]
    assert all(x.shape == images.shape for x in batches)
    assert not torch.equal(batches[1].sum(0), batches[3].sum(0))

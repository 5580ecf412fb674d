import pytest
import torch
from torch import nn

from recipemgr.model.calibration import Calibration
from recipemgr.model.precision import fastest


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


class Sensitive(nn.Conv2d):
    """In bfloat16, the large offset would round the outputs away."""

    def forward(self, x):
        return (super().forward(x) + 1000) - 1000


def fastest_for(kind):
    return fastest(Calibration(kind(128, 1024, 3), [torch.randn(4, 128, 5, 5)]))


@pytest.mark.parametrize("kind", [nn.Conv2d, Sensitive])
def test_a_large_model_gets_its_images_channels_last(kind):
    data, _ = fastest_for(kind)
    assert data.batches[0].is_contiguous(memory_format=torch.channels_last)


def test_a_model_that_counts_on_the_usual_layout_keeps_it():
    data, _ = fastest_for(Viewing)
    assert data.batches[0].is_contiguous()


def test_a_model_that_bfloat16_would_ruin_stays_in_float():
    _, precision = fastest_for(Sensitive)
    with precision():
        assert not torch.is_autocast_enabled("cpu")

"""What release 0.2.0 stored opens whole, and gives the outputs that it gave then."""

from pathlib import Path

import pytest
from torch import nn

from recipemgr.adapters.torchvision import train
from tests.tasks.images.runs import few_digits

FILES = Path(__file__).with_name("0.2.0")


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def test_a_run_of_train_goes_on(tmp_path):
    given = {"model": f"{__name__}:linear", "dataset": few_digits(), "val_crop_size": 8}
    result = train(resume=FILES / "train.pth", epochs=2, output_dir=tmp_path, quiet=True, **given)
    assert result.losses == pytest.approx([2.3174, 2.3836, 2.1939], abs=1e-3)

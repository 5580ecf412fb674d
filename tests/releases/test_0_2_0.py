"""What release 0.2.0 stored opens whole, and gives the outputs that it gave then."""

import pickle
from pathlib import Path

import pytest
import torch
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


def test_a_pickled_model_opens_and_names_what_an_earlier_release_lacks():
    model = torch.load(FILES / "quantized.pt", weights_only=False)
    outputs = model(torch.linspace(-1, 2, 6).exp()[None])
    assert outputs[0].tolist() == pytest.approx([-0.03745, -0.44195, 12.00653], abs=1e-4)
    assert b"needs_release_0_2" in pickle.dumps(model)

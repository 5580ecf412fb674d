"""A ``Gated`` that the first release quantized gives the outputs that it gave."""

from pathlib import Path

import pytest
import torch

from recipemgr import ScheduledModifierManager, load_checkpoint, load_compact
from tests.quantization.nets import Gated, qat

FILES = Path(__file__).parent / "first-release"


def from_checkpoint():
    load_checkpoint(FILES / "checkpoint.pth", model := Gated())
    return model


def from_compact_file():
    return load_compact(Gated(), FILES / "compact.safetensors")


def from_pickle():
    return torch.load(FILES / "pickled.pt", weights_only=False)


def from_state_dict():
    ScheduledModifierManager.from_yaml(qat()).apply_structure(model := Gated(), 1)
    model.load_state_dict(torch.load(FILES / "state_dict.pt"))
    return model


@pytest.mark.parametrize(
    "opened", [from_checkpoint, from_compact_file, from_pickle, from_state_dict]
)
def test_the_outputs_are_the_same(opened):
    x, wanted = torch.load(FILES / "input_and_output.pt")
    torch.testing.assert_close(opened().eval()(x), wanted)

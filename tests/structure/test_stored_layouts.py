"""Files with cut heads, which have version 2 of the layout, keep opening."""

from pathlib import Path

import pytest
import torch
from torch import nn

from recipemgr import load_compact

OUTPUT = [1.14857, 0.51266, -1.40224]


def build():
    return nn.TransformerEncoderLayer(8, 4, 4, batch_first=True).eval()


def run(model):
    return model(torch.arange(16.0).view(1, 2, 8).cos())[0, 0, :3].tolist()


def test_version_2_opens_with_the_outputs_that_it_had():
    load_compact(model := build(), Path(__file__).with_name("layout-version-2.safetensors"))
    assert model.self_attn.num_heads == 2
    assert run(model) == pytest.approx(OUTPUT, abs=1e-4)

"""Runs this folder's tests on the simulated accelerator, and checks that it is strict."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SIMULATED = bool(os.environ.get("SIMULATE_DEVICE"))


@pytest.mark.skipif(SIMULATED, reason="this is that run")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="no backend can be written in Python")
@pytest.mark.slow
def test_all_pass_on_the_simulated_accelerator():
    folder = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", folder]
    environment = os.environ | {"SIMULATE_DEVICE": "1"}
    subprocess.run(command, check=True, cwd=folder.parents[1], env=environment)


def test_operands_on_two_devices_are_refused(device):
    there = torch.ones(2, device=device)
    assert (there * torch.tensor(3.0)).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="device"):
        there + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        there.normal_(generator=torch.Generator())


@pytest.mark.parametrize("wait", [float, torch.Tensor.cpu, lambda t: t[t > 0]])
def test_a_wait_is_noticed(device, never_waiting, wait):
    there = torch.ones(1, device=device)
    with pytest.raises((AssertionError, RuntimeError), match=r"waits|synchroniz"), never_waiting():
        wait(there)

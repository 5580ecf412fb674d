"""These tests run on this machine's accelerator, and through test_simulated.py on any machine."""

import os
import warnings
from contextlib import contextmanager

import pytest
import torch

if SIMULATED := bool(os.environ.get("SIMULATE_DEVICE")):
    from tests.devices import simulator

    KINDS = [simulator.CUDA, simulator.MPS]
else:
    KINDS = [kind for kind in ("cuda", "mps") if torch.get_device_module(kind).is_available()]


@pytest.fixture(params=KINDS)
def device(request):
    """Each accelerator there is."""
    if SIMULATED:
        simulator.state.rules = request.param
        torch.backends.mha.set_fastpath_enabled(request.param != simulator.MPS)  # as torch has it
        yield simulator.DEVICE
        return
    # Exact results, and the CPU's precision.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield torch.device(request.param, 0)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def never_waiting(device):
    """A context that fails if the host waits for the device."""
    if SIMULATED:
        return simulator.never_waiting
    if device.type != "cuda":
        pytest.skip("only CUDA reports its waits")
    return _cuda_never_waiting


@contextmanager
def _cuda_never_waiting():
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")

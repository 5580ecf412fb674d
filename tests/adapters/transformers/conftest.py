import os

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def _no_shared_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # where Transformers 4 leaves its precision

import pytest

from recipemgr.engine.tokens import choice


@pytest.fixture(autouse=True)
def _token_plans_on_any_cpu(monkeypatch):
    """With AMX, ONNX Runtime would get the dense transformers that these tests are about."""
    monkeypatch.setattr(choice, "_AMX_SPARSITY", 0)

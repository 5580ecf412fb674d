import pytest


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RECIPEMGR_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))

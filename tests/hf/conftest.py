import pytest


@pytest.fixture(params=["checkpoint", "config"])
def _either_origin(request, monkeypatch):
    monkeypatch.setattr("tests.hf.models.FROM_A_CHECKPOINT", request.param == "checkpoint")

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernelbook.ops.attention.hopper import _choice
from kernelbook.runtime._tuning_cache import tuned_configs

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setenv("KERNELBOOK_RESULTS", str(tmp_path / "results"))
    monkeypatch.setenv("KERNELBOOK_TUNING", str(tmp_path / "tuning"))
    tuned_configs.cache_clear()


@pytest.fixture
def _hopper_backward_at_any_length(monkeypatch):
    monkeypatch.setattr(_choice, "TOO_FEW_KEYS", {64: 0, 128: 0})
    monkeypatch.setattr(_choice, "FEWEST_KEYS_AN_SM", 0)

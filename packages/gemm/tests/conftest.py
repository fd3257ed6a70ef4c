import os

import pytest
import torch

from gemm_fakes import Clock
from leantrain_gemm import disable, settings
from leantrain_gemm._candidates import registry
from leantrain_gemm._gemm import run_default
from leantrain_gemm._runtime import switch
from leantrain_gemm._tuning import stopwatch, trial


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("LEANTRAIN_GEMM_", "PYTORCH_TUNABLEOP_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    settings.rotating_mib = 0
    yield
    disable()
    for state in (vars(settings), registry._registered, switch._routers):
        state.clear()


@pytest.fixture
def clock(monkeypatch):
    """No built-in candidates, and a clock on which torch's kernel takes a millisecond."""
    clock = Clock()
    monkeypatch.setattr(stopwatch, "clock", clock)
    monkeypatch.setattr(trial, "run_default", clock.kernel(1e-3, run_default))
    built_in = {item.name: item for item in registry._built_in(torch.device("cpu"))}
    monkeypatch.setattr(registry, "_built_in", lambda device: [])
    clock.built_in = built_in
    return clock

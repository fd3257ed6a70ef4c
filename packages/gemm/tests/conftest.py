import os

import pytest
import torch

from gemm_fakes import Clock
from leantrain_gemm import _candidates, _measure, _stopwatch, _switch, disable, settings
from leantrain_gemm._gemm import run_default


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("LEANTRAIN_GEMM_", "PYTORCH_TUNABLEOP_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    settings.rotating_mib = 0
    yield
    disable()
    for state in (vars(settings), _candidates._registered, _switch._routers):
        state.clear()


@pytest.fixture
def clock(monkeypatch):
    """No built-in candidates, and a clock on which torch's kernel takes a millisecond."""
    clock = Clock()
    monkeypatch.setattr(_stopwatch, "clock", clock)
    monkeypatch.setattr(_measure, "run_default", clock.kernel(1e-3, run_default))
    built_in = {item.name: item for item in _candidates._built_in(torch.device("cpu"))}
    monkeypatch.setattr(_candidates, "_built_in", lambda device: [])
    clock.built_in = built_in
    return clock

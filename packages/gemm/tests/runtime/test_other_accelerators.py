"""On an accelerator without built-in kernels, the tuner says so, and races those that it is offered."""

import pytest
import torch

from devices import allocator_capped_at
from gemm_fakes import assert_accurate, choices, right, rows_of
from leantrain_gemm import GemmWarning, register_candidate, settings, tuning
from leantrain_gemm._tuning import stopwatch

pytestmark = pytest.mark.simulated


def test_without_candidates_torchs_kernels_run():
    a = torch.randn(128, 128, device="sim")
    with tuning("results.csv"), pytest.warns(GemmWarning, match="no kernels to tune on sim"):
        product = a @ a
    assert_accurate(product, a.double() @ a.double())


def test_a_candidate_is_checked_raced_and_used_on_the_operands_device(clock, monkeypatch):
    def mine(gemm):
        devices.append((gemm.out.device, torch.sim.current_device()))
        right(gemm)

    def seconds(timer):
        assert real_seconds(timer) > 0
        elapsed, clock.now = clock.now, 0
        return elapsed

    devices, real_seconds = [], stopwatch.Timer.seconds
    monkeypatch.setattr(stopwatch.Timer, "seconds", seconds)
    register_candidate("mine", clock.kernel(1e-4, mine), device="sim")
    register_candidate("wrong", lambda gemm: gemm.out.zero_(), device="sim")
    a = torch.randn(128, 128, device="sim:1")
    with tuning("results.csv"):
        a @ a
        assert devices[0] == (a.device, 1)
        devices.clear()
        product = a @ a
    assert len(devices) == 1
    assert_accurate(product, a.double() @ a.double())
    assert choices() == ["mine"]
    assert "wrong=wrong" in rows_of()[0]["milliseconds"]
    assert "Simulated device" in rows_of()[0]["device"]


def test_a_device_without_room_to_tune_in_runs_torchs_kernel():
    register_candidate("mine", right, device="sim")
    a, settings.rotating_mib = torch.randn(256, 256, device="sim"), None
    with (
        allocator_capped_at(2 * a.nbytes),
        tuning("results.csv"),
        pytest.warns(GemmWarning, match="no memory"),
    ):
        product = a @ a
    assert_accurate(product, a.double() @ a.double())

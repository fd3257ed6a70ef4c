"""Each way to an allocator's figures, and what is said of a device that has none."""

import pytest
import torch

from leantrain_sac import Policy, apply_policy, limit_memory, measure_peak, memory_report, plan
from leantrain_sac._common import device
from leantrain_sac._offloading import copy_stream, offloader
from limited_runs import RAGGED, assert_fits_and_is_exact, own_loss, own_model
from sac_models import assert_exact, stack, step_of

pytestmark = pytest.mark.simulated
MIB = 2**20


def unimplemented(*_):
    raise RuntimeError("Allocator for sim is not a DeviceAllocator.")


@pytest.fixture(params=["an older torch", "an older plug-in"])
def only_the_module(request, monkeypatch):
    """Takes the generic API away. What remains is the device's own module, which is like `torch.cuda`."""
    monkeypatch.setattr(copy_stream, "copy_streams", {})
    monkeypatch.setattr(offloader, "offloaders", {})
    if request.param == "an older torch":
        for name in ("device_index", "current_stream", "get_memory_info", "reset_peak_memory_stats"):
            monkeypatch.delattr(torch.accelerator, name)
        monkeypatch.delattr(torch, "Event")
    else:
        monkeypatch.setattr(
            "leantrain_sac._memory.allocator.generic_allocator_statistics", lambda: unimplemented
        )


def test_the_peak_is_the_allocators_on_whichever_device_is_in_use():
    kept = torch.ones(1, device="sim:1")
    assert measure_peak(lambda: kept.new_empty(MIB // 4)) == MIB
    assert measure_peak(lambda: kept.new_empty(MIB // 4), "sim:0") == 0
    kept = None
    assert measure_peak(lambda: torch.empty(MIB // 4)) == MIB


@pytest.mark.usefixtures("only_the_module")
def test_limits_plans_and_offloading_through_the_devices_own_module():
    assert_fits_and_is_exact(own_model, RAGGED[:5], 0.3)
    model, x = stack(4, 64, dropout=0.1).to("sim"), torch.randn(4096, 64, device="sim")
    budget = measure_peak(step_of(model, x)) // 2
    model.zero_grad()
    assert 0.8 * budget < plan(model, model, step_of(model, x), budget).measured_peak <= budget
    assert_exact(model, x, Policy(offload=True))
    assert offloader.offloaders


def test_a_device_without_statistics_is_refused_by_name_and_still_takes_a_policy(monkeypatch):
    monkeypatch.setattr(torch._C, "_accelerator_getDeviceStats", unimplemented)
    monkeypatch.delattr(torch.sim, "memory_stats_as_nested_dict")
    model, x = stack().to("sim"), torch.randn(9, 16, device="sim")
    for attempt in (
        lambda: measure_peak(step_of(model, x)),
        lambda: plan(model, model, step_of(model, x), "1GiB"),
        lambda: limit_memory(model, model)(x),
    ):
        with pytest.raises(ValueError, match=r"sim:0, whose allocator reports no .* apply_policy"):
            attempt()
    step_of(apply_policy(stack().to("sim"), Policy()), x)()


def test_a_device_that_cannot_tell_its_free_memory_needs_a_size(monkeypatch):
    monkeypatch.setattr(torch._C, "_accelerator_getMemoryInfo", unimplemented)
    model, blocks = own_model()
    with pytest.raises(ValueError, match=r"sim:0 does not report its free memory\. Give a size"):
        own_loss(limit_memory(model, blocks), (2, 9))
    own_loss(limit_memory(model, blocks, "9MiB"), (2, 9)).backward()
    assert memory_report(model).budget == 9 * MIB


@torch.library.custom_op("allocator_tests::wasteful", mutates_args=())
def wasteful(x: torch.Tensor) -> torch.Tensor:
    return x + x.new_zeros(MIB)[0]


def test_a_step_counts_what_a_custom_operator_allocates_inside():
    wasteful.register_autograd(lambda _, gradient: gradient)
    model, blocks = own_model()
    blocks[0].register_forward_hook(lambda *call: wasteful(call[2]))
    torch.empty(2 * MIB, device="sim")  # The allocator's own peak then shows nothing of the step.
    own_loss(limit_memory(model, blocks), (2, 9)).backward()
    assert 4 * MIB < memory_report(model).peak < 5 * MIB


@pytest.mark.parametrize("has_streams", [True, False])
def test_timing_and_choosing_a_device_through_its_own_module(has_streams, monkeypatch):
    for name in ("device_index", "synchronize"):
        monkeypatch.delattr(torch.accelerator, name)
    if not has_streams:
        monkeypatch.delattr(torch.sim, "Stream")
    monkeypatch.setattr(device, "has_streams", device.has_streams.__wrapped__)
    device.set_current_device(second := torch.device("sim:1"))
    assert (device.with_index(torch.device("sim")), device.has_streams(second)) == (second, has_streams)
    timer = device.Timer(second)
    copy = torch.ones(3, device=second).to("cpu", non_blocking=True)
    timer.stop()
    assert timer.seconds() > 0
    assert copy.tolist() == [1, 1, 1]

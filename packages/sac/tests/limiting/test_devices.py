"""What only an allocator shows: several devices, and figures that do not mean what they seem to."""

import types

import pytest
import torch

from leantrain_sac import BudgetError, PolicyWarning, limit_memory, memory_report
from leantrain_sac._memory.allocator import Allocator
from leantrain_sac._offloading import copy_stream
from limited_runs import ids_of, llama, own_loss, own_model

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")]
MIB = 2**20


def steps(model, count=3, shape=(2, 9)):
    for _ in range(count):
        own_loss(model, shape).backward()
        model.zero_grad()


def test_each_device_of_a_device_map_keeps_its_budget():
    accelerate = pytest.importorskip("accelerate")

    def run(transform):
        torch.manual_seed(0)
        model = llama(8)[0].train()
        places = {f"model.layers.{index}": f"sim:{index // 3 > 0:d}" for index in range(8)}
        places |= {
            "model.embed_tokens": "sim:0",
            "model.rotary_emb": "sim:0",
            "model.norm": "sim:1",
            "lm_head": "sim:1",
        }
        transform(accelerate.dispatch_model(model, places))
        for device in (0, 1):
            torch.sim.reset_peak_memory_stats(device)
        for _ in range(5):
            model.zero_grad()
            model(ids_of((2, 120)), labels=ids_of((2, 120))).loss.backward()
        peaks = [torch.sim.max_memory_allocated(device) for device in (0, 1)]
        report = memory_report(model) if hasattr(model, "_budget_controller") else None
        return peaks, [parameter.grad.cpu() for parameter in model.parameters()], report

    def limited(model):
        model.gradient_checkpointing_enable()
        limit_memory(model, budget=budget)

    plain, expected, _ = run(lambda model: None)
    budget = plain[0] * 11 // 10
    assert plain[1] > 1.3 * budget
    peaks, actual, report = run(limited)
    assert max(peaks) <= budget
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    (second,) = report.other_devices
    assert (report.device, second.device) == ("sim:0", "sim:1")
    assert report.recomputed_share < second.recomputed_share
    assert second.peak == pytest.approx(peaks[1], rel=0.02)


def test_a_workspace_that_cudnn_only_tries_costs_no_room(monkeypatch):
    def search_for_a_kernel(*_):
        # Neither allocation passes through an operator that a dispatch mode would see.
        torch.UntypedStorage(30 * MIB, device="sim")
        with pytest.raises(torch.OutOfMemoryError):
            torch.UntypedStorage(2**50, device="sim")

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, blocks = own_model()
    blocks[1].register_forward_hook(search_for_a_kernel)
    steps(limit_memory(model, budget=4 * MIB), 5)
    report = memory_report(model)
    assert (report.recomputed_share, report.peak < MIB) == (0, True)


def test_auto_follows_the_free_memory_and_what_another_library_has_unmapped(monkeypatch):
    model, engine = limit_memory(own_model()[0]), torch.empty(60 * MIB, dtype=torch.uint8, device="sim")
    free, rooms = None, []
    monkeypatch.setattr(Allocator, "_free_and_total", lambda _: (free, 80 * MIB))
    for free in (10 * MIB, 2 * MIB, 70 * MIB):  # noqa: B007  It is awake, beside another process, and asleep.
        steps(model, 1)
        rooms.append((memory_report(model).budget - engine.nbytes) / MIB)
    assert rooms[1] < rooms[0] - 6
    assert rooms[2] > 60


def test_an_integrated_gpu_counts_the_page_cache_as_free_and_does_not_offload(monkeypatch):
    properties = types.SimpleNamespace(is_integrated=1)
    monkeypatch.setattr(torch.sim, "get_device_properties", lambda _: properties, raising=False)
    monkeypatch.setattr(Allocator, "_free_and_total", lambda _: (MIB, 80 * MIB))
    monkeypatch.setattr("leantrain_sac._memory.allocator.host_memory", lambda: (50 * MIB, 80 * MIB))
    monkeypatch.setattr(copy_stream, "copy_streams", {})
    steps(model := limit_memory(own_model()[0]), 1)
    assert memory_report(model).budget >= 45 * MIB
    assert copy_stream.copy_stream_for(torch.device("sim:0")) is None


def test_a_backward_that_ran_out_makes_later_steps_leaner():
    steps(model := limit_memory(own_model()[0]), 3, (2, 100))
    loss = own_loss(model, (2, 100))
    torch.sim.limits[0].failing_allocation = 3
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    del loss
    with pytest.warns(PolicyWarning, match="ran out of memory within the budget"):
        steps(model, 1, (2, 100))


def test_a_full_device_names_a_budget_that_works_and_lets_accelerate_try_a_smaller_batch():
    accelerate = pytest.importorskip("accelerate")
    model = limit_memory(own_model()[0])
    torch.sim.limits[0].capacity = 4 * MIB
    with pytest.raises(BudgetError) as error:
        own_loss(model, (8, 1000))
    assert accelerate.utils.memory.should_reduce_batch_size(error.value)
    smallest = error.value.smallest
    del error
    torch.sim.limits[0].capacity = 2**30
    steps(limit_memory(model, budget=smallest), 2, (8, 1000))
    assert smallest / 3 < memory_report(model).peak <= smallest

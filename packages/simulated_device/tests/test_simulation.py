"""The simulated device behaves as the other tests rely on it to."""

import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

pytestmark = pytest.mark.simulated
KIB = 2**10


def sim_bytes(count):
    return torch.empty(count, dtype=torch.uint8, device="sim")


def raced():
    """Also clears the count, which would else fail the test."""
    races = torch.sim.counters.races
    torch.sim.counters.races = 0
    return races > 0


def test_a_model_computes_as_on_a_cpu_and_its_backward_has_another_thread():
    layers = torch.nn.Conv1d(3, 4, 2), torch.nn.LayerNorm(4), torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 3, 5)
    expected = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    output, threads = model.to("sim:1")(x.to("sim:1")), []
    output.register_hook(lambda _: threads.append(threading.current_thread()))
    actual = torch.autograd.grad(output.sin().sum(), list(model.parameters()))
    torch.testing.assert_close(actual, expected, check_device=False)
    assert threads != [threading.current_thread()]


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="sim:0") + torch.ones(2, device=other)


def test_each_device_draws_its_own_random_numbers():
    ones, on_cpu, on_other = torch.ones(99, device="sim"), torch.get_rng_state(), torch.sim.get_rng_state(1)
    state, first = torch.sim.get_rng_state(), F.dropout(ones)
    assert not F.dropout(ones).equal(first)
    torch.sim.set_rng_state(state)
    assert F.dropout(ones).equal(first)
    assert torch.get_rng_state().equal(on_cpu)
    assert torch.sim.get_rng_state(1).equal(on_other)


def test_autocast_follows_cudas_lists():
    x = torch.ones(2, 2, device="sim")
    with torch.autocast("sim", torch.bfloat16):
        low = x @ x
        dtypes = [each.dtype for each in (low, low.relu(), low.exp(), low.softmax(0), low.atan2(x))]
    assert dtypes == [torch.bfloat16] * 2 + [torch.float32] * 3


def test_reads_and_waits_are_counted():
    x, counters = torch.ones(3, device="sim"), torch.sim.counters
    for read in (x[0].item, x.tolist, x.nonzero, lambda: x[x > 0], lambda: x.equal(x)):
        reads, waits = counters.reads, counters.waits
        read()
        assert (counters.reads, counters.waits) == (reads + 1, waits + 1)
    torch.ones(3).to("sim", non_blocking=True)
    assert counters.waits == waits + 1
    torch.ones(3).to("sim")
    assert (counters.reads, counters.waits) == (reads + 1, waits + 2)


def test_a_copy_to_the_host_arrives_only_once_the_host_has_waited():
    source = torch.ones(3, device="sim")
    target = source.to("cpu", non_blocking=True)
    arrival = torch.accelerator.current_stream().record_event()
    source.add_(1)
    assert target.isnan().all()
    arrival.synchronize()
    assert target.tolist() == [1, 1, 1]


def test_a_copy_to_the_device_reads_its_source_as_late_as_it_may():
    source = torch.ones(3).pin_memory()
    target = source.to("sim", non_blocking=True)
    source.fill_(2)
    assert target.tolist() == [2, 2, 2]


@pytest.mark.parametrize("left_out", [None, "the wait for the kernel", "the wait for the copy"])
@pytest.mark.parametrize("way", ["wait_stream", "record_stream"])
def test_a_side_stream_that_is_not_ordered_copies_nan(left_out, way):
    source, target = torch.ones(3, device="sim"), torch.zeros(3).pin_memory()
    compute, side = torch.accelerator.current_stream(), torch.Stream("sim")
    if left_out != "the wait for the kernel":
        side.wait_stream(compute)
    with side:
        target.copy_(source, non_blocking=True)
    if left_out != "the wait for the copy":
        source.record_stream(side) if way == "record_stream" else compute.wait_stream(side)
    del source
    torch.accelerator.synchronize()
    assert raced() == target.isnan().all() == (left_out is not None)


def test_new_and_freed_memory_is_nan():
    torch.ones(999, device="sim")
    assert torch.empty(999, device="sim").isnan().all()


def test_the_cache_reserves_more_than_it_hands_out_and_gives_way_when_it_runs_short():
    torch.sim.limits[0].capacity = torch.sim.memory_reserved() + 1024 * KIB
    pieces = [sim_bytes(100 * KIB) for _ in range(9)]
    del pieces[1:3], pieces[2:4], pieces[3:]
    with pytest.raises(torch.OutOfMemoryError):
        sim_bytes(300 * KIB)  # Most of the memory is free, but a piece is left in each segment.
    pieces.pop()
    sim_bytes(380 * KIB)
    assert torch.sim.memory_stats()["num_ooms"] >= 1


@given(st.lists(st.integers(-9, 400 * KIB), max_size=40))
def test_blocks_never_overlap_and_all_come_back(sizes):
    before, live = torch.sim.memory_allocated(), []
    for number, size in enumerate(sizes):
        if size >= 0:
            live.append((sim_bytes(size).fill_(number), number))
        elif live:
            del live[size % len(live)]
    assert all([(tensor == number).all() for tensor, number in live])
    assert sum(tensor.nbytes for tensor, _ in live) <= torch.sim.memory_allocated() - before
    assert torch.sim.memory_allocated() <= torch.sim.memory_reserved()
    live.clear()
    assert torch.sim.memory_allocated() == before


def test_one_chosen_allocation_fails():
    torch.sim.limits[0].failing_allocation = 1
    sim_bytes(1)
    with pytest.raises(torch.OutOfMemoryError):
        sim_bytes(1)
    sim_bytes(1)


def test_inference_mode_takes_views_of_weights():
    layer, x = torch.nn.Linear(3, 3), torch.randn(2, 3)
    expected = layer(x)
    layer.to("sim")
    with torch.inference_mode():
        actual = layer(x.to("sim"))
        assert actual.is_inference()
        assert not layer.weight.t().is_inference()
        torch.testing.assert_close(actual.cpu(), expected)

"""Offloading, eager and compiled. On the simulated device each copy is as late as its streams allow."""

import copy
import sys
from collections import Counter

import pytest
import torch

import sac_models
from devices import DEVICE, IS_SIMULATED
from leantrain_sac import Policy, PolicyWarning, apply_policy, measure_peak, memory_report, plan
from leantrain_sac._offloading import copy_stream, offloader
from limited_runs import HERE, llama, train
from sac_models import compile_block, outcome, step_of

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")]
OFFLOAD = Policy(offload=True)
each_mode = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    """Small tensors are offloaded too, and each takes several slabs."""
    monkeypatch.setattr(copy_stream, "copy_streams", {})
    monkeypatch.setattr(offloader, "offloaders", {})
    monkeypatch.setattr(offloader, "SLAB_BYTES", 2**14)
    monkeypatch.setattr(offloader, "FEWEST_BYTES", 2**10)


@pytest.fixture
def log(monkeypatch):
    """Lists each slab that is pinned, each copy with its number, and each wait with its copy's number."""
    entries, events, plain = [], [], dict(vars(copy_stream.CopyStream))

    def host_memory(self, size):
        entries.append(("pin", size))
        return plain["host_memory"](self, size)

    def start(self, pairs, compute):
        entries.append(("out" if pairs[0][0].is_cpu else "in", len(events)))
        events.append(plain["copy"](self, pairs, compute))
        return events[-1]

    def wait(self, event, compute):
        entries.append(("wait", events.index(event)))
        plain["wait"](self, event, compute)

    for name, method in {"host_memory": host_memory, "copy": start, "wait": wait}.items():
        monkeypatch.setattr(copy_stream.CopyStream, name, method)
    return entries


def count_of(kind, log):
    return Counter(entry[0] for entry in log)[kind]


def deep(depth, compiled=False):
    return sac_models.deep(depth, compiled).to(DEVICE)


def hidden(tokens=600):
    return torch.randn(tokens, 16, device=DEVICE, requires_grad=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_mode
def test_copies_overlap_the_next_block_and_come_back_one_block_ahead(log, compiled):
    model = apply_policy(deep(3, compiled).eval(), OFFLOAD)
    step_of(model, hidden() * 1)()  # which pins the slabs, in the copies 0 to 4
    for index, block in enumerate(model):
        block.weight.register_hook(lambda _, index=index: log.append(("backward", index)))
    log.clear()
    loss = model(hidden() * 1).sum()
    assert log == [("out", 5), ("out", 6), ("wait", 5), ("out", 7), ("wait", 6)]
    log.clear()
    loss.backward()
    # The last block's input has never left.
    assert log == [
        *[("in", 8), ("wait", 7), ("backward", 2)],
        *[("in", 9), ("wait", 8), ("backward", 1)],
        *[("wait", 9), ("backward", 0)],
    ]


@each_mode
@pytest.mark.parametrize(
    "policy", [OFFLOAD, Policy(default="must_save", offload=True)], ids=["inputs", "all"]
)
def test_gradients_are_exact_and_the_pool_is_reused(log, compiled, policy):
    model, plain = apply_policy(deep(4, compiled), policy), deep(4, compiled)
    plain.load_state_dict(model.state_dict())
    slabs = []
    for _ in range(3):
        x = hidden()
        assert_same(outcome(model, x), outcome(plain, x))
        model(x)  # a forward that gets no backward
        slabs.append(count_of("pin", log))
    (only,) = offloader.offloaders.values()
    assert 0 < slabs[0] == slabs[-1] == len(only.spare)


def test_gradients_are_exact_around_inductors_kernels(log):
    """inductor writes into the buffers that it has saved, once it has read them."""
    model, x = deep(4).eval(), hidden()
    expected = outcome(copy.deepcopy(model), x)
    for block in apply_policy(model, Policy(default="must_save", offload=True)):
        compile_block(block, "inductor")
    for _ in range(2):
        torch.testing.assert_close(outcome(model, x), expected)
    assert count_of("in", log) >= 6


@pytest.mark.simulated
@each_mode
def test_the_host_never_waits(compiled):
    step = step_of(apply_policy(deep(4, compiled), OFFLOAD), hidden())
    step()
    waits = torch.sim.counters.waits
    step()
    assert torch.sim.counters.waits == waits


@pytest.mark.simulated
@each_mode
@pytest.mark.parametrize(
    ("method", "caller"),
    [
        *(("wait_stream", caller) for caller in ("__init__", "fetch")),
        *(("wait_event", caller) for caller in ("leave", "take", "__del__")),
    ],
)
def test_without_any_one_wait_there_is_a_race(method, caller, compiled, monkeypatch):
    class Forgetful:
        """This stream leaves out the wait that one method of `OffloadedStorage` asks for."""

        def __init__(self, stream):
            self.stream = stream

        def __getattr__(self, name):
            frame = sys._getframe(2 if name == "wait_stream" else 3)
            return (
                (lambda _: None)
                if (name, frame.f_code.co_name) == (method, caller)
                else getattr(self.stream, name)
            )

    def unwrapping(function):
        return lambda stream: function(getattr(stream, "stream", stream))

    model, x = deep(4, compiled), hidden()
    expected = outcome(model, x)
    monkeypatch.setattr(
        copy_stream.CopyStream, "wait", lambda _, event, compute: Forgetful(compute).wait_event(event)
    )
    side = copy_stream.copy_stream_for(x.device)
    side._stream = Forgetful(side._stream)
    for name in ("on_stream", "record_event"):
        monkeypatch.setattr(copy_stream, name, unwrapping(getattr(copy_stream, name)))
    actual = outcome(apply_policy(model, OFFLOAD), x)
    model(x)
    races = torch.sim.counters.races
    torch.sim.reset()
    assert races > 0
    # A graph that is dropped has no gradients to spoil.
    assert actual["input gradient"].isnan().any() == (caller != "__del__")
    assert_same(actual["output"], expected["output"])


@each_mode
def test_on_a_stream_of_the_users_own(compiled):
    model, x, side = deep(4, compiled), hidden(), torch.Stream(DEVICE)
    expected = copy.deepcopy(outcome(model, x))["gradients"]
    apply_policy(model, OFFLOAD).zero_grad()
    torch.manual_seed(1)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        loss, dropped = model(x).square().mean(), model(x)
    del dropped
    torch.accelerator.current_stream().wait_stream(side)
    loss.backward()
    assert_same({name: each.grad for name, each in model.named_parameters()}, expected)


@pytest.mark.skipif(not IS_SIMULATED and torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_blocks_on_two_devices(log):
    model = deep(6)
    for block in model[3:]:
        block.to(torch.device(DEVICE.type, 1))
    model[3].register_forward_pre_hook(lambda block, inputs: inputs[0].to(block.weight.device))
    x = hidden()
    expected = outcome(copy.deepcopy(model), x)
    assert_same(outcome(apply_policy(model, OFFLOAD), x), expected)
    assert len(offloader.offloaders) == 2
    assert count_of("in", log) >= 4


@each_mode
def test_the_resident_bytes_do_not_grow_with_the_depth(compiled):
    x, peaks = hidden(4000), {}
    for depth, policy in ((4, OFFLOAD), (12, OFFLOAD), (12, Policy())):
        step = step_of(apply_policy(deep(depth, compiled), policy), x)
        step()
        peaks[depth, policy.offload] = measure_peak(step) / x.nbytes
    assert peaks[12, True] < peaks[4, True] + 0.5
    assert peaks[12, True] < peaks[12, False] - 8


def test_a_write_during_the_copy_is_refused():
    model, x = apply_policy(deep(2), OFFLOAD), hidden() * 1
    middle = model[0](x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="in-place"):
        model[1](middle).sum().backward()
    if IS_SIMULATED:
        assert torch.sim.counters.races > 0
        torch.sim.reset()


def test_a_full_host_keeps_the_rest_on_the_device(log, monkeypatch):
    model, x = deep(3), hidden()
    expected = outcome(copy.deepcopy(model), x)
    monkeypatch.setattr(
        offloader, "host_memory", lambda: (x.nbytes * 3 // 2 - count_of("pin", log) * offloader.SLAB_BYTES, 0)
    )
    with pytest.warns(PolicyWarning, match="host's memory is full"):
        assert_same(outcome(apply_policy(model, OFFLOAD), x), expected)
    assert count_of("out", log) == 1


@pytest.mark.parametrize(
    ("bandwidth", "host_inputs", "offloads", "runs"),
    [(1e12, 99, True, False), (1e5, 99, False, True), (1e12, 0, False, True)],
)
def test_a_plan_weighs_the_bandwidth_and_the_hosts_room(monkeypatch, bandwidth, host_inputs, offloads, runs):
    model, x = deep(16), hidden(2000)
    copy_stream.copy_stream_for(x.device)._seconds_per_byte = 1 / bandwidth
    monkeypatch.setattr(offloader, "host_memory", lambda: (host_inputs * x.nbytes, 0))
    step = step_of(model, x)
    budget = measure_peak(step_of(apply_policy(copy.deepcopy(model), Policy()), x)) * 3 // 4
    policies = [each.policy for each in plan(model, model, step, budget).blocks if each.policy]
    assert (any(p.offload for p in policies), any(p.recompute_output for p in policies)) == (offloads, runs)


@pytest.mark.repeat
@pytest.mark.simulated
def test_a_limit_offloads_as_many_blocks_as_it_must():
    def loss(model, shape):
        return model(torch.zeros(shape, dtype=int, device=HERE), logits_to_keep=8).logits.square().mean()

    options, shapes = {"loss": loss, "optimizer": torch.optim.SGD}, [(64, 64)] * 4
    make = lambda: llama(12, num_attention_heads=1)  # noqa: E731
    floor = train(make, shapes[:1], "floor", **options)
    outcome = train(make, shapes, budget := floor.peaks[0] * 45 // 100, **options)
    assert max(outcome.peaks) <= budget
    assert outcome.losses[0] == pytest.approx(floor.losses[0])
    assert 0 < min(row.offloaded for row in memory_report(outcome.model).rows) < 12


def test_inside_one_graph_the_blocks_run_eagerly_and_say_so(log):
    model = apply_policy(deep(2), OFFLOAD)
    with pytest.warns(PolicyWarning, match="act between graphs"):
        torch.compile(lambda x: model(x * 1), backend="aot_eager")(hidden()).sum().backward()
    assert count_of("out", log) > 0

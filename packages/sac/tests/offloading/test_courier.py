"""Offloading and runs of blocks, eager and compiled, over a link that a CPU can check."""

import copy

import pytest
import torch
from torch import nn

import lazy_link
from leantrain_sac import Policy, PolicyWarning, apply_policy, measure_peak, memory_report, plan
from leantrain_sac._offloading import courier
from limited_runs import llama, train
from sac_models import Lambda, outcome, stack, step_of

pytestmark = [pytest.mark.version_sensitive, pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")]
OFFLOAD = Policy(offload=True)
each_mode = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


@pytest.fixture
def link(monkeypatch):
    return lazy_link.install(monkeypatch)


def compile_block(block):
    if torch.__version__ < "2.5":
        pytest.skip("such blocks run eagerly on torch 2.4")
    block.compile(backend="aot_eager")


def deep(depth, compiled=False):
    model = nn.Sequential(*(Dropping() for _ in range(depth)))
    for block in model if compiled else ():
        compile_block(block)
    return model


class Dropping(Lambda):
    def __init__(self):
        super().__init__(None)

    def forward(self, x):
        return x + nn.functional.dropout((x @ self.weight).tanh(), 0.1, self.training)


def hidden(tokens=600):
    return torch.randn(tokens, 16, requires_grad=True)


@each_mode
def test_copies_overlap_the_next_block_and_come_back_one_block_ahead(link, compiled):
    model = apply_policy(deep(3, compiled).eval(), OFFLOAD)
    for index, block in enumerate(model):
        block.weight.register_hook(lambda _, index=index: link.log.append(("backward", index)))
    loss = model(hidden() * 1).sum()
    assert link.log == [("out", 0), ("out", 1), ("wait", 0), ("out", 2), ("wait", 1)]
    link.log.clear()
    loss.backward()
    # The last block's input has never left.
    assert link.log == [
        *[("in", 3), ("wait", 2), ("backward", 2)],
        *[("in", 4), ("wait", 3), ("backward", 1)],
        *[("wait", 4), ("backward", 0)],
    ]


@each_mode
@pytest.mark.parametrize(
    "policy", [OFFLOAD, Policy(default="must_save", offload=True)], ids=["inputs", "all"]
)
def test_gradients_are_exact_and_the_pool_is_reused(link, compiled, policy):
    model = deep(4, compiled)
    plain = apply_policy(deep(4, compiled), Policy(default=policy.default))
    plain.load_state_dict(apply_policy(model, policy).state_dict())
    slabs = []
    for tokens in (600, 600, 600):
        x = hidden(tokens)
        torch.testing.assert_close(outcome(model, x), outcome(plain, x), rtol=0, atol=0)
        model(x)  # a forward that gets no backward
        slabs.append(link.slabs)
    assert 0 < slabs[0] == slabs[-1] == len(courier.couriers[link].spare)


@each_mode
def test_the_resident_bytes_do_not_grow_with_the_depth(link, compiled):
    x, peaks = hidden(4000), {}
    for depth, policy in ((4, OFFLOAD), (12, OFFLOAD), (12, Policy())):
        step = step_of(apply_policy(deep(depth, compiled), policy), x)
        step()
        peaks[depth, policy.offload] = measure_peak(step) / x.nbytes
    assert peaks[12, True] < peaks[4, True] + 0.5
    assert peaks[12, True] < peaks[12, False] - 8


def test_a_write_during_the_copy_is_refused(link):
    model, x = apply_policy(deep(2), OFFLOAD), hidden() * 1
    middle = model[0](x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="in-place"):
        model[1](middle).sum().backward()


def test_a_full_host_keeps_the_rest_on_the_device(link, monkeypatch):
    model, x = deep(3), hidden()
    expected = outcome(copy.deepcopy(model), x)
    monkeypatch.setattr(
        courier, "host_memory", lambda: (x.nbytes * 3 // 2 - link.slabs * courier.SLAB_BYTES, 0)
    )
    with pytest.warns(PolicyWarning, match="host's memory is full"):
        torch.testing.assert_close(outcome(apply_policy(model, OFFLOAD), x), expected, rtol=0, atol=0)
    assert [kind for kind, _ in link.log].count("out") == 1


@pytest.mark.parametrize(
    ("bandwidth", "host_inputs", "offloads", "runs"),
    [(1e12, 99, True, False), (1e5, 99, False, True), (1e12, 0, False, True)],
)
def test_a_plan_weighs_the_bandwidth_and_the_hosts_room(
    link, monkeypatch, bandwidth, host_inputs, offloads, runs
):
    model, x = deep(16), hidden(2000)
    link.bytes_per_second = bandwidth
    monkeypatch.setattr(courier, "host_memory", lambda: (host_inputs * x.nbytes, 0))
    step = step_of(model, x)
    budget = measure_peak(step_of(apply_policy(copy.deepcopy(model), Policy()), x)) * 3 // 4
    policies = [each.policy for each in plan(model, model, step, budget).blocks if each.policy]
    assert (any(p.offload for p in policies), any(p.recompute_output for p in policies)) == (offloads, runs)


@pytest.mark.repeat
def test_a_limit_offloads_as_many_blocks_as_it_must(link):
    def loss(model, shape):
        return model(torch.zeros(shape, dtype=int), logits_to_keep=8).logits.square().mean()

    options, shapes = {"loss": loss, "optimizer": torch.optim.SGD}, [(64, 64)] * 4
    make = lambda: llama(12, num_attention_heads=1)  # noqa: E731
    floor = train(make, shapes[:1], "floor", **options)
    outcome = train(make, shapes, budget := floor.peaks[0] * 54 // 100, **options)
    assert max(outcome.peaks) <= budget
    assert outcome.losses[0] == pytest.approx(floor.losses[0])
    assert 0 < min(row.offloaded for row in memory_report(outcome.model).rows) < 12


def test_a_compiled_plan_takes_runs_of_blocks():
    model, x = deep(16, compiled=True), hidden(2000)
    step = step_of(apply_policy(model, Policy()), x)
    expected = copy.deepcopy(outcome(model, x))
    budget = measure_peak(step) * 85 // 100
    found = plan(model, model, step, budget)
    assert any(each.policy and each.policy.recompute_output for each in found.blocks)
    torch.testing.assert_close(outcome(found.apply(model), x), expected)
    model.zero_grad()
    assert measure_peak(step) <= budget


def test_a_compiled_block_that_changes_its_state_keeps_its_output():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)), *stack(1)), hidden()
    expected = outcome(copy.deepcopy(model), x)
    for block in apply_policy(model, Policy(recompute_output=True)):
        compile_block(block)
    with pytest.warns(PolicyWarning, match="changes its state"):
        torch.testing.assert_close(outcome(model, x), expected)


def test_a_compiled_block_that_overwrites_its_input_is_never_silently_wrong():
    model = nn.Sequential(*(Lambda(lambda x, weight: x + (x.mul_(2) @ weight).sin()) for _ in range(2)))
    plain, x = copy.deepcopy(model), hidden()
    for block in apply_policy(model, Policy(recompute_output=True)):
        compile_block(block)
    with pytest.warns(PolicyWarning, match="writes to its input"):
        loss = model(x * 1).sum()
    try:
        loss.backward()
    except RuntimeError as error:  # unless this torch saves a copy
        assert "in-place" in str(error)  # noqa: PT017
    else:
        plain(x * 1).sum().backward()
        torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_inside_one_graph_the_blocks_run_eagerly_and_say_so(link):
    model = apply_policy(deep(2), OFFLOAD)
    with pytest.warns(PolicyWarning, match="act between graphs"):
        torch.compile(lambda x: model(x * 1), backend="aot_eager")(hidden()).sum().backward()
    assert link.slabs > 0

"""What only an accelerator can show: its generator, its allocator, offloading and inductor's kernels."""

import copy
import gc

import pytest
import torch
from torch import nn

from devices import DEVICE, ON_GPU, allocator_capped_at, module
from leantrain_sac import Policy, apply_policy, limit_memory, measure_peak, memory_report, plan
from sac_models import Lambda, assert_exact, outcome, stack, step_of

pytestmark = pytest.mark.accelerator
# The simulated device computes on a CPU, and its allocator suits tensors that are so much smaller.
TOKENS, WIDTH, BACKEND = (16384, 256, "inductor") if ON_GPU else (1024, 64, "aot_eager")


def peak_of(model, step):
    model.zero_grad()
    return measure_peak(step)


def attend(x, weight):
    query = (x @ weight).view(1, -1, 1, 64).transpose(1, 2)
    return x + nn.functional.scaled_dot_product_attention(query, query, query, dropout_p=0.2).view_as(x)


@pytest.mark.parametrize(
    "policy",
    [Policy(), Policy.save_gemms(), Policy(default="must_save", offload=True)],
    ids=repr,
)
def test_dropout_attention_and_autocast(policy):
    model = nn.Sequential(*stack(2, 64, dropout=0.2), Lambda(attend, 64)).to(DEVICE)
    x = torch.randn(64, 64, device=DEVICE, requires_grad=True)
    assert_exact(model, x, policy, torch.autocast(DEVICE.type, torch.bfloat16), steps=2)


@pytest.mark.repeat(when=lambda share, compiled: share == 0.7)
@pytest.mark.parametrize("share", [0.7, 0.3])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_plan_fits(share, compiled):
    model, x = stack(12, WIDTH).to(DEVICE), torch.randn(TOKENS, WIDTH, device=DEVICE)
    step, expected = step_of(model, x), outcome(copy.deepcopy(model), x)
    for block in model if compiled else []:
        block.compile(backend=BACKEND)
    step()
    budget = int(share * peak_of(model, step))
    found = plan(model, model, step, budget)
    assert 0.85 * budget < peak_of(found.apply(model), step) <= budget
    assert found.predicted_peak == pytest.approx(found.measured_peak, rel=0.05)
    torch.testing.assert_close(outcome(model, x), expected, rtol=1e-3, atol=1e-4)


def test_offloading_goes_below_what_recomputation_can():
    blocks = (Lambda(lambda x, weight: x + (x @ weight).tanh(), 64) for _ in range(36))
    model, x = nn.Sequential(*blocks).to(DEVICE), torch.randn(4 * TOKENS, 64, device=DEVICE)
    step, expected = step_of(model, x), outcome(copy.deepcopy(model), x)
    budget = peak_of(apply_policy(model, Policy()), step) // 4
    found = plan(model, model, step, budget)
    assert any(block.policy is not None and block.policy.offload for block in found.blocks)
    assert peak_of(found.apply(model), step) <= budget
    torch.testing.assert_close(outcome(model, x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_tiles_and_offloading_over_a_real_stream(compiled):
    model, x = stack(8, WIDTH).to(DEVICE), torch.randn(4 * TOKENS, WIDTH, device=DEVICE)
    expected, floor = (
        outcome(copy.deepcopy(model), x),
        peak_of(apply_policy(model, Policy()), step_of(model, x)),
    )
    for block in model if compiled else ():
        block.compile(backend=BACKEND)
    apply_policy(model, Policy(tiles=16, offload=True))
    for _ in range(3):  # later steps reuse the pool
        torch.testing.assert_close(outcome(model, x), expected, rtol=1e-3, atol=1e-4)
    assert peak_of(model, step_of(model, x)) < 0.75 * floor


def test_planning_works_where_the_plain_step_runs_out_of_memory():
    model, x = stack(24, WIDTH).to(DEVICE), torch.randn(2 * TOKENS, WIDTH, device=DEVICE)
    with allocator_capped_at(96 * x.nbytes):
        with pytest.raises(torch.OutOfMemoryError):
            step_of(model, x)()
        found = plan(model, model, step_of(model, x), 80 * x.nbytes)
        assert 64 * x.nbytes < peak_of(found.apply(model), step_of(model, x)) <= 80 * x.nbytes


def test_compiled_dropout_masks_are_those_of_the_same_call():
    block = nn.Sequential(nn.Tanh(), nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.3))
    apply_policy([block], Policy(default="must_recompute"))
    x = (torch.rand(4096, device=DEVICE) + 0.1).requires_grad_()
    output = torch.compile(lambda x: block(x), fullgraph=True)(x)
    output.sum().backward()
    assert x.grad.bool().equal(output.bool())


def test_a_limit_holds_by_the_allocators_peak_and_leaves_that_alone():
    def run(transform):
        torch.manual_seed(0)
        gc.collect()
        module.empty_cache()
        module.reset_peak_memory_stats()
        model = transform(stack(8, 2 * WIDTH, dropout=0.1).to(DEVICE))
        optimizer, losses = torch.optim.AdamW(model.parameters()), []
        for length in (4000, 4096, 1000, 4096, 4096, 3000, 12000, 4096, 1000):
            (
                loss := model(torch.randn(length * TOKENS // 16384, 2 * WIDTH, device=DEVICE)).square().mean()
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return module.max_memory_allocated(), losses, model

    plain, expected = run(lambda model: model)[:2]
    floor = run(lambda model: apply_policy(model, Policy()))[0]
    budget = floor + (plain - floor) // 12
    peak, losses, model = run(lambda model: limit_memory(model, model, budget))
    assert 0.95 * floor <= peak <= budget, str(memory_report(model))
    assert losses == expected
    assert any(row.plain == 8 for row in memory_report(model).rows)


def test_planning_starts_from_offloading_where_recomputation_runs_out_of_memory():
    blocks = (Lambda(lambda x, weight: x + (x @ weight).tanh(), 64) for _ in range(48))
    model, x = nn.Sequential(*blocks).to(DEVICE), torch.randn(4 * TOKENS, 64, device=DEVICE)
    with allocator_capped_at(40 * x.nbytes + ON_GPU * 2**26):
        found = plan(model, model, step_of(model, x), 20 * x.nbytes)
        assert peak_of(found.apply(model), step_of(model, x)) <= 20 * x.nbytes

"""Two real gloo processes."""

import copy
import time

import torch
import torch.distributed as dist
from torch import nn

from leantrain_sac import Plan, Policy, apply_policy, measure_peak, plan
from processes import on_ranks
from sac_models import Counted, Lambda, outcome, stack, step_of


@on_ranks()
def test_ranks_with_other_lengths_timings_and_budgets_get_one_plan(tmp_path):
    rank = dist.get_rank()
    model, x = stack(6, 32), torch.randn(512 * (1 + rank), 32)
    plain = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    wrapped = nn.parallel.DistributedDataParallel(model)
    model[2].register_forward_hook(lambda *_: time.sleep(0.01 * rank))
    budget = (4 + rank) * 2**20
    found = plan(wrapped, model, step_of(wrapped, x), budget)
    found.save(tmp_path / f"{rank}.json")
    found.apply(model)
    assert measure_peak(step_of(wrapped, x), "cpu") <= 4 * 2**20
    torch.testing.assert_close(outcome(wrapped, x), outcome(plain, x))
    dist.barrier()
    first, second = (Plan.load(tmp_path / f"{rank}.json") for rank in range(2))
    assert first == second
    assert first.budget == 4 * 2**20
    assert any(block.policy is not None for block in first.blocks)


@on_ranks()
def test_a_collective_runs_once():
    def scale_by_all_ranks(x, weight):
        dist.all_reduce(scale := x.detach().abs().sum(0))
        return (x @ weight / scale).sin()

    model, x = Lambda(scale_by_all_ranks), torch.randn(8 + dist.get_rank(), 16)
    expected = outcome(model, x)
    apply_policy(model, Policy(default="must_recompute"))
    with Counted() as counted:
        torch.testing.assert_close(outcome(model, x), expected)
    assert (counted.ops["allreduce_"], counted.ops["mm"]) == (1, 3)

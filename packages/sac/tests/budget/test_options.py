"""`plan` and `limit_memory` share their options, and a new one needs nothing but its class."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from leantrain_sac import BudgetError, Plan, Policy, Rule, limit_memory, measure_peak, memory_report, plan
from leantrain_sac._budget import cost_model, options
from limited_runs import ids_of, llama, other_tensors, train
from sac_models import Lambda, stack, step_of

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")


def thin_blocks():
    blocks = torch.nn.Sequential(*(Lambda(lambda x, weight: x + (x @ weight).tanh()) for _ in range(25)))
    return torch.nn.Sequential(torch.nn.Embedding(211, 16), blocks), blocks


def mean_square(model, shape):
    output = (
        model(ids_of(shape), logits_to_keep=4).logits if hasattr(model, "config") else model(ids_of(shape))
    )
    return output.square().mean()


@pytest.mark.repeat(when=lambda make, **_: make is not thin_blocks)
@pytest.mark.parametrize(
    ("make", "shape", "share"), [(thin_blocks, (8, 200), 0.6), (lambda: llama(6), (4, 128), 0.7)]
)
def test_a_limit_takes_runs_and_tiles_at_short_lengths_from_the_first_step(make, shape, share):
    arguments = {"shapes": 3 * [shape], "loss": mean_square, "optimizer": torch.optim.SGD}
    peaks, losses = train(make, budget="floor", **arguments)[:2]
    budget = int(share * max(peaks))
    outcome = train(make, budget=budget, **arguments)
    assert max(outcome.peaks) <= budget, memory_report(outcome.model)
    assert outcome.losses == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("make", [thin_blocks, pytest.param(lambda: llama(12), marks=pytest.mark.repeat)])
def test_the_least_budget_of_a_limit_works_when_it_is_given_back(make):
    arguments = {"shapes": 4 * [(4, 128)], "loss": mean_square, "optimizer": torch.optim.SGD}
    others, weights = other_tensors(), sum(parameter.nbytes for parameter in make()[0].parameters())
    with pytest.raises(BudgetError, match="Even with") as error:
        train(make, budget=2 * weights + 20_000, **arguments)
    smallest = error.value.smallest - others
    del error
    assert 0.85 * smallest < max(train(make, budget=smallest, **arguments).peaks) <= smallest


def test_a_limit_keeps_results_by_minimum_cuts(monkeypatch):
    monkeypatch.setattr(options.KeptResults, "_RECORDING_NANOSECONDS", 0)
    arguments = {"shapes": 8 * [(4, 100)], "loss": mean_square}
    budget = max(train(llama, **arguments).peaks) * 6 // 10
    outcome = train(llama, budget=budget, **arguments)
    assert 0.93 * budget < max(outcome.peaks) <= budget
    assert max(memory_report(outcome.model).rows, key=lambda row: row.passes).cheap > 0


@pytest.mark.repeat(when=lambda share: share > 0.2)
@pytest.mark.parametrize("share", [0.2, 0.35, 0.6])
def test_no_plan_recomputes_more_than_whole_blocks_by_hand(share):
    def flops():
        with FlopCounterMode(display=False) as counter:
            step()
        return sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))

    def step():
        model(ids, labels=ids).loss.backward()

    (model, blocks), ids = llama(12), ids_of((4, 96))
    step()
    budget = int(share * measure_peak(step))
    for block in blocks:
        if measure_peak(step) > budget:
            block.forward = lambda *a, run=block.forward, **k: checkpoint(run, *a, use_reentrant=False, **k)
    assert measure_peak(step) <= budget
    by_hand = flops()
    for block in blocks:
        vars(block).pop("forward", None)
    found = plan(model, blocks, step, budget, gradients_allocated=True)
    Plan(found.blocks).apply(blocks)  # The counter keeps tensors alive, so the budget must not be checked.
    assert flops() <= by_hand


def test_a_new_option_is_one_class(monkeypatch):
    class KeepingTheNorm(options.Option):
        def candidates(self, blocks, start, so_far):
            return [(policy,)] if start < len(blocks) - 1 else []

        def effects(self, calls, settings):
            return [
                options.Cost(nanoseconds=-(10**9), flops=-(10**9)) if each == policy else options.Cost()
                for each in settings
            ]

    policy = Policy(must_save=[Rule(module="norm")])
    monkeypatch.setattr(cost_model, "OPTIONS", (*options.OPTIONS, KeepingTheNorm))
    model, x = stack(4, 32), torch.randn(200, 32)
    budget = measure_peak(step_of(model, x)) * 3 // 4
    model.zero_grad()
    assert {entry.policy for entry in plan(model, model, step_of(model, x), budget).blocks} == {policy}
    limit_memory(model, budget=other_tensors() + budget)
    for _ in range(4):
        step_of(model, x)()
        model.zero_grad()
    assert max(memory_report(model).rows, key=lambda row: row.passes).cheap == 4

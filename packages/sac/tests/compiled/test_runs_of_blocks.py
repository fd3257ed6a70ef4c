"""Compiled blocks that drop their outputs, and run again when backward needs those."""

import copy

import pytest
import torch
from torch import nn

from leantrain_sac import Policy, PolicyWarning, apply_policy, measure_peak, plan
from sac_models import Lambda, compile_block, deep, outcome, stack, step_of

pytestmark = [pytest.mark.version_sensitive, pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")]


def hidden(tokens=600):
    return torch.randn(tokens, 16, requires_grad=True)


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

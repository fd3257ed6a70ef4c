"""Operators and writes that do more than they declare."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from leantrain_sac import Policy, apply_policy, policy_report
from sac_models import Lambda, assert_exact, outcome, replayed_ops, step_of

pytestmark = pytest.mark.version_sensitive

counter = itertools.count(1)
library = torch.library.Library("hidden_effects", "DEF")


def define(name, function, tags=()):
    library.define(f"{name}(Tensor x) -> Tensor", tags=tags)
    library.impl(name, function, "CPU")
    torch.library.register_fake(f"hidden_effects::{name}", lambda x: torch.empty_like(x), lib=library)
    return getattr(torch.ops.hidden_effects, name)


def write_without_saying_so(x):
    x.numpy()[:] += 1
    return torch.ones_like(x)


OPERATORS = {
    "draws": define("draws", torch.rand_like),
    "draws in Python": define("draws_in_python", lambda x: torch.full_like(x, random.random())),
    "counts": define("counts", lambda x: torch.full_like(x, next(counter))),
    "tagged wrongly": define("tagged", lambda x: torch.full_like(x, next(counter)), [torch.Tag.pointwise]),
    "writes": define("writes", write_without_saying_so),
}


def seeded_outcome(model, x, run=None):
    global counter
    counter = itertools.count(1)
    random.seed(0)
    return outcome(model, x.clone(), run, steps=2)


@pytest.mark.parametrize("policy", [Policy(), Policy(default="must_recompute")], ids=["prefer", "must"])
@pytest.mark.parametrize(("name", "compiled"), [*itertools.product(OPERATORS, (False, True))][:-1])
def test_a_custom_operator_runs_once(name, compiled, policy):
    def function(x, weight):
        y = (x @ weight).sin()
        before = (y + 1).square()
        return (before * OPERATORS[name](y.detach()) * y).sin()

    block, x = Lambda(function), torch.randn(4, 16)
    expected = seeded_outcome(block, x)
    apply_policy([block], policy)
    run = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else None
    torch.testing.assert_close(seeded_outcome(block, x, run), expected)


def test_a_custom_operator_may_write_to_the_blocks_input():
    block = Lambda(lambda x, weight: ((x + 1) @ weight).sin() * OPERATORS["writes"](x) * x)
    expected = seeded_outcome(block, x := torch.randn(4, 16))
    torch.testing.assert_close(seeded_outcome(apply_policy([block], Policy())[0], x), expected)


def test_a_rule_that_names_a_custom_operator_lets_it_run_again_with_its_random_numbers():
    model = nn.Sequential(Lambda(lambda x, weight: (x @ weight * OPERATORS["draws"](x)).sin()))
    x, named = torch.randn(4, 16), Policy(must_recompute=["hidden_effects.draws"])
    assert [replayed_ops(model, x, policy)["draws"] for policy in (Policy(), named)] == [0, 1]
    assert_exact(model, x, named)
    report = policy_report(apply_policy(model, Policy()), model, step_of(model, x))
    assert "custom operator" in next(row.reason for row in report.blocks[0] if "draws" in row.op)


def through_data(y):
    y.data.copy_((y.data * 2).round() / 2)


def twice_through_a_slice(y):
    y.data[1:].clamp_(-0.3, 0.3)
    y.data.view(-1)[::2].mul_(2)


def through_numpy(y):
    np.round(y.detach().numpy(), 1, out=y.detach().numpy())


def by_swapping(y):
    y.data = y.data.round()


@pytest.mark.parametrize("write", [through_data, twice_through_a_slice, through_numpy, by_swapping])
@pytest.mark.parametrize("saved_as", ["result", "input"])
@pytest.mark.parametrize("policy", [Policy(), Policy.save_gemms(), Policy(default="must_save")], ids=str)
def test_backward_sees_a_write_that_autograd_misses(write, saved_as, policy):
    def function(x, weight):
        y = (x @ weight).tanh() if saved_as == "result" else x @ weight
        other = y.sin() if saved_as == "input" else 1
        write(y)
        return (y * x * other).sin()

    assert_exact(nn.Sequential(Lambda(function), Lambda(function)), torch.randn(4, 16), policy)


BUFFER_WRITES = {
    "data": lambda buffer: buffer.data.add_(0.3),
    "detach": lambda buffer: buffer.detach().add_(0.3),
    "numpy": lambda buffer: np.add(buffer.numpy(), 0.3, out=buffer.numpy()),
    "custom operator": OPERATORS["writes"],
}


class Drifting(nn.Linear):
    def __init__(self, write, use):
        super().__init__(16, 16)
        self.register_buffer("drift", torch.ones(16))
        self.write, self.use = write, use

    def forward(self, x):
        BUFFER_WRITES[self.write](self.drift)
        return self.use(super().forward(x), self.drift).sin()


@pytest.mark.parametrize(
    ("write", "use"),
    [*itertools.product(BUFFER_WRITES, [torch.add]), ("data", torch.mul), ("numpy", torch.mul)],
)
def test_a_buffer_that_a_second_call_writes_to_before_backward(write, use):
    assert_exact(nn.Sequential(*[Drifting(write, use)] * 2), torch.randn(4, 16), Policy())


@pytest.mark.parametrize("write", ["data", "detach"])
def test_a_compiled_block_writes_to_a_buffer_once(write):
    plain, x = Drifting(write, torch.add), torch.randn(4, 16)
    block = apply_policy([copy.deepcopy(plain)], Policy())[0]
    torch.testing.assert_close(
        outcome(block, x, torch.compile(block, backend="aot_eager")), outcome(plain, x)
    )


def test_a_new_buffer_that_a_permutation_fills_is_not_kept():
    def unsorted(x, weight):
        return torch.empty_like(x).index_copy_(0, order, x @ weight).sin()

    model, x, order = Lambda(unsorted), torch.randn(64, 16), torch.randperm(64)
    expected = outcome(model, x)
    torch.testing.assert_close(outcome(apply_policy(model, Policy()), x), expected, rtol=0, atol=0)
    assert "empty_like" not in str(policy_report(model, model, step_of(model, x)))

"""What rules select, and how a policy is given to blocks."""

import pytest
import torch
from torch import nn

from leantrain_sac import Policy, PolicyWarning, Rule, apply_policy
from leantrain_sac._policy.operators import traits_of, why_never_repeated
from sac_models import Lambda, Residual, aten, replayed_ops, stack

pytestmark = pytest.mark.version_sensitive


@pytest.fixture
def x():
    return torch.randn(8, 16, requires_grad=True)


@pytest.mark.parametrize("op", [aten.mm, aten.mm.default, "aten.mm", "aten.mm.default", "aten::mm", "mm"])
def test_an_op_is_a_packet_an_overload_or_a_string(op, x):
    replayed = replayed_ops(stack(), x, Policy(must_save=[op]))
    assert (replayed["mm"], replayed["gelu"]) == (0, 3)


@pytest.mark.parametrize(
    ("rule", "gemms"),
    [
        (Rule("aten.mm", module="mlp"), 1),
        (Rule(module="mlp.0"), 1),
        (Rule("aten.mm", module="d*"), 1),
        (Rule("aten.mm", occurrence=0), 1),
        (Rule("aten.mm", occurrence=[0, 1]), 0),
        (lambda call: call.op is aten.mm.default and call.args[1].shape[1] == 64, 1),
    ],
)
def test_rules_select_by_module_occurrence_and_predicate(rule, gemms, x):
    assert replayed_ops(stack(2), x, Policy(must_save=[rule]))["mm"] == 2 * gemms


def test_a_must_rule_beats_a_prefer_rule(x):
    policy = Policy(prefer_save=["aten.mm"], must_recompute=[Rule(module="down")])
    assert replayed_ops(stack(1), x, policy)["mm"] == 1


def test_save_attention(x):
    def attend(x, weight):
        query = (x @ weight)[None, None]
        return nn.functional.scaled_dot_product_attention(query, query, query)[0, 0].sin()

    everything, kept = (replayed_ops(Lambda(attend), x, p) for p in (Policy(), Policy.save_attention()))
    assert [name for name in everything - kept if "attention" in name]
    assert kept["mm"] == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Policy(must_save=["aten.adddmm"]), ValueError, "Did you mean 'aten.addmm'"),
        (lambda: Policy(must_save=[torch.mm]), TypeError, "not an op"),
        (lambda: Policy(must_save=[nn.Linear]), TypeError, "not an op"),
        (lambda: Policy(must_save=["mm"], prefer_recompute=[aten.mm]), ValueError, "in both"),
        (lambda: Policy(default="save"), ValueError, "default must be one of"),
        (lambda: Rule(), ValueError, "needs a condition"),
        (lambda: Rule("mm", occurrence=-1), ValueError, "from 0"),
        (lambda: apply_policy(stack(), Policy(must_save=[Rule(module="attn")])), ValueError, "no module"),
        (lambda: apply_policy([], Policy()), TypeError, "one or more modules"),
        (lambda: apply_policy(stack(), "full"), TypeError, "must be a Policy"),
        (lambda: apply_policy([block := Residual(), block.mlp], Policy()), ValueError, "inside another"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_rules_that_disagree_on_an_operation_raise(x):
    model = apply_policy(stack(), Policy(must_save=["aten.mm"], must_recompute=[Rule(module="down")]))
    with pytest.raises(ValueError, match=r"disagree on aten.mm.default in down"):
        model(x)


def test_a_rule_that_matches_nothing_is_reported(x):
    with pytest.warns(PolicyWarning, match=r"aten.linear.*matched nothing"):
        apply_policy(stack(1), Policy(must_save=["aten.linear"]))(x)


@pytest.mark.parametrize("name", ["_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"])
def test_a_vendors_rnn_never_runs_twice(name):
    assert "dropout" in why_never_repeated(traits_of(getattr(aten, name).default), [], [])

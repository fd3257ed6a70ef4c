"""What rules select, and how a policy is given to blocks."""

import copy
import io

import pytest
import torch
from torch import nn

from leantrain_sac import Policy, PolicyWarning, Rule, apply_policy, policy_report, remove_policy
from sac_models import Lambda, Residual, aten, backward_ops, outcome, replayed_ops, stack, step_of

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


def test_every_nth_block(x):
    model = stack(5)
    plain = backward_ops(model, x)
    assert (backward_ops(apply_policy(model, Policy(), every=2), x) - plain)["gelu"] == 3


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


def test_blocks_that_checkpoint_themselves_are_reported():
    blocks = stack(1)
    blocks[0].gradient_checkpointing = True
    with pytest.warns(PolicyWarning, match="also checkpoint themselves"):
        apply_policy(blocks, Policy.save_gemms())


def test_a_rule_that_matches_nothing_is_reported(x):
    with pytest.warns(PolicyWarning, match=r"aten.linear.*matched nothing"):
        apply_policy(stack(1), Policy(must_save=["aten.linear"]))(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_result_that_no_gradient_needs_is_not_reported(compiled, x):
    model = apply_policy(Lambda(lambda x, weight: x + x.sin() @ weight), Policy.save_gemms())
    run = torch.compile(lambda x: model(x), backend="aot_eager") if compiled else model
    assert "aten.mm" not in [row.op for row in policy_report(model, model, step_of(run, x)).blocks[0]]


def test_applying_keeps_names_replaces_and_can_be_undone(x):
    model = stack()
    plain, names, attributes = backward_ops(model, x), list(model.state_dict()), set(vars(model[0]))
    assert apply_policy(apply_policy(model, Policy()), Policy.save_gemms()) is model
    assert list(model.state_dict()) == names
    assert isinstance(model[0], Residual)
    replayed = backward_ops(model, x) - plain
    assert (replayed["mm"], replayed["gelu"]) == (0, 3)
    remove_policy(model)
    assert (type(model[0]), set(vars(model[0])), backward_ops(model, x)["gelu"]) == (Residual, attributes, 0)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_the_policy_and_its_own_gradients(duplicate, x):
    model = apply_policy(stack(), Policy(must_save=[aten.mm]))
    copied = duplicate(model)
    assert backward_ops(copied, x)["gelu"] == 3
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(outcome(copied, x), outcome(model, x))


@pytest.mark.parametrize("dynamic", [None, False, True], ids=["eager", "static", "dynamic"])
def test_the_report_names_bytes_and_the_deciding_rule(dynamic, x):
    model = apply_policy(stack(2), Policy(must_save=[Rule("aten.mm", module="mlp")], strict=True))
    run = (
        model if dynamic is None else torch.compile(lambda x: model(x), backend="aot_eager", dynamic=dynamic)
    )
    report = policy_report(model, model, step_of(run, x))
    rows = {(row.module, row.op): row for row in report.blocks[1]}
    assert rows["mlp.0", "aten.mm"][2:] == (True, 8 * 64 * 4, "must_save: Rule('aten.mm', module='mlp')")
    assert rows["mlp.1", "aten.gelu"][2:] == (False, 8 * 64 * 4, "prefer_recompute: the default")
    assert str(report).startswith("Block 0, 1: saves 2.00 KiB")
    assert all(parameter.grad is None for parameter in model.parameters())

"""Policies on blocks: applying, undoing, copying, and the report."""

import copy
import io

import pytest
import torch

from leantrain_sac import Policy, PolicyWarning, Rule, apply_policy, policy_report, remove_policy
from sac_models import Lambda, Residual, aten, backward_ops, outcome, stack, step_of

pytestmark = pytest.mark.version_sensitive


@pytest.fixture
def x():
    return torch.randn(8, 16, requires_grad=True)


def test_every_nth_block(x):
    model = stack(5)
    plain = backward_ops(model, x)
    assert (backward_ops(apply_policy(model, Policy(), every=2), x) - plain)["gelu"] == 3


def test_blocks_that_checkpoint_themselves_are_reported():
    blocks = stack(1)
    blocks[0].gradient_checkpointing = True
    with pytest.warns(PolicyWarning, match="also checkpoint themselves"):
        apply_policy(blocks, Policy.save_gemms())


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

"""Policies and plans, with compiled blocks and a chunked head."""

import copy

import pytest

from leantrain_compile import compile_model, compile_report
from leantrain_gemm import tuning
from leantrain_head import chunk_head
from leantrain_sac import BudgetError, Policy, Rule, apply_policy, measure_peak, plan, policy_report
from small_llama import assert_same_gradients, batch_of, llama

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
POLICY = Policy(must_save=[Rule("aten.mm", module="mlp")], default="must_recompute")


@pytest.mark.repeat(when=lambda policy_first: not policy_first)
@pytest.mark.parametrize(
    "policy_first",
    [pytest.param(True, marks=pytest.mark.version_sensitive), False],
    ids=["documented", "reversed"],
)
def test_a_policy_holds_in_compiled_blocks(policy_first):
    reference = llama()
    model = chunk_head(copy.deepcopy(reference))
    transforms = [
        lambda: apply_policy(model.model.layers, POLICY),
        lambda: compile_model(model, backend="aot_eager", strict=True),
    ]
    for transform in transforms if policy_first else transforms[::-1]:
        transform()
    graphs = set()
    for batch in map(batch_of, (17, 30, 41)):
        assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)
        graphs.add(compile_report(model).graphs)
    assert len(graphs) == 1
    rows = policy_report(model, model.model.layers, lambda: model(**batch).loss.backward()).blocks[0]
    gemms = {row.module: row.saved for row in rows if row.op == "aten.mm"}
    assert (gemms["mlp.up_proj"], gemms["self_attn.q_proj"]) == (True, False)


def test_the_scratch_of_a_first_tuning_does_not_count_against_a_plan(tmp_path):
    model, batch = llama(layers=4), batch_of(128)

    def step():
        model(**batch, use_cache=False).loss.backward()

    budget = measure_peak(step, "cpu") * 9 // 10
    model.zero_grad()
    with tuning(tmp_path / "gemm.csv"), pytest.raises(BudgetError) as error:
        plan(model, model.model.layers, step, 1000)
    assert error.value.smallest < budget


@pytest.mark.repeat
def test_a_plan_for_a_chunked_and_compiled_step():
    reference, batch = llama(layers=4), batch_of(128)
    model = chunk_head(copy.deepcopy(reference), chunk_bytes=2**16)
    compile_model(model, backend="aot_eager", strict=True, max_recompiles=0)  # of which trials use none

    def step():
        model.zero_grad()
        model(**batch).loss.backward()

    step()
    budget = measure_peak(step, "cpu") * 7 // 10
    plan(model, model.model.layers, step, budget).apply(model.model.layers)
    graphs = compile_report(model).graphs
    assert measure_peak(step, "cpu") <= budget
    model.zero_grad()
    for batch in map(batch_of, (17, 30)):
        assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)
    assert compile_report(model).graphs == graphs, compile_report(model).recompiles[-1].detail
    assert {"checkpointing policy" in event.cause for event in compile_report(model).recompiles} == {True}

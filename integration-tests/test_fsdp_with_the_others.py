"""The chunked head, policies, plans and compiled blocks, under each way to shard."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

from fsdp_models import (
    FSDP1,
    TRACED,
    Model,
    assert_same_gradients,
    assert_trains_alike,
    backward_in_one_process,
    batch,
    count,
    each_mode,
    pair,
)
from leantrain_compile import compile_model, compile_report
from leantrain_fsdp import shard, trace_report
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy, measure_peak, plan, policy_report
from processes import on_ranks
from small_llama import CLASSES, llama


def loss(model, ids):
    ids = ids.repeat(10)[:48].roll(len(ids))[None]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The full logits|.*ran eagerly|.*is not compiled")
        return model(input_ids=ids, labels=ids, use_cache=False).loss


def step_of(model):
    return lambda: loss(model, batch()).backward()


@pytest.mark.repeat(when=lambda mode, frozen_trunk: mode == "fsdp1" or frozen_trunk == (mode != "fsdp2"))
@pytest.mark.parametrize("frozen_trunk", [False, True])
@each_mode
@on_ranks()
def test_the_number_of_chunks_changes_no_collective(mode, frozen_trunk):
    reports = []
    for chunks in (2, 16):
        reference = llama()
        reference.model.requires_grad_(not frozen_trunk)
        model = chunk_head(copy.deepcopy(reference), chunk_bytes=48 * CLASSES * 4 // chunks)
        model = shard(model, model.model.layers, mode=mode)
        reports.append(trace_report(step_of(model)))
        backward_in_one_process(reference, loss)
        assert_same_gradients(model, reference, 1e-4)
    assert reports[0].collectives == reports[1].collectives


@pytest.mark.repeat
@pytest.mark.parametrize("mode", [TRACED, FSDP1])  # test_orders.py has the default mode
@on_ranks()
def test_all_four_in_the_documented_order(mode):
    reference = llama()
    model = chunk_head(copy.deepcopy(reference), chunk_bytes=2**15)
    layers = list(apply_policy(model.model.layers, Policy.save_gemms()))
    compile_model(model, backend="aot_eager", whole_model=False, strict=True)
    sharded = shard(model, layers, mode=mode)
    assert_trains_alike(sharded, reference, loss=loss)
    assert (compile_report(model).graphs, len(compile_report(model).compiled_blocks)) == (1, 2)
    rows = policy_report(sharded, layers, step_of(sharded)).blocks[0]
    assert {row.saved for row in rows if row.op == "aten.mm"} == {True}, rows
    assert {row.saved for row in rows if row.op == "aten.silu"} == {False}, rows
    report = trace_report(step_of(sharded))
    assert (report.compiled_checkpoints, count(report, "all_gather", "backward")) == (2, 2), str(report)


@pytest.mark.repeat(when=lambda mode: mode != "fsdp2")
@each_mode
@on_ranks()
def test_a_plan_for_a_sharded_step(mode):
    reference = llama(layers=4)
    model = chunk_head(copy.deepcopy(reference), chunk_bytes=2**18)
    layers = model.model.layers
    model = shard(model, layers, mode=mode)
    ids = torch.randint(CLASSES, (8, 48 + dist.get_rank()))

    def step():
        model.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    step()
    found = plan(model, layers, step, measure_peak(step, "cpu") * 7 // 10)
    found.apply(layers)
    # On a busy machine gloo's own thread may be the last to hold a buffer, and frees it unseen.
    assert min(measure_peak(step, "cpu") for _ in range(3)) <= found.budget * 1.05
    plans = [None, None]
    dist.all_gather_object(plans, str(found))
    assert plans[0] == plans[1]
    model.zero_grad()
    assert_trains_alike(model, reference, loss=loss)


@on_ranks()
def test_a_policy_that_saves_everything_still_gathers_again():
    model, reference = pair("traced", Model(depth=1))
    apply_policy(model.blocks, Policy(default="must_save"))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    report = trace_report(lambda: assert_trains_alike(model, reference, compiled))
    assert (report.graphs, count(report, "all_gather", "backward")) == (1, 1)

"""limit_memory with a chunked head, compiled blocks, and two ranks that get different batches."""

import warnings

import pytest
import torch
import torch.distributed as dist

from fsdp_models import FSDP1, FSDP2, TRACED
from leantrain_compile import compile_model, compile_report
from leantrain_fsdp import shard
from leantrain_head import chunk_head
from leantrain_sac import (
    Plan,
    Policy,
    PolicyWarning,
    apply_policy,
    limit_memory,
    measure_peak,
    memory_report,
    plan,
    remove_policy,
)
from limited_runs import budget_between, ids_of, llama, own_loss, own_model, train
from processes import on_ranks

SHAPES = [(2, length) for length in (128, 128, 20, 128, 128, 90, 128, 20, 70, 20)]


def with_labels(model, shape):
    return model(input_ids=ids_of(shape), labels=ids_of(shape)).loss


@pytest.mark.repeat
@pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
def test_a_chunked_head():
    def make():
        model, blocks = llama(vocab_size=4001)
        return chunk_head(model, chunk_bytes=2**20), blocks

    budget, losses = budget_between(0.3, make, SHAPES, loss=with_labels)
    outcome = train(make, SHAPES, budget, loss=with_labels)
    assert 0.9 * budget < max(outcome.peaks) <= budget
    assert outcome.losses == losses


@pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
@pytest.mark.repeat(when=lambda head_first: head_first)
@pytest.mark.parametrize("head_first", [True, False])
def test_a_chunked_head_takes_smaller_chunks_where_the_budget_needs_that(head_first):
    def make(chunk_bytes=None):
        model, blocks = llama(vocab_size=4001)
        return chunk_head(model, chunk_bytes=chunk_bytes), blocks

    options = {"shapes": 3 * [(4, 128)], "loss": with_labels, "optimizer": torch.optim.SGD}
    peaks, losses = train(lambda: make(2**19), budget="floor", **options)[:2]
    budget = max(peaks) * 11 // 10
    assert max(train(make, budget="floor", **options).peaks) > 1.2 * budget
    later = {} if head_first else {"wrap": chunk_head}
    outcome = train(make if head_first else lambda: llama(vocab_size=4001), budget=budget, **options, **later)
    assert max(outcome.peaks) <= budget
    assert outcome.losses == pytest.approx(losses, rel=1e-5)
    with torch.no_grad():
        with_labels(outcome.model.eval(), (4, 128))


@pytest.mark.repeat
def test_so_it_does_under_a_plan_from_a_file(tmp_path):
    def step():
        model.zero_grad()
        with_labels(model, (4, 128)).backward()

    model, blocks = llama(vocab_size=4001)
    chunk_head(model)
    budget = measure_peak(lambda: apply_policy(blocks, Policy()) and step()) * 2 // 3
    plan(model.zero_grad() or model, blocks, step, budget).save(tmp_path / "plan.json")
    found = Plan.load(tmp_path / "plan.json")
    assert found.chunk_bytes < 2**21
    found.apply(blocks)
    assert measure_peak(step) <= budget
    remove_policy(blocks)
    assert measure_peak(step) > budget


@pytest.mark.version_sensitive
@pytest.mark.skipif(torch.__version__ < "2.9", reason="profiled steps run eagerly")
@pytest.mark.repeat
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
def test_compiled_blocks_take_three_graphs_and_none_of_the_allowance(backend):
    def compiled():
        model, blocks = own_model()
        options = {"options": {"fallback_random": True}} if backend == "inductor" else {}
        return compile_model(model, blocks, backend=backend, max_recompiles=0, strict=True, **options), blocks

    budget, losses = budget_between(0.4, own_model, SHAPES)
    outcome = train(compiled, SHAPES, budget)
    assert max(outcome.peaks) <= budget, str(memory_report(outcome.model))
    assert outcome.losses == pytest.approx(losses, abs=1e-4)
    report = compile_report(outcome.model)
    assert (report.graphs, report.eager_blocks) == (3, []), str(memory_report(outcome.model))


def test_a_model_that_is_compiled_whole_recomputes_every_block_and_says_so():
    model, blocks = own_model()
    limit_memory(model, blocks[:2]).compile(backend="eager", fullgraph=True)
    with pytest.warns(PolicyWarning, match="Compile the blocks one by one"):
        own_loss(model, (2, 9)).backward()


@pytest.mark.repeat
@pytest.mark.parametrize("mode", ["ddp", FSDP2, FSDP1, TRACED])
@on_ranks()
def test_two_ranks_that_are_wrapped_after_the_call(mode):
    def wrap(model):
        if mode == "ddp":
            return torch.nn.parallel.DistributedDataParallel(model)
        return shard(model, model.model.layers, mode=mode)

    shapes = [(6, length) for _, length in SHAPES[:: 1 - 2 * dist.get_rank()]]
    budget, losses = budget_between(0.4, llama, shapes, wrap=wrap)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PolicyWarning)
        outcome = train(llama, shapes, budget, wrap=wrap)
    report = memory_report(outcome.model)
    assert max(outcome.peaks) <= budget, str(report)
    assert outcome.losses == losses
    said = [str(each.message)[:28] for each in caught if each.category is PolicyWarning]
    assert said == ["These blocks run collectives"] * (mode == "traced")
    assert any(row.plain == 4 for row in report.rows) == (mode != "traced"), str(report)

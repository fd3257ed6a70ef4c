"""Each mode against one process."""

import copy
import inspect
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_models import (
    FSDP1,
    FSDP2,
    MODES,
    SINCE,
    TRACED,
    Model,
    assert_same_gradients,
    assert_trains_alike,
    backward_in_one_process,
    batch,
    count,
    each_mode,
    local_loss,
    pair,
    step_of,
)
from leantrain_fsdp import ShardWarning, clip_grad_norm_, no_sync, shard, token_denominator, trace_report
from processes import Pool, on_ranks


@pytest.mark.version_sensitive
@each_mode
@on_ranks()
def test_three_steps_with_tied_weights_and_uneven_shards(mode):
    model, reference = pair(mode)
    assert_trains_alike(model, reference, steps=3)
    assert model.head.weight is model.embed.weight
    assert list(model.state_dict()) == list(reference.state_dict())
    if mode != "fsdp1":
        assert list(dict(model.named_parameters())) == list(dict(reference.named_parameters()))


@each_mode
@on_ranks()
def test_each_rank_holds_its_share(mode):
    model, reference = pair(mode, Model(64))
    sizes = []
    for each in (model, reference):
        optimizer = torch.optim.AdamW(each.parameters())
        step_of(each)()
        optimizer.step()
        tensors = [
            t for p in each.parameters() for t in (p, p.grad, *optimizer.state[p].values()) if t is not None
        ]
        sizes.append(sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in tensors))
    assert sizes[0] == pytest.approx(sizes[1] / 2, rel=0.02)


@each_mode
@on_ranks(4)
def test_a_mesh_of_replicas_and_shards(mode):
    model, reference = pair(mode, mesh=(2, 2))
    report = trace_report(step_of(model))
    assert (count(report, "reduce_scatter"), count(report, "all_reduce")) == (5, 5)
    backward_in_one_process(reference)
    norm = clip_grad_norm_(model, 0.1)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_same_gradients(model, reference)
    assert token_denominator(model, dist.get_rank()) == 1.5


@each_mode
@on_ranks()
def test_frozen_parameters(mode):
    model = Model().requires_grad_(False)
    for block in model.blocks[1:]:
        block.mlp[2].requires_grad_()
    assert_trains_alike(*pair(mode, model), steps=2)


@each_mode
@on_ranks()
def test_mixed_precision_gathers_half_and_reduces_in_full(mode):
    full, (model, reference) = trace_report(step_of(pair(mode)[0])), pair(mode, param_dtype=torch.bfloat16)
    half = trace_report(step_of(model))
    expected = [each.bytes // (2 if each.kind == "all_gather" else 1) for each in full.collectives]
    assert [each.bytes for each in half.collectives] == pytest.approx(expected, rel=0.05)  # FSDP1 aligns
    backward_in_one_process(reference)
    assert_same_gradients(model, reference, 2e-2)


@pytest.mark.parametrize(
    ("mode", "compiled"),
    [pytest.param(*m.values, False, marks=m.marks) for m in MODES]
    + [pytest.param("traced", True, marks=TRACED.marks)],
)
@on_ranks()
def test_accumulation_reduces_once(mode, compiled):
    model, reference = pair(mode, Model(depth=1))
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model

    def step():
        for index in range(3):
            with no_sync(run, enabled=index < 2):
                local_loss(run, batch(step=index)).backward()

    assert count(trace_report(step), "reduce_scatter") == 2
    model.zero_grad()
    for _ in range(2):
        step()
        for index in range(3):
            backward_in_one_process(reference, step=index)
        assert_same_gradients(model, reference, 1e-4)


@pytest.mark.parametrize("counts", [(3, 29), (0, 32)])
@each_mode
@on_ranks()
def test_the_mean_over_all_ranks_tokens(mode, counts):
    model, reference = pair(mode)
    ids, mine = [torch.randint(37, (32,)) for _ in counts], dist.get_rank()
    (model(ids[mine])[: counts[mine]].sum() / token_denominator(model, counts[mine])).backward()
    torch.cat([reference(each)[:n] for each, n in zip(ids, counts, strict=True)]).mean().backward()
    assert_same_gradients(model, reference)


@each_mode
@on_ranks()
def test_clipping(mode):
    model, reference = pair(mode)
    step_of(model)()
    backward_in_one_process(reference)
    expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert expected > 0.2
    torch.testing.assert_close(clip_grad_norm_(model, 0.1), expected)
    assert_same_gradients(model, reference)


class Experts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.each = nn.ModuleList(experts)

    def forward(self, x, table):
        return x + self.each[len(x) % 2](x)  # the ranks' lengths differ, so each leaves out another expert


@pytest.mark.version_sensitive
@each_mode
@on_ranks()
def test_a_rank_that_sends_no_token_to_an_expert(mode):
    model = Model()
    model.blocks[1] = Experts([nn.Linear(15, 15), nn.Sequential(nn.Linear(15, 4), nn.Linear(4, 15))])
    assert_trains_alike(*pair(mode, model))


@each_mode
@on_ranks()
def test_an_unused_expert_while_accumulating_in_bf16(mode):
    model = Model(depth=0)
    model.blocks.append(Experts([nn.Linear(15, 15), nn.Linear(15, 15)]))
    model, reference = pair(mode, model, param_dtype=torch.bfloat16)
    for step in range(2):
        with no_sync(model, enabled=step == 0):
            local_loss(model, batch(step=step)).backward()
        backward_in_one_process(reference, step=step)
    assert_same_gradients(model, reference, 3e-2)


class Chain(nn.ModuleList):
    def forward(self, x, table):
        return x + self[1](self[0](x))


@pytest.mark.version_sensitive
@each_mode
@on_ranks()
def test_a_block_that_is_a_list_of_modules(mode):
    model = Model()
    model.blocks[1] = Chain([nn.Linear(15, 4), nn.Linear(4, 15)])
    if mode != "fsdp2" or torch.__version__ >= "2.12":
        assert_trains_alike(*pair(mode, model))
        return
    before = list(model.parameters())
    with pytest.raises(RuntimeError, match=r"Chain, which is a ModuleList.*needs torch 2\.12"):
        shard(model, model.blocks, mode=mode)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


class Noting(nn.Linear):
    def forward(self, x, notes):
        notes.append(x.dtype)
        return super().forward(x)


@each_mode
@on_ranks()
def test_forward_keeps_its_signature_and_the_lists_that_it_is_given(mode):
    model, notes = Noting(4, 4), []
    shard(model, [], mode=mode, param_dtype=torch.bfloat16)(torch.ones(4), notes)
    assert notes == [torch.bfloat16]
    assert list(inspect.signature(model.forward).parameters) == ["x", "notes"]


@each_mode
@on_ranks()
def test_blocks_that_share_a_weight_go_to_the_root_and_a_repeated_block_does_not(mode):
    model = Model()
    model.blocks[1].gate.weight, model.blocks[3] = model.blocks[0].gate.weight, model.blocks[2]
    with pytest.warns(ShardWarning, match="2 blocks share a parameter"):
        model, reference = pair(mode, model)
    step_of(model)()
    backward_in_one_process(reference)
    assert_same_gradients(model, reference)


@each_mode
@on_ranks()
def test_sharding_twice_does_nothing_and_another_way_is_refused(mode):
    plain = Model()
    model = shard(plain, plain.blocks, mode=mode)
    assert (model is plain) == (mode != "fsdp1")
    assert shard(plain, plain.blocks, mode=mode) is shard(model, model.blocks, mode=mode) is model
    with pytest.raises(ValueError, match="already sharded"):
        shard(model, model.blocks, mode=mode, param_dtype=torch.bfloat16)


@pytest.mark.parametrize("mode", [TRACED])
@on_ranks()
def test_a_copy_trains_its_own_shards(mode):
    model, reference = pair(mode)
    assert_trains_alike(copy.deepcopy(model), reference)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("mode", [FSDP2, TRACED])
@on_ranks()
def test_bad_input_leaves_the_model_as_it_was(mode):
    model = Model()
    model.scale = nn.Parameter(torch.ones(()))
    before = list(model.parameters())
    for options, message in (
        ({"mesh": (2, 2)}, "does not fit 2 ranks"),
        ({"mode": "zero"}, "mode must be one of"),
        ({"blocks": Model().blocks}, "inside the model"),
        ({"blocks": [model.blocks[0], model.blocks[0].mlp]}, "inside another"),
        ({"blocks": [model.blocks]}, "ModuleList has no forward"),
        ({"use_orig_params": False}, "needs mode"),
        ({}, "scale is a scalar"),
    ):
        with pytest.raises(ValueError, match=message):
            shard(model, **{"blocks": model.blocks, "mode": mode, **options})
    with pytest.raises(TypeError, match="must be modules"):
        shard(model, "blocks", mode=mode)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    with pytest.raises(ValueError, match="not sharded"):
        clip_grad_norm_(model, 1.0)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        shard(model := Model(), model.blocks)


@pytest.mark.version_sensitive
@pytest.mark.parametrize("mode", [mode for mode, since in SINCE.items() if torch.__version__ < since])
@on_ranks()
def test_a_mode_that_this_torch_lacks(mode):
    with pytest.raises(RuntimeError, match=r'needs .*torch 2.[689].*Use mode="fsdp1"'):
        pair(mode)


def outlive_the_other_rank(mode):
    model, _ = pair(mode)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?i)connection (closed|reset) by peer|broken pipe"):
        step_of(model)()
    assert time.monotonic() - start < 60  # half of the group's time-out


@pytest.mark.parametrize("mode", [FSDP1, TRACED])
def test_a_rank_that_dies_is_an_error_and_no_time_out(mode):
    pool = Pool(2)
    assert pool.run(__name__, "outlive_the_other_rank", {"mode": mode}) == [
        ("passed", ""),
        ("failed", "died"),
    ]
    pool.close()


@each_mode
@on_ranks()
def test_ddp_around_a_sharded_model_is_refused_with_the_way_that_works(mode):
    model, reference = pair(mode)
    for wrapped in (model, torch.nn.Sequential(model)):  # the second as in a LightningModule
        with pytest.raises(RuntimeError, match="let the trainer shard"):
            torch.nn.parallel.DistributedDataParallel(wrapped)
    assert_trains_alike(model, reference)

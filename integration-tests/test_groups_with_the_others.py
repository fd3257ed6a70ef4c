"""Groups of rows with unpadding, a chunked head, compiled blocks, adapters and FSDP2."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from compile_models import answers, distinct_tokens
from fsdp_models import FSDP2
from grouped_runs import gradients_of, in_groups, rows_seen_by
from leantrain_compile import compile_model, compile_report, padding_report, unpad_model
from leantrain_fsdp import shard
from leantrain_head import chunk_head
from leantrain_sac import limit_memory, measure_peak, memory_report
from limited_runs import llama, other_tensors
from processes import on_ranks

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning", "error:unpad_model")


def padded_batch(rows, length, side="right"):
    ids = torch.randint(211, (rows, length))
    mask = torch.arange(length) < torch.randint(2, length // 2, (rows, 1))
    mask[:2] = True
    mask = mask if side == "right" else mask.flip(1)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed_batch(rows, length):
    ids = torch.randint(211, (rows, length))
    positions = torch.stack([torch.arange(length) % (3 + row) for row in range(rows)])
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


@pytest.mark.repeat(when=lambda compiled: compiled)
@pytest.mark.parametrize("compiled", [False, True])
def test_each_group_skips_its_padding(compiled):
    def run(model, batch):
        with FlopCounterMode(display=False) as counter:
            loss = model(**batch).loss
        return gradients_of(model, loss), counter.get_total_flops()

    plain, _ = llama(2, vocab_size=211)
    model = unpad_model(chunk_head(copy.deepcopy(plain))).train()
    if compiled:
        compile_model(model, backend="aot_eager")
    in_groups(model.model, model.model.layers, 2)
    for batch in (padded_batch(8, 24), padded_batch(7, 20, "left"), packed_batch(6, 12)):
        expected, flops = run(plain, batch)
        torch.testing.assert_close(gradients_of(model, model(**batch).loss), expected, rtol=1e-4, atol=1e-6)
        if "attention_mask" in batch and not compiled:
            assert run(model, batch)[1] < 0.8 * flops
    if compiled:
        assert compile_report(model).graphs <= 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_group_shares_its_prefixes(attention):
    plain, batch = (
        llama(2, vocab_size=211, attn_implementation=attention)[0].train(),
        answers((20, 14, 17), 4, "right"),
    )
    model = unpad_model(chunk_head(copy.deepcopy(plain)))
    in_groups(model.model, model.model.layers, 4)
    expected = gradients_of(plain, plain(**batch).loss)
    torch.testing.assert_close(gradients_of(model, model(**batch).loss), expected, rtol=1e-4, atol=1e-6)
    assert padding_report(model).computed == distinct_tokens(batch)


@pytest.mark.repeat
def test_a_limit_groups_a_compiled_model_with_adapters_and_a_chunked_head():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    plain = peft.get_peft_model(llama(2, vocab_size=2001)[0], config).train()
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(2001, (96, 32)))
    expected = gradients_of(plain, plain(**batch).loss)
    model = compile_model(chunk_head(copy.deepcopy(plain)), backend="aot_eager")
    limit_memory(model, budget=other_tensors() + 3 * 2**20)
    torch.testing.assert_close(gradients_of(model, model(**batch).loss), expected, rtol=1e-4, atol=1e-6)
    assert measure_peak(lambda: model(**batch).loss.backward()) <= 3 * 2**20
    assert all(row.groups for row in memory_report(model).rows)
    assert 1 <= compile_report(model).graphs <= 2


@pytest.mark.parametrize("mode", [FSDP2])
@on_ranks()
def test_sharded_ranks_with_unlike_batches_run_as_many_groups(mode):
    def loss_of(model, rank, step):
        ids = torch.randint(
            211, (ROWS[step][rank], 120), generator=torch.Generator().manual_seed(rank + step)
        )
        return sum(model(each, logits_to_keep=1).logits.logsumexp(0).mean() for each in (ids, ids[:, :100]))

    def count_whole_blocks(*_):
        gathered.append(sum(not hasattr(block.mlp.up_proj.weight, "placements") for block in blocks))

    ROWS = [(10, 3), (1, 9)]
    torch.manual_seed(0)
    model, blocks = llama(3, tie_word_embeddings=True)
    plain = copy.deepcopy(model)
    shard(model, blocks, mode=mode)
    limit_memory(model, blocks, other_tensors() + 3 * 2**19)
    seen, gathered = rows_seen_by(blocks[0]), []
    blocks[2].register_full_backward_pre_hook(count_whole_blocks)
    for step in range(2):
        expected = gradients_of(plain, (loss_of(plain, 0, step) + loss_of(plain, 1, step)) / 2)[1]
        actual = gradients_of(model, loss_of(model, dist.get_rank(), step))[1]
        whole = {name: each.full_tensor() for name, each in actual.items()}
        torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-6)
    assert max(seen) < 9
    assert max(gathered) <= 2

"""unpad_model under trainers, and together with the other packages."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

from compile_models import answers, distinct_tokens
from fsdp_models import FSDP2
from grouped_runs import gradients_of
from leantrain_compile import compile_model, compile_report, padding_report, unpad_model
from leantrain_compile._unpadding.batch import Batch
from leantrain_fsdp import shard
from leantrain_head import chunk_head, chunk_trainer
from leantrain_sac import Policy, apply_policy, limit_memory, policy_report
from limited_runs import assert_fits_and_is_exact
from processes import on_ranks
from small_llama import CLASSES, assert_same_gradients, llama, tokenizer_of
from tiny_models import tiny
from trl_runs import CHUNK_BYTES, assert_same_run, build

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning", "error:unpad_model left")


def collated(*lengths):
    rows = [dict.fromkeys(("input_ids", "labels"), torch.randint(3, CLASSES, (n,)).tolist()) for n in lengths]
    return transformers.DataCollatorForSeq2Seq(tokenizer_of(CLASSES))(rows)


@pytest.mark.repeat
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
@pytest.mark.filterwarnings("ignore:.*outside training only labels")
def test_under_trl(kind, monkeypatch):
    def make():
        torch.manual_seed(0)
        return build(kind, tiny(num_hidden_layers=2))

    def change(trainer):
        unpad_model(trainer.model)
        limit_memory(trainer.model, trainer.model.model.layers, "1GiB")
        chunk_trainer(trainer, chunk_bytes=CHUNK_BYTES)

    seen, narrow = [], Batch.narrow
    monkeypatch.setattr(Batch, "narrow", lambda *args, **k: seen.append(row := narrow(*args, **k)) or row)
    assert_same_run(make, change=change)
    assert {len(row) for row in seen} == {1}


def test_a_policy_recomputes_its_attention():
    reference, batch = llama(), collated(30, 4, 9)
    model = unpad_model(chunk_head(copy.deepcopy(reference)))
    apply_policy(model.model.layers, Policy())
    report = str(policy_report(model, model.model.layers, lambda: model(**batch).loss.backward()))
    assert "attention" in report
    assert "custom operator" not in report
    assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)


@pytest.mark.repeat
@pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
def test_a_limit_tells_batches_of_one_padded_shape_apart():
    def make():
        model = unpad_model(llama())
        return model, model.model.layers

    batches = [(120, 2, 2), (120, 2, 2), (120, 120, 119), (120, 60, 2), (120, 119, 119), (120, 2, 2)]
    options = {"loss": lambda model, lengths: model(**collated(*lengths)).loss, "optimizer": torch.optim.SGD}
    rows = assert_fits_and_is_exact(make, batches, 0.6, **options).rows
    assert any(row.plain == 2 for row in rows)
    assert any(row.plain < 2 for row in rows)


@pytest.mark.repeat(when=lambda whole_model: whole_model)
@pytest.mark.parametrize("whole_model", [False, True])
def test_with_compiled_and_tiled_blocks(whole_model):
    reference = llama()
    model = chunk_head(unpad_model(copy.deepcopy(reference)))
    apply_policy(model.model.layers, Policy(tiles=2))
    compile_model(model, backend="aot_eager", whole_model=whole_model)
    for batch in (collated(30, 4, 9), collated(5, 12)):
        assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)
    assert whole_model or compile_report(model).graphs == 1


@pytest.mark.repeat(when=lambda attention: attention == "sdpa")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_limit_tells_batches_that_share_from_those_that_do_not(attention):
    def make():
        model = llama()
        model.set_attn_implementation(attention)
        return unpad_model(model), model.model.layers

    def loss(model, shared):
        ids = torch.randint(3, CLASSES, (6, 40), generator=torch.Generator().manual_seed(shared))
        ids[:, :shared] = ids[0, :shared]
        return model(ids, logits_to_keep=1).logits.logsumexp(-1).mean()

    assert_fits_and_is_exact(make, [38, 38, 38, 0, 20, 38, 0], 0.4, loss=loss, optimizer=torch.optim.SGD)


@pytest.mark.parametrize("mode", ["ddp", FSDP2])
@on_ranks()
def test_ranks_of_which_only_one_shares(mode):
    torch.manual_seed(0)
    plain, batches = llama().train(), [answers(side="right"), answers((9, 5, 7), 1, "right")]
    expected = gradients_of(plain, sum(plain(**batch).loss for batch in batches) / 2)[1]
    model = copy.deepcopy(plain)
    if mode == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(unpad_model(model))
    else:
        wrapped = unpad_model(shard(model, model.model.layers, mode=mode))
    actual = gradients_of(model, wrapped(**(batch := batches[dist.get_rank()])).loss)[1]
    whole = {name: each if mode == "ddp" else each.full_tensor() for name, each in actual.items()}
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-6)
    assert padding_report(model).computed == distinct_tokens(batch)

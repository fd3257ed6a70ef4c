"""Tiled parts under DDP, every mode of shard, compile_model and quantised weights."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist

from compile_models import answers
from fsdp_models import FSDP2
from grouped_runs import gradients_of
from leantrain_compile import compile_model, compile_report, find_blocks, padding_report, unpad_model
from leantrain_fsdp import shard
from leantrain_sac import Policy, apply_policy
from leantrain_sac._tiling.probe import Finding
from leantrain_sac._tiling.registry import findings_in
from limited_runs import ids_of
from modern_models import family, with_lora_on_the_experts
from processes import on_ranks
from small_llama import assert_same_gradients, batch_of, llama, quantised

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
TILED = Policy(tiles=4)


def assert_tiled(model):
    findings = [
        finding for path, finding in findings_in(model.model.layers[0]).items() if path.endswith("mlp")
    ]
    assert [type(finding) for finding in findings] == [Finding], findings


@pytest.mark.repeat(when=lambda mode: mode in ("fsdp1", "traced and compiled"))
@pytest.mark.parametrize("mode", ["ddp", "fsdp1", "fsdp2", "traced", "traced and compiled"])
@on_ranks()
def test_ranks_of_different_lengths_get_the_mean_gradient(mode):
    torch.manual_seed(0)
    model, batches = llama(), [batch_of(length) for length in (3, 41)]
    reference = copy.deepcopy(model)
    stepper = torch.optim.SGD(reference.parameters(), 1)
    (sum(reference(**batch).loss for batch in batches) / 2).backward()
    stepper.step()
    apply_policy(model.model.layers, TILED)
    if mode == "ddp":
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
    else:
        wrapper = shard(model, model.model.layers, mode=mode.split()[0])
    if "compiled" in mode:
        compile_model(wrapper, backend="aot_eager", strict=True)
    stepper = torch.optim.SGD(wrapper.parameters(), 1)
    wrapper(**batches[dist.get_rank()], use_cache=False).loss.backward()
    stepper.step()
    assert_tiled(model)
    with torch.no_grad():
        torch.testing.assert_close(
            wrapper(**batches[1]).loss, reference(**batches[1]).loss, rtol=1e-4, atol=1e-4
        )


@pytest.mark.repeat(when=lambda policy: policy != TILED)
@pytest.mark.parametrize("policy", [TILED, Policy(tiles=4, recompute_output=True)], ids=repr)
def test_compile_model_keeps_one_graph_for_all_layers_and_lengths(policy):
    reference = llama(3)
    model = compile_model(copy.deepcopy(reference), backend="aot_eager", strict=True)
    apply_policy(model.model.layers, policy)
    for batch in map(batch_of, (20, 33, 300)):
        assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)
    assert compile_report(model).graphs == 1
    assert_tiled(model)


def test_qlora():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    base = llama()
    model, batch = peft.get_peft_model(quantised(base), config), batch_of(30)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(model(**batch).loss, trained)
    apply_policy(base.model.layers, TILED)
    torch.testing.assert_close(
        torch.autograd.grad(model(**batch).loss, trained), expected, rtol=1e-3, atol=1e-4
    )
    assert_tiled(base)


def tiled_in(block):
    return {path for path, finding in findings_in(block).items() if not isinstance(finding, str)}


@pytest.mark.repeat(when=lambda kind, lora: lora)
@pytest.mark.parametrize(("kind", "lora"), [("gpt_oss", False), ("qwen3_moe", True)])
def test_compiled_experts_and_eager_attention_keep_one_graph(kind, lora):
    reference, _ = family(kind, **{"layer_types": ["full_attention"] * 2} if kind == "gpt_oss" else {})
    reference = with_lora_on_the_experts(reference) if lora else reference
    model = copy.deepcopy(reference)
    blocks = find_blocks(compile_model(model, backend="aot_eager", strict=True))
    apply_policy(blocks, TILED)
    for ids in (ids_of((2, 20)), ids_of((3, 150))):
        actual, expected = (gradients_of(each, each(ids, labels=ids).loss) for each in (model, reference))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert compile_report(model).graphs == 1
    assert tiled_in(blocks[0]) >= {"mlp.experts", *["self_attn"] * (kind == "gpt_oss")}


def test_experts_and_eager_attention_on_distinct_tokens():
    reference, batch = family("gpt_oss")[0], answers((90, 70))
    model = unpad_model(copy.deepcopy(reference))
    apply_policy(model.model.layers, TILED)
    assert_same_gradients(model(**batch).loss, model, reference(**batch).loss, reference)
    assert tiled_in(model.model.layers[0]) >= {"mlp.experts", "self_attn"}
    assert padding_report(model).computed < padding_report(model).real / 2


@pytest.mark.parametrize("mode", [FSDP2])
@on_ranks()
def test_sharded_experts_and_sinks(mode):
    torch.manual_seed(0)
    (model, blocks), batches = family("gpt_oss"), [ids_of((1, length)) for length in (9, 150)]
    reference = copy.deepcopy(model)
    (sum(reference(ids, labels=ids).loss for ids in batches) / 2).backward()
    apply_policy(blocks, TILED)
    shard(model, blocks, mode=mode)
    model(ids := batches[dist.get_rank()], labels=ids).loss.backward()
    actual = [each.grad.full_tensor() for each in model.parameters()]
    torch.testing.assert_close(actual, [each.grad for each in reference.parameters()], rtol=1e-3, atol=1e-5)
    assert "mlp.experts" in tiled_in(blocks[0])

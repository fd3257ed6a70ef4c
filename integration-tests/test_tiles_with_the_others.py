"""Tiled parts under DDP, every mode of shard, compile_model and quantised weights."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist

from leantrain_compile import compile_model, compile_report
from leantrain_fsdp import shard
from leantrain_sac import Policy, apply_policy
from leantrain_sac._tiling.probe import Finding
from leantrain_sac._tiling.registry import findings_in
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

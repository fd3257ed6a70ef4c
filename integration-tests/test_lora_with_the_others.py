"""`fuse_lora` before or after each other transform gives PEFT's gradients."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist

from leantrain_compile import compile_model, find_blocks, fuse_lora, padding_report, unpad_model
from leantrain_fsdp import shard
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy, limit_memory
from processes import on_ranks
from small_llama import batch_of, llama, quantised

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning", "error:unpad_model")
OTHERS = {
    "unpadded": unpad_model,
    "chunked": chunk_head,
    "limited": limit_memory,
    "recomputed": lambda model: apply_policy(find_blocks(model), Policy()),
    "saved GEMMs": lambda model: apply_policy(find_blocks(model), Policy.save_gemms()),
    "tiled": lambda model: apply_policy(find_blocks(model), Policy(tiles=4)),
    "checkpointed": lambda model: model.gradient_checkpointing_enable({"use_reentrant": False}),
    "compiled": lambda model: compile_model(model, backend="aot_eager", strict=True),
}


def adapted(base, **options):
    targets = r".*(_proj|lm_head)"
    return peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    ).train()


def gradients(model, batch):
    torch.manual_seed(0)
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.autograd.grad(model(**batch, use_cache=False).loss, trained)


def padded():
    batch = batch_of(24)
    mask = torch.arange(24) < torch.tensor([[24], [7]])
    return batch | {"attention_mask": mask, "labels": batch["labels"].where(mask, -100)}


@pytest.mark.repeat(when=lambda other, is_first: other == "compiled" and not is_first)
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("other", OTHERS)
def test_in_either_order(other, is_first):
    reference, batch = adapted(llama()), padded()
    model = copy.deepcopy(reference)
    for transform in (fuse_lora, OTHERS[other])[:: 1 if is_first else -1]:
        transform(model)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            actual = gradients(model, batch)
        torch.testing.assert_close(actual, gradients(reference, batch), rtol=1e-3, atol=1e-4)
    assert any("AdaptedLinear" in event.name for event in profile.events()) or other == "compiled"
    if other == "unpadded":
        assert padding_report(model).computed < padding_report(model).received


def test_on_weights_of_four_bits():
    reference, batch = adapted(quantised(llama()), lora_dropout=0.2), padded()
    expected = gradients(reference, batch)
    with torch.profiler.profile() as profile:
        actual = gradients(fuse_lora(reference), batch)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert sum(event.name == "AddmmBackward0" for event in profile.events()) == 2 * 7 + 1


@pytest.mark.parametrize("mode", ["fsdp1", "fsdp2", "traced"])
@on_ranks()
def test_sharded(mode):
    torch.manual_seed(0)
    reference, batches = adapted(llama()), [batch_of(length) for length in (9, 20)]
    model = copy.deepcopy(reference)
    model = fuse_lora(shard(model, find_blocks(model), mode=mode))
    for each, own in ((reference, batches), (model, [batches[dist.get_rank()]])):
        optimizer = torch.optim.SGD([weight for weight in each.parameters() if weight.requires_grad], 0.1)
        (sum(each(**batch, use_cache=False).loss for batch in own) / len(own)).backward()
        optimizer.step()
    with torch.no_grad():
        torch.testing.assert_close(
            model(**batches[0]).loss, reference(**batches[0]).loss, rtol=1e-4, atol=1e-4
        )

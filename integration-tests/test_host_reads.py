"""A steady step reads no value of the device, and makes no pass over the head's weight beside its GEMMs.

On CUDA, torch's own check also counts every call that waits for the device. The simulated device counts
every read and every wait, whichever operator causes it.
"""

import contextlib
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import leantrain_gemm
from devices import DEVICE
from leantrain_compile import compile_model, padding_report, unpad_model
from leantrain_fsdp import shard
from leantrain_head import chunk_head, linear_cross_entropy, token_logprobs
from leantrain_sac import Policy, apply_policy, limit_memory
from processes import on_all_devices
from small_llama import CLASSES, llama

ON_CUDA = DEVICE.type == "cuda"
WAITS = ("_local_scalar_dense", "is_nonzero", "nonzero", "equal", "allclose", "masked_select", "unique")
# The labels' count, for which a GPU is not left idle. packages/head/tests/model shows the order.
THE_COUNT = {"tolist": 1}


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, weight_elements):
        super().__init__()
        self.reads, self.elements = Counter(), weight_elements

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.name().split("::")[-1].split(".")[0]
        is_masking = name == "index" and any(
            each is not None and each.dtype == torch.bool for each in args[1]
        )
        sums_the_weight = name == "checksums" and args[0].numel() == self.elements
        self.reads.update([name] * (name in WAITS or is_masking or sums_the_weight))
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def synchronisations():
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


def count_reads(step):
    def tolist(tensor):
        operators.reads["tolist"] += 1
        return original(tensor)

    for _ in range(3):
        step()
    operators, original = Operators(CLASSES * 16), torch.Tensor.tolist
    with operators, mock.patch.object(torch.Tensor, "tolist", tolist):
        step()
    with synchronisations() if ON_CUDA else contextlib.nullcontext([]) as caught:
        step()
    return operators.reads + Counter(synchronisations=len(caught))


def more_reads(transform):
    """Those of a step with labels, beyond what transformers' own code reads."""
    ids = torch.randint(CLASSES, (2, 33), device=DEVICE)

    def reads(model):
        def step():
            model(input_ids=ids, labels=ids.where(ids % 3 > 0, -100), use_cache=False).loss.backward()
            model.zero_grad()

        return count_reads(step)

    return reads(transform(llama().to(DEVICE).train())) - reads(llama().to(DEVICE).train())


def chunked(model):
    return chunk_head(model, chunk_bytes=2**16)


def test_the_count_sees_a_read():
    one = torch.ones((), device=DEVICE)
    assert count_reads(one.item) == Counter(_local_scalar_dense=1, synchronisations=int(ON_CUDA))


def limited(model):
    return limit_memory(model, model.model.layers)


def compiled(model):
    return compile_model(model, model.model.layers, backend="aot_eager", strict=True)


def with_a_policy(model):
    apply_policy(model.model.layers, Policy.save_gemms())
    return model


@pytest.mark.parametrize("transform", [limited, with_a_policy, compiled, chunked])
def test_each_package(transform):
    assert more_reads(transform) == (THE_COUNT if transform is chunked else {})


def test_the_tuner(tmp_path):
    with leantrain_gemm.tuning(tmp_path / "results.csv"):
        a = torch.ones(128, 128, device=DEVICE)
        assert count_reads(lambda: a @ a) == {}


@pytest.mark.repeat
@on_all_devices
def test_sharding_and_all_together():
    def sharded(model):
        return shard(model, model.model.layers)

    assert more_reads(sharded) == {}
    assert more_reads(lambda model: sharded(compiled(limited(chunked(model))))) == THE_COUNT


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("loss", [linear_cross_entropy, token_logprobs])
def test_a_bare_loss_reads_only_the_count_also_in_backward_and_in_fp16(loss, dtype):
    hidden, weight = (
        torch.randn(rows, 16, dtype=dtype, device=DEVICE, requires_grad=True) for rows in (99, CLASSES)
    )
    target = torch.randint(CLASSES, (99,), device=DEVICE)
    assert count_reads(lambda: loss(hidden, weight, target, chunk_bytes=2**16).sum().backward()) == THE_COUNT


def reads_and_waits(model, padded, shared=0):
    """Those of a steady training step, with its batch on the device already."""
    ids = torch.randint(CLASSES, (3, 33), device=DEVICE)
    ids[1:, :shared] = ids[0, :shared]
    batch = {"input_ids": ids, "labels": ids}
    if padded:
        mask = (torch.arange(33) < torch.tensor([[33], [5], [20]])).to(DEVICE)
        batch |= {"attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    optimizer, counters = torch.optim.AdamW(model.parameters()), torch.sim.counters
    for _ in range(5):
        counters.reads = counters.waits = 0
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return counters.reads, counters.waits


@pytest.mark.repeat(when=lambda compiles, padded: not padded)
@pytest.mark.simulated
@pytest.mark.parametrize(("compiles", "padded"), [(False, False), (False, True), (True, True)])
def test_the_three_lines_for_a_trainer_read_and_wait_at_most_once_more_than_stock(compiles, padded):
    stock_reads, stock_waits = reads_and_waits(llama().to(DEVICE).train(), padded)
    model = chunked(unpad_model(llama().to(DEVICE).train()))
    reads, waits = reads_and_waits(limited(compiled(model) if compiles else model), padded)
    assert 0 < reads <= stock_reads + 1
    assert 0 < waits <= stock_waits + 1


@pytest.mark.simulated
@pytest.mark.parametrize("padded", [False, True])
def test_shared_prefixes_take_one_read(padded):
    model = unpad_model(llama().to(DEVICE).train())
    reads, _ = reads_and_waits(model, padded, shared=20)
    # With padding, backward also sends word of whether a loss has read it.
    assert reads == 1 + padded
    assert padding_report(model).computed < 0.7 * padding_report(model).real

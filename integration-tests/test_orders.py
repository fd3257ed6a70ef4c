"""Every pair of packages, and all five, in each order: plain PyTorch's gradients, and each one at work."""

import contextlib
import copy
import itertools
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import leantrain_gemm
from fsdp_models import assert_trains_alike
from leantrain_compile import compile_model, compile_report
from leantrain_fsdp import shard, trace_report
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy, policy_report
from processes import on_ranks
from small_llama import assert_same_gradients, batch_of, llama

DOCUMENTED = ("head", "sac", "compile", "fsdp", "gemm")
PAIRS = list(itertools.permutations(DOCUMENTED, 2))
# The tuner changes no module, so its place among the others cannot matter.
WHOLE = [DOCUMENTED[::-1], *((*order, "gemm") for order in itertools.permutations(DOCUMENTED[:-1]))]


@contextlib.contextmanager
def transformed(model, order):
    """Yields the model, and afterwards asserts that each package took part."""
    layers, products = list(model.model.layers), []

    def own_kernel(gemm):
        products.append(gemm.out.shape)
        gemm.store(gemm.a @ gemm.b)

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "The full logits|.*ran eagerly|.*is not compiled|.*matched nothing")
        for package in order:
            if package == "head":
                chunk_head(model, chunk_bytes=2**15)
            elif package == "sac":
                apply_policy(layers, Policy.save_gemms())
            elif package == "compile":
                compile_model(model, backend="aot_eager", whole_model=False, strict=True)
            elif package == "fsdp":
                model = shard(model, layers)
            else:
                stack.enter_context(tuning_with(own_kernel))
        yield model
        ids = batch_of(24)["input_ids"]
        products.clear()
        output = model(input_ids=ids, labels=ids, use_cache=False)
        output.loss.backward()
        assert (type(output.logits) is not torch.Tensor) == ("head" in order)
        assert (len(products) >= 3 * 2 * 7) == ("gemm" in order)

        def step():
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

        if "compile" in order:
            assert len(compile_report(model).compiled_blocks) == 2
        if "sac" in order:
            rows = policy_report(model, layers, step).blocks[0]
            assert {(row.op, row.saved) for row in rows} >= {("aten.mm", True), ("aten.silu", False)}
        if "fsdp" in order:
            assert trace_report(step).collectives


@contextlib.contextmanager
def tuning_with(kernel):
    """Every race is won by `kernel`."""

    def race(samplers, *_):
        return "own", dict.fromkeys(samplers, 1.0)

    leantrain_gemm.register_candidate("own", kernel, device="cpu")
    variables = {"LEANTRAIN_GEMM_ROTATING_MIB": "0", "LEANTRAIN_GEMM_EXCLUDE": "[!o]*,on*,op*"}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", variables),
        mock.patch("leantrain_gemm._tuning.trial.race", race),
        leantrain_gemm.tuning(f"{folder}/gemm.csv"),
    ):
        yield
    leantrain_gemm.unregister_candidate("own")


@pytest.mark.repeat(when=lambda order: order[0] == "compile" or order == ("gemm", "compile"))
@pytest.mark.parametrize("order", [pair for pair in PAIRS if "fsdp" not in pair], ids="-".join)
def test_in_one_process(order):
    reference, batch = llama(), batch_of(24)
    with transformed(copy.deepcopy(reference), order) as model:
        loss = model(**batch, use_cache=False).loss
        assert_same_gradients(loss, model, reference(**batch).loss, reference)


def loss_of(model, ids):
    ids = ids.repeat(10)[:48].roll(dist.get_world_size() + len(ids)).view(2, 24)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


@pytest.mark.repeat(when=lambda order: "compile" in order and order != DOCUMENTED)
@pytest.mark.parametrize("order", [order for order in (*PAIRS, *WHOLE) if "fsdp" in order], ids="-".join)
@on_ranks()
def test_on_two_ranks(order):
    reference = llama()
    with transformed(copy.deepcopy(reference), order) as model:
        assert_trains_alike(model, reference, loss=loss_of)

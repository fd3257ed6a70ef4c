"""GEMM work and memory, counted rather than timed."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from head_reference import Allocations, gemm_flops, problem
from leantrain_head import distillation_loss, linear_cross_entropy, linear_logits, token_logprobs
from leantrain_head._compat import peak_bytes
from leantrain_head._tiling import choose_tiling

TOKENS, WIDTH, CLASSES = 200, 24, 1000
GEMM = 2 * TOKENS * WIDTH * CLASSES
CHUNK_BYTES = 64 * CLASSES * 4


@pytest.mark.parametrize("trainable", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_only_needed_gradients_are_computed_or_allocated(trainable, reduction):
    hidden, weight, target, bias = problem((TOKENS,), WIDTH, CLASSES)
    tensors = [t.requires_grad_(flag) for t, flag in zip((hidden, weight, bias), trainable, strict=True)]

    def step():
        loss = linear_cross_entropy(
            hidden, weight, target, bias, reduction=reduction, chunk_bytes=CHUNK_BYTES
        )
        if any(trainable):
            loss.sum().backward()

    projections = 2 if reduction == "none" and any(trainable) else 1
    assert gemm_flops(step) == GEMM * (projections + trainable[0] + trainable[1])
    assert [t.grad is not None for t in tensors] == list(trainable)
    with Allocations() as allocations:
        step()
    assert allocations.sizes.count(weight.numel()) == trainable[1]
    assert (CLASSES in allocations.sizes) == trainable[2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_gemm_and_no_gradient_without_autograd(mode):
    args = problem((TOKENS,), WIDTH, CLASSES)
    with mode():
        assert gemm_flops(lambda: linear_cross_entropy(*args)) == GEMM
        assert (
            peak_bytes(lambda: linear_cross_entropy(*args, chunk_bytes=2**16), args[0].device)
            < args[1].nbytes
        )


def test_ignored_tokens_cost_no_gemm_work():
    hidden, weight, target, _ = problem((TOKENS,), WIDTH, CLASSES)
    target[::2] = -100
    assert gemm_flops(lambda: linear_cross_entropy(hidden, weight, target).backward()) == 3 * GEMM // 2


def test_a_limit_below_a_few_rows_cuts_the_vocabulary_at_the_price_of_one_gemm():
    hidden, weight, target, _ = problem((TOKENS,), WIDTH, CLASSES)
    step = lambda: linear_cross_entropy(hidden, weight, target, chunk_bytes=4 * CLASSES * 8).backward()  # noqa: E731
    assert gemm_flops(step) == 4 * GEMM


LIMIT = 2**21
LOSSES = {
    "mean": lambda h, w, t: linear_cross_entropy(h, w, t, chunk_bytes=LIMIT),
    "capped": lambda h, w, t: linear_cross_entropy(
        h, w, t, softcap=5, label_smoothing=0.1, chunk_bytes=LIMIT
    ),
    "entropy": lambda h, w, t: token_logprobs(h, w, t, entropy=True, chunk_bytes=LIMIT).entropy.sum(),
    "general": lambda h, w, t: torch.nn.functional.cross_entropy(
        linear_logits(h, w, chunk_bytes=LIMIT).relu(), t
    ),
    **{
        divergence: lambda h, w, t, divergence=divergence: distillation_loss(
            linear_logits(h, w, chunk_bytes=LIMIT),
            linear_logits(h.detach(), w.detach()),
            divergence=divergence,
        )
        for divergence in ("forward_kl", "reverse_kl", "jensen_shannon")
    },
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("tokens", "classes"), [(100, 2500), (1000, 2500), (100, 25000)])
def test_scratch_stays_near_the_limit(loss, tokens, classes):
    hidden, weight, target, _ = problem((tokens,), 32, classes)
    peak = peak_bytes(lambda: LOSSES[loss](hidden, weight, target).backward(), hidden.device)
    assert peak - hidden.nbytes - weight.nbytes < 1.25 * LIMIT


@given(
    tokens=st.integers(1, 10**6),
    classes=st.integers(1, 10**6),
    limit=st.integers(1024, 2**31),
    device=st.sampled_from(["cpu", "cuda"]),
    reads_twice=st.booleans(),
    in_place=st.booleans(),
)
def test_a_tiling_never_exceeds_its_limit(tokens, classes, limit, device, reads_twice, in_place):
    rows, columns, keeps_logits = choose_tiling(
        tokens,
        classes,
        torch.float32,
        torch.device(device),
        limit,
        reads_twice=reads_twice,
        in_place=in_place,
    )
    assert 1 <= rows <= tokens
    assert 1 <= columns <= classes
    assert rows * (classes if keeps_logits else columns) * 4 <= limit


def test_fake_tensors_of_a_size_that_would_not_fit():
    with FakeTensorMode():
        hidden, weight, target, _ = problem((32768,), 64, 262144, torch.bfloat16)
        linear_cross_entropy(hidden, weight, target).backward()
    assert (weight.grad.shape, weight.grad.dtype) == (weight.shape, torch.bfloat16)

"""GEMM work and memory, counted rather than timed."""

import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from head_reference import Allocations, gemm_flops, plain_scores, problem
from leantrain_head import distillation_loss, linear_cross_entropy, linear_logits, token_logprobs
from leantrain_head._compat import peak_bytes
from leantrain_head._fused import schedules
from leantrain_head._tiling import choose_tiling

TOKENS, WIDTH, CLASSES = 200, 24, 1000
GEMM = 2 * TOKENS * WIDTH * CLASSES


@pytest.mark.parametrize("trainable", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_only_needed_gradients_are_computed_or_allocated(trainable, reduction):
    hidden, weight, target, bias = problem((TOKENS,), WIDTH, CLASSES)
    tensors = [t.requires_grad_(flag) for t, flag in zip((hidden, weight, bias), trainable, strict=True)]

    def step():
        loss = linear_cross_entropy(hidden, weight, target, bias, reduction=reduction)
        if any(trainable):
            loss.sum().backward()

    assert gemm_flops(step) == GEMM * (1 + trainable[0] + trainable[1])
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


def test_a_limit_below_a_few_rows_cuts_the_vocabulary_at_the_price_of_one_gemm_at_most():
    hidden, weight, target, _ = problem((TOKENS,), WIDTH, CLASSES)
    step = lambda: linear_cross_entropy(hidden, weight, target, chunk_bytes=4 * CLASSES * 8).backward()  # noqa: E731
    assert 3.5 * GEMM < gemm_flops(step) < 4 * GEMM


@pytest.mark.parametrize("chunk_bytes", [2**16, 2**19])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "z_loss": 0.1}, {"reduction": "none"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_head_takes_two_gemms_at_any_memory(dtype, options, chunk_bytes):
    hidden, weight, target, _ = problem((TOKENS,), WIDTH, CLASSES, dtype)
    loss = lambda: linear_cross_entropy(hidden, weight.detach(), target, chunk_bytes=chunk_bytes, **options)  # noqa: E731
    assert gemm_flops(lambda: loss().sum().backward()) == 2 * GEMM


def test_memory_alone_buys_gemms_and_a_16_bit_head_has_no_fp32_copy():
    tokens, width, classes = 96, 48, 20_000
    hidden, weight, target, _ = problem((tokens,), width, classes, torch.bfloat16)
    gemms = []
    for limit in (2**18, 2**21, 2**22, 2**24):
        step = lambda: torch.autograd.grad(  # noqa: E731
            linear_cross_entropy(hidden, weight, target, chunk_bytes=limit),  # noqa: B023
            (hidden, weight),
        )
        assert peak_bytes(step, hidden.device) - weight.nbytes - hidden.nbytes < 1.1 * limit
        gemms.append(gemm_flops(step) / (2 * tokens * width * classes))
    assert 3.8 > gemms[0] > gemms[1] > gemms[2] > gemms[3] == 3


def test_the_weights_gradient_holds_the_tiles_of_a_short_batch():
    hidden, weight, target, _ = problem((32,), 32, 20_000)
    flops = gemm_flops(lambda: token_logprobs(hidden, weight, target, chunk_bytes=2**16).sum().backward())
    assert flops == 3 * 2 * 32 * 32 * 20_000


def test_forwards_that_wait_for_backward_hold_one_limit_together():
    hidden, weight, target, _ = problem((8, 64), 16, 8000)

    def by_rows(*_):
        return torch.stack(
            [token_logprobs(h, weight, t, chunk_bytes=LIMIT) for h, t in zip(hidden, target, strict=True)]
        )

    assert peak_bytes(by_rows, hidden.device) < weight.nbytes + 1.1 * LIMIT
    actual = torch.autograd.grad(by_rows().sum(), (hidden, weight))
    expected = torch.autograd.grad(plain_scores(hidden, weight, target)[0].sum(), (hidden, weight))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_what_waits_for_backward_goes_with_the_result():
    hidden, weight, target, _ = problem()
    logprobs = token_logprobs(hidden, weight, target)
    before = len(schedules._waiting[hidden.device])
    del logprobs
    assert len(schedules._waiting[hidden.device]) == before - 1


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
    in_place=st.booleans(),
    column_bytes=st.sampled_from([0, 64, 256]),
)
def test_a_tiling_never_exceeds_its_limit(tokens, classes, limit, device, in_place, column_bytes):
    rows, columns, slots = choose_tiling(
        tokens, classes, 4, limit, torch.device(device), in_place=in_place, column_bytes=column_bytes
    )
    assert 1 <= rows <= tokens
    assert 1 <= columns <= classes
    assert slots * rows * columns * 4 + columns * column_bytes <= limit


def test_fake_tensors_of_a_size_that_would_not_fit():
    with FakeTensorMode():
        hidden, weight, target, _ = problem((32768,), 64, 262144, torch.bfloat16)
        linear_cross_entropy(hidden, weight, target).backward()
    assert (weight.grad.shape, weight.grad.dtype) == (weight.shape, torch.bfloat16)


@pytest.mark.parametrize(("mib", "gemms"), [(4200, 3), (1024, 3.6), (256, 3.75)])
def test_the_gpu_path_at_the_size_of_a_real_head(mib, gemms, monkeypatch):
    pytest.importorskip("triton", minversion="3.4")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from traffic import cost_of

    shape, logits_bytes = (8192, 2304, 256000), 8192 * 256000 * 2
    cost, frozen = cost_of(*shape, mib * 2**20), cost_of(*shape, mib * 2**20, frozen=True)
    assert max(cost.scratch_bytes, frozen.scratch_bytes) <= mib * 2**20
    assert 3 <= cost.gemms <= gemms
    assert frozen.gemms == 2
    # Each tile that is projected is read once and written once.
    assert cost.other_bytes <= (cost.gemms - 2 + 0.35) * 2 * logits_bytes

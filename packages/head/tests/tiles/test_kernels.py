"""The Triton kernels: on a GPU if there is one, else in the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from head_reference import (
    DEVICE,
    Allocations,
    assert_matches,
    gemm_flops,
    plain_loss,
    plain_scores,
    problem,
    relative_error,
    with_gradients,
)
from leantrain_head import linear_cross_entropy, token_logprobs
from leantrain_head._tiles import engine
from leantrain_head._tiles.settings import Settings

pytest.importorskip("triton")
from leantrain_head._tiles import triton_tiles

pytestmark = [pytest.mark.version_sensitive, pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")]
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture
def kernels(monkeypatch):
    """Run the GPU's code path, with its half-precision GEMMs, on whatever device the tests use."""

    def with_kernels(device, dtype):
        return engine.TileEngine(
            dtype, *(getattr(triton_tiles, name) for name in engine.TileEngine._fields[1:])
        )

    monkeypatch.setattr(engine, "engine_for", with_kernels)
    if DEVICE.type == "cpu":
        # Small enough for several blocks and parts, in a vocabulary that the interpreter gets through.
        monkeypatch.setattr(triton_tiles, "SUMMARY_COLUMNS", 128)
        monkeypatch.setitem(triton_tiles.GRADIENT_CONFIG, "BLOCK_COLUMNS", 256)
        monkeypatch.setattr(triton_tiles, "_TARGET_PROGRAMS", 2)


EVERYTHING = {"label_smoothing": 0.1, "softcap": 3.0, "logit_scale": 0.7, "z_loss": 0.01}


@pytest.mark.parametrize(("tokens", "classes"), [(1, 127), (7, 129), (7, 1031), (70, 127)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("everything", [False, True])
def test_fp32_matches_fp64(kernels, tokens, classes, reduction, everything):
    hidden, weight, target, bias = problem((tokens,), 40, classes, masked=0.05, device=DEVICE)
    target[-1] = classes - 1
    options = {**EVERYTHING, "class_weight": torch.rand(classes, device=DEVICE)} if everything else {}
    args = hidden, weight, target, bias if everything else None
    assert_matches(linear_cross_entropy, plain_loss, *args, reduction=reduction, **options)


def test_a_cut_vocabulary_with_classes_ruled_out(kernels):
    hidden, weight, target, bias = problem((5,), classes=400, device=DEVICE)
    bias.data[:300] = -torch.inf
    args = hidden, weight, target % 100 + 300, bias
    assert_matches(linear_cross_entropy, plain_loss, *args, chunk_bytes=2048)


def test_logprobs_entropy_and_prediction(kernels):
    args = problem((9,), 40, 300, masked=0.2, device=DEVICE)
    options = {"temperature": 0.7, "softcap": 4.0}
    assert_matches(
        lambda *a: torch.stack(token_logprobs(*a, entropy=True, **options)[:2]),
        lambda *a: torch.stack(plain_scores(*a, **options)[:2]),
        *args,
    )
    assert token_logprobs(*args, prediction=True).prediction.equal(plain_scores(*args)[2])


def test_the_forward_of_logprobs_runs_no_separate_gemm_and_writes_no_logits(kernels):
    hidden, weight, target, _ = problem((64,), 8, 1031, device=DEVICE)
    assert gemm_flops(lambda: token_logprobs(hidden, weight, target)) == 0
    with Allocations() as allocations:
        token_logprobs(hidden, weight, target)
    assert max(allocations.sizes) < 64 * 1031 / 4


# The interpreter's bf16 dot product is wrong, and per-token losses are the ones that use it.
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [
        (torch.float16, "mean"),
        (torch.float16, "none"),
        (torch.bfloat16, "mean"),
        pytest.param(torch.bfloat16, "none", marks=needs_gpu),
    ],
)
def test_half_precision_is_as_accurate_as_eager(kernels, dtype, reduction, monkeypatch):
    if DEVICE.type == "cpu" and dtype == torch.bfloat16:  # the interpreter truncates where a GPU rounds
        monkeypatch.setattr(triton_tiles, "narrow", engine.TileEngine._field_defaults["narrow"])
    args = problem((24,), 32, 300, dtype, device=DEVICE)
    exact = with_gradients(plain_loss, *args, reduction=reduction, fp64=True)
    eager = with_gradients(plain_loss, *args, reduction=reduction)
    actual = with_gradients(linear_cross_entropy, *args, reduction=reduction)
    for got, plain, wanted in zip(actual, eager, exact, strict=True):
        assert relative_error(got, wanted) < 2 * relative_error(plain, wanted) + 1e-6


@pytest.mark.parametrize("size", [1, 2048, 2049])
def test_a_gradient_is_scaled_before_it_is_rounded(size):
    gradient, factor = 1e-8 * torch.randn(size, device=DEVICE), torch.tensor(2.0**20, device=DEVICE)
    assert triton_tiles.narrow(gradient, factor, torch.float16).equal((gradient * factor).half())


def test_fp16_tiles_keep_probabilities_below_fp16s_range(kernels):
    hidden, weight, target, bias = problem((4,), 8, 300, torch.float16, device=DEVICE)
    bias.data[100:] = -14
    args = hidden, weight * 0.1, target % 100, bias
    actual = with_gradients(lambda *a: 2.0**15 * linear_cross_entropy(*a), *args)[3]
    expected = with_gradients(lambda *a: 2.0**15 * plain_loss(*a), *args, fp64=True)[3]
    assert expected[100:].abs().max() / 2**15 < 2**-25
    assert relative_error(actual[100:], expected[100:]) < 1e-2


def test_bf16_gemms_add_up_in_fp32(monkeypatch):
    monkeypatch.setattr(engine, "engine_for", lambda device, dtype: engine.TileEngine(dtype))
    args = problem((16384,), 8, 64, torch.bfloat16)[:3]
    exact = with_gradients(plain_loss, *args, fp64=True)[2]
    one, many = (
        relative_error(with_gradients(linear_cross_entropy, *args, chunk_bytes=size)[2], exact)
        for size in (16384 * 64 * 2, 32 * 64 * 2)
    )
    assert many < 1.5 * one


def test_offsets_past_32_bits(kernels):
    # Row 2 starts at element 2**31. Only the pages that are touched take memory.
    tile = torch.empty(2**31 + 300, dtype=torch.float16, device=DEVICE).as_strided((3, 300), (2**30, 1))
    logits = torch.randn(3, 300, device=DEVICE).half()
    tile.copy_(logits)
    target, settings = torch.tensor([0, 5, 299], device=DEVICE), Settings(torch.float16)
    peak, total, at_target = triton_tiles.summarize(tile, target, None, settings)[:3]
    torch.testing.assert_close(peak + total.log(), logits.float().logsumexp(1))
    zero = torch.zeros_like(peak)
    softmax_only = torch.stack([peak, at_target, 1 / total, zero, zero, zero])
    triton_tiles.write_gradient(tile, target, None, softmax_only, settings)
    torch.testing.assert_close(tile.clone(), logits.float().softmax(1).half())


@needs_gpu
def test_32768_tokens_by_262144_classes_in_one_chunk():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    hidden, weight, target, _ = problem((32768,), 64, 262144, torch.bfloat16, device=DEVICE)
    linear_cross_entropy(hidden, weight, target, reduction="sum", chunk_bytes=2**34).backward()
    last = hidden[-64:].detach().float().requires_grad_()
    plain_loss(last, weight.detach().float(), target[-64:], reduction="sum").backward()
    assert relative_error(hidden.grad[-64:], last.grad) < 2e-2


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
)
def test_the_first_use_check_accepts_the_kernels_and_draws_no_random_numbers(dtype):
    state = torch.get_rng_state()
    assert engine.checked_kernels(DEVICE, dtype).uses_kernels
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_the_torch_path_takes_over_from_faulty_kernels(monkeypatch, fault):
    if fault == "wrong":
        monkeypatch.setattr(triton_tiles, "write_gradient", lambda tile, *_: tile.zero_())
    else:
        monkeypatch.setitem(sys.modules, triton_tiles.__name__, None)
    monkeypatch.setattr(engine, "engine_for", engine.checked_kernels)
    with pytest.warns(RuntimeWarning, match="slower torch path"):
        assert_matches(linear_cross_entropy, plain_loss, *problem(device=DEVICE))


@pytest.mark.repeat(when=lambda target, **_: target not in ("sm_90", "gfx942"))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "matrix_instruction", "shared_bytes"),
    [
        ("sm_80", "mma.sync", 99 << 10),
        ("sm_90", "wgmma", 227 << 10),
        ("gfx90a", "mfma", 64 << 10),
        ("gfx942", "mfma", 64 << 10),
        ("gfx1100", "wmma", 64 << 10),
        ("gfx1201", "wmma", 64 << 10),
    ],
)
def test_the_kernels_compile_ahead_of_time(target, matrix_instruction, shared_bytes, tmp_path):
    pytest.importorskip(
        "triton", minversion="3.4", reason="compile_kernels.py uses the compiler API of Triton 3.4"
    )
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    process = subprocess.run(
        [sys.executable, script, target], env=environment, capture_output=True, text=True
    )
    if "ROCm linker" in process.stderr:
        pytest.skip("this Triton needs ROCm's linker")
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout.splitlines()[-1])
    assert len(results) == 12
    for name, result in results.items():
        assert result["binary_bytes"] > 0
        assert result["shared_bytes"] <= shared_bytes, name
        # Hopper's wide block spills, and is still the faster one there.
        wide = (target, name) == ("sm_90", "projection_summary_kernel bf16 plain")
        assert result["spilled"] <= (512 if wide else 0), name
    assert matrix_instruction in results["projection_summary_kernel bf16 plain"]["assembly"]

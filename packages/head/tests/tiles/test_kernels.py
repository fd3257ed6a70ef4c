"""The Triton kernels: on a GPU if there is one, else in the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from devices import DEVICE
from gpu_arithmetic import compute_like_a_gpu
from head_reference import (
    assert_matches,
    plain_loss,
    plain_scores,
    problem,
    relative_error,
    with_gradients,
)
from leantrain_head import _tiles, linear_cross_entropy, token_logprobs
from leantrain_head._fused import schedules
from leantrain_head._tiles import engine
from leantrain_head._tiles.settings import Settings
from leantrain_head._tiles.tile import Running, Tile
from leantrain_head._tiling import Tiling

pytest.importorskip("triton")
from leantrain_head._tiles import race, triton_tiles

pytestmark = [pytest.mark.version_sensitive, pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")]
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture
def kernels(monkeypatch):
    """Run the GPU's code path, with its half-precision GEMMs, on whatever device the tests use."""
    monkeypatch.setattr(engine, "engine_for", lambda device, dtype: engine.unchecked_kernels(dtype))
    if DEVICE.type == "cpu":
        # Small enough for several parts and blocks, in a vocabulary that the interpreter gets through.
        monkeypatch.setitem(triton_tiles.PASS_CONFIG, "PART_COLUMNS", 256)
        monkeypatch.setitem(triton_tiles.GRADIENT_CONFIG, "BLOCK_COLUMNS", 256)
        monkeypatch.setitem(triton_tiles.MERGE_CONFIG, "BLOCK", 512)
        monkeypatch.setitem(triton_tiles.FINISH_CONFIG, "BLOCK", 512)
        compute_like_a_gpu(monkeypatch)


@pytest.fixture
def epilogue(kernels, monkeypatch):
    """Let our own GEMM win every race, and count its tiles."""
    pytest.importorskip("triton", minversion="3.4", reason="tensor descriptors")
    monkeypatch.setattr(race, "FEWEST_LOGITS", 0)
    monkeypatch.setattr(race, "_winners", {})
    monkeypatch.setattr(race, "_epilogue_wins", lambda *_: True)
    monkeypatch.setattr(
        triton_tiles, "absorb_in_epilogue", spy := Mock(wraps=triton_tiles.absorb_in_epilogue)
    )
    return spy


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


def as_is(hidden, weight, target):
    return hidden, weight, target


def extreme(hidden, weight, target):
    """Losses of several hundred, and peaks that rise from tile to tile."""
    return hidden * 40, weight * torch.linspace(0.1, 1, len(weight), device=DEVICE)[:, None], target


def far_below_zero(hidden, weight, target):
    hidden[:, 0], weight[:, 0] = 10, -12
    return hidden, weight, target


def confident(hidden, weight, target):
    return 4 * F.normalize(weight)[target], 4 * F.normalize(weight), target


def flat(hidden, weight, target):
    return hidden, weight / 16, target


def assert_as_accurate_as_eager(kind, dtype, **options):
    hidden, weight, target, _ = problem((16,), 8, 512, device=DEVICE)
    hidden, weight, target = kind(hidden.detach(), weight.detach(), target)
    args = hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), target
    rare = torch.bincount(target, minlength=len(weight)) == 0
    results = [
        with_gradients(function, *args, fp64=fp64, **options)
        for function, fp64 in ((linear_cross_entropy, False), (plain_loss, False), (plain_loss, True))
    ]
    # Where both round alike, either may be ahead by chance. A kept tile rounds rare classes once more.
    margins = {"loss": 1.01, "hidden": 1.1, "weight": 1.1, "rare classes": 1.3 if kind is flat else 1.1}
    for name, got, plain, wanted in zip(margins, *[(*each, each[2][rare]) for each in results], strict=True):
        assert relative_error(got, wanted) <= margins[name] * relative_error(plain, wanted) + 1e-6, name


def tiled(monkeypatch, rows, columns, slots):
    monkeypatch.setattr(schedules, "choose_tiling", lambda *_, **__: Tiling(rows, columns, slots))


# One tile; four, of which some are in the gradient, kept and projected again; and blocks of tokens as well.
@pytest.mark.repeat(
    when=lambda kind, tiling, dtype: tiling[1] != 128 or (dtype == torch.float16 and kind is not extreme)
)
@pytest.mark.parametrize("tiling", [(16, 512, 1), (16, 128, 1), (8, 256, 3)], ids=str)
@pytest.mark.parametrize("kind", [as_is, extreme, far_below_zero, confident, flat])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_accurate_as_eager(kernels, monkeypatch, dtype, kind, tiling):
    tiled(monkeypatch, *tiling)
    assert_as_accurate_as_eager(kind, dtype, reduction="sum")


@pytest.mark.parametrize(
    "options",
    [{"reduction": "none"}, {"label_smoothing": 0.1}, {"softcap": 3.0, "z_loss": 0.01}, EVERYTHING],
    ids=lambda options: "+".join(options),
)
def test_each_option_in_bf16(kernels, monkeypatch, options):
    tiled(monkeypatch, 16, 176, 1)
    assert_as_accurate_as_eager(as_is, torch.bfloat16, **options)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (as_is, torch.bfloat16, {"softcap": 3.0, "logit_scale": 0.7}),
        (extreme, torch.bfloat16, {}),
        (far_below_zero, torch.float16, {}),
    ],
)
def test_the_gemm_with_an_epilogue(epilogue, monkeypatch, kind, dtype, options):
    tiled(monkeypatch, 16, 272, 1)
    assert_as_accurate_as_eager(kind, dtype, reduction="sum", **options)
    assert epilogue.call_count > 1


@pytest.mark.parametrize("outcome", ["faster", "slower", "wrong"])
def test_that_gemm_is_used_only_if_it_is_right_and_wins_one_race(kernels, monkeypatch, outcome):
    pytest.importorskip("triton", minversion="3.4", reason="tensor descriptors")
    right = triton_tiles.absorb_in_epilogue
    wrong = lambda hidden, *others: right(2 * hidden, *others)  # noqa: E731
    monkeypatch.setattr(
        triton_tiles, "absorb_in_epilogue", ours := Mock(wraps=wrong if outcome == "wrong" else right)
    )
    monkeypatch.setattr(
        race,
        "milliseconds",
        lambda run, _: 1 + (run.func is ours) * (outcome == "slower") - (run.func is ours) / 2,
    )
    for name, value in {"FEWEST_LOGITS": 0, "_winners": {}, "_CHECKED_TOKENS": 3}.items():
        monkeypatch.setattr(race, name, value)
    assert_as_accurate_as_eager(as_is, torch.bfloat16)
    ours.reset_mock()
    linear_cross_entropy(*problem((2,), 8, 512, torch.bfloat16, device=DEVICE)[:3])
    assert ours.call_count == (outcome == "faster")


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
    args = problem((4096,), 8, 64, torch.bfloat16)[:3]
    exact = with_gradients(plain_loss, *args, fp64=True)[2]
    one, many = (
        relative_error(with_gradients(linear_cross_entropy, *args, chunk_bytes=size)[2], exact)
        for size in (2**24, 2**15)
    )
    assert many < 1.5 * one


def test_offsets_past_32_bits(kernels, monkeypatch):
    # Row 2 starts at element 2**31. Only the pages that are touched take memory.
    tile = torch.empty(2**31 + 300, dtype=torch.float16, device=DEVICE).as_strided((3, 300), (2**30, 1))
    logits = torch.randn(3, 300, device=DEVICE).half()
    tile.copy_(logits)
    tile = Tile(tile, 0, torch.tensor([0, 5, 299], device=DEVICE), None)
    monkeypatch.setattr(triton_tiles, "project", lambda *_: None)
    running = Running.first(logits, torch.float32, None, overwrites=True)
    summary, shift, _ = triton_tiles.absorb(logits, logits, None, tile, running, Settings(torch.float16))
    peak, total, at_target = summary[:3]
    torch.testing.assert_close(peak + total.log(), logits.float().logsumexp(1))
    zero = torch.zeros_like(peak)
    softmax_only = torch.stack([peak, at_target, 1 / total, zero, (at_target - peak).exp() / total, zero])
    triton_tiles.finish(tile, shift, softmax_only, logits, wholly=True)
    torch.testing.assert_close(tile.values.clone(), logits.float().softmax(1).half())
    tile.values.copy_(logits)
    softmax_only[4] = 0
    triton_tiles.write_gradient(tile, softmax_only, Settings(torch.float16))
    torch.testing.assert_close(tile.values.clone(), logits.float().softmax(1).half())


@needs_gpu
def test_32768_tokens_by_262144_classes_in_one_chunk():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    hidden, weight, target, _ = problem((32768,), 64, 262144, torch.bfloat16, device=DEVICE)
    linear_cross_entropy(hidden, weight, target, reduction="sum", chunk_bytes=2**34).backward()
    last = hidden[-64:].detach().float().requires_grad_()
    plain_loss(last, weight.detach().float(), target[-64:], reduction="sum").backward()
    assert relative_error(hidden.grad[-64:], last.grad) < 2e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_first_use_check_accepts_the_kernels_and_draws_no_random_numbers(dtype, monkeypatch):
    compute_like_a_gpu(monkeypatch)
    state = torch.get_rng_state()
    torch.set_default_dtype(dtype)
    try:
        assert engine.checked_kernels(DEVICE, dtype).uses_kernels
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_the_torch_path_takes_over_from_faulty_kernels(monkeypatch, fault):
    if fault == "wrong":
        monkeypatch.setattr(triton_tiles, "write_gradient", lambda tile, *_: tile.values.zero_())
    else:
        monkeypatch.setitem(sys.modules, triton_tiles.__name__, None)
        monkeypatch.delattr(_tiles, "triton_tiles")
    monkeypatch.setattr(engine, "engine_for", engine.checked_kernels)
    with pytest.warns(RuntimeWarning, match="slower torch path"):
        assert_matches(linear_cross_entropy, plain_loss, *problem(device=DEVICE))


@pytest.mark.repeat(when=lambda target, **_: target != "sm_90")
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
    assert len(results) == 14
    for name, result in results.items():
        assert result["binary_bytes"] > 0
        assert result["shared_bytes"] <= shared_bytes, name
        assert result["spilled"] == 0, name
    assert matrix_instruction in results["epilogue_kernel bf16 plain"]["assembly"]

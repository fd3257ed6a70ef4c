"""What only a GPU can show: the kernels behind whole models, inductor and side streams."""

import copy

import pytest
import torch

from devices import DEVICE
from head_reference import (
    CountedInductor,
    assert_matches,
    plain_loss,
    plain_scores,
    problem,
    relative_error,
    with_gradients,
)
from leantrain_head import linear_cross_entropy, token_logprobs, verify_head
from leantrain_head._tiles import engine
from tiny_models import (
    LINEAR_HEADS,
    Normalised,
    assert_same_step,
    batch_of,
    chunked_copy,
    step,
    tiny,
    with_head,
)

pytestmark = [
    pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU"),
    pytest.mark.filterwarnings("error:leantrain_head cannot use its Triton kernels"),
]


def gpu_batch(length=40):
    return {name: tensor.to(DEVICE) for name, tensor in batch_of(length).items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_are_in_use(dtype):
    assert engine.engine_for(torch.device("cuda", 0), dtype).uses_kernels


@pytest.mark.parametrize("kind", ["plain", "soft-capped", "multiplied", "biased", "general"])
def test_a_chunked_model(kind):
    reference = (
        with_head(Normalised) if kind == "general" else tiny(LINEAR_HEADS[kind][0], **LINEAR_HEADS[kind][1])
    )
    reference.to(DEVICE)
    assert_same_step(chunked_copy(reference), reference, gpu_batch())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_under_autocast_is_as_accurate_as_stock(dtype):
    stock, batch = tiny("gemma2").to(DEVICE), gpu_batch()
    exact = step(copy.deepcopy(stock), batch)[1]
    with torch.autocast("cuda", dtype):
        actual, plain = step(chunked_copy(stock), batch)[1], step(stock, batch)[1]
    for name, wanted in exact.items():
        assert relative_error(actual[name], wanted) < 2 * relative_error(plain[name], wanted), name


def test_the_verdict_measures_gpu_memory():
    verdict = verify_head(chunked_copy(tiny().to(DEVICE)), gpu_batch(400))
    assert verdict.exact
    assert verdict.chunked
    assert 0 < verdict.peak_bytes < verdict.reference_peak_bytes


def test_one_whole_graph_serves_every_length():
    backend = CountedInductor()
    compiled = torch.compile(linear_cross_entropy, backend=backend, fullgraph=True, dynamic=True)
    for length in (3, 17, 64, 300):
        assert_matches(compiled, plain_loss, *problem((2, length), masked=0.3, device=DEVICE), softcap=5.0)
    assert len(backend.graphs) == 1


def test_cuda_graphs_leave_the_loss_out_and_follow_a_changing_mask():
    compiled = torch.compile(linear_cross_entropy, mode="reduce-overhead")
    for masked in (0.0, 0.2, 0.5, 0.8, 0.1):
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(compiled, plain_loss, *problem(masked=masked, device=DEVICE))


def test_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_matches(linear_cross_entropy, plain_loss, *problem((700,), 64, 5003, device=DEVICE))


@pytest.mark.parametrize("epilogue", [False, True])
@pytest.mark.parametrize(("classes", "chunk_bytes"), [(50257, 2**27), (65536, 2**27), (65536, 2**30)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "reference"),
    [(linear_cross_entropy, plain_loss), (token_logprobs, lambda *args: plain_scores(*args)[0])],
)
def test_real_sizes_are_as_accurate_as_eager(
    function, reference, dtype, classes, chunk_bytes, epilogue, monkeypatch
):
    from leantrain_head._tiles import race

    monkeypatch.setattr(race, "FEWEST_LOGITS", 0)
    monkeypatch.setattr(race, "_winners", {})
    monkeypatch.setattr(race, "_epilogue_wins", lambda *_: epilogue)
    args = problem((3001,), 768, classes, dtype, masked=0.1, device=DEVICE)
    exact = with_gradients(reference, *args, fp64=True)
    eager = with_gradients(reference, *args)
    actual = with_gradients(function, *args, chunk_bytes=chunk_bytes)
    for got, plain, wanted in zip(actual, eager, exact, strict=True):
        assert relative_error(got, wanted) < 1.1 * relative_error(plain, wanted) + 1e-5

"""What only an accelerator can show: whole models there, 16-bit GEMMs, side streams and the kernels."""

import copy

import pytest
import torch

from devices import DEVICE, IS_SIMULATED, module, needs_cuda
from head_reference import (
    CountedInductor,
    assert_matches,
    plain_loss,
    plain_scores,
    problem,
    relative_error,
    with_gradients,
)
from leantrain_head import _compat, _counting, _precision, linear_cross_entropy, token_logprobs, verify_head
from leantrain_head._fused import schedules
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
from trl_runs import assert_same_run, build

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.filterwarnings("error:leantrain_head cannot use its Triton kernels"),
]


def batch_there(length=40):
    return {name: tensor.to(DEVICE) for name, tensor in batch_of(length).items()}


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_are_in_use(dtype):
    assert engine.engine_for(torch.device("cuda", 0), dtype).uses_kernels


@pytest.mark.parametrize("kind", ["plain", "soft-capped", "multiplied", "biased", "general"])
def test_a_chunked_model(kind):
    reference = (
        with_head(Normalised) if kind == "general" else tiny(LINEAR_HEADS[kind][0], **LINEAR_HEADS[kind][1])
    )
    reference.to(DEVICE)
    assert_same_step(chunked_copy(reference), reference, batch_there())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_under_autocast_is_as_accurate_as_stock(dtype):
    stock, batch = tiny("gemma2").to(DEVICE), batch_there()
    exact = step(copy.deepcopy(stock), batch)[1]
    with torch.autocast(DEVICE.type, dtype):
        actual, plain = step(chunked_copy(stock), batch)[1], step(stock, batch)[1]
    for name, wanted in exact.items():
        assert relative_error(actual[name], wanted) < 2 * relative_error(plain[name], wanted), name


def test_the_verdict_measures_the_devices_memory():
    verdict = verify_head(chunked_copy(tiny().to(DEVICE)), batch_there(400))
    assert verdict.exact
    assert verdict.chunked
    assert 0 < verdict.peak_bytes < verdict.reference_peak_bytes


def test_one_whole_graph_serves_every_length():
    backend = CountedInductor()
    compiled = torch.compile(linear_cross_entropy, backend=backend, fullgraph=True, dynamic=True)
    for length in (3, 17, 64, 300):
        assert_matches(compiled, plain_loss, *problem((2, length), masked=0.3, device=DEVICE), softcap=5.0)
    assert len(backend.graphs) == 1


@needs_cuda
def test_cuda_graphs_leave_the_loss_out_and_follow_a_changing_mask():
    compiled = torch.compile(linear_cross_entropy, mode="reduce-overhead")
    for masked in (0.0, 0.2, 0.5, 0.8, 0.1):
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(compiled, plain_loss, *problem(masked=masked, device=DEVICE))


def test_on_a_side_stream():
    with module.stream(module.Stream()):
        assert_matches(linear_cross_entropy, plain_loss, *problem((700,), 64, 5003, device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("torch_has", ["addmm", "mm alone", "neither"])
def test_half_precision_is_as_accurate_as_eager_whichever_gemms_give_fp32(dtype, torch_has, monkeypatch):
    def refuse(*_):
        raise RuntimeError("self and mat2 must have the same dtype")

    ways = ["_mixed_addmm", "_mixed_mm_and_add"]
    missing = {"addmm": 0, "mm alone": 1, "neither": 2}[torch_has]
    for name in ways[:missing]:
        monkeypatch.setattr(_compat.tensors, name, refuse)
    for user in (engine, _precision):
        monkeypatch.setattr(user, "mixed_gemm", _compat.mixed_gemm.__wrapped__)
    if IS_SIMULATED:
        expected = getattr(_compat.tensors, ways[missing]) if missing < 2 else None
        assert engine.mixed_gemm(DEVICE, dtype) is expected
    args = problem((300,), 64, 2003, dtype, masked=0.1, device=DEVICE)
    # Without such GEMMs, a bf16 gradient is rounded twice: in each tile, and at the end.
    margin = 2**0.5 if (torch_has, dtype) == ("neither", torch.bfloat16) else 1.1
    assert_as_accurate_as_eager(linear_cross_entropy, plain_loss, args, 2**17, margin)


def assert_as_accurate_as_eager(function, reference, args, chunk_bytes, margin=1.1):
    exact = with_gradients(reference, *args, fp64=True)
    eager = with_gradients(reference, *args)
    actual = with_gradients(function, *args, chunk_bytes=chunk_bytes)
    for got, plain, wanted in zip(actual, eager, exact, strict=True):
        assert relative_error(got, wanted) < margin * relative_error(plain, wanted) + 1e-5


@needs_cuda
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
    assert_as_accurate_as_eager(function, reference, args, chunk_bytes)


@pytest.fixture
def events(monkeypatch):
    """Lists the sweeps over the classes, and the host's waits for the count of labels."""

    def logged(name, function):
        return lambda *args, **options: (log.append(name), function(*args, **options))[1]

    log = []
    monkeypatch.setattr(_counting._OnItsWay, "wait", logged("wait", _counting._OnItsWay.wait))
    monkeypatch.setattr(schedules, "blank_summary", logged("sweep", schedules.blank_summary))
    return log


def test_the_sweep_is_queued_before_the_true_count_is_awaited(events):
    reference, batch = tiny().to(DEVICE), batch_there()
    batch["labels"][:, 0] = 1
    chunked_copy(reference)(**batch).loss.backward()
    assert events == ["wait", "sweep", "wait"]  # the first for labels that were counted before the blocks


@pytest.mark.parametrize("drops", [0, 5])
def test_a_loss_that_counts_other_tokens_is_exact_and_guessed_wrongly_only_once(events, drops):
    def loss_function(logits, labels, **_):
        labels = labels.where(torch.arange(labels.shape[1], device=DEVICE) >= drops, -100)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    reference, batch = tiny().to(DEVICE), batch_there()
    reference.loss_function, batch["labels"][:, :5] = loss_function, 1
    assert_same_step(model := chunked_copy(reference), reference, batch)
    assert events.count("sweep") > 1
    events.clear()
    model(**batch)
    assert events.count("sweep") == 1


def test_a_bad_label_is_named_also_after_a_guess(events):
    batch = batch_there()
    batch["labels"][0, -1] = 10**6
    with pytest.raises(IndexError, match="target holds 1000000"):
        chunked_copy(tiny().to(DEVICE))(**batch)


def test_the_race_of_the_kernels_waits_for_the_device():
    pytest.importorskip("triton")
    from leantrain_head._tiles import race

    ones, copies = torch.ones(3, device=DEVICE), []
    assert race.milliseconds(lambda: copies.append(ones.to("cpu", non_blocking=True)), ones.device) > 0
    assert copies[-1].tolist() == [1, 1, 1]


@pytest.mark.simulated
def test_running_out_of_memory_is_not_taken_for_a_missing_gemm():
    _compat.mixed_gemm.cache_clear()
    torch.sim.limits[0].failing_allocation = 2  # The first two are the operands.
    with pytest.raises(torch.OutOfMemoryError):
        _compat.mixed_gemm(DEVICE, torch.float16)
    torch.sim.limits[0].failing_allocation = -1
    assert _compat.mixed_gemm(DEVICE, torch.float16)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_under_trl(kind, events, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(torch.empty(0, device=DEVICE).device))
    trainer = assert_same_run(lambda: build(kind, use_cpu=False))
    assert trainer.model.device.type == DEVICE.type
    assert "sweep" in events

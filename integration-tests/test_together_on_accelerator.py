"""What only an accelerator can show of the packages together: half precision, a full device and ranks.

CUDA graphs and the tuner's kernels need a real GPU.
"""

import contextlib
import copy
import gc

import pytest
import torch
import torch.distributed as dist
import transformers

from devices import DEVICE, ON_GPU, allocator_capped_at, needs_cuda
from fsdp_models import assert_trains_alike, each_mode
from leantrain_compile import compile_model, compile_report
from leantrain_fsdp import clip_grad_norm_, load_checkpoint, save_checkpoint, shard
from leantrain_gemm import tuning, tuning_report
from leantrain_gemm._gemm import run_default
from leantrain_gemm._tuning import trial
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy, limit_memory, memory_report, policy_report
from processes import on_all_devices

pytestmark = pytest.mark.accelerator
BACKEND = "inductor" if ON_GPU else "aot_eager"
CLASSES = 4099


def llama(layers=3):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=CLASSES, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


def compile_blocks(model, **options):
    return compile_model(model, backend=BACKEND, whole_model=False, strict=True, **options)


def lean(model, compiled=False):
    apply_policy(chunk_head(model, chunk_bytes=2**20).model.layers, Policy.save_gemms())
    return compile_blocks(model) if compiled else model


def loss_and_gradient(model, ids, dtype=None):
    """The gradient is one vector. fp16 runs under a loss scaler."""
    torch.compiler.cudagraph_mark_step_begin()
    model.zero_grad()
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16, init_scale=2**12)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_as_accurate_as_stock(model, stock, dtype, lengths, context=contextlib.nullcontext):
    exact = copy.deepcopy(stock).double()
    for length in lengths:
        ids = torch.randint(CLASSES, (2, length), device=DEVICE)
        (wanted_loss, wanted), (_, plain) = (
            loss_and_gradient(exact, ids),
            loss_and_gradient(stock, ids, dtype),
        )
        with context():
            loss, ours = loss_and_gradient(model, ids, dtype)
        assert loss == pytest.approx(wanted_loss, abs=torch.finfo(dtype).eps), length
        assert (ours - wanted).norm() < 1.5 * (plain - wanted).norm(), length


def assert_cuda_graphs_were_recorded():
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.repeat(
    when=lambda packages, mode, dtype: (mode, dtype) != ("eager", torch.bfloat16) and "+" not in packages
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("packages", "mode"),
    [
        pytest.param(packages, mode, marks=[needs_cuda] * (mode == "cuda_graphs" or packages == "gemm"))
        for packages in ("head", "policy", "limit", "gemm", "nothing_else", "head+limit+gemm")
        for mode in ("eager", "compiled", "cuda_graphs")
        if (packages, mode) != ("nothing_else", "eager")
    ],
)
def test_half_precision(packages, mode, dtype, tmp_path, monkeypatch):
    is_tuned = "gemm" in packages and DEVICE.type == "cuda"
    # One Triton kernel stays, since each costs a compilation. It wins against a slowed default.
    monkeypatch.setenv(
        "LEANTRAIN_GEMM_EXCLUDE", "triton.*.128x*,triton.*.256x*,triton.*.64x128x*,*blas*,tunableop"
    )
    monkeypatch.setenv("LEANTRAIN_GEMM_MAX_TUNING_ITERATIONS", "100")
    monkeypatch.setattr(trial, "run_default", lambda gemm: (torch.cuda._sleep(10**6), run_default(gemm)))
    stock = llama().to(DEVICE)
    model = copy.deepcopy(stock)
    if "head" in packages:
        chunk_head(model, chunk_bytes=2**20)
    if "policy" in packages:
        apply_policy(model.model.layers, Policy.save_gemms())
    if mode != "eager":
        compile_blocks(model, mode="reduce-overhead" if mode == "cuda_graphs" else None)
    if "limit" in packages:
        limit_memory(model)
    context = (lambda: tuning(tmp_path / "gemm.csv")) if is_tuned else contextlib.nullcontext
    # A CUDA graph is recorded on the second call of a shape. Each new shape would be tuned.
    lengths = (96, 96, 96, 96) if is_tuned else (96, 96, 96, 96, 200, 131)
    assert_as_accurate_as_stock(model, stock, dtype, lengths, context)

    if "policy" in packages:
        ids = torch.randint(CLASSES, (2, 96), device=DEVICE)
        report = policy_report(model, model.model.layers, lambda: loss_and_gradient(model, ids, dtype))
        assert {decision.saved for decision in report.blocks[0]} == {True, False}
    if "limit" in packages:
        assert {row.recomputed for row in memory_report(model).rows} == {0}
    if is_tuned:
        assert str(dtype)[6:] in {line.problem.dtype for line in tuning_report().lines if line.choice}
        assert any(line.choice.startswith("triton") for line in tuning_report().lines)
    if mode != "eager":
        assert len(compile_report(model).compiled_blocks) == 3
    if mode == "cuda_graphs":
        assert_cuda_graphs_were_recorded()


@needs_cuda
@pytest.mark.parametrize("policy", [False, True])
def test_blocks_that_share_cuda_graphs_keep_what_each_saved(policy):
    stock = llama().cuda()
    model = lean(copy.deepcopy(stock)) if policy else copy.deepcopy(stock)
    compile_model(model, whole_model=False, strict=True, mode="reduce-overhead")
    assert_as_accurate_as_stock(model, stock, torch.bfloat16, (96, 96, 96, 96, 128, 96, 128, 128))
    assert_cuda_graphs_were_recorded()


@needs_cuda
def test_the_results_of_blocks_that_share_cuda_graphs_outlast_an_evaluation():
    stock, ids = llama().cuda().eval(), torch.randint(CLASSES, (2, 96), device="cuda")
    model = compile_model(copy.deepcopy(stock), whole_model=False, strict=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            ours, plain = (each(ids, use_cache=False, output_hidden_states=True) for each in (model, stock))
            torch.testing.assert_close(ours.hidden_states, plain.hidden_states, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch does not tell the allocator's cap")
@pytest.mark.repeat(when=lambda compiled: compiled)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_limit_fits_a_capped_allocator_where_stock_runs_out(compiled):
    def train(transform):
        torch.manual_seed(0)
        model, losses = transform(llama(layers=32 if ON_GPU else 8).to(DEVICE)), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for length in (500, 512, 100, 512, 400, 1536, 512, 1536, 1536, 64):
            ids = torch.randint(CLASSES, (16, length) if ON_GPU else (2, length // 4)).to(DEVICE)
            (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def limited(model):
        chunk_head(model, chunk_bytes=2**25 if ON_GPU else 2**20)
        return limit_memory(compile_blocks(model) if compiled else model, model.model.layers)

    with allocator_capped_at(2 * 2**30 if ON_GPU else 80 * 2**20):
        with pytest.raises(torch.OutOfMemoryError):
            train(lambda model: model)
        gc.collect()
        losses = train(limited)
    assert losses == pytest.approx(train(lambda model: model), rel=1e-3)


def loss_of(model, ids):
    ids = ids.repeat(20)[:96].roll(len(ids)).view(2, 48).to(next(model.parameters()).device)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


@pytest.mark.repeat(when=lambda mode, built_on: mode != "fsdp2" and built_on != "cpu")
@pytest.mark.parametrize("built_on", [DEVICE.type, "cpu"])
@each_mode
@on_all_devices
def test_sharding_on_all_ranks(mode, built_on):
    reference = llama()
    model = lean(copy.deepcopy(reference).to(built_on), compiled=built_on != "cpu")
    model = shard(model, model.model.layers, mode=mode)
    assert {parameter.device.type for parameter in model.parameters()} == {DEVICE.type}
    assert_trains_alike(model, reference, loss=loss_of)


@each_mode
@on_all_devices
def test_resuming_on_all_ranks(mode, tmp_path):
    def build():
        model = llama().to(DEVICE)
        model = shard(model, model.model.layers, mode=mode, param_dtype=torch.bfloat16)
        return model, torch.optim.AdamW(model.parameters(), 1e-3)

    def train(model, optimizer):
        (loss := loss_of(model, torch.arange(7 + dist.get_rank()))).backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    saved, resumed = build(), build()
    first = train(*saved)
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *resumed)
    expected = [train(*saved) for _ in range(2)]
    assert [train(*resumed) for _ in range(2)] == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < first

"""What only a GPU can show of the packages together: half precision, CUDA graphs and NCCL."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

from fsdp_models import assert_trains_alike, each_mode
from leantrain_compile import compile_model, compile_report
from leantrain_fsdp import clip_grad_norm_, load_checkpoint, save_checkpoint, shard
from leantrain_gemm import tuning, tuning_report
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy
from processes import on_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_all_gpus = on_ranks(torch.cuda.device_count(), "nccl")
CLASSES = 4099


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=CLASSES, **sizes))


def lean(model, compiled=False, **options):
    apply_policy(chunk_head(model, chunk_bytes=2**20).model.layers, Policy.save_gemms())
    return compile_model(model, whole_model=False, strict=True, **options) if compiled else model


def gradient_of(model, ids, dtype=None):
    """As one vector. fp16 runs under a loss scaler."""
    torch.compiler.cudagraph_mark_step_begin()
    model.zero_grad()
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16, init_scale=2**12)
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_as_accurate_as_stock(model, stock, dtype, lengths):
    exact = copy.deepcopy(stock).double()
    for length in lengths:
        ids = torch.randint(CLASSES, (2, length), device="cuda")
        wanted = gradient_of(exact, ids)
        ours, plain = ((gradient_of(each, ids, dtype) - wanted).norm() for each in (model, stock))
        assert ours < 1.5 * plain, length


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_half_precision(compiled, dtype):
    stock = llama().cuda()
    model = lean(copy.deepcopy(stock), compiled)
    assert_as_accurate_as_stock(model, stock, dtype, (96, 200, 131))
    assert not compiled or len(compile_report(model).compiled_blocks) == 3


@pytest.mark.parametrize("policy", [False, True])
def test_blocks_that_share_cuda_graphs_keep_what_each_saved(policy):
    stock = llama().cuda()
    model = lean(copy.deepcopy(stock)) if policy else copy.deepcopy(stock)
    compile_model(model, whole_model=False, strict=True, mode="reduce-overhead")
    assert_as_accurate_as_stock(model, stock, torch.bfloat16, (96, 96, 96, 96, 128, 96, 128, 128))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_the_results_of_blocks_that_share_cuda_graphs_outlast_an_evaluation():
    stock, ids = llama().cuda().eval(), torch.randint(CLASSES, (2, 96), device="cuda")
    model = compile_model(copy.deepcopy(stock), whole_model=False, strict=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            ours, plain = (each(ids, use_cache=False, output_hidden_states=True) for each in (model, stock))
            torch.testing.assert_close(ours.hidden_states, plain.hidden_states, rtol=1e-3, atol=1e-3)


def test_tuning_under_the_others(tmp_path, monkeypatch):
    monkeypatch.setenv("LEANTRAIN_GEMM_EXCLUDE", "triton.*x128*")  # each costs a compilation
    stock = llama().cuda()
    model = lean(copy.deepcopy(stock), compiled=True)
    ids = torch.randint(CLASSES, (2, 96), device="cuda")
    wanted = gradient_of(stock, ids, torch.bfloat16)
    with tuning(tmp_path / "gemm.csv"):
        for _ in range(2):
            assert (gradient_of(model, ids, torch.bfloat16) - wanted).norm() < 0.02 * wanted.norm()
    assert {line.problem.dtype for line in tuning_report().lines if line.choice} >= {"bfloat16"}


def loss_of(model, ids):
    ids = ids.repeat(20)[:96].roll(len(ids)).view(2, 48).to(next(model.parameters()).device)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


@pytest.mark.parametrize("built_on", ["cuda", "cpu"])
@each_mode
@on_all_gpus
def test_sharding_over_nccl(mode, built_on):
    reference = llama()
    model = lean(copy.deepcopy(reference).to(built_on), compiled=built_on == "cuda")
    model = shard(model, model.model.layers, mode=mode)
    assert {parameter.device.type for parameter in model.parameters()} == {"cuda"}
    assert_trains_alike(model, reference, loss=loss_of)


@each_mode
@on_all_gpus
def test_resuming_over_nccl(mode, tmp_path):
    def build():
        model = llama().cuda()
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

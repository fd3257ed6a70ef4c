"""Sharding with checkpointing and torch.compile: the gradients, and what really ran."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils import checkpoint as torch_checkpoint

from fsdp_models import (
    FSDP1,
    FSDP2,
    TRACED,
    Block,
    Model,
    assert_same_gradients,
    assert_trains_alike,
    backward_in_one_process,
    batch,
    call_each,
    count,
    each_mode,
    local_loss,
    pair,
    step_of,
    wrappers,
)
from leantrain_fsdp import full_state_dict, shard, trace_report
from processes import on_ranks

checkpoint = functools.partial(torch_checkpoint.checkpoint, use_reentrant=False)


def parts(model):
    for block in model.blocks:
        block.mlp = checkpoint_wrapper(block.mlp)


class Checkpointed(Block):
    def forward(self, x, table):
        return checkpoint(super().forward, x, table)


def function(model):
    for block in model.blocks:
        block.__class__ = Checkpointed


def selective(model):
    saved = [torch.ops.aten.addmm.default]
    contexts = functools.partial(torch_checkpoint.create_selective_checkpoint_contexts, saved)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block, context_fn=contexts)


def call_in_pairs(blocks, x, table):
    for start in range(0, len(blocks), 2):
        x = checkpoint(call_each, [blocks[start], blocks[start + 1]], x, table)
    return x


def pairs(model):
    model.call = call_in_pairs


def gelus_in_backward(model):
    loss = local_loss(model, batch())
    with torch.profiler.profile() as profile:
        loss.backward()
    model.zero_grad()
    gelus = [event for event in profile.events() if event.name == "aten::gelu"]
    return sum(not any(child in gelus for child in event.cpu_children) for event in gelus)


@pytest.mark.parametrize("style", [wrappers, parts, function, selective, pairs])
@each_mode
@on_ranks()
def test_eager_checkpointing(mode, style):
    model, reference = pair(mode, prepare=style)
    assert gelus_in_backward(model) >= 4
    report = trace_report(step_of(model))
    assert (report.graphs, report.eager_checkpoints) == (0, 2 if style is pairs else 4)
    assert count(report, "reduce_scatter") == 5
    backward_in_one_process(reference)
    assert_same_gradients(model, reference)


ANOTHER_STYLE = {"fsdp2": selective, "traced": parts, "fsdp1": function}


def compile_blocks(model, backend="aot_eager"):
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)


@pytest.mark.repeat(when=lambda mode, style: style not in (wrappers, ANOTHER_STYLE[mode]))
@pytest.mark.parametrize(
    "style", [pytest.param(wrappers, marks=pytest.mark.version_sensitive), parts, function, selective]
)
@each_mode
@on_ranks()
def test_four_compiled_blocks_are_four_regions_and_four_groups(mode, style):
    def prepare(model):
        style(model)
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(block, backend="aot_eager", fullgraph=True)

    model, reference = pair(mode, prepare=prepare)
    report = trace_report(step_of(model))
    assert report.graphs == (1 if torch.__version__ >= "2.5" else 4)
    assert (report.graph_breaks, report.compiled_checkpoints, report.eager_checkpoints) == ([], 4, 0)
    assert count(report, "all_gather", "forward") == count(report, "reduce_scatter") == 1 + 4
    assert count(report, "all_gather", "backward") == 4
    backward_in_one_process(reference)
    assert_same_gradients(model, reference)
    assert gelus_in_backward(model) == 4


def nothing(model):
    pass


@pytest.mark.repeat(when=lambda style, **_: style in (parts, selective, pairs))
@pytest.mark.parametrize(
    ("style", "regions"),
    [
        pytest.param(nothing, 0, marks=pytest.mark.version_sensitive),
        (wrappers, 2),
        (parts, 2),
        (selective, 2),
        (pairs, 1),
    ],
)
@pytest.mark.parametrize("mode", [TRACED])
@on_ranks()
def test_traced_is_one_graph_that_gathers_again_in_backward(mode, style, regions):
    model, reference = pair(mode, Model(depth=2), style)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    report = trace_report(step_of(compiled))
    assert (report.graphs, report.compiled_checkpoints, report.eager_checkpoints) == (1, regions, 0)
    assert [count(report, "all_gather", phase) for phase in ("forward", "backward")] == [3, 2]
    backward_in_one_process(reference)
    assert_same_gradients(model, reference)
    assert gelus_in_backward(compiled) == (2 if regions else 0)


@pytest.mark.repeat
@pytest.mark.parametrize("mode", [TRACED])
@on_ranks()
def test_inductor_sends_what_fsdp2_does_on_ranks_with_other_lengths_and_cache_warmth(mode):
    eager = trace_report(step_of(pair("fsdp2", Model(depth=1))[0]))
    model, reference = pair(mode, Model(depth=1), wrappers)
    model.compile(fullgraph=True)
    report = trace_report(step_of(model))
    assert (report.graphs, report.compiled_checkpoints, report.collectives) == (1, 1, eager.collectives)
    backward_in_one_process(reference)
    assert_same_gradients(model, reference)
    if dist.get_rank() == 0:
        torch.compiler.reset()
    assert_trains_alike(model, reference)


@each_mode
@on_ranks()
def test_weights_can_stay_gathered_for_backward(mode):
    model, _ = pair(mode, Model(depth=1), reshard_after_forward=False)
    run = torch.compile(model, backend="aot_eager") if mode == "traced" else model
    assert count(trace_report(step_of(run)), "all_gather", "backward") == 0


@pytest.mark.parametrize("style", [wrappers, pairs])
@each_mode
@on_ranks()
def test_checkpointing_changes_no_gradient_in_bf16_with_an_fp32_table(mode, style):
    states, plain = [], Model()
    for prepare in (nothing, style):
        model, _ = pair(mode, copy.deepcopy(plain), prepare, param_dtype=torch.bfloat16)
        step_of(model)()
        torch.optim.SGD(model.parameters(), 1.0).step()
        states.append(full_state_dict(model))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@torch.compile(backend="aot_eager")
def activation(x):
    return x.sin() * x


class Rows(torch.nn.Linear):
    def forward(self, x, table):
        return x + activation(super().forward(x[:1].expand(self.rows, -1))).mean(0)


@each_mode
@on_ranks()
def test_two_blocks_pass_five_then_nine_rows_to_one_compiled_function(mode):
    model = Model(depth=0)
    for rows in (5, 9):
        model.blocks.append(Rows(15, 15))
        model.blocks[-1].rows = rows
    assert_trains_alike(*pair(mode, model, wrappers))


@pytest.mark.version_sensitive
@pytest.mark.parametrize("mode", [FSDP2, FSDP1])
@on_ranks()
def test_shard_checkpoint_compile_is_refused(mode):
    model, _ = pair(mode)
    wrappers(model)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend="aot_eager")
    with pytest.raises(RuntimeError, match="Checkpoint each block, compile it, and then call shard"):
        step_of(model)()


@pytest.mark.version_sensitive
@on_ranks()
def test_flat_parameters_work_eagerly_and_are_refused_under_compile():
    model, reference = pair("fsdp1", prepare=wrappers, use_orig_params=False)
    assert_trains_alike(model, reference)
    with pytest.raises((RuntimeError, AssertionError), match="use_orig_params=True"):
        step_of(torch.compile(model, backend="aot_eager"))()
    with pytest.raises(ValueError, match="use_orig_params=True"):
        pair("fsdp1", prepare=compile_blocks, use_orig_params=False)


@pytest.mark.repeat(when=lambda mode: mode != "fsdp2")
@each_mode
@on_ranks()
def test_lora_on_a_transformers_model_with_its_own_checkpointing(mode):
    config = transformers.LlamaConfig(
        vocab_size=37, hidden_size=16, intermediate_size=25, num_hidden_layers=2, num_attention_heads=4,
        tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    layers = model.model.layers
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False))
    reference = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if mode == "traced":
        model.disable_input_require_grads()  # its hook is a graph break
    model = shard(model, layers, mode=mode)

    def loss(model, ids):
        return model(input_ids=ids[None], labels=ids[None]).loss

    assert_trains_alike(model, reference, loss=loss)
    for part in [model] if mode == "traced" else [getattr(layer, "module", layer) for layer in layers]:
        part.compile(backend="aot_eager", fullgraph=mode == "traced")
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        report = trace_report(lambda: loss(model, batch()).backward())
    assert (report.graphs, report.compiled_checkpoints) == (1, 2), str(report)
    backward_in_one_process(reference, loss)
    assert_same_gradients(model, reference, 1e-4)


@pytest.mark.slow
@pytest.mark.version_sensitive
@pytest.mark.parametrize("mode", [TRACED])
@on_ranks()
def test_overlap_scheduling_runs_or_names_the_version(mode):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    reference, x = copy.deepcopy(model), torch.randn(2, 4, 8)
    if torch.__version__ < "2.16":
        with pytest.raises(RuntimeError, match=r"on a CPU 2.16"):
            shard(model, model, mode=mode, overlap=True)
        return
    from torch._inductor.fx_passes.overlap_scheduling import OverlapScheduler

    settings = {
        "aten_distributed_optimizations.enable_overlap_scheduling": False,
        "force_disable_caches": True,
    }
    spy = mock.patch.object(OverlapScheduler, "run", autospec=True, side_effect=OverlapScheduler.run)
    with torch._inductor.config.patch(settings), spy as scheduled:
        shard(model, model, mode=mode, overlap=True).compile(fullgraph=True)
        model(x[dist.get_rank()]).mean().backward()
    reference(x).mean().backward()
    assert scheduled.call_count == 2
    assert_same_gradients(model, reference)

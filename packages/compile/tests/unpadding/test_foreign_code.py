"""Hooks, adapters and layers that read a shape, a position or the mask get the padded batch's results."""

import copy
import math

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from compile_models import assert_same_step, causal_lm, compiled_copy, gemm_flops, ragged, step
from leantrain_compile import compile_report, unpad_model

pytestmark = [
    pytest.mark.version_sensitive,
    pytest.mark.skipif(not hasattr(transformers, "AttentionMaskInterface"), reason="needs transformers 4.53"),
    pytest.mark.filterwarnings("error:unpad_model left"),
]
TABLE = torch.randn(4096, 1)
# The first ones act only at sizes that no probe runs. The test's batch has 3 rows of 40, and 75 real tokens.
READING_THE_SHAPE = {
    "a threshold": lambda x: x * (2 if x.shape[1] > 64 else 1),
    "a range": lambda x: x * (2 if 70 < x.shape[1] < 80 else 1),
    "a clamped length": lambda x: x * torch.tensor(x.shape[1]).clamp(min=64) / 64,
    "a late position": lambda x: x * (1 + (torch.arange(x.shape[1]) >= 50))[:, None],
    "a slice": lambda x: torch.cat([x[:, :50], 2 * x[:, 50:]], 1),
    "a logarithm": lambda x: x * math.log(x.shape[1]),
    "the rows": lambda x: x / len(x),
    "a table": lambda x: x + TABLE[: x.shape[1]],
    "a running sum": lambda x: x.cumsum(1),
    "a shift": lambda x: x + nn.functional.pad(x, (0, 0, 1, -1)),
}
READING_THE_PADDING = {
    "a mean": lambda x: x - x.mean(1, keepdim=True),
    "the last token": lambda x: x + x[:, -1:],
    "a view across tokens": lambda x: x.view(len(x), 4, -1, 4).transpose(1, 2).reshape(x.shape),
    "other rows": lambda x: x + x.flip(0),
}


class Around(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.change(self.inner(x))


def wrapped(model, change):
    for block in model.model.layers:
        block.mlp = Around(block.mlp, change)
    return model


def llama(**options):
    return causal_lm(num_hidden_layers=2, **options).train()


def batch():
    return ragged(40, 30, 5)


def share_of_the_work(model, reference):
    return gemm_flops(lambda: step(model, batch())) / gemm_flops(lambda: step(reference, batch()))


@pytest.mark.parametrize("name", READING_THE_SHAPE)
@pytest.mark.repeat(when=lambda name: name in ("a range", "a logarithm", "a table", "a shift"))
def test_a_layer_that_reads_the_shape_keeps_it_and_the_rest_skips_padding(name):
    reference = wrapped(llama(), READING_THE_SHAPE[name])
    assert_same_step(model := unpad_model(copy.deepcopy(reference)), reference, batch())
    assert share_of_the_work(model, reference) < 0.85


@pytest.mark.parametrize("name", READING_THE_PADDING)
def test_a_model_in_which_padding_counts_is_refused_and_left_as_it_was(name):
    model = wrapped(llama(), READING_THE_PADDING[name])
    reference, given = copy.deepcopy(model), batch()
    with pytest.raises(ValueError, match="padding reaches real tokens"):
        unpad_model(model)
    assert [type(each) for each in model.modules()] == [type(each) for each in reference.modules()]
    torch.testing.assert_close(step(model, given), step(reference, given), rtol=0, atol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["a threshold", "a mean"])
def test_a_layer_that_comes_after_the_call(name, attention):
    change, reference = (READING_THE_SHAPE | READING_THE_PADDING)[name], llama(attention=attention)
    model = wrapped(unpad_model(copy.deepcopy(reference)), change)
    with pytest.warns(UserWarning, match="Call unpad_model again"):
        assert_same_step(model, wrapped(reference, change), batch())


def test_a_setting_that_changes_after_the_call():
    class Switch(nn.Module):
        is_on = False

        def forward(self, x):
            return x.cumsum(1) if self.is_on else x

    reference = wrapped(llama(), Switch())
    assert_same_step(model := unpad_model(copy.deepcopy(reference)), reference, batch())
    for each in (model, reference):
        each.model.layers[1].mlp.change.is_on = True
    with pytest.warns(UserWarning, match="mixes tokens in cumsum"):
        assert_same_step(model, reference, batch())


@pytest.mark.parametrize("path", ["layers.0", "layers.1.mlp.up_proj", "norm", "every module"])
def test_a_hook_among_the_blocks(path):
    def centre(module, args, output):
        is_meant = path != "every module" or isinstance(module, nn.Linear)
        return output - output.mean(1, keepdim=True) if is_meant else None

    reference = llama()
    model, given = unpad_model(copy.deepcopy(reference)), batch()
    if path == "every module":
        hooks = [nn.modules.module.register_module_forward_hook(centre)]
    else:
        hooks = [each.model.get_submodule(path).register_forward_hook(centre) for each in (model, reference)]
    with hooks[0], hooks[-1], pytest.warns(UserWarning, match="the hook .*centre"):
        assert_same_step(model, reference, given)
    assert share_of_the_work(model, reference) < 0.85


def test_a_hook_on_the_embeddings_sees_the_padded_batch_and_costs_nothing():
    reference = llama()
    model = unpad_model(copy.deepcopy(reference))
    for each in (model, reference):
        each.get_input_embeddings().register_forward_hook(
            lambda *call: call[2] - call[2].mean(1, keepdim=True)
        )
    assert_same_step(model, reference, batch())
    assert share_of_the_work(model, reference) < 0.85


def test_a_model_that_changes_its_mask():
    reference = llama()
    for each in (model := copy.deepcopy(reference), reference):
        first = each.model.layers[0]

        def forward(hidden, attention_mask, first=first, **options):
            attention_mask[:, :, 3:, 1] = False
            return type(first).forward(first, hidden, attention_mask=attention_mask, **options)

        first.forward = forward
    assert_same_step(unpad_model(model), reference, batch())


class Experts(nn.Module):
    """Each takes so many tokens, as `capacity` says of their number."""

    def __init__(self, capacity):
        super().__init__()
        self.router, self.capacity = nn.Linear(16, 4), capacity
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).max(-1)
        out = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            chosen = (choices == index).nonzero()[: self.capacity(len(tokens)), 0]
            out = out.index_add(0, chosen, expert(tokens[chosen]) * weights[chosen, None])
        return out.view_as(x)


@pytest.mark.parametrize("capacity", [lambda _: None, lambda _: 200, lambda tokens: max(64, tokens // 2)])
def test_experts_are_served_unless_they_have_a_capacity(capacity):
    reference = llama()
    reference.model.layers[1].mlp = type("Experts", (Experts,), {})(capacity)
    if capacity(1) is not None:
        with pytest.raises(ValueError, match="as experts with a capacity do"):
            unpad_model(reference)
    else:
        assert_same_step(model := unpad_model(copy.deepcopy(reference)), reference, batch())
        assert share_of_the_work(model, reference) < 0.85


def with_transformers_checkpoints(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})


def with_wrappers(model, **options):
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(block, **options)


def with_reentrant_wrappers(model):
    with_wrappers(
        model, checkpoint_fn=lambda f, x, **k: checkpoint(lambda x: f(x, **k), x, use_reentrant=True)
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("add", [with_transformers_checkpoints, with_wrappers, with_reentrant_wrappers])
def test_checkpoints_meet_their_own_batch_again_after_several_forward_passes(add, attention):
    def gradients(model):
        torch.manual_seed(0)
        sum(model(**ragged(*lengths)).loss for lengths in ((9, 2, 3), (9, 9, 9), (9, 6, 1))).backward()
        return [each.grad for each in model.parameters()]

    reference = llama(attention=attention)
    add(model := unpad_model(copy.deepcopy(reference)))
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-3, atol=1e-4)


def test_adapters_that_come_later_skip_padding_in_a_block_that_keeps_its_shape():
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )

    plain = llama(attention="eager")
    model, reference = adapted(unpad_model(copy.deepcopy(plain))), adapted(plain)
    assert_same_step(model, reference, batch())
    assert share_of_the_work(model, reference) < 0.85


def test_compiled_blocks_that_keep_their_shape_have_one_graph():
    reference = llama(attention="eager")
    model = unpad_model(compiled_copy(reference, strict=True))
    for lengths in ((13, 2, 7), (30, 5), (3, 9, 2, 2, 20)):
        assert_same_step(model, reference, ragged(*lengths))
    assert compile_report(model).graphs == 1

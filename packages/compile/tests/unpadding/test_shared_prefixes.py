"""Each distinct token is computed once, and only tokens that are truly equal are shared."""

import copy
import gc
import pickle

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from compile_models import (
    answers,
    assert_same_step,
    causal_lm,
    compiled_copy,
    distinct_tokens,
    gemm_flops,
    ragged,
    step,
)
from devices import DEVICE, IS_SIMULATED
from leantrain_compile import compile_report, padding_report, unpad_model

pytestmark = [
    pytest.mark.version_sensitive,
    pytest.mark.any_device,
    pytest.mark.skipif(not hasattr(transformers, "AttentionMaskInterface"), reason="needs transformers 4.53"),
    pytest.mark.filterwarnings("error:unpad_model left", "error:Random numbers"),
]
BOTH_ROUTES = pytest.mark.parametrize("attention", ["sdpa", "eager"])
LINEAR_ATTENTION = {
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "gemma2": {"attention": "eager", "sliding_window": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
}


def pair(*arguments, **options):
    reference = causal_lm(*arguments, **{"num_hidden_layers": 2, **options}).train()
    return unpad_model(copy.deepcopy(reference)), reference


def computed(model, reference, batch):
    """Check a step, and return the tokens that it has computed."""
    before = padding_report(model).computed
    assert_same_step(model, reference, batch)
    return padding_report(model).computed - before


def reasons(model):
    return " ".join(padding_report(model).unshared)


@pytest.mark.repeat(
    when=lambda kind: kind not in ("llama", "lfm2", *["gpt_oss", "mixtral"] * (not IS_SIMULATED))
)
@pytest.mark.parametrize("kind", MODELS)
def test_families_of_today_padded_on_either_side(kind):
    model, reference = pair(kind, **MODELS[kind])
    for side, leads in (("right", 0), ("left", 1)):
        batch = answers(side=side)
        assert computed(model, reference, batch) == distinct_tokens(batch) + leads


@BOTH_ROUTES
def test_the_projections_work_on_distinct_tokens_alone(attention):
    (model, reference), batch = pair(attention=attention), answers(side="right")
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")} | {"use_cache": False}
    ours, stock = (gemm_flops(lambda m=m: m.model(**inputs)) for m in (model, reference))
    rows, length = batch["input_ids"].shape
    for_scores = 2 * 4 * rows * length**2 * 16 * (attention == "eager")
    share = distinct_tokens(batch) / (rows * length)
    assert ours - for_scores == pytest.approx(share * (stock - for_scores), rel=0.02)


@pytest.fixture(scope="module", params=["sdpa", "eager", "window"])
def models(request):
    torch.manual_seed(0)
    return pair("mistral", sliding_window=3) if request.param == "window" else pair(attention=request.param)


@settings(max_examples=10 if IS_SIMULATED else 40)
@given(st.lists(st.text("0344", min_size=1, max_size=8), min_size=1, max_size=5), st.booleans())
def test_any_tree_with_padding_anywhere(models, rows, has_positions):
    """0 is padding. Of two kinds of token come forks, repeats, and rows that are the prefixes of others."""
    ids = torch.tensor([[int(mark) for mark in row.ljust(8, "0")] for row in ("34434344", *rows)]).to(DEVICE)
    real = ids > 0
    batch = {
        "input_ids": ids,
        "attention_mask": real.long(),
        "labels": ids.where(real & real.roll(1, 1), -100),
    }
    if has_positions:
        batch["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
    assert_same_step(*models, batch)


def test_a_prompt_is_shared_across_columns_if_its_positions_are_equal():
    (model, reference), ids = pair(), torch.tensor([[0, 0, 5, 6, 7, 8, 9], [5, 6, 7, 8, 3, 4, 5]]).to(DEVICE)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 6, -100)}
    assert computed(model, reference, batch) == 13
    batch["position_ids"] = ((ids > 0).cumsum(1) - 1).clamp(min=0)
    assert computed(model, reference, batch) == 9
    batch["position_ids"][0, 4:] += 3
    assert computed(model, reference, batch) == 11


@pytest.mark.parametrize("has_bounds", [False, True])
def test_examples_that_lie_end_to_end(has_bounds):
    (model, reference), batch = pair(), answers(side="right")
    batch["labels"] = batch["input_ids"].where(batch["input_ids"] > 0, -100)
    rows = [{"input_ids": ids[ids > 0].tolist()} for ids in batch["input_ids"]]
    flat = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=has_bounds)(rows)
    flat = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in flat.items()}
    torch.testing.assert_close(step(model, flat), step(reference, batch), rtol=1e-3, atol=1e-4)
    assert padding_report(model).computed == distinct_tokens(batch)


@BOTH_ROUTES
def test_a_batch_without_a_mask(attention):
    ids = answers(side="right")["input_ids"][:3, :16]
    assert computed(*pair(attention=attention), {"input_ids": ids, "labels": ids}) == 12 + 3 * 4


def test_the_option_and_the_report():
    (model, reference), batch = pair(), answers(side="right")
    assert "has not run" in str(padding_report(model))
    assert computed(unpad_model(model, share_prefixes=False), reference, batch) == 93
    assert computed(pickle.loads(pickle.dumps(unpad_model(model))), reference, batch) == 51
    with pytest.warns(UserWarning, match="cache"):
        model(**batch, use_cache=True)
    model.eval().generate(batch["input_ids"][:, :5], max_new_tokens=2)
    first, second = str(padding_report(model)).splitlines()
    assert first == "2 batches: 216 tokens received, 186 real, 201 computed."
    assert second.startswith("1 batch ran padded, because it has or asks for a cache")
    with pytest.raises(ValueError, match="Call unpad_model on it first"):
        padding_report(reference)


class Noise(nn.Module):
    def __init__(self, inner, source=None):
        super().__init__()
        self.inner, self.source, self.weight = inner, source, getattr(inner, "weight", None)

    def forward(self, *args):
        x = self.inner(*args)
        return x + (torch.randn(x.shape, generator=self.source).to(x) if self.source else torch.randn_like(x))


def with_attention_dropout(model):
    for block in model.model.layers:
        block.self_attn.attention_dropout = 0.3


def with_neftune(model):
    model.get_input_embeddings().neftune_noise_alpha = 5
    model.get_input_embeddings().register_forward_hook(
        transformers.integrations.neftune.neftune_post_forward_hook
    )


def with_dropout_in_adapters(model):
    config = peft.LoraConfig(target_modules=["up_proj"], lora_dropout=0.3, init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def with_noisy_embeddings(model):
    model.model.embed_tokens = Noise(model.model.embed_tokens)


def with_a_generator_of_its_own(model):
    model.model.embed_tokens = Noise(model.model.embed_tokens, torch.Generator())


@BOTH_ROUTES
@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize(
    "add",
    [
        with_attention_dropout,
        with_neftune,
        with_dropout_in_adapters,
        with_noisy_embeddings,
        with_a_generator_of_its_own,
    ],
)
@pytest.mark.repeat(
    when=lambda comes_first, add, attention: (
        comes_first and (IS_SIMULATED or add is not with_attention_dropout)
    )
)
def test_each_row_keeps_its_own_noise(add, comes_first, attention):
    model, batch = causal_lm(attention=attention, num_hidden_layers=2).train(), answers(side="right")
    if add is with_a_generator_of_its_own and comes_first:
        pytest.skip("the probe cannot compare two runs of such a model")
    if comes_first and add is with_noisy_embeddings:
        pytest.skip("it is noisy in evaluation too")
    for change in (add, unpad_model) if comes_first else (unpad_model, add):
        change(model)
    for _ in range(3):
        logits = model(**batch).logits
        assert (logits[0, :12] - logits[1, :12]).abs().max() > 1e-3
    assert padding_report(model).unshared.total() == 3


@BOTH_ROUTES
def test_dropout_stops_the_sharing_only_while_it_is_active(attention):
    (model, reference), batch = pair(attention=attention, attention_dropout=0.5), answers(side="right")
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**batch).loss, reference.eval()(**batch).loss)
    assert padding_report(model).computed == 51
    model.train()(**batch)
    assert "random numbers" in reasons(model)
    for block in (*model.model.layers, *reference.model.layers):
        block.self_attn.attention_dropout = 0.0
    assert [computed(model, reference.train(), batch) for _ in range(2)][-1] == 51


@pytest.mark.filterwarnings("default:Random numbers")
def test_noise_that_nothing_has_announced_warns_and_ends_the_sharing():
    model, batch = pair(attention="eager")[0], answers(side="right")
    attention = model.model.layers[0].self_attn
    attention.attention_dropout = torch.tensor(0.5)
    with pytest.warns(UserWarning, match="may have shared their noise"):
        model(**batch)
    model(**batch)
    assert padding_report(model).computed == 51 + 93


@pytest.mark.simulated
def test_on_an_accelerator_the_host_reads_the_first_check_and_the_device_asserts_later_ones():
    class Shifted(Noise):
        def forward(self, ids):
            return self.inner(ids) + shift * torch.arange(len(ids), device=ids.device)[:, None, None]

    shift, model, batch = 0, causal_lm().train(), answers()
    model.model.embed_tokens = Shifted(model.model.embed_tokens)
    reference = copy.deepcopy(model)
    assert computed(unpad_model(model), reference, batch) == 52
    shift = 1
    with pytest.raises(RuntimeError, match="reach the first block with different values"):
        model(**batch)
    model = unpad_model(copy.deepcopy(reference))
    assert [computed(model, reference, batch) for _ in range(2)] == [96, 96]


def test_whatever_needs_the_gradient_of_each_row_gets_it():
    (model, reference), batch = pair(), answers(side="right")

    def of_embeddings(model):
        embeddings = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
        return torch.autograd.grad(
            model(**batch | {"input_ids": None}, inputs_embeds=embeddings).loss, embeddings
        )

    def of_hidden_states(model):
        output = model(**batch, output_hidden_states=True)
        return torch.autograd.grad(output.loss, output.hidden_states)

    def through_a_hook(model):
        seen = []
        with model.get_input_embeddings().register_forward_hook(lambda *call: seen.append(call[2])):
            return torch.autograd.grad(model(**batch).loss, seen)

    for gradients in (of_embeddings, of_hidden_states, through_a_hook):
        torch.testing.assert_close(gradients(model), gradients(reference))
    assert len(padding_report(model).unshared) == 3


def test_embeddings_without_a_gradient_are_shared_by_their_values():
    (model, reference), batch = pair(), answers(side="right")
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    assert computed(model, reference, batch) == 51
    batch["inputs_embeds"][0, 10] *= -1
    assert computed(model, reference, batch) == 53


def test_new_tokens_with_equal_embeddings_get_their_own_gradients():
    (model, reference), batch = pair(), answers(side="right")
    for each in (model, reference):
        each.get_input_embeddings().weight.data[1:3] = 0.1
    batch["input_ids"][:2, 0] = torch.tensor([1, 2])
    assert_same_step(model, reference, batch)


def test_a_call_that_attends_in_both_directions_shares_nothing():
    (model, reference), batch = pair(), answers(side="right")
    assert computed(model, reference, batch | {"is_causal": False}) == 93
    for each in (model, reference):
        each.config.is_causal = False
    assert computed(model, reference, batch) == 93
    assert reasons(model) == "its tokens see later ones"


def test_rows_with_different_adapters():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(causal_lm(), config).eval()
    batch = answers(side="right") | {"adapter_names": ["default", "__base__"] * 3}
    with torch.no_grad(), pytest.warns(UserWarning, match="the hook"):
        torch.testing.assert_close(
            unpad_model(copy.deepcopy(reference))(**batch).loss, reference(**batch).loss
        )


@BOTH_ROUTES
def test_adapters_that_come_later_checkpointing_and_several_passes(attention):
    def gradients(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, config)
        sum(model(**batch).loss for batch in batches).backward()
        return [each.grad for each in model.parameters() if each.requires_grad]

    (model, reference), batches = pair(attention=attention), [answers(side="right"), answers((20,), 2)]
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-3, atol=1e-4)
    assert padding_report(model).computed == sum(map(distinct_tokens, batches))


def test_in_16_bits_it_is_as_close_to_fp64_as_the_padded_batch():
    def error(model):
        pairs = zip(step(model.bfloat16(), batch)[1].values(), expected.values(), strict=True)
        return sum((ours.cpu() - exact).square().sum() for ours, exact in pairs).sqrt()

    (model, reference), batch = pair(), answers((40,), 16)
    expected = step(
        copy.deepcopy(reference).bfloat16().cpu().double(), {k: v.cpu() for k, v in batch.items()}
    )[1]
    assert error(model) < 1.5 * error(reference)
    assert padding_report(model).computed == distinct_tokens(batch)


@pytest.mark.parametrize(
    ("attention", "backend"),
    [("sdpa", "aot_eager"), ("eager", "aot_eager"), pytest.param("sdpa", "inductor", marks=pytest.mark.slow)],
)
@pytest.mark.repeat(
    when=lambda attention, backend: (
        (backend, attention) != ("aot_eager" if IS_SIMULATED else "inductor", "sdpa")
    )
)
def test_one_graph_serves_all_trees(attention, backend):
    reference = causal_lm(attention=attention, head_dim=16, num_hidden_layers=2).train()
    model = unpad_model(compiled_copy(reference, backend=backend, strict=True))
    for batch in (answers(side="right"), ragged(), answers((70, 3, 9), 2), answers((20,), 8, longest=70)):
        assert computed(model, reference, batch) <= 1.05 * distinct_tokens(batch)
    assert compile_report(model).graphs == 1


@BOTH_ROUTES
def test_a_step_leaves_no_tensor_to_the_garbage_collector(attention):
    model, batch = pair(attention=attention)[0], answers()
    step(model, batch)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(model, batch)
        gc.collect()
        assert not [each.shape for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()

"""unpad_model: the padded batch's loss and gradients, for the work of its real tokens."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_models import assert_same_step, batch_of, causal_lm, compiled_copy, gemm_flops, ragged, step
from devices import DEVICE, IS_SIMULATED
from leantrain_compile import compile_report, repad_model, unpad_model
from leantrain_compile._attention import kernel

pytestmark = [
    pytest.mark.version_sensitive,
    pytest.mark.any_device,
    pytest.mark.skipif(not hasattr(transformers, "AttentionMaskInterface"), reason="needs transformers 4.53"),
    pytest.mark.filterwarnings("error:unpad_model left"),
]


def pair(*arguments, **options):
    reference = causal_lm(*arguments, **{"num_hidden_layers": 2, **options})
    return unpad_model(copy.deepcopy(reference)), reference


STRETCHING = {"max_position_embeddings": 12, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
MODELS = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": NO_DROPOUT,
    "gpt_neox": {},
    "phi3": {},
    "opt": {"dropout": 0.0, "word_embed_proj_dim": 16, "ffn_dim": 24},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
}


@pytest.mark.parametrize("kind", MODELS)
def test_real_models_get_the_loss_and_gradients_of_the_padded_batch(kind):
    model, reference = pair(kind, **MODELS[kind])
    assert_same_step(model.train(), reference.train(), ragged())


def test_the_blocks_work_on_real_tokens_alone():
    (model, reference), batch = pair(), ragged(30, 2, 4, 4)
    del batch["labels"]
    ours, stock = (
        gemm_flops(lambda m=m: m.train().model(**batch, use_cache=False)) for m in (model, reference)
    )
    assert ours == pytest.approx(stock * 40 / 120, rel=0.02)


@settings(max_examples=20)
@given(st.lists(st.text("01", min_size=1, max_size=9), max_size=3), st.booleans())
def test_padding_anywhere(rows, has_positions):
    (model, reference), batch = pair(), batch_of("111", *rows)
    if has_positions:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same_step(model, reference, batch)
    ours, stock = (each(**batch, output_hidden_states=True).hidden_states for each in (model, reference))
    real = batch["attention_mask"].bool()
    torch.testing.assert_close([h[real] for h in ours], [h[real] for h in stock], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_bounds", [False, True])
def test_a_batch_that_a_collator_has_laid_end_to_end(has_bounds):
    (model, reference), batch = pair(), ragged()
    rows = [{"input_ids": ids[ids > 0].tolist()} for ids in batch["input_ids"]]
    flat = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=has_bounds)(rows)
    flat = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in flat.items()}
    torch.testing.assert_close(step(model, flat), step(reference, batch), rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="must rise from 0 to the batch's 22 tokens"):
        model(**flat | {"cu_seq_lens_q": torch.tensor([0, 13, 99])})


def test_generation_and_masks_of_the_users_are_as_before():
    (model, reference), batch = pair(), batch_of("00111", "11111")
    del batch["labels"]
    assert (
        model.eval().generate(**batch, max_new_tokens=4).equal(reference.generate(**batch, max_new_tokens=4))
    )
    batch = ragged(5, 5) | {"attention_mask": torch.ones(2, 1, 5, 5, dtype=torch.bool, device=DEVICE)}
    with pytest.warns(UserWarning, match="not one number for each token"):
        assert_same_step(model, reference, batch)


def with_first_labels(batch):
    """As collators leave them: the first token after padding on the left has a label."""
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


LLAMA_4 = {"no_rope_layers": [1, 0], "floor_scale": 16, "attn_scale": 0.5, "num_local_experts": 2}


@pytest.mark.parametrize(
    ("kind", "options", "rows"),
    [
        ("llama", {}, ("0000111", "1111111", "0000001")),
        ("llama", STRETCHING, ("11111".ljust(20, "0"), "111")),
        ("opt", MODELS["opt"], ("00011", "11111")),
        ("llama4_text", LLAMA_4 | {"intermediate_size_mlp": 24}, ("1" * 14, "1" * 12, "111")),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, ("1" * 9, "11", "111")),
        ("mamba", {}, ("1" * 9, "11", "111")),
        ("llama", {"attention": "eager"}, ("1" * 9, "11", "111")),
    ],
)
def test_what_depends_on_the_padded_shape_still_gets_it(kind, options, rows):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    (model, reference), batch = pair(kind, **options), with_first_labels(batch_of(*rows))
    assert_same_step(model.train(), reference.train(), batch)
    assert gemm_flops(lambda: model(**batch)) < 0.95 * gemm_flops(lambda: reference(**batch))


@pytest.mark.parametrize(
    ("kind", "options", "batch", "reason"),
    [
        ("llama", {}, lambda: (b := ragged()) | {"labels": b["input_ids"]}, "predicted from padding"),
        ("llama", {}, lambda: with_first_labels(batch_of("1100111", "11")), "predicted from padding"),
        ("llama", {}, lambda: ragged() | {"use_cache": True}, "asks for a cache"),
        ("mamba", {}, lambda: batch_of("1100111", "1111111"), "padding reaches the tokens that follow"),
    ],
)
def test_a_batch_whose_loss_would_change_runs_padded_with_a_warning(kind, options, batch, reason):
    with pytest.warns(UserWarning, match=reason):
        assert_same_step(*pair(kind, **options), batch())


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("read", [lambda output: output.logits, lambda output: output.hidden_states[1]])
def test_a_loss_of_ones_own_that_reads_padding_raises_in_its_backward_and_is_then_exact(read, is_frozen):
    (model, reference), batch = pair(), ragged() | {"labels": None, "output_hidden_states": True}
    model.train().model.requires_grad_(not is_frozen)
    read(model(**batch))[batch["attention_mask"].bool()].sum().backward()
    with pytest.raises(RuntimeError, match="has read the outputs at padding"):
        read(model(**batch)).sum().backward()
    with pytest.warns(UserWarning, match="a loss has read the padding"):
        torch.testing.assert_close(read(model(**batch)), read(reference(**batch)))


@pytest.mark.parametrize("is_training", [False, True])
def test_without_labels_or_a_backward_every_output_is_the_padded_batchs(is_training):
    (model, reference), batch = pair(), ragged() | {"labels": None, "use_cache": False}
    with torch.no_grad(), pytest.warns(UserWarning, match="Pass labels"):
        torch.testing.assert_close(model.train(is_training)(**batch).logits, reference(**batch).logits)


def test_the_hidden_states_that_a_model_returns_have_their_gradients():
    batch = ragged() | {"output_hidden_states": True}
    outputs = [each.train()(**batch) for each in pair()]
    torch.testing.assert_close(*(torch.autograd.grad(out.loss, out.hidden_states) for out in outputs))


@pytest.mark.parametrize(
    ("kind", "options", "more"), [("llama", {}, {"is_causal": False}), ("mistral", {"sliding_window": 4}, {})]
)
def test_under_a_mask_that_we_cannot_serve_the_parts_skip_padding(kind, options, more):
    (model, reference), batch = pair(kind, **options), batch_of("1100111111", "11") | more
    for each in (batch, ragged(), batch):
        assert_same_step(model, reference, each)
        assert gemm_flops(lambda b=each: model(**b)) < 0.85 * gemm_flops(lambda b=each: reference(**b))


def test_decoding_by_hand_has_its_cache_or_says_how_to_get_it():
    def decode(model):
        ids, positions = torch.arange(3, 10, device=DEVICE)[None], torch.arange(7, device=DEVICE)[None]
        cache = model(ids[:, :6], position_ids=positions[:, :6]).past_key_values
        return model(ids[:, 6:], position_ids=positions[:, 6:], past_key_values=cache).logits

    model, reference = pair()
    with torch.no_grad():
        torch.testing.assert_close(decode(model.eval()), decode(reference))
    with pytest.raises(ValueError, match="Pass use_cache=True there"):
        decode(model.train())


def test_it_never_rests_in_silence():
    (model, reference), batch = pair(), ragged()
    with pytest.warns(UserWarning, match="outside model.train"):
        model.eval()(**batch | {"labels": None})
    model.set_attn_implementation("eager")
    with pytest.warns(UserWarning, match="Call unpad_model again"):
        assert_same_step(model, reference, batch)
    assert_same_step(unpad_model(model), reference, batch)
    adapted = peft.get_peft_model(reference, peft.LoraConfig(r=2, target_modules="all-linear"))
    with torch.no_grad():
        assert not unpad_model(adapted).merge_and_unload().eval()(**batch).logits[1, -1].any()


def test_a_model_whose_examples_would_meet_leaves_a_batch_of_one_row_to_itself():
    model, reference = pair(attention="eager")
    batch = {"input_ids": (ids := ragged(6)["input_ids"]), "labels": ids}
    batch["position_ids"] = torch.arange(6, device=DEVICE)[None] % 3
    with pytest.warns(UserWarning, match="may let one reach the next"):
        torch.testing.assert_close(step(model, batch), step(reference, batch | {"use_cache": False}))


def test_other_modules_are_refused():
    with pytest.raises(ValueError, match="or an encoder of transformers, got Linear"):
        unpad_model(torch.nn.Linear(2, 2))


def test_twice_copied_pickled_saved_and_undone(tmp_path):
    reference, state = causal_lm().train(), torch.get_rng_state()
    model = unpad_model(unpad_model(copy.deepcopy(reference)))
    assert model.training
    assert torch.get_rng_state().equal(state)
    batch = ragged()
    for replica in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(replica, reference, batch)
        assert not replica(**batch).logits[1, -1].any()
    model.save_pretrained(tmp_path)
    assert model.config._attn_implementation == "sdpa"
    assert "leantrain" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(step(repad_model(model), batch), step(reference, batch), rtol=0, atol=0)


def test_adapters_checkpointing_and_autocast():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    reference, batch = peft.get_peft_model(causal_lm(), config).train(), ragged()
    model = unpad_model(copy.deepcopy(reference))
    model.gradient_checkpointing_enable()
    assert_same_step(model, reference, batch)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(step(model, batch), step(reference, batch), rtol=0.1, atol=0.02)


def test_dropout_in_attention_still_drops():
    model, batch = pair(attention_dropout=0.5)[0].train(), ragged()
    assert step(model, batch)[0] != step(model, batch)[0]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.repeat(when=lambda backend: backend == "inductor" or IS_SIMULATED)
def test_one_graph_serves_any_number_of_examples(backend, monkeypatch):
    reference = causal_lm(head_dim=16, num_hidden_layers=2)
    model, calls = unpad_model(compiled_copy(reference, backend=backend, strict=True)), []
    for lengths in ((13, 2, 7), (70,), (5, 5), (3, 9, 2, 2, 80)):
        assert_same_step(model, reference, ragged(*lengths))
    # Without a variable-length kernel each example is a row, and torch compiles anew for a single row.
    assert compile_report(model).graphs == 1 + IS_SIMULATED
    monkeypatch.setattr(kernel, "run", lambda name, *_, **__: calls.append(name))
    step(model, ragged())
    is_swapped = backend == "inductor" and kernel.runs_here() and DEVICE.type == "cpu"
    assert calls == (2 * ["attend"] + 2 * ["differentiate"]) * is_swapped

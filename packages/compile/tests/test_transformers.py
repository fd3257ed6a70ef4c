"""Stock transformers models, at their default configuration."""

import functools

import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from compile_models import DEVICE, assert_same_step, causal_lm, compiled_copy, step, tokens
from leantrain_compile import CompileWarning, compile_report, torch_at_least, uncompile_model

pytestmark = pytest.mark.version_sensitive


@pytest.mark.repeat
@pytest.mark.slow
def test_thirty_layers_on_a_hundred_lengths_under_inductor():
    reference = causal_lm(num_hidden_layers=30)
    model = compiled_copy(reference, backend="inductor", strict=True)
    first = 16 if torch_at_least("2.5") else 26  # torch 2.4 ties a first length to an equal hidden size
    for length in [first, *range(2, 300, 3)]:
        if length % 10 == 6:
            assert_same_step(model, reference, tokens(length))
        else:
            step(model, tokens(length))
    report = compile_report(model)
    assert len(report.compiled_blocks) == 30
    assert report.graphs == 1, str(report)


@pytest.mark.repeat
@pytest.mark.slow
def test_padding_a_batch_of_one_and_evaluation():
    reference = causal_lm()
    model = compiled_copy(reference, strict=True)
    step(model, tokens(11))
    for length in (7, 20, 33):
        for batch in (tokens(length, padded=True), tokens(length, size=1), tokens(length, size=3)):
            assert_same_step(model.train(), reference, batch)
        for batch in (tokens(length), tokens(length, padded=True)):
            with torch.no_grad():
                torch.testing.assert_close(model.eval()(**batch).loss, reference(**batch).loss)
    report = compile_report(model)
    assert report.graphs <= 5, str(report)
    assert report.eager_blocks == report.graph_breaks == []


@pytest.mark.repeat
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen2", "gpt2"])
def test_other_architectures(model_type):
    reference = causal_lm(model_type, num_hidden_layers=6, resid_pdrop=0, attn_pdrop=0, embd_pdrop=0)
    model = compiled_copy(reference, strict=True)
    for length in (9, 14):
        assert_same_step(model, reference, tokens(length, padded=True))
    # Gemma 2 has two kinds of layer, and torch 2.4 traces one of them twice.
    assert compile_report(model).graphs <= (3 if model_type == "gemma2" else 1)


def saved_elements(model, batch):
    step(model, batch)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()), lambda _: None
    ):
        model(**batch)
    return sum(sizes)


@pytest.mark.repeat
@pytest.mark.parametrize(("reentrant", "enabled_first"), [(False, False), (True, True)])
def test_its_own_checkpointing(reentrant, enabled_first):
    reference, options = causal_lm(), {"use_reentrant": reentrant}
    model = compiled_copy(reference, strict=True)
    if enabled_first:
        uncompile_model(model).gradient_checkpointing_enable(options)
        model = compiled_copy(model, strict=True)
    else:
        model.gradient_checkpointing_enable(options)
    for length in (9, 14):
        assert_same_step(model, reference, tokens(length))
    report = compile_report(model)
    assert len(report.compiled_blocks) == 3
    assert report.graphs <= 1 + reentrant, str(report)
    assert saved_elements(model, tokens(200)) < 0.7 * saved_elements(compiled_copy(reference), tokens(200))


@pytest.mark.any_device
def test_lora_on_frozen_embeddings():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(causal_lm(), config).train()
    model = compiled_copy(reference, strict=True)
    for length in (9, 14):
        assert_same_step(model, reference, tokens(length))
    assert compile_report(model).graphs == 1


@pytest.mark.repeat
@pytest.mark.slow
def test_an_encoder_and_a_decoder():
    config = transformers.T5Config(
        vocab_size=101, d_model=16, d_kv=4, d_ff=24, num_layers=4, num_heads=2, dropout_rate=0.0,
        decoder_start_token_id=0,
    )  # fmt: skip
    reference = transformers.T5ForConditionalGeneration(config).to(DEVICE)
    model = compiled_copy(reference, strict=True)
    assert_same_step(model, reference, {**tokens(9), "labels": tokens(6)["labels"]})
    graphs = compile_report(model).graphs
    assert_same_step(model, reference, {**tokens(13), "labels": tokens(11)["labels"]})
    assert compile_report(model).graphs == graphs == 4  # on each side, the first block has the position bias


@pytest.mark.parametrize("whole_model", [False, True])
def test_generate_keeps_its_cache_and_compiles_nothing(whole_model):
    reference, prompt = causal_lm().eval(), tokens(5)["input_ids"]
    model = compiled_copy(reference, whole_model=whole_model, strict=True)
    results = []
    for each in (model, reference):
        with FlopCounterMode(display=False) as counter:
            output = each.generate(prompt, max_new_tokens=6, do_sample=False)
        results.append((output.tolist(), counter.get_total_flops()))
    assert results[0] == results[1]
    assert compile_report(model).graphs == 0


def test_a_cache_that_training_asks_for_is_given_and_reported():
    model = compiled_copy(causal_lm())
    with pytest.warns(CompileWarning, match="pass use_cache=False"):
        assert model(**tokens(), use_cache=True).past_key_values is not None
    assert model.config.use_cache


def test_so_is_the_default_cache_of_an_evaluation_without_labels():
    model = compiled_copy(causal_lm().eval())
    with torch.no_grad(), pytest.warns(CompileWarning, match="pass use_cache=False"):
        assert model(tokens()["input_ids"]).past_key_values is not None


def test_hidden_states_and_attentions_are_still_returned():
    reference = causal_lm(attention="eager")
    batch = {**tokens(), "output_hidden_states": True, "output_attentions": True}
    model = compiled_copy(reference, backend="eager", strict=True)
    actual, expected = model(**batch), reference(**batch)
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states)
    torch.testing.assert_close(actual.attentions, expected.attentions)
    assert compile_report(model).graphs == 1


@pytest.mark.repeat(when=lambda checkpointing: checkpointing != "its own")
@pytest.mark.slow
@pytest.mark.skipif(not torch_at_least("2.10"), reason="older releases cannot trace the experts")
@pytest.mark.parametrize("checkpointing", ["its own", "around each block"])
def test_a_mixture_of_experts_with_its_auxiliary_loss(checkpointing):
    reference = causal_lm("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
    model = compiled_copy(reference, strict=True)
    if checkpointing == "its own":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        for layer in model.model.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert_same_step(model, reference, tokens())
    assert compile_report(model).graphs == 1, str(compile_report(model))


@pytest.mark.repeat(when=lambda checkpointing: not checkpointing)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_whole_model(checkpointing):
    reference = causal_lm(num_hidden_layers=2)
    model = compiled_copy(reference, whole_model=True, strict=True)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(model, reference, tokens(9, padded=True))
    graphs = compile_report(model).graphs
    for length in (12, 31):
        assert_same_step(model, reference, tokens(length, padded=True))
    assert compile_report(model).graphs == graphs
    assert graphs == 1, str(compile_report(model))


def test_trainer_and_save_pretrained(tmp_path):
    rows = [{name: tensor[0].cpu() for name, tensor in tokens().items()} for _ in range(8)]
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        learning_rate=1e-2, optim="sgd", report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    reference = causal_lm()
    model = compiled_copy(reference, strict=True)
    for each in (model, reference):
        transformers.Trainer(each, arguments, train_dataset=rows).train()
    assert len(compile_report(model).compiled_blocks) == 3
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict())

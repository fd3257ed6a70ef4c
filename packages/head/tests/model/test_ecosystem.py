"""A chunked model among the tools that people use with transformers."""

import copy
import inspect
import io

import accelerate.hooks
import pytest
import torch
import transformers

from leantrain_head import chunk_head
from tiny_models import CHUNK_BYTES, CLASSES, adapted, assert_same_step, batch_of, chunked_copy, step, tiny

ADAPTERS = {
    "lora on the head": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.3},
    "modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "frozen head": {"target_modules": "all-linear"},
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("chunk_first", [False, True])
def test_peft_before_or_after(adapter, chunk_first):
    base = tiny()
    reference = adapted(copy.deepcopy(base), ADAPTERS[adapter])
    model = adapted(chunked_copy(base), ADAPTERS[adapter]) if chunk_first else chunked_copy(reference)
    assert_same_step(model, reference, batch_of())
    assert any("lm_head" in name for name in step(model, batch_of())[1]) == (adapter != "frozen head")
    assert_same_step(
        model.merge_and_unload().requires_grad_(), reference.merge_and_unload().requires_grad_(), batch_of()
    )


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_trainer_accumulates_and_evaluates_like_stock(tmp_path, label_smoothing):
    rows = [{name: value[0] for name, value in batch_of(size=1).items()} for _ in range(8)]
    for index, row in enumerate(rows):
        row["labels"][: 3 * index] = -100

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=2, per_device_eval_batch_size=2,
            gradient_accumulation_steps=2, label_smoothing_factor=label_smoothing, optim="sgd",
            learning_rate=0.1, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows,
            compute_metrics=lambda prediction: {"logits": float(abs(prediction.predictions).mean())},
        )  # fmt: skip
        loss, metrics = trainer.train().training_loss, trainer.evaluate()
        return torch.tensor([loss, metrics["eval_loss"], metrics["eval_logits"]]), model.state_dict()

    reference = tiny()
    torch.testing.assert_close(train(chunked_copy(reference)), train(reference))


def test_generate():
    reference, prompt = tiny("gemma2").eval(), batch_of()["input_ids"]
    model = chunked_copy(reference)
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    for options in ({}, {"num_beams": 2}, {"logits_to_keep": 0}):
        assert model.generate(prompt, max_new_tokens=5, **options).equal(
            reference.generate(prompt, max_new_tokens=5, **options)
        )


def test_hidden_states_are_still_recorded():
    assert len(chunked_copy(tiny())(**batch_of(), output_hidden_states=True).hidden_states) == 2


def test_save_pretrained_writes_a_plain_model(tmp_path):
    model, batch = chunked_copy(tiny(tie_word_embeddings=True)), batch_of()
    step(model, batch)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same_step(model, loaded, batch)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.version_sensitive
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_is_chunked_and_keeps_its_gradients_to_itself(duplicate):
    reference = tiny()
    original = chunked_copy(reference)
    original(**batch_of())
    assert_same_step(duplicate(original), reference, batch_of())
    assert all(parameter.grad is None for parameter in original.parameters())


@pytest.mark.version_sensitive
@pytest.mark.parametrize("adapter", [None, "lora on the head"])
def test_autocast(adapter):
    reference = tiny() if adapter is None else adapted(tiny(), ADAPTERS[adapter])
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(chunked_copy(reference), reference, batch_of(), tolerance=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    reference = tiny()
    model = chunked_copy(reference)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, reference, batch_of())


def test_resized_embeddings():
    reference = tiny(vocab_size=CLASSES + 9)
    model = chunked_copy(reference)
    model(**batch_of())
    for each in (model, reference):
        each.resize_token_embeddings(CLASSES)
    assert_same_step(model, reference, batch_of())


def test_accelerates_device_hooks():
    reference = tiny()
    model = copy.deepcopy(reference)
    for module in (model, model.lm_head):
        accelerate.hooks.add_hook_to_module(
            module, accelerate.hooks.AlignDevicesHook("cpu", io_same_device=True)
        )
    assert_same_step(chunk_head(model, chunk_bytes=CHUNK_BYTES), reference, batch_of())

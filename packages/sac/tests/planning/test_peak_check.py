"""A step that exceeds an applied plan's budget says so, and one that keeps to it says nothing."""

import dataclasses
import warnings

import pytest
import torch
import transformers

from devices import DEVICE
from leantrain_sac import BudgetError, PolicyWarning, measure_peak, plan
from leantrain_sac._memory.tracker import MemoryTracker
from sac_models import stack, step_of

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}


def planned(kind, **options):
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=4, num_key_value_heads=2, use_cache=False, **SIZES, **options
    )
    model, first = transformers.AutoModelForCausalLM.from_config(config).train(), batch()
    step = lambda inputs=first: model(**inputs).loss.backward()  # noqa: E731
    # The two ends, since any other plan depends on measured times, and so does its slack.
    with pytest.raises(BudgetError) as error:
        plan(model, model.model.layers, step, "1KiB")
    found = plan(model, model.model.layers, step, error.value.smallest if kind == "mixtral" else "1GiB")
    dataclasses.replace(found, budget=found.measured_peak).apply(model.model.layers)
    return model, step, found.measured_peak


def batch(padded=False):
    ids, mask = torch.randint(64, (4, 128)), torch.ones(4, 128, dtype=torch.long)
    mask[-1, 64:] = not padded
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def excess_and_warnings(model, steps, budget):
    peaks = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for step in steps:
            model.zero_grad()
            peaks.append(measure_peak(step))
    return max(peaks) > budget, [str(each.message) for each in seen if each.category is PolicyWarning]


def test_the_planned_step_is_quiet_and_one_with_a_mask_or_a_larger_loss_is_not():
    model, step, budget = planned("llama")
    assert excess_and_warnings(model, [step] * 3, budget) == (False, [])
    is_over, messages = excess_and_warnings(model, [lambda: step(batch(padded=True))], budget)
    assert (is_over, len(messages)) == (True, 1)
    assert "A step held at least" in messages[0]

    model, step, budget = planned("llama")
    larger_loss = lambda: model(**batch()).logits.repeat(1, 1, 9).softmax(-1).square().sum().backward()  # noqa: E731
    is_over, messages = excess_and_warnings(model, [larger_loss], budget)
    assert (is_over, len(messages)) == (True, 1)


@pytest.mark.repeat
def test_other_routing():
    model, step, budget = planned("mixtral", experts_implementation="eager")
    same = batch() | {"input_ids": torch.zeros(4, 128, dtype=torch.long)}  # all go to two experts
    is_over, messages = excess_and_warnings(model, [lambda: step(same)], budget)
    assert (is_over, len(messages)) == (True, 1)


def test_checkpointing_that_is_switched_on_over_a_plan():
    model, step, _ = planned("llama")
    model.activation_checkpointing_enable({"use_reentrant": False})
    with pytest.warns(PolicyWarning, match="also checkpoints itself"):
        step()


def test_a_forward_without_a_backward_leaves_no_tracker():
    model, _, _ = planned("llama")
    output = model(**batch())
    assert MemoryTracker.running
    del output
    assert not MemoryTracker.running


@pytest.mark.accelerator
def test_on_an_accelerator_the_allocator_tells_of_any_step():
    model, x = stack(4, 64).to(DEVICE), torch.randn(4096, 64, device=DEVICE)
    step = step_of(model, x)
    step()
    budget = measure_peak(step) * 2 // 3
    plan(model, model, step, budget).apply(model)
    assert excess_and_warnings(model, [step] * 3, budget) == (False, [])
    larger_loss = lambda: model(x).repeat(1, 9).softmax(-1).square().sum().backward()  # noqa: E731
    is_over, messages = excess_and_warnings(model, [larger_loss], budget)
    assert (is_over, len(messages)) == (True, 1)

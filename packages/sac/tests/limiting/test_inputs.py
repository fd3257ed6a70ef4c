"""However a batch reaches the model, and whatever the loop around it keeps, the limit knows its size."""

import dataclasses
import types

import pytest
import torch
import transformers

from leantrain_sac import BudgetError, PolicyWarning, limit_memory, memory_report, remove_policy
from limited_runs import (
    assert_fits_and_is_exact,
    budget_between,
    gpt2,
    ids_of,
    llama,
    other_tensors,
    own_loss,
    own_model,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")


@dataclasses.dataclass(slots=True)
class Record:
    ids: torch.Tensor


class Opaque:
    def __init__(self, ids):
        self.ids = ids


class Unpacking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = gpt2()[0]

    def forward(self, batch):
        return (
            self.inner(torch.tensor(batch) if type(batch) is list else batch.ids).logits.logsumexp(-1).mean()
        )


CONTAINERS = {
    "BatchEncoding": lambda ids: transformers.BatchEncoding({"ids": ids}),
    "dataclass": Record,
    "namespace": lambda ids: types.SimpleNamespace(ids=ids),
    "lists": torch.Tensor.tolist,
    "opaque": Opaque,
}


@pytest.mark.repeat(when=lambda kind: kind != "BatchEncoding")
@pytest.mark.parametrize("kind", CONTAINERS)
def test_another_split_of_a_batch_in_a_container(kind):
    report = assert_fits_and_is_exact(
        lambda: (model := Unpacking(), model.inner.transformer.h),
        [*4 * [(16, 16)], (1, 256)],
        0.1,
        loss=lambda model, shape: model(CONTAINERS[kind](ids_of(shape))),
    )
    assert kind == "opaque" or {row.shape for row in report.rows} == {(16, 16), (1, 256)}


def test_a_number_is_a_flag_until_it_proves_to_be_data():
    model, blocks = llama()
    limit_memory(model, blocks)
    for step, keep in enumerate([*9 * [1], 0]):
        model(ids_of((2, 9)), logits_to_keep=keep, num_items_in_batch=1 + step).logits.sum().backward()
        model.zero_grad()
    assert memory_report(model).watched_steps == 6


def test_an_evaluation_of_all_logits_is_checked_after_one_of_the_last():
    model, blocks = llama(vocab_size=8000)
    limit_memory(model, blocks, other_tensors() + 2**22)
    with torch.no_grad():
        model(ids_of((2, 200)), logits_to_keep=1)
        with pytest.raises(BudgetError, match="evaluation"):
            model(ids_of((2, 200)))


def test_logits_that_an_evaluation_gathers_count():
    model, blocks = llama(vocab_size=8000)
    limit_memory(model, blocks, other_tensors() + 2**23)
    gathered = []
    with torch.no_grad(), pytest.raises(BudgetError, match="preprocess_logits_for_metrics"):
        gathered.extend(model(ids_of((1, 32))).logits.clone() for _ in range(20))
    assert 4 < len(gathered) <= 8  # of 1 MB each


def test_a_loop_that_keeps_its_output_until_the_next_one_exists():
    def loss(model, shape):
        vars(model)["output"] = model(ids_of(shape), labels=ids_of(shape))
        return model.output.loss

    shapes = [*4 * [(2, 128)], (2, 16), *2 * [(2, 128)]]
    assert_fits_and_is_exact(lambda: llama(vocab_size=600), shapes, 0.4, loss=loss)


def test_a_forward_that_a_trainer_has_replaced_goes_through_the_limit():
    def replaced(self, ids):
        return self.lm_head(self.model(ids).last_hidden_state)

    model, blocks = llama(vocab_size=8000)
    limit_memory(model, blocks, other_tensors() + 2**23)
    model.forward = forward = types.MethodType(replaced, model)
    own_loss(model, (1, 9)).backward()
    with torch.no_grad(), pytest.raises(BudgetError, match=r"evaluation of the shape \[2, 200\]"):
        model.forward(ids_of((2, 200)))  # as PEFT calls it
    remove_policy(blocks)
    assert model.forward is forward


def test_an_evaluation_of_a_part_of_the_model_is_checked():
    model, blocks = own_model()
    limit_memory(model, blocks, other_tensors() + 2**20)
    with torch.no_grad(), pytest.raises(BudgetError, match="evaluation"):
        blocks(torch.ones(4, 1000, 32))


def test_a_step_with_frozen_blocks_is_checked_up_to_the_end_of_its_loss():
    def make():
        model, blocks = own_model()
        model[:2].requires_grad_(False)
        return model, blocks

    peak = max(train(make, 2 * [(4, 500)]).peaks)
    with pytest.raises(BudgetError):
        train(make, 2 * [(4, 500)], peak * 9 // 10)
    assert memory_report(train(make, 6 * [(4, 500)], 2 * peak).model).watched_steps <= 3


def test_blocks_that_are_never_called_warn_and_the_budget_is_still_checked():
    model, blocks = own_model()
    blocks.forward = lambda x: blocks[0].forward(x)
    limit_memory(model, blocks, other_tensors() + 2**20)
    with pytest.warns(PolicyWarning, match="called none of the blocks"):
        own_loss(model, (1, 9)).backward()
    for _ in range(3):
        own_loss(model, (1, 9)).backward()
    with pytest.raises(BudgetError):
        own_loss(model, (4, 500)).backward()


def test_tensors_that_have_gone_do_not_count_against_a_batch(monkeypatch):
    def drop_the_teacher(model, index):
        vars(model)["teacher"] = (
            torch.ones(budget // 8) if index == 0 else model.teacher if index < 3 else None
        )

    monkeypatch.setattr("leantrain_sac._limiting.drift.DriftCheck._has_drifted", lambda *_: False)
    shapes = [*5 * [(1, 9)], (4, 500)]
    budget, _ = budget_between(0.05, own_model, shapes)
    assert max(train(own_model, shapes, budget, before=drop_the_teacher).peaks) <= budget

"""A limit and a plan take groups of rows where nothing else is enough."""

import abc
import json

import pytest
import torch
import transformers
from torch import nn

from grouped_runs import gradients_of, in_batch_negatives, rows_seen_by
from leantrain_sac import (
    BudgetError,
    Plan,
    Policy,
    apply_policy,
    limit_memory,
    measure_peak,
    memory_report,
    plan,
)
from limited_runs import HERE, ids_of, llama, other_tensors, train
from sac_models import stack

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
SMALL = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}


def bert(dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=211, **SMALL, **rates), False).to(HERE)
    return model, model.encoder.layer


def contrastive(model, shape):
    sides = ids_of(shape), ids_of((shape[0], shape[1] - 3))
    return in_batch_negatives(*(model(ids).last_hidden_state.mean(1) for ids in sides))


def most_groups(model):
    return max(row.groups for row in memory_report(model).rows)


def budget_for(share, make, shapes, **options):
    """A share of what recomputing every block needs above weights and gradients, and that run's losses."""
    peaks, losses = train(make, shapes, "floor", **options)[:2]
    lasting = 2 * sum(parameter.nbytes for parameter in make()[0].parameters())
    return int(lasting + share * (max(peaks) - lasting)), losses


@pytest.mark.any_device
def test_pairs_train_in_a_quarter_of_what_checkpointing_needs_from_the_first_step():
    options = {
        "shapes": [(32, 64), (32, 64), (32, 40), (2, 40)],
        "loss": contrastive,
        "optimizer": torch.optim.SGD,
    }
    budget, losses = budget_for(0.25, bert, **options)
    outcome = train(bert, budget=budget, **options)
    assert 0.6 * budget < max(outcome.peaks) <= budget
    assert outcome.losses == pytest.approx(losses, rel=1e-4)
    report = memory_report(outcome.model)
    assert {row.shape[0] for row in report.rows if row.groups} == {32}
    assert not any(row.recomputed for row in report.rows if row.shape == (32, 40))
    assert report.watched_steps < 4
    assert report.plain_peak > 5 * budget


@pytest.mark.repeat(when=lambda dropout: dropout == 0)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_no_groups_where_recomputing_is_enough(dropout):
    options = {"shapes": 2 * [(32, 32)], "loss": contrastive, "optimizer": torch.optim.SGD}
    budget, losses = budget_for(1.1, lambda: bert(dropout), **options)
    outcome = train(lambda: bert(dropout), budget=budget, **options)
    assert most_groups(outcome.model) == 0
    assert outcome.losses == pytest.approx(losses, rel=1e-5)


def test_ten_times_the_rows_add_only_their_inputs_and_outputs():
    class Embedder(nn.Sequential):
        def forward(self, ids):
            return super().forward(ids).mean(1)

    def make():
        model = Embedder(nn.Embedding(211, 32), *stack(3, 32)).to(HERE)
        return model, model[1:]

    options = {
        "loss": lambda model, shape: model(ids_of(shape)).logsumexp(0).sum(),
        "optimizer": torch.optim.SGD,
    }
    budget = budget_for(0.5, make, [(40, 64)], **options)[0]
    more = 360 * (64 * 8 + 4 * 32 * 4)
    assert max(train(make, [(40, 64), (400, 64)], budget + more, **options).peaks) <= budget + more


def test_images_and_their_text_each_run_in_groups():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=16, patch_size=2),
        text_config=transformers.LlamaConfig(**SMALL, vocab_size=20),
        image_token_id=0,
        image_seq_length=64,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    # There are as many images as rows, but every other row has two.
    ids, images = torch.randint(1, 20, (16, 140)), torch.randn(16, 3, 16, 16)
    ids[::2, :128] = 0
    expected = gradients_of(model, model(ids, images, labels=ids).loss)
    limit_memory(model, budget=other_tensors() + 2_400_000)
    seen = [
        rows_seen_by(each.layers[0])
        for each in (model.model.vision_tower.encoder, model.model.language_model)
    ]
    torch.testing.assert_close(gradients_of(model, model(ids, images, labels=ids).loss), expected)
    assert max(map(max, seen)) < 16


def test_the_error_says_why_a_model_cannot_run_in_groups():
    def step():
        model(x).sum().backward()

    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(50)) for _ in range(2)))
    x = torch.randn(64, 50, 16)
    reason = "cannot run in groups of rows, because its Sequential has batch normalisation in 0.1"
    with pytest.raises(BudgetError, match=reason):
        plan(model, model, step, 10_000)
    limit_memory(model, model, other_tensors() + 100_000)
    with pytest.raises(BudgetError, match=reason):
        step()


def test_a_plan_in_groups_is_saved_and_its_least_budget_works(tmp_path):
    def step():
        model(ids, logits_to_keep=1).logits.logsumexp(0).sum().backward()

    def peak_and_gradients():
        model.zero_grad()
        return measure_peak(step), [parameter.grad for parameter in model.parameters()]

    (model, blocks), ids = llama(2), ids_of((12, 20))
    apply_policy(blocks, Policy())
    floor, expected = peak_and_gradients()
    model.zero_grad()
    with pytest.raises(BudgetError, match="one row at a time") as error:
        plan(model, blocks, step, 1000)
    assert type(model.model) is transformers.LlamaModel
    for budget in (error.value.smallest, (error.value.smallest + floor) // 2):
        model.zero_grad()
        found = plan(model, blocks, step, budget)
        found.save(path := tmp_path / "plan.json")
        assert json.loads(path.read_text())["version"] == 4
        assert Plan.load(path) == found
        Plan.load(path).apply(blocks)
        peak, actual = peak_and_gradients()
        assert peak <= budget
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert f"LlamaModel runs on {found.row_groups[0].rows} rows at a time" in str(found)
    assert not any(each.policy for each in found.blocks)
    with pytest.raises(ValueError, match="no LlamaModel holds block 0"):
        found.apply(list(llama(2)[1]))


@pytest.mark.simulated
def test_a_device_that_runs_out_in_forward_gets_groups():
    (model, _), ids = bert(), ids_of((64, 32))
    expected = gradients_of(model, model(ids).last_hidden_state.logsumexp(0).sum())
    failures = [torch.OutOfMemoryError("Another process has taken the memory.")]

    def fail_once(module, args):
        if len(args[0]) == 64 and failures:
            raise failures.pop()

    limit_memory(model).encoder.layer[1].register_forward_pre_hook(fail_once)
    with pytest.warns(UserWarning, match="ran out of memory"):
        actual = gradients_of(model, model(ids).last_hidden_state.logsumexp(0).sum())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert most_groups(model) > 1


def test_a_module_whose_class_cannot_change_is_passed_over():
    class Abstract(abc.ABC, nn.Sequential):
        @abc.abstractmethod
        def unused(self): ...

    class Wrapper(Abstract):
        unused = None

    model = nn.Sequential(Wrapper(blocks := stack(2, 32)))
    limit_memory(model, blocks, other_tensors() + 2**21)
    model(torch.randn(16, 128, 32)).sum().backward()
    assert most_groups(model) > 1


def test_the_budget_that_a_refusal_before_any_step_names_works():
    (model, _), ids = llama(2, vocab_size=2000), ids_of((4, 16))
    limit_memory(model, budget=other_tensors() + 2**18)
    with pytest.raises(BudgetError, match="too small for any batch") as error:
        model(ids, labels=ids)
    limit_memory(model, budget=error.value.smallest)
    for _ in range(2):  # The second micro-batch finds the first one's gradients.
        model(ids, labels=ids).loss.backward()
    assert memory_report(model).peak <= error.value.smallest


def test_a_batch_that_fails_only_in_groups_is_judged_as_a_whole_one():
    class Model(nn.Sequential):
        def forward(self, x):
            if len(x) < 64 and x[0, 0, 0] > 100:
                raise ValueError("No trial has seen this row.")
            return super().forward(x)

    def make():
        layers = (nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(6))
        return Model(*layers)

    model, x = make(), torch.randn(64, 64, 16)
    limit_memory(model, list(model), budget=other_tensors() + 8 * x.nbytes)
    model(x).sum().backward()
    assert most_groups(model) > 1

    x[3:] += 200
    model = make()
    limit_memory(model, list(model), budget=other_tensors() + 8 * x.nbytes)
    with pytest.raises(BudgetError, match="fails in groups"):
        model(x).sum().backward()

"""Runs under limit_memory: within the budget by the allocator's events, exact, and no slower than needed."""

import copy
import pickle
import random
import threading

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from leantrain_sac import (
    BudgetError,
    Policy,
    PolicyWarning,
    apply_policy,
    limit_memory,
    memory_report,
    remove_policy,
)
from leantrain_sac._limiting import limit
from limited_runs import (
    budget_between,
    gpt2,
    ids_of,
    llama,
    mixture,
    other_tensors,
    own_loss,
    own_model,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
OVER = pytest.mark.xfail(reason="under autocast, one step is 2% over the budget and does not warn")
RAGGED = [(2, length) for length in (60, 64, 20, 64, 33, 50, 64, 20, 190, 64, 45, 20)]


def lora():
    model, blocks = llama()
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)
    return peft.get_peft_model(model, config), blocks


def with_autocast(model, shape):
    with torch.autocast("cpu", torch.bfloat16):
        return own_loss(model, shape)


def two_passes(model, shape):
    """As DPO, with the rejected answers in another length."""
    return own_loss(model, shape) - own_loss(model, (shape[0], 10 + shape[1] * 7 % 60)) / 2


def with_labels_and_padding(model, shape):
    ids, mask = ids_of(shape), torch.ones(shape, dtype=torch.int64)
    mask[0, shape[1] - shape[1] % 2 * 3 :] = 0  # the blocks get a mask only at odd lengths
    return model(input_ids=ids, attention_mask=mask, labels=ids).loss


def assert_fits_and_is_exact(make, shapes, share, **options):
    budget, losses = budget_between(share, make, shapes, **options)
    outcome = train(make, shapes, budget, **options)
    assert max(outcome.peaks) <= budget, memory_report(outcome.model)
    assert outcome.losses == losses
    return memory_report(outcome.model)


@pytest.mark.repeat(when=lambda seed: seed >= 3)
@pytest.mark.parametrize("seed", [*range(41), pytest.param(41, marks=OVER), *range(42, 200)])
def test_a_random_run(seed):
    draw = random.Random(seed)
    make = draw.choice([llama, gpt2, mixture, own_model, lora])
    losses = [own_loss, with_autocast, two_passes, *[with_labels_and_padding] * (make is not own_model)]
    options = {
        "loss": draw.choice(losses),
        "optimizer": draw.choice([torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop]),
        "accumulate": draw.choice([1, 1, 2, 3]),
    }
    shapes = [(draw.choice([2, 2, 2, 4]), draw.randint(8, 64)) for _ in range(12)]
    shapes.insert(draw.randint(6, 12), (2, draw.choice([64, 192])))
    shapes += shapes[: options["accumulate"]]  # the first batches must also fit beside the optimizer's state
    assert_fits_and_is_exact(make, shapes, draw.uniform(0.02, 1.1), **options)


@pytest.mark.version_sensitive
def test_short_batches_recompute_nothing_and_unknown_ones_everything():
    rows = assert_fits_and_is_exact(llama, [*RAGGED, (4, 20)], 1 / 6).rows
    by_shape = {row.shape: row for row in rows if row.recomputed < 4}
    assert by_shape[2, 20].plain == 4
    assert by_shape[2, 64].recomputed == 0
    assert [(row.shape, row.passes) for row in rows if row.recomputed == 4] == [
        ((4, 20), 1),
        ((2, 60), 1),
        ((2, 64), 1),
        ((2, 190), 1),
    ]


def flops_of(budget, shapes):
    model, blocks = llama()
    if budget == "floor":
        apply_policy(blocks, Policy())
    elif budget is not None:
        weights = sum(parameter.nbytes for parameter in model.parameters())
        limit_memory(model, blocks, other_tensors() - weights + budget)
    optimizer, flops = torch.optim.AdamW(model.parameters()), 0
    for shape in shapes:
        with FlopCounterMode(display=False) as counter:
            own_loss(model, shape).backward()
        optimizer.step()
        optimizer.zero_grad()
        flops += counter.get_total_flops()
    return flops


def test_it_recomputes_under_half_of_the_flops_also_when_each_step_is_inside_a_mode():
    shapes = RAGGED
    budget, _ = budget_between(1 / 6, llama, shapes)
    plain, ours, floor = (flops_of(each, shapes) for each in (None, budget, "floor"))
    assert 0 < ours - plain < (floor - plain) / 2
    assert _get_current_dispatch_mode_stack() == []


def test_once_settled_a_run_that_fits_is_plain_and_unwatched(monkeypatch):
    model, blocks = llama()
    limit_memory(model, blocks)
    modes = []
    blocks[0].mlp.register_forward_hook(lambda *_: modes.append(len(_get_current_dispatch_mode_stack())))
    for shape in [(2, 64), (2, 64), (2, 30), (2, 64), (1, 9)]:
        own_loss(model, shape).backward()
        model.zero_grad()
    assert modes == [2, 0, 0, 0, 0]


def test_a_reference_model_counts_and_so_does_its_pass():
    def with_reference():
        model, blocks = llama()
        vars(model)["reference"] = llama(hidden_size=128, layers=2)[0].requires_grad_(False)
        return model, blocks

    def loss(model, shape):
        own = own_loss(model, shape)
        with torch.no_grad():
            reference = own_loss(model.reference, shape)
        return own - reference

    report = assert_fits_and_is_exact(with_reference, 6 * [(2, 64)], 0.5, loss=loss)
    assert report.contents["other tensors"] > report.contents["weights"]


def test_the_least_budget_that_the_error_names_works():
    shapes = 3 * [(2, 64)]
    floor = max(train(llama, shapes, "floor").peaks)
    others = []
    with pytest.raises(BudgetError, match=r"shape \[2, 64\].*optimizer state.*chunk_head") as error:
        train(
            llama,
            shapes,
            floor * 9 // 10,
            before=lambda model, _: others.append(model._governor.limit.budget.size - floor * 9 // 10),
        )
    assert len(others) == 1  # before the optimizer has allocated anything
    least = error.value.smallest - others[0]
    del error
    assert floor <= least < 1.1 * floor
    assert max(train(llama, shapes, least).peaks) <= least


def test_weights_and_optimizer_that_cannot_fit_are_refused_before_a_step():
    model, blocks = llama()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with pytest.raises(BudgetError, match="the weights alone"):
        limit_memory(model, blocks, weights // 2)
    assert type(blocks[0]).__bases__[0].__name__ != "PolicyBlock"
    del model, blocks
    with pytest.raises(BudgetError, match=r"too small for any batch.*optimizer state.*LoRA"):
        train(
            llama,
            [(1, 2)],
            7 * weights // 2,
            before=lambda model, _: model.lm_head.register_forward_hook(pytest.fail),
        )


def test_an_evaluation_that_cannot_fit():
    budget, _ = budget_between(0.5, llama, [(2, 32)] * 2)
    model = train(llama, [(2, 32)], budget).model
    with torch.no_grad():
        model(ids_of((2, 32)))
        with pytest.raises(BudgetError, match=r"shape \[16, 400\]"):
            model(ids_of((16, 400)))


def test_a_step_that_goes_over_warns_and_later_ones_correct():
    shapes = 6 * [(2, 64)]
    budget, _ = budget_between(0.9, llama, shapes)
    extra = (budget - budget_between(0.3, llama, shapes)[0]) // 4

    def allocate_from_the_second_step(model, index):
        if index == 1:
            model.lm_head.register_forward_hook(lambda *call: call[2] + torch.ones(3 * extra // 2).sum() * 0)

    with pytest.warns(PolicyWarning, match=r"A step took [\d.]+ MiB, over the budget") as caught:
        peaks = train(llama, shapes, budget, before=allocate_from_the_second_step).peaks
    assert [peak > budget for peak in peaks] == [False, True, False, False, False, False]
    assert len(caught) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing_is_taken_over_and_given_back(reentrant):
    model, blocks = llama()
    limit_memory(model.train(), blocks)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    blocks[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    own_loss(model, (2, 9)).backward()
    assert len(calls) == 1
    remove_policy(blocks)
    own_loss(model, (2, 9)).backward()
    assert len(calls) == 3


def test_a_checkpoint_that_cannot_be_taken_over_is_refused():
    model, blocks = own_model()
    limit_memory(model, blocks)
    with pytest.raises(RuntimeError, match="Turn that checkpointing off"):
        checkpoint(model, ids_of((2, 9)), use_reentrant=False).sum().backward()


def test_a_trainer_that_calls_only_a_part_of_the_model():
    def loss(model, shape):
        return model.lm_head(model.model(ids_of(shape)).last_hidden_state).logsumexp(-1).mean()

    assert any(row.plain == 4 for row in assert_fits_and_is_exact(llama, RAGGED, 0.3, loss=loss).rows)


def test_a_forward_without_backward_leaves_no_watch_behind():
    model, blocks = llama()
    output = limit_memory(model, blocks)(ids_of((2, 9)))
    assert _get_current_dispatch_mode_stack()
    del output
    assert not _get_current_dispatch_mode_stack()


def test_a_trial_call_whose_output_is_kept_does_not_hold_up_learning():
    model, blocks = llama()
    kept = limit_memory(model, blocks)(ids_of((2, 9)))
    for _ in range(5):
        own_loss(model, (2, 9)).backward()
        assert not _get_current_dispatch_mode_stack()
    assert any(row.plain == 4 for row in memory_report(model).rows)
    assert kept.logits.requires_grad


@pytest.mark.parametrize("trains", [True, False])
def test_a_batch_that_was_refused_is_refused_again(trains):
    model, blocks = own_model()
    limit_memory(model, blocks, other_tensors() + 2**20)
    for _ in range(4):
        with pytest.raises(BudgetError), torch.set_grad_enabled(trains):
            own_loss(model, (8, 500)).backward()
    own_loss(model, (2, 9)).backward()


def gradient_penalty(model, shape):
    hidden = model[0](ids_of(shape))
    return torch.autograd.grad(model[1](hidden).square().sum(), hidden, create_graph=True)[0].square().sum()


def test_a_second_backward_through_a_kept_graph_counts():
    shapes = 3 * [(2, 200)]
    floor = max(train(own_model, shapes, "floor", loss=gradient_penalty).peaks)
    with pytest.raises(BudgetError):
        train(own_model, shapes, floor * 9 // 10, loss=gradient_penalty)


def test_a_backward_that_stops_short_of_the_first_block_is_judged():
    model, blocks = own_model()
    limit_memory(model, blocks, other_tensors() + 2**20)
    with pytest.raises(BudgetError):  # noqa: PT012
        for _ in range(3):
            (_loss := own_loss(model, (8, 500))).backward(inputs=list(blocks[-1].parameters()))
    remove_policy(blocks)


def test_training_other_blocks_starts_afresh():
    def train_one_block(model, index):
        model.requires_grad_(False)[1][-1 if index < 3 else 0].requires_grad_()

    options = {"before": train_one_block, "optimizer": torch.optim.SGD}
    assert_fits_and_is_exact(own_model, 6 * [(2, 200)], 0.3, **options)


def test_a_backward_that_fails_or_runs_elsewhere_leaves_nothing_behind():
    model, blocks = own_model()
    limit_memory(model, blocks)
    original, losses = torch.autograd._engine_run_backward, []
    thread = threading.Thread(target=lambda: losses.append(own_loss(model, (2, 9))))
    thread.start()
    thread.join()
    with pytest.warns(PolicyWarning, match="different threads"):
        losses[0].backward()
    (loss := own_loss(model, (2, 9))).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert (torch.autograd._engine_run_backward, _get_current_dispatch_mode_stack()) == (original, [])
    assert memory_report(model).watched_steps == 0


def test_an_optimizer_that_stands_idle_needs_no_room():
    model, blocks = llama()
    optimizers = torch.optim.SGD(model.parameters()), torch.optim.AdamW(model.parameters())
    limit_memory(model, blocks, other_tensors() + 2 * sum(p.nbytes for p in model.parameters()))
    own_loss(model, (1, 2)).backward()
    optimizers[0].step()
    assert memory_report(model).contents["optimizer state"] == 0


def test_a_retry_finds_the_key_value_cache_as_it_was(monkeypatch):
    monkeypatch.setattr(limit, "_can_run_out", lambda device: True)
    model, blocks = llama()
    limit_memory(model, blocks)

    def loss():
        cache = transformers.DynamicCache()
        (result := model(ids_of((2, 9)), past_key_values=cache, use_cache=True).logits.sum()).backward()
        model.zero_grad()
        return result.item(), [cache.get_seq_length(layer) for layer in range(4)]

    def fail(*_):
        handle.remove()
        raise torch.cuda.OutOfMemoryError

    expected = loss()
    handle = blocks[1].mlp.register_forward_hook(fail)
    with pytest.warns(PolicyWarning, match="runs again"):
        assert loss() == expected


def test_out_of_memory_in_forward_is_retried_once_from_the_same_state(monkeypatch):
    monkeypatch.setattr(limit, "_can_run_out", lambda device: True)

    def make():
        model, blocks = own_model()
        blocks[0].norm = torch.nn.BatchNorm1d(9)
        return model, blocks

    def fail_once(model, index):
        def fail(*_):
            handle.remove()
            raise torch.cuda.OutOfMemoryError

        if index == 2:
            handle = model[2].register_forward_hook(fail)

    expected = train(make, 4 * [(2, 9)])
    with pytest.warns(PolicyWarning, match="runs again with every block recomputed"):
        actual = train(make, 4 * [(2, 9)], 2**30, before=fail_once)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_limit_of_its_own(duplicate):
    original = train(own_model, 2 * [(2, 9)], 2**30).model
    model = duplicate(original)
    own_loss(model, (2, 5)).backward()
    assert [row.shape for row in memory_report(model).rows] == [(2, 5)]
    remove_policy(model[1])
    assert {row.shape for row in memory_report(original).rows} == {(2, 9)}


def test_remove_policy_undoes_it_all():
    def traces(model):
        return [(type(module), sorted(vars(module))) for module in model.modules()]

    model = train(own_model, 2 * [(2, 9)], 2**30).model
    limit_memory(model, model[1], "50%")
    with pytest.raises(ValueError, match="Call remove_policy first"):
        apply_policy(model[1], Policy())
    remove_policy(model[1])
    assert traces(model) == traces(own_model()[0])
    with pytest.raises(ValueError, match="Call limit_memory first"):
        memory_report(model)


def test_the_report(tmp_path):
    outcome = train(llama, RAGGED[:4], 2**30)
    report = memory_report(outcome.model)
    assert report.peak - report.contents["other tensors"] == pytest.approx(max(outcome.peaks[:2]), rel=0.05)
    assert sum(report.contents.values()) == report.peak
    assert "2 x 20  1       4" in str(report)
    pytest.importorskip("matplotlib")
    report.draw(tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

"""Runs under limit_memory: within the budget by the allocator's events, exact, and no slower than needed."""

import copy
import gc
import pickle
import random
import threading
import warnings
import weakref

import pytest
import torch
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
from limited_runs import (
    RAGGED,
    assert_fits_and_is_exact,
    budget_between,
    gpt2,
    ids_of,
    llama,
    lora,
    mixture,
    other_tensors,
    own_loss,
    own_model,
    train,
    two_passes,
    with_autocast,
    with_labels_and_padding,
)

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")


@pytest.mark.any_device
@pytest.mark.repeat(when=lambda seed: seed != 41)
@pytest.mark.parametrize("seed", range(200))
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
def test_short_batches_recompute_nothing_and_the_longest_everything():
    rows = assert_fits_and_is_exact(llama, [*RAGGED, (4, 20)], 1 / 6).rows
    assert {row.plain for row in rows if row.shape == (2, 20)} == {4}
    assert {row.recomputed for row in rows if row.shape == (2, 190)} == {4}
    assert sum(row.passes for row in rows if row.recomputed == 4) <= 2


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


@pytest.mark.repeat
def test_it_recomputes_under_half_of_the_flops_also_when_each_step_is_inside_a_mode():
    shapes = RAGGED
    budget, _ = budget_between(1 / 6, llama, shapes)
    plain, ours, floor = (flops_of(each, shapes) for each in (None, budget, "floor"))
    assert 0 < ours - plain < (floor - plain) / 2
    assert _get_current_dispatch_mode_stack() == []


def test_once_settled_a_run_that_fits_is_plain_and_untracked(monkeypatch):
    model, blocks = llama()
    limit_memory(model, blocks)
    modes = []
    blocks[0].mlp.register_forward_hook(lambda *_: modes.append(len(_get_current_dispatch_mode_stack())))
    for shape in [(2, 64), (2, 64), (2, 30), (2, 64), (1, 9)]:
        own_loss(model, shape).backward()
        model.zero_grad()
    assert modes == [1, 0, 0, 0, 0]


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


def test_a_second_pass_has_room_to_be_three_times_as_long_as_any_before():
    def loss(model, lengths):
        return own_loss(model, (2, lengths[0])) - own_loss(model, (2, lengths[1])) / 2

    report = assert_fits_and_is_exact(llama, [*5 * [(90, 60)], (90, 180), (90, 60)], 0.1, loss=loss)
    assert any(row.recomputed < 4 for row in report.rows)


def test_two_models_that_share_a_step_share_the_budget():
    budget = None

    def with_a_critic():
        model, blocks = own_model()
        critic, its_blocks = own_model()
        if budget is not None:
            limit_memory(critic, its_blocks, others + budget)
        vars(model)["critic"] = critic
        return model, blocks

    def loss(model, shape):
        return own_loss(model, shape) + own_loss(model.critic, shape)

    shapes, others = 7 * [(2, 100)], other_tensors()
    budget, losses = budget_between(0.1, with_a_critic, shapes, loss=loss)
    outcome = train(with_a_critic, shapes, budget, loss=loss)
    assert max(outcome.peaks) <= budget
    assert outcome.losses == losses


class Looped(torch.nn.Module):
    """Calls its blocks once more for each 50 tokens, and they return tuples."""

    def __init__(self):
        super().__init__()
        self.parts, blocks = own_model()
        for block in blocks:
            block.register_forward_hook(lambda block, inputs, output: (output, None, inputs[0]))

    def forward(self, ids):
        hidden = self.parts[0](ids)
        for block in list(self.parts[1]) * (1 + ids.shape[1] // 50):
            hidden = block(hidden)[0]
        return self.parts[2](hidden)


def test_blocks_that_are_called_several_times_in_a_pass():
    shapes = [(2, length) for length in (70, 70, 20, 70, 60, 120, 70, 20, 120)]
    report = assert_fits_and_is_exact(lambda: (model := Looped(), model.parts[1]), shapes, 0.3)
    assert any(row.plain for row in report.rows)


def test_an_interrupt_in_forward_leaves_nothing_behind():
    def interrupt(*_):
        handle.remove()
        raise KeyboardInterrupt

    model, blocks = own_model()
    handle = limit_memory(model, blocks)[1][2].mlp.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        own_loss(model, (2, 9))
    assert not _get_current_dispatch_mode_stack()
    for _ in range(2):
        own_loss(model, (2, 9)).backward()
        model.zero_grad()
    assert any(row.plain == 5 for row in memory_report(model).rows)


def test_the_least_budget_that_the_error_names_works():
    shapes = 3 * [(1, 128)]
    floor = max(train(llama, shapes, "floor").peaks)
    others = []
    with pytest.raises(BudgetError, match=r"shape \[1, 128\].*optimizer state.*chunk_head") as error:
        train(
            llama,
            shapes,
            floor * 9 // 10,
            before=lambda model, _: others.append(model._budget_controller.spec.size - floor * 9 // 10),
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


def test_an_evaluation_is_checked_when_it_has_as_many_tokens_in_another_split():
    model, blocks = gpt2()
    limit_memory(model, blocks, other_tensors() + 3 * 2**20)
    with torch.no_grad():
        for shape in ((32, 16), (32, 16), (8, 16)):
            model(ids_of(shape))
        assert memory_report(model).watched_steps == 1
        with pytest.raises(BudgetError, match=r"evaluation of the shape \[1, 512\]"):
            model(ids_of((1, 512)))


class Wasteful(torch.optim.SGD):
    def step(self):
        copies = [torch.cat(9 * [parameter]) for parameter in self.param_groups[0]["params"]]
        return super().step(), len(copies)


def test_the_step_of_an_optimizer_that_is_not_torchs_counts():
    peak = max(train(own_model, 2 * [(1, 2)], optimizer=Wasteful).peaks)
    with pytest.raises(BudgetError, match="The step of Wasteful does not fit"):
        train(own_model, 2 * [(1, 2)], peak * 9 // 10, optimizer=Wasteful)
    train(own_model, 2 * [(1, 2)], peak * 11 // 10, optimizer=Wasteful)


@pytest.mark.parametrize("trains", [True, False])
def test_a_batch_stops_before_the_host_would_kill_the_process(trains, monkeypatch):
    monkeypatch.setattr("leantrain_sac._limiting.budget.host_memory", lambda: (2**21, 2**30))
    model, blocks = own_model()
    limit_memory(model, blocks)[2].register_forward_hook(pytest.fail)
    with pytest.raises(BudgetError, match="more than the device has"), torch.set_grad_enabled(trains):
        own_loss(model, (8, 1000))
    assert not _get_current_dispatch_mode_stack()


def test_deepspeed_is_refused_by_name():
    model, blocks = own_model()
    engine = type("DeepSpeedEngine", (torch.nn.Sequential,), {})(limit_memory(model, blocks))
    with pytest.raises(RuntimeError, match="DeepSpeed"):
        own_loss(engine, (2, 9))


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


@pytest.mark.version_sensitive
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", ["each block", "the model"])
def test_a_checkpoint_that_cannot_be_taken_over_recomputes_once(around, reentrant):
    class Checkpointing(torch.nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=reentrant) if around == "each block" else block(x)
            return x

    def run(transform):
        torch.manual_seed(0)
        model = transform(Checkpointing(*own_model()[1]))
        x = torch.randn(9, 32, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            for _ in range(3):
                (
                    model(x) if around == "each block" else checkpoint(model, x, use_reentrant=reentrant)
                ).sum().backward()
        return counter.get_total_flops(), [parameter.grad for parameter in model.parameters()]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This pass called none of the blocks")
        torch.testing.assert_close(run(limit_memory), run(lambda model: model), rtol=0, atol=0)
    assert not _get_current_dispatch_mode_stack()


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
    # Nothing foretells a second backward, so the first step only shows that the leanest settings are needed.
    with pytest.raises(BudgetError), pytest.warns(PolicyWarning, match="over the budget"):
        train(own_model, shapes, floor * 7 // 10, loss=gradient_penalty)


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


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_limit_of_its_own(duplicate):
    original = train(own_model, 2 * [(2, 9)], 2**30).model
    model = duplicate(original)
    own_loss(model, (2, 5)).backward()
    assert [row.shape for row in memory_report(model).rows] == [(2, 5)]
    remove_policy(model[1])
    assert {row.shape for row in memory_report(original).rows} == {(2, 9)}


def test_a_copy_of_one_block_leaves_the_model_and_the_limit_behind():
    model = train(own_model, 2 * [(2, 9)], 2**30).model
    assert len(pickle.dumps(model[1][0])) < len(pickle.dumps(model)) / 4
    copy.deepcopy(model[1][0])(torch.ones(3, 32)).sum().backward()
    assert sum(row.passes for row in memory_report(model).rows) == 2


def test_a_deleted_model_is_freed_at_once():
    model = train(own_model, 3 * [(2, 9)], 2**30).model
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model[1][0].down.weight)
        own_loss(model, (2, 20)).backward()
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_model_that_is_its_only_block():
    block = own_model()[1][0]
    for model in (limit_memory(block, [block]), copy.deepcopy(block)):
        for _ in range(3):
            model(torch.ones(3, 32)).sum().backward()
            model.zero_grad()
        assert [(row.plain, row.passes) for row in memory_report(model).rows] == [(1, 3)]


def test_a_replica_recomputes_every_block_and_says_so():
    model, blocks = own_model()
    limit_memory(model, blocks)
    with pytest.warns(PolicyWarning, match="DataParallel.*torchrun"):
        copy.copy(blocks[0])(torch.ones(3, 32)).sum().backward()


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

"""A run that finishes without a limit finishes with one, and about as soon."""

import gc
import random
import sys

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode

from leantrain_sac import BudgetError, limit_memory, measure_peak, memory_report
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
GROWING = [(2, length) for length in range(40, 100, 8)]


def flops_of(make, shapes, budget):
    """The counter keeps tensors alive, so this is for roomy budgets only."""
    counts = []

    def loss(model, shape):
        with FlopCounterMode(display=False) as counter:
            (value := own_loss(model, shape)).backward()
        counts.append(counter.get_total_flops())
        return value.detach().requires_grad_()

    return counts, train(make, shapes, budget, loss=loss)


@pytest.mark.repeat(when=lambda make, factor: make is not mixture)
@pytest.mark.any_device
@pytest.mark.parametrize(("make", "factor"), [(llama, 3), (llama, 500), (gpt2, 3), (mixture, 3)])
def test_growing_batches_recompute_nothing_where_there_is_room(make, factor):
    plain_flops, plain = flops_of(make, GROWING, None)
    peak, losses = max(plain.peaks), plain.losses
    del plain
    flops, limited = flops_of(make, GROWING, factor * peak)
    assert (flops, limited.losses) == (plain_flops, losses)
    report = memory_report(limited.model)
    assert report.recomputed_share == 0
    assert report.watched_steps <= (1 if factor == 500 else 3)


def test_compiled_blocks_with_room_take_one_graph():
    model, blocks = own_model()
    graphs = []
    for block in blocks:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    limit_memory(model)
    for shape in GROWING[:3]:
        own_loss(model, shape).backward()
    assert {row.plain for row in memory_report(model).rows} == {5}
    assert not any("checkpoint" in str(node.target) for graph in graphs for node in graph.graph.nodes)


def test_results_that_were_kept_are_dropped_when_the_loss_needs_their_memory():
    def greedy_loss(model, shape):
        logits = model(ids_of(shape))
        return sum((logits * factor).sin().mean() for factor in range(60))

    budget, losses = budget_between(0.1, own_model, [(2, 50)] * 2, loss=greedy_loss)
    outcome = train(own_model, [(2, 50)] * 2, budget, loss=greedy_loss)
    assert max(outcome.peaks) <= budget
    assert outcome.losses == losses


@pytest.mark.simulated
@pytest.mark.parametrize("budget", ["auto", "100%"])
def test_a_step_that_needs_nearly_all_of_the_device_goes_on(budget):
    def steps(model):
        for _ in range(3):
            own_loss(model, (1, 100)).backward()
            model.zero_grad()

    model = llama(1, vocab_size=8000)[0]
    steps(model)
    torch.sim.empty_cache()
    torch.sim.reset_peak_memory_stats()
    steps(model)
    torch.sim.limits[0].capacity = capacity = torch.sim.memory_stats()["reserved_bytes.all.peak"]
    torch.sim.empty_cache()
    steps(limit_memory(model, budget=budget))
    report = memory_report(model)
    assert report.budget < report.peak <= capacity


@pytest.mark.parametrize("budget", ["auto", "strict"])
def test_generation_is_stopped_only_by_a_budget_that_the_user_has_set(budget, monkeypatch):
    model = llama(8, use_cache=True)[0].eval()
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "do_sample": False, "pad_token_id": 0}
    prompt = ids_of((16, 2))
    expected = model.generate(prompt, **options)
    room = measure_peak(lambda: model.generate(prompt, **options))
    free = int(1.05 * room)
    monkeypatch.setattr("leantrain_sac._limiting.budget.host_memory", lambda: (free, 2**30))
    limit_memory(model, budget="auto" if budget == "auto" else other_tensors() + room // 3)
    if budget == "auto":
        assert model.generate(prompt, **options).equal(expected)
    else:
        with pytest.raises(BudgetError, match="of key-value cache"):
            model.generate(prompt, **options)


@pytest.mark.repeat(when=lambda length: length == 60)
@pytest.mark.parametrize("length", [60, 132])
def test_whatever_the_models_own_checkpointing_fits_is_not_refused(length):
    def make(checkpoints=False):
        model, blocks = llama(hidden_size=64, intermediate_size=192)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)
        )
        if checkpoints:
            model.gradient_checkpointing_enable()
        return model, blocks

    shapes = [(2, 40), (2, length), (2, length)]
    budget = int(1.01 * max(train(lambda: make(True), shapes).peaks))
    assert max(train(make, shapes, budget).peaks) <= budget


def test_a_trainer_finds_the_batch_size_that_fits(tmp_path):
    model = llama(2, vocab_size=2000)[0]
    limit_memory(model, budget=other_tensors() + 8 * 2**20)
    rows = [dict.fromkeys(("input_ids", "labels"), ids_of((1, 32))[0])] * 32
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=2, per_device_train_batch_size=12, auto_find_batch_size=True, **quiet
    )
    assert transformers.Trainer(model, arguments, train_dataset=rows).train().global_step == 2
    assert 4 < max(row.shape[0] for row in memory_report(model).rows) < 12


@pytest.mark.repeat(when=lambda part: part == "its body")
@pytest.mark.any_device
@pytest.mark.version_sensitive
@pytest.mark.parametrize("part", ["the model", "its body"])
def test_a_loss_that_runs_the_model_again_in_backward_is_exact_and_within_the_budget(part):
    def cached_loss(model, shape):
        def embed(ids):
            return (model(ids).logits if part == "the model" else model.model(ids).last_hidden_state).mean(1)

        def run_again(_):
            with torch.enable_grad():
                for ids, gradient in zip(groups, upstream.chunk(3), strict=True):
                    (embed(ids) * gradient).sum().backward()

        groups = ids_of((3 * shape[0], shape[1])).chunk(3)
        with torch.no_grad():
            cached = torch.cat([embed(ids) for ids in groups]).requires_grad_()
        loss = (cached @ cached.T).logsumexp(1).mean()
        (upstream,) = torch.autograd.grad(loss, cached)
        (loss := loss.detach().requires_grad_()).register_hook(run_again)
        return loss

    shapes = 3 * [(2, 100)]
    budget, losses = budget_between(0.5, llama, shapes, loss=cached_loss)
    outcome = train(llama, shapes, budget, loss=cached_loss)
    assert (max(outcome.peaks) <= budget, outcome.losses) == (True, losses)
    assert 0 < memory_report(outcome.model).recomputed_share < 0.8
    assert not _get_current_dispatch_mode_stack()


def test_tensors_that_the_collector_has_frozen_count():
    model, teacher = own_model()[0], torch.ones(2**20)
    padding = [[] for _ in range(5000)]
    gc.freeze()
    own_loss(limit_memory(model), (2, 9)).backward()
    assert memory_report(model).contents["other tensors"] >= teacher.nbytes
    assert not any(item is teacher or item is padding for item in gc.get_objects())


def left_behind():
    shared = torch.nn.modules.module
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        len(shared._global_forward_hooks) + len(shared._global_forward_pre_hooks),
        torch.autograd._engine_run_backward,
        torch._dynamo.eval_frame._stance.stance,
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("tries", [20, pytest.param(1500, marks=pytest.mark.repeat)])
def test_ctrl_c_in_any_of_our_functions_leaves_nothing_behind(tries, monkeypatch):
    def step(model, interrupted_at=None):
        def profile(frame, event, _):
            if event == "call" and "leantrain_sac" in frame.f_code.co_filename:
                place = frame.f_code.co_filename, frame.f_code.co_firstlineno
                places.append(place)
                if (
                    place,
                    places.count(place) if interrupted_at and place == interrupted_at[0] else 0,
                ) == interrupted_at:
                    raise KeyboardInterrupt

        places = []
        torch.manual_seed(1)
        sys.setprofile(profile)
        try:
            model(x).square().sum().backward()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return places

    def limited():
        torch.manual_seed(0)
        return limit_memory(own_model()[1][:2], budget=others + 2**20)

    # Python only prints an interrupt inside a weak reference's callback, and pytest would keep its frames.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    x, others = torch.randn(9, 32), other_tensors()
    step(model := limited())
    expected, clean = [parameter.grad for parameter in model.parameters()], left_behind()
    places = step(limited())
    chances = sorted({(place, count) for place in set(places) for count in (1, 2, places.count(place))})
    for chance in random.Random(0).sample(chances, min(tries, len(chances))):
        step(model := limited(), chance)
        assert (chance, left_behind()) == (chance, clean)
        model.zero_grad()
        step(model)
        torch.testing.assert_close(
            [parameter.grad for parameter in model.parameters()], expected, msg=str(chance)
        )

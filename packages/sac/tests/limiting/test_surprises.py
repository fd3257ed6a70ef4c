"""What no prediction foresees: new tensors, a model that takes more than before, and a full device."""

import pytest
import torch
import transformers

from devices import IS_SIMULATED, allocator_capped_at
from leantrain_sac import BudgetError, PolicyWarning, limit_memory, measure_peak, memory_report
from leantrain_sac._memory.heap import Heap
from limited_runs import (
    HERE,
    assert_fits_and_is_exact,
    budget_between,
    ids_of,
    llama,
    other_tensors,
    own_loss,
    own_model,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
needs_a_gauge = pytest.mark.skipif(not (IS_SIMULATED or Heap().read().allocated), reason="needs glibc 2.33")
LONG = 10 * [(8, 200)]


def run_out_once_in(module):
    def fail_the_next_allocation(*_):
        handle.remove()
        torch.sim.limits[0].failing_allocation = 0

    handle = module.register_forward_pre_hook(fail_the_next_allocation)


def keep_more(model, size):
    """From now on the head keeps so many bytes until backward."""
    model[2].register_forward_hook(
        lambda *call: call[2] + (call[2][0, 0, 0] * torch.zeros(size // 4, device=HERE)[:1]).sum()
    )


@pytest.mark.any_device
@needs_a_gauge
def test_tensors_that_appear_in_a_settled_run_count_before_its_next_step():
    def allocate(model, index):
        if index == 7:
            vars(model)["average"] = torch.zeros(budget // 16, device=HERE)

    budget, _ = budget_between(0.7, own_model, LONG)
    peaks = train(own_model, LONG, budget, before=allocate).peaks
    assert 0.85 * budget < peaks[6] <= max(peaks) <= budget


@pytest.mark.any_device
@needs_a_gauge
@pytest.mark.parametrize("step", [2, 6], ids=["profiled", "settled"])
def test_a_step_that_goes_over_warns_with_its_peak_and_later_ones_correct(step):
    budget, _ = budget_between(0.8, own_model, LONG)
    with pytest.warns(PolicyWarning, match=r"A step took (about )?[\d.]+ MiB, over the budget") as caught:
        outcome = train(own_model, LONG, budget, before=lambda m, i: i == step and keep_more(m, budget // 3))
    assert [index for index, peak in enumerate(outcome.peaks) if peak > budget] == [step]
    assert len(caught) == 1
    assert memory_report(outcome.model).peak == pytest.approx(outcome.peaks[step], rel=0.1)


@pytest.mark.simulated
def test_a_spike_between_steps_shows_in_an_allocators_peak():
    with pytest.warns(PolicyWarning, match="over the budget of 4.00 MiB"):
        train(
            own_model,
            6 * [(2, 9)],
            2**22,
            before=lambda _, index: index == 4 and torch.ones(2**20, device=HERE),
        )


def test_a_second_pass_that_is_far_longer_than_any_before_adapts():
    def loss(model, lengths):
        return own_loss(model, (2, lengths[0])) - own_loss(model, (2, lengths[1])) / 2

    rows = assert_fits_and_is_exact(own_model, [*5 * [(120, 2)], (120, 127)], 0.4, loss=loss).rows
    assert [row.recomputed >= 3 for row in rows if row.shape == (2, 127)] == [True]


@pytest.mark.simulated
def test_a_device_with_less_than_the_budget_retries_and_then_asks_for_less():
    def make():
        model, blocks = own_model()
        blocks[0].norm = torch.nn.BatchNorm1d(200, device=HERE)
        return model, blocks

    def fail_once(model, index):
        if index == 4:
            run_out_once_in(model[2])

    budget, _ = budget_between(0.6, make, LONG)
    expected = train(make, LONG).model.state_dict()
    with pytest.warns(PolicyWarning, match="runs again with every block recomputed"):
        actual = train(make, LONG, budget, before=fail_once)
    torch.testing.assert_close(actual.model.state_dict(), expected, rtol=0, atol=0)
    assert actual.peaks[-1] < actual.peaks[3]


@pytest.mark.simulated
def test_a_retry_finds_the_key_value_cache_as_it_was():
    model, blocks = llama()
    limit_memory(model, blocks)

    def loss():
        cache = transformers.DynamicCache()
        (result := model(ids_of((2, 9)), past_key_values=cache, use_cache=True).logits.sum()).backward()
        model.zero_grad()
        return result.item(), [cache.get_seq_length(layer) for layer in range(4)]

    expected = loss()
    run_out_once_in(blocks[1].mlp)
    with pytest.warns(PolicyWarning, match="runs again"):
        assert loss() == expected


@pytest.mark.parametrize("obstacle", ["ranks", "a large buffer"])
@pytest.mark.simulated
def test_there_is_no_retry_where_it_could_hang_or_go_wrong(obstacle, monkeypatch):
    model, blocks = own_model()
    if obstacle == "ranks":
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    else:
        model.register_buffer("counts", torch.zeros(2**17, device=HERE))
        model[0].register_forward_pre_hook(lambda *_: model.counts.add_(1).numel() and None)
    own_loss(limit_memory(model, blocks), (2, 9)).backward()
    model.zero_grad()
    run_out_once_in(model[2])
    with pytest.raises(torch.OutOfMemoryError), pytest.warns(PolicyWarning, match="Later steps recompute"):
        own_loss(model, (2, 9))


@pytest.mark.simulated
def test_a_full_device_with_every_block_recomputed_raises_both_errors():
    model, blocks = own_model()
    limit_memory(model, blocks)
    with allocator_capped_at(2**21):
        with pytest.raises(BudgetError, match=r"(?s)sim out of memory\..*of weights.*smaller batch") as error:
            own_loss(model, (8, 1000))
        assert isinstance(error.value, torch.OutOfMemoryError)
        del error
        own_loss(model, (1, 9)).backward()


@pytest.mark.simulated
@pytest.mark.repeat(when=lambda percent: percent != 50)
@pytest.mark.parametrize("percent", range(50, 70))
def test_the_budget_holds_though_cached_blocks_are_larger_than_their_tensors(percent):
    """The last step keeps tensors that no profile has kept, so their padding has not been measured."""
    shapes = [(2, length) for length in (80, 100, 120, 120)]
    assert_fits_and_is_exact(llama, shapes, percent / 100, accumulate=4)


@pytest.mark.simulated
def test_an_earlier_peak_of_the_allocator_does_not_hide_steps_that_go_over():
    def step():
        own_loss(model, LONG[0]).backward()
        model.zero_grad()

    def spike_in_backward(_, __, output):
        output.register_hook(lambda gradient: gradient + torch.zeros(budget // 12, device=HERE)[0])

    budget, _ = budget_between(0.7, own_model, LONG)
    model, blocks = own_model()
    limit_memory(model.to(HERE), blocks, budget)
    torch.empty(2 * budget, dtype=torch.uint8, device=HERE)
    for _ in range(8):
        step()
    model[2].register_forward_hook(spike_in_backward)
    with pytest.warns(PolicyWarning, match="over the budget"):
        [step() for _ in range(17)]
    step()
    torch.sim.reset_peak_memory_stats()
    step()
    assert torch.sim.max_memory_allocated() <= budget


def test_a_model_that_changes_its_dtype_is_profiled_again():
    budget, _ = budget_between(0.5, own_model, LONG)
    model, blocks = own_model()
    limit_memory(model, blocks, budget + other_tensors())
    for index in range(6):
        model.to(torch.bfloat16 if index < 4 else torch.float32)
        assert measure_peak(lambda: own_loss(model, LONG[0]).backward()) <= budget
        model.zero_grad()

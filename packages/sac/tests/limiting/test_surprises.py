"""What no forecast foresees: new tensors, a model that takes more than before, and a full device."""

import weakref

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leantrain_sac import BudgetError, PolicyWarning, limit_memory, memory_report
from leantrain_sac._watching import gauge, ledger, residents
from limited_runs import RAGGED, budget_between, ids_of, llama, own_loss, own_model, train, two_passes

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
needs_a_heap_gauge = pytest.mark.skipif(not gauge.HeapGauge().read().allocated, reason="needs glibc 2.33")
LONG = 10 * [(8, 200)]


class Allocator(TorchDispatchMode):
    """Stands in for the statistics of a GPU's allocator, and for its error when it is full."""

    def __init__(self):
        super().__init__()
        self.capacity, self.peak, self.refusals, self.current = float("inf"), 0, 0, 0
        self.seen = weakref.WeakSet()

    def note(self, storages):
        for storage in storages:
            if storage not in self.seen and storage.device.type == "cpu":
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())

    def add(self, size):
        self.current += size
        self.peak = max(self.peak, min(self.current, self.capacity))

    def refuse(self, *_):
        self.refusals += 1
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.note(leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        if self.current > self.capacity:
            del result
            self.refuse()
        return result

    def statistics(self, device):
        return {
            "allocated_bytes": {"all": {"current": self.current, "peak": self.peak}},
            "num_ooms": self.refusals,
        }


@pytest.fixture
def allocator(monkeypatch):
    def note(self, storages):
        fake.note(storages := list(storages)) if self.device.type == "cpu" and is_watch(self) else None
        original(self, storages)

    def is_watch(self):  # which lies beneath this mode, and must find an operator's result counted
        return residents.Watch.current is not None and residents.Watch.current.ledger is self

    fake, original = Allocator(), ledger.Ledger.note
    monkeypatch.setattr(ledger.Ledger, "note", note)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", fake.statistics)
    monkeypatch.setattr(residents, "gauge_of", gauge.AllocatorGauge)
    monkeypatch.setattr("limited_runs.other_tensors", int)
    with fake:
        yield fake


@pytest.fixture(params=[pytest.param("heap", marks=needs_a_heap_gauge), "allocator"])
def each_gauge(request):
    if request.param == "allocator":
        request.getfixturevalue("allocator")


def keep_more(model, size):
    """From now on the head keeps so many bytes until backward."""
    model[2].register_forward_hook(
        lambda *call: call[2] + (call[2][0, 0, 0] * torch.zeros(size // 4)[:1]).sum()
    )


@pytest.mark.parametrize("loss", [own_loss, two_passes])
def test_a_run_keeps_to_its_budget_by_an_allocators_statistics(allocator, loss):
    budget, losses = budget_between(0.3, own_model, RAGGED, loss=loss)
    outcome = train(own_model, RAGGED, budget, loss=loss)
    assert max(outcome.peaks) <= budget
    assert outcome.losses == losses
    assert any(row.plain == 5 for row in memory_report(outcome.model).rows)


@pytest.mark.usefixtures("each_gauge")
def test_tensors_that_appear_in_a_settled_run_count_before_its_next_step():
    def allocate(model, index):
        if index == 7:
            vars(model)["average"] = torch.zeros(budget // 16)

    budget, _ = budget_between(0.7, own_model, LONG)
    peaks = train(own_model, LONG, budget, before=allocate).peaks
    assert 0.85 * budget < peaks[6] <= max(peaks) <= budget


@pytest.mark.usefixtures("each_gauge")
@pytest.mark.parametrize("step", [1, 6], ids=["watched", "settled"])
def test_a_step_that_goes_over_warns_with_its_peak_and_later_ones_correct(step):
    budget, _ = budget_between(0.8, own_model, LONG)
    with pytest.warns(PolicyWarning, match=r"A step took (about )?[\d.]+ MiB, over the budget") as caught:
        outcome = train(own_model, LONG, budget, before=lambda m, i: i == step and keep_more(m, budget // 3))
    assert [index for index, peak in enumerate(outcome.peaks) if peak > budget] == [step]
    assert len(caught) == 1
    assert memory_report(outcome.model).peak == pytest.approx(outcome.peaks[step], rel=0.1)


def test_a_spike_between_steps_shows_in_an_allocators_peak(allocator):
    with pytest.warns(PolicyWarning, match="over the budget of 4.00 MiB"):
        train(own_model, 6 * [(2, 9)], 2**22, before=lambda _, index: index == 4 and torch.ones(2**20))


def test_a_second_pass_that_is_far_longer_than_the_room_left_for_it_warns():
    def loss(model, lengths):
        return own_loss(model, (2, lengths[0])) - own_loss(model, (2, lengths[1])) / 2

    shapes = [*5 * [(200, 10)], (200, 400)]
    budget, _ = budget_between(0.1, own_model, shapes, loss=loss)
    with pytest.warns(PolicyWarning, match="over the budget"):
        assert train(own_model, shapes, budget, loss=loss).peaks[-1] > budget


def test_a_device_with_less_than_the_budget_retries_and_then_asks_for_less(allocator):
    def make():
        model, blocks = own_model()
        blocks[0].norm = torch.nn.BatchNorm1d(200)
        return model, blocks

    def fail_once(model, index):
        if index == 4:
            handle = model[2].register_forward_hook(lambda *_: (handle.remove(), allocator.refuse()))

    budget, _ = budget_between(0.6, make, LONG)
    expected = train(make, LONG).model.state_dict()
    with pytest.warns(PolicyWarning, match="runs again with every block recomputed"):
        actual = train(make, LONG, budget + allocator.current, before=fail_once)
    torch.testing.assert_close(actual.model.state_dict(), expected, rtol=0, atol=0)
    assert actual.peaks[-1] < actual.peaks[3]


def test_a_retry_finds_the_key_value_cache_as_it_was(allocator):
    model, blocks = llama()
    limit_memory(model, blocks)

    def loss():
        cache = transformers.DynamicCache()
        (result := model(ids_of((2, 9)), past_key_values=cache, use_cache=True).logits.sum()).backward()
        model.zero_grad()
        return result.item(), [cache.get_seq_length(layer) for layer in range(4)]

    expected = loss()
    handle = blocks[1].mlp.register_forward_hook(lambda *_: (handle.remove(), allocator.refuse()))
    with pytest.warns(PolicyWarning, match="runs again"):
        assert loss() == expected


@pytest.mark.parametrize("obstacle", ["ranks", "a large buffer"])
def test_there_is_no_retry_where_it_could_hang_or_go_wrong(allocator, obstacle, monkeypatch):
    model, blocks = own_model()
    if obstacle == "ranks":
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    else:
        model.register_buffer("counts", torch.zeros(2**17))
        model[0].register_forward_pre_hook(lambda *_: model.counts.add_(1).numel() and None)
    own_loss(limit_memory(model, blocks), (2, 9)).backward()
    model.zero_grad()
    handle = model[2].register_forward_hook(lambda *_: (handle.remove(), allocator.refuse()))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        own_loss(model, (2, 9))


def test_a_full_device_with_every_block_recomputed_raises_both_errors(allocator):
    model, blocks = own_model()
    limit_memory(model, blocks)
    allocator.capacity = allocator.current + 2**20
    with pytest.raises(BudgetError, match=r"(?s)CUDA out of memory\..*of weights.*chunk_head") as error:
        own_loss(model, (8, 1000))
    assert isinstance(error.value, torch.cuda.OutOfMemoryError)
    del error
    own_loss(model, (1, 9)).backward()

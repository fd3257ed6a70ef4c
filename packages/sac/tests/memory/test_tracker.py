"""What a tracker and a trial step of an optimizer say, against the allocator's own events."""

import pytest
import torch

from leantrain_sac import measure_peak
from leantrain_sac._memory.optimizer_state import needs_of
from leantrain_sac._memory.storages import StorageCounter
from leantrain_sac._memory.tracker import MemoryTracker
from limited_runs import gpt2, own_loss, own_model, with_autocast

CPU = torch.device("cpu")


@pytest.mark.parametrize("loss", [own_loss, with_autocast])
@pytest.mark.parametrize("make", [own_model, gpt2])
def test_the_real_peak_lies_between_the_trackers_peak_and_its_bound(make, loss):
    model, storages = make()[0], StorageCounter(CPU)
    tracker = MemoryTracker(storages, lambda: storages.total)

    def step():
        with tracker:
            loss(model, (4, 44)).backward()

    real = measure_peak(step, CPU)
    tracker.mark()
    assert 0.85 * real < tracker.intervals[0].peak <= real <= 1.01 * tracker.intervals[0].bound


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adamax])
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_needs_are_known_before_its_first_step(kind, foreach):
    parameters = [torch.nn.Parameter(torch.ones(size, 64)) for size in (100, 100, 300)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = kind(parameters, foreach=foreach)
    needs = needs_of([optimizer], parameters, CPU)
    assert not optimizer.state
    real = measure_peak(optimizer.step, CPU)
    assert real <= 1.01 * (needs.state_to_come + needs.temporaries) < 1.3 * real

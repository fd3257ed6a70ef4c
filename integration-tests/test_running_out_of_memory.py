"""Whichever allocation of a step fails, the step runs again or raises, and the next one is right."""

import copy
import random
import warnings

import pytest
import torch

from devices import DEVICE
from leantrain_compile import compile_model, unpad_model
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy, limit_memory
from small_llama import CLASSES, llama

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:The device ran out of memory")]


def lean(model):
    return limit_memory(chunk_head(unpad_model(model), chunk_bytes=2**20), model.model.layers)


def compiled_and_lean(model):
    return lean(compile_model(model, model.model.layers, backend="aot_eager", strict=True))


def offloaded_in_tiles(model):
    apply_policy(model.model.layers, Policy(tiles=2, offload=True))
    return model


def gradients(model, batch, phases):
    model.zero_grad()
    phases.append("forward")
    loss = model(**batch, use_cache=False).loss
    phases.append("backward")
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def allocations_of(work):
    before = torch.sim.memory_stats()["allocation.all.allocated"]
    work()
    return torch.sim.memory_stats()["allocation.all.allocated"] - before


@pytest.mark.parametrize("tries", [8, pytest.param(120, marks=pytest.mark.repeat)])
@pytest.mark.parametrize(
    ("transform", "steps_before", "in_forward"),
    [
        (lean, 0, "ran again"),
        pytest.param(lean, 1, "ran again", marks=pytest.mark.repeat),
        pytest.param(lean, 4, "ran again", marks=pytest.mark.repeat),
        pytest.param(compiled_and_lean, 4, "ran again", marks=pytest.mark.repeat),
        (offloaded_in_tiles, 0, "raised in forward"),
        (offloaded_in_tiles, 2, "raised in forward"),
    ],
)
def test_an_allocation_fails_at_random(transform, steps_before, in_forward, tries):
    def warmed_up():
        model = transform(copy.deepcopy(reference))
        for _ in range(steps_before):
            gradients(model, batch, [])
        return model

    def assert_right(actual):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)

    reference, ids = llama().to(DEVICE).train(), torch.randint(CLASSES, (3, 24), device=DEVICE)
    mask = (torch.arange(24) < torch.tensor([[24], [5], [17]])).to(DEVICE)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    expected, model = gradients(reference, batch, []), warmed_up()
    allocations = allocations_of(lambda: gradients(model, batch, []))
    outcomes, limits, source = set(), torch.sim.limits[0], random.Random(0)
    for number in (int((part + source.random()) * allocations / tries) for part in range(tries)):
        model, phases = model if transform is compiled_and_lean else warmed_up(), []
        limits.failing_allocation = number
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                actual = gradients(model, batch, phases)
            except torch.OutOfMemoryError:
                outcomes.add(f"raised in {phases[-1]}")
            else:
                limits.failing_allocation = -1
                assert_right(actual)
                outcomes |= {"ran again" for each in caught if "runs again" in str(each.message)}
        assert_right(gradients(model, batch, []))
    assert {in_forward, "raised in backward"} <= outcomes

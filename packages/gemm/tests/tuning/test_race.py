"""The selection logic, on times that the tests make up."""

import itertools
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemm_fakes import Clock
from leantrain_gemm._tuning import race as race_module
from leantrain_gemm._tuning import stopwatch as stopwatch_module
from leantrain_gemm._tuning.race import Limits, race


@pytest.fixture(autouse=True)
def _seeded_order(monkeypatch):
    shuffler = random.Random(0)
    monkeypatch.setattr(race_module, "Random", lambda: shuffler)


def samplers(costs, noise=0.0, seed=0, log=None, drift=0.0):
    source, log = random.Random(seed), [] if log is None else log

    def sample(name):
        spike = 4 if noise and source.random() < 0.03 else 1
        log.append((name, costs[name] * math.exp(source.gauss(0, noise) + drift * len(log)) * spike))
        return log[-1][1]

    return {name: lambda name=name: sample(name) for name in costs}


def winners(costs, noise, runs=300, **options):
    return [
        race(samplers(costs, noise, seed, **options), Limits(0, 100), 0.03).choice for seed in range(runs)
    ]


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.4])
def test_the_default_stays_against_twenty_equals(noise):
    costs = dict.fromkeys(["default", *map(str, range(20))], 1.0)
    assert winners(costs, noise).count("default") >= 297


def test_a_machine_that_gets_faster_favours_nobody():
    assert set(winners({"default": 1.0, "same": 1.0}, 0.01, drift=-0.05)) == {"default"}


def test_a_gain_below_the_minimum_does_not_count():
    assert set(winners({"default": 1.0, "barely": 0.98}, 0.0, runs=1)) == {"default"}


def test_the_best_wins_through_noise():
    costs = {"default": 1.0, "slow": 1.5, "good": 0.85, "best": 0.7, "equal": 1.0}
    assert winners(costs, 0.05).count("best") >= 285


def test_rounds_are_interleaved_and_shuffled_and_losers_leave_early():
    log = []
    outcome = race(
        samplers({"default": 1, "hopeless": 9, "a": 0.5, "b": 0.5}, 0.01, 1, log), Limits(0, 100), 0.03
    )
    names = [name for name, _ in log]
    assert set(names[:4]) == {"default", "hopeless", "a", "b"}
    assert names.count("hopeless") == 1
    assert max(len(list(run)) for _, run in itertools.groupby(names)) == 2  # across a round's end
    assert outcome.seconds == pytest.approx({"default": 1, "hopeless": 9, "a": 0.5, "b": 0.5}, rel=0.05)


def test_a_kernel_that_withdraws_late_does_not_win():
    times = itertools.chain([0.1] * 8, itertools.repeat(math.inf))
    outcome = race({"default": lambda: 1.0, "flaky": lambda: next(times)}, Limits(0, 100), 0.03)
    assert outcome == ("default", {"default": 1.0, "flaky": math.inf})


@given(st.lists(st.floats(0.1, 3), min_size=1, max_size=6), st.integers(0, 60), st.integers(0, 60))
def test_the_limits_hold(costs, seconds, samples):
    log, costs = [], dict(zip(["default", *"abcde"], costs, strict=False))
    choice = race(samplers(costs, log=log), Limits(seconds, samples), 0.03).choice
    for name in costs:
        times = [time for sampled, time in log if sampled == name]
        assert 1 <= len(times) <= (samples or (math.inf if seconds else 1))
        assert len(times) == 1 or not seconds or sum(times) <= seconds + 1e-9
    assert choice == "default" or costs[choice] * 1.03 < costs["default"]


def test_the_cost_of_flushing_is_subtracted(monkeypatch):
    monkeypatch.setattr(stopwatch_module, "clock", clock := Clock())
    events = []

    def spend(name, seconds):
        events.append(name)
        clock.now += seconds

    stopwatch = stopwatch_module.Stopwatch(torch.device("cpu"), lambda: spend("flush", 5))
    assert stopwatch.seconds_per_call([lambda: spend("call", 2)] * 2) == 2
    assert events[-4:] == ["flush", "call", "flush", "call"]

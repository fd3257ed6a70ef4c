"""Switching beside other threads, and withdrawing where routing does not pay."""

import threading

import pytest
import torch

from leantrain_gemm import _compat, disable, enable, settings, tune_pending, tuning, tuning_report
from leantrain_gemm._runtime import switch, withdrawal


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(switch, "_withdrawal", withdrawal.Withdrawal())
    monkeypatch.setattr(withdrawal, "_REST", 5)
    monkeypatch.setattr(withdrawal, "_FEWEST_CALLS", 3)


@pytest.mark.version_sensitive
def test_switching_does_not_disturb_a_product_in_another_thread():
    def multiply():
        while not done.is_set():
            results.append(torch.equal(a @ a, expected))

    settings.tune, done, results = False, threading.Event(), []
    expected = (a := torch.ones(64, 64)) * 64
    with tuning("results.csv"):
        (thread := threading.Thread(target=multiply)).start()
    while len(results) < 2000 and thread.is_alive():
        with tuning("results.csv"):
            a @ a
    done.set()
    thread.join()
    assert len(results) >= 2000
    assert all(results)
    with tuning("results.csv"):
        pass
    assert not _compat.is_intercepted()


def test_a_thread_that_waits_does_not_keep_the_tuner_in_the_dispatcher():
    (thread := threading.Timer(60, print)).start()
    with tuning("results.csv"):
        torch.ones(64, 64) @ torch.ones(64, 64)
    thread.cancel()
    thread.join()
    assert not _compat.is_intercepted()


@pytest.mark.parametrize(
    "names", [{"__name__": "a_logger"}, {"__name__": "torch._inductor.compile_worker.pool", "torch": torch}]
)
def test_nor_does_the_thread_of_a_library_that_never_multiplies(names):
    (lock := threading.Lock()).acquire()
    logger = eval("lambda: lock.acquire()", names | {"lock": lock})
    (thread := threading.Thread(target=logger)).start()
    with tuning("results.csv"):
        torch.ones(64, 64) @ torch.ones(64, 64)
    lock.release()
    thread.join()
    assert not _compat.is_intercepted()


def intercepted_steps(count, size=64):
    seen = []
    for _ in range(count):
        seen.append(_compat.is_intercepted())
        torch.ones(size, size) @ torch.ones(size, size)
        tune_pending()
    return seen


def test_it_withdraws_where_nothing_is_gained_and_finds_a_new_shape_later(clock):
    clock.enter("fast", 1e-4, supports=lambda problem: problem.m > 64)
    enable("results.csv")
    assert intercepted_steps(12) == [*4 * [True], *5 * [False], True, False, False]
    assert intercepted_steps(12, size=128)[3:] == 9 * [True]
    assert [line.choice for line in tuning_report().lines] == ["default", "fast"]
    disable()


def test_a_backward_pass_counts_as_a_step(clock):
    engine = torch.autograd._engine_run_backward
    weight, seen = torch.ones(64, 64, requires_grad=True), []
    with tuning("results.csv"):
        for _ in range(12):
            seen.append(_compat.is_intercepted())
            (torch.ones(64, 64) @ weight).sum().backward()
    assert seen == [*4 * [True], *5 * [False], True, False, False]
    assert weight.grad.unique().tolist() == [12 * 64]
    assert torch.autograd._engine_run_backward is engine


def test_tuning_the_pending_shapes_ends_the_rest(clock):
    settings.tune = False
    clock.enter("fast", 1e-4)
    weight = torch.ones(64, 64, requires_grad=True)
    with tuning("results.csv"):
        for _ in range(5):
            (torch.ones(64, 64) @ weight).sum().backward()
        assert not _compat.is_intercepted()
        tune_pending()
        assert _compat.is_intercepted()


def test_a_new_candidate_ends_the_rest(clock):
    enable("results.csv")
    assert not intercepted_steps(5)[-1]
    clock.enter("fast", 1e-4)
    assert all(intercepted_steps(8))
    assert [line.choice for line in tuning_report().lines] == ["fast"]


@pytest.mark.parametrize(("name", "value"), [("withdraw", False), ("record", True)])
def test_it_stays_if_it_is_told_to_or_records_shapes(clock, name, value):
    setattr(settings, name, value)
    enable("results.csv")
    assert all(intercepted_steps(8))
    disable()


def test_pending_shapes_wait_once_the_time_is_up(clock):
    settings.tune = False
    with tuning("results.csv"):
        for size in (20, 40, 80):
            torch.ones(size, size) @ torch.ones(size, size)
        for done in (1, 2, 3, 3):
            tune_pending(seconds=0)
            assert sum(bool(line.choice) for line in tuning_report().lines) == done

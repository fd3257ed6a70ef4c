"""From a call to a choice: checks, limits, buckets and memory."""

import gc
import random

import pytest
import torch

from gemm_fakes import assert_accurate, choices, restart, right, rows_of
from leantrain_gemm import (
    Gemm,
    GemmWarning,
    Problem,
    register_candidate,
    settings,
    tune_pending,
    tuning,
    tuning_report,
)
from leantrain_gemm._candidates.registry import candidates_for
from leantrain_gemm._problem import problem_of
from leantrain_gemm._tuning import race, trial
from leantrain_gemm._tuning.check import spot_check


def multiply(m=24, k=40, n=16, dtype=torch.float32):
    a, b = torch.randn(m, k, dtype=dtype), torch.randn(k, n, dtype=dtype)
    with tuning("results.csv"):
        product = a @ b
    assert_accurate(product, a.double() @ b.double())


def one_element_off(gemm):
    right(gemm)
    gemm.out[7, 5] += 3


def overwrites_its_input(gemm):
    gemm.a.zero_()


WRONG = {
    "idle": lambda gemm: None,
    "zeros": lambda gemm: gemm.out.zero_(),
    "one element": one_element_off,
    "drops a term": lambda gemm: gemm.store(gemm.a[:, 1:] @ gemm.b[1:]),
    "ignores alpha": lambda gemm: gemm.out.copy_(gemm.a @ gemm.b),
    "overwrites": overwrites_its_input,
}


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fast_wrong_kernel_never_wins(clock, fault, dtype):
    clock.enter("cheat", 1e-6, WRONG[fault])
    clock.enter("honest", 5e-4)
    multiply(dtype=dtype)
    assert choices() == ["honest"]
    assert rows_of()[0]["milliseconds"] == "default=1.0 honest=0.5 cheat=wrong"


def test_lower_precision_is_wrong_unless_torch_allows_it(clock):
    clock.enter("half", 1e-6, lambda gemm: gemm.store(gemm.a.half().float() @ gemm.b.half().float()))
    multiply()
    torch.set_float32_matmul_precision("medium")
    try:
        with tuning("results.csv"):
            torch.ones(24, 40) @ torch.ones(40, 16)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [(row["flags"], row["choice"]) for row in rows_of()] == [("", "default"), ("bf16", "half")]


def test_zeros_from_the_caller_hide_nothing(clock):
    clock.enter("zeros", 1e-6, WRONG["zeros"])
    with tuning("results.csv"):
        torch.randn(8, 8) @ torch.zeros(8, 8)
    assert choices() == ["default"]


def test_without_the_check_the_fastest_wins(clock):
    settings.check = False
    clock.enter("zeros", 1e-6, WRONG["zeros"])
    with tuning("results.csv"):
        assert not (torch.ones(8, 8) @ torch.ones(8, 8)).any()


@pytest.mark.parametrize("good_calls", [0, 5])
def test_a_kernel_that_raises_is_skipped(clock, good_calls):
    flaky = clock.enter("flaky", 1e-6, lambda gemm: right(gemm) if len(flaky.calls) <= good_calls else 1 / 0)
    multiply()
    assert [(row["choice"], row["milliseconds"]) for row in rows_of()] == [
        ("default", "default=1.0 flaky=failed")
    ]


def test_a_kernel_that_raises_only_in_its_warm_up_stays_out(clock):
    settings.max_warmup_iterations = 2
    flaky = clock.enter("flaky", 1e-6, lambda gemm: 1 / 0 if len(flaky.calls) == 3 else right(gemm))
    multiply()
    assert choices() == ["default"]


def forgets_the_last_odd_row(gemm):
    right(gemm)
    gemm.out[len(gemm.out) // 2 * 2 :] = 0


def test_a_kernel_that_is_wrong_at_another_length_is_caught_there(clock):
    clock.enter("even", 1e-6, forgets_the_last_odd_row)
    multiply(m=24)
    assert choices() == ["even"]
    with pytest.warns(GemmWarning, match="even gave a wrong result for float32 nn 23x16x40"):
        multiply(m=23)
    restart()
    multiply(m=21)
    assert choices() == ["default"]


def test_a_sum_that_a_wrong_kernel_added_to_is_not_spoilt(clock):
    clock.enter("even", 1e-6, forgets_the_last_odd_row)
    with tuning("results.csv"):
        torch.ones(24, 8).addmm_(torch.ones(24, 8), torch.ones(8, 8))
        with pytest.warns(GemmWarning):
            total = torch.ones(23, 8).addmm_(torch.ones(23, 8), torch.ones(8, 8))
    assert total.equal(torch.full((23, 8), 9.0))


@pytest.mark.parametrize(("milliseconds", "iterations", "most"), [(0, 7, 7), (9.5, 0, 9), (0, 0, 1)])
def test_the_limits_on_tuning_and_warm_up(clock, milliseconds, iterations, most):
    settings.max_tuning_ms, settings.max_tuning_iterations = milliseconds, iterations
    rival = clock.enter("rival", 1e-3)
    multiply()
    plain = len(rival.calls)
    assert 2 < plain <= 2 + most  # two are the check's
    settings.max_warmup_ms, settings.max_warmup_iterations = 3.5, 50
    multiply(m=3)
    assert len(rival.calls) == 2 * plain + 3


def test_a_slow_shape_is_timed_on_a_part_of_itself(clock):
    settings.max_tuning_ms = 5  # for 20 samples, of a kernel that takes 1
    rival = clock.enter("rival", 1e-3)
    multiply(m=1027)
    assert set(rival.calls) == {(131, 16)}  # and as unaligned
    assert rows_of()[0]["m"] == "1027"


def test_three_hundred_lengths_need_a_few_tunings(clock):
    fast, layer = clock.enter("fast", 1e-4), torch.nn.Linear(48, 80)
    with tuning("results.csv"):
        for length in random.Random(0).sample(range(200, 500), 300):
            layer(torch.randn(length, 48, requires_grad=True)).sum().mul(2).backward()
    assert choices() == ["fast"] * len(rows_of())
    assert len(rows_of()) <= 6
    assert sum(line.calls for line in tuning_report().lines) >= 300 <= len(fast.calls)


def test_other_weights_and_exact_keys_are_tuned_apart(clock):
    multiply(24, 40, 16), multiply(24, 50, 12), multiply(23, 40, 16)
    assert len(rows_of()) == 2
    settings.bucketing = False
    multiply(23, 40, 16)
    assert len(rows_of()) == 3


def test_operands_rotate_through_the_last_level_cache(clock, monkeypatch):
    monkeypatch.setattr(trial, "cache_bytes", lambda device: 2**20)
    monkeypatch.setattr(race, "Random", lambda: random.Random(0))  # in some orders the spy misses a copy
    seen = set()
    clock.enter("spy", 1e-4, lambda gemm: (seen.add((gemm.a.data_ptr(), gemm.b.data_ptr())), right(gemm)))
    multiply(128, 128, 128)
    assert len(seen) == 1 + 1  # the caller's come last
    seen.clear()
    del settings.rotating_mib
    multiply(128, 128, 129)
    assert len(seen) == 2**20 // (3 * 4 * 128 * 128) + 1 + 1


def peak_and_rest(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    levels = torch.tensor([size for _, size in changes]).cumsum(0)
    return int(levels.max()), int(levels[-1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scratch_is_capped_and_nothing_stays(dtype):
    settings.scratch_mib, settings.workspace_mib, settings.rotating_mib = 6, 1, 100
    settings.max_tuning_iterations = 3
    problem, cpu = Problem(dtype, "nn", 0, 2048, 1024, 32), torch.device("cpu")
    gc.disable()
    try:
        peak, rest = peak_and_rest(lambda: trial.measure(problem, cpu, candidates_for(problem, cpu)))
    finally:
        gc.enable()
    assert 2**20 < peak <= 6 * 2**20
    assert rest == 0


def test_checking_a_first_call_needs_a_few_rows_of_memory_and_sees_every_term():
    a, b = torch.randn(16, 50_000), torch.randn(50_000, 16)
    a[:, -1] = 1e4
    gemm, verdicts = Gemm(a, b, a @ b), []
    peak, _ = peak_and_rest(lambda: verdicts.append(spot_check(gemm, problem_of(gemm))()))
    assert peak < 8 * a[0].nbytes
    gemm.out.copy_(a[:, :-1] @ b[:-1])
    assert [*verdicts, spot_check(gemm, problem_of(gemm))()] == [True, False]


@pytest.mark.repeat
def test_a_thousand_tunings_leave_memory_level(clock):
    settings.bucketing, settings.max_tuning_iterations = False, 1
    clock.enter("checked", 1e-4)

    def tensor_bytes():
        return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor and item.is_cpu)

    with tuning("results.csv"):
        before = tensor_bytes()
        for m in range(1, 1001):
            torch.ones(m, 2) @ torch.ones(2, 2)
        assert tensor_bytes() <= before
    assert len(rows_of()) == 1000


@pytest.mark.version_sensitive
def test_tuning_changes_neither_tensors_nor_random_state():
    a, b, bias = torch.randn(9, 7), torch.randn(7, 5), torch.randn(5)

    def state():
        return [t.tolist() for t in (a, b, bias, torch.get_rng_state())], a._version, random.getstate()

    before = state()
    with tuning("results.csv"):
        torch.addmm(bias, a, b)
    assert state() == before
    assert "openblas=" in rows_of()[0]["milliseconds"]
    assert "wrong" not in rows_of()[0]["milliseconds"]


def test_tuning_between_steps(clock):
    settings.tune, fast = False, clock.enter("fast", 1e-4)
    multiply(24), multiply(23)
    assert fast.calls == []
    tune_pending()
    fast.calls.clear()
    multiply(23), tune_pending()
    assert (choices(), fast.calls) == (["fast"], [(23, 16)])
    assert [line.calls for line in tuning_report().lines] == [1]


def test_the_report(clock):
    clock.enter("fast", 2.5e-4)
    for _ in range(4):
        multiply()
    report = tuning_report()
    assert report.seconds_saved == pytest.approx(4 * 7.5e-4)
    assert "float32 nn 24x16x40 fast 1 0.25 4.00x 4 3 " in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("default", {"device": "cpu"}, "already"),
        ("upcast", {"device": "cpu"}, "already"),
        ("cublaslt", {"device": "cuda"}, "already"),
        ("a b", {"device": "cpu"}, "letters"),
        ("mine", {"device": "gpu"}, "'cpu' or 'cuda'"),
    ],
)
def test_bad_registrations(name, options, message):
    with pytest.raises(ValueError, match=message):
        register_candidate(name, right, **options)

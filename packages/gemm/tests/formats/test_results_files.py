"""Results files: reuse, other machines, several writers, and what editors do to them."""

import logging
import signal
from pathlib import Path

import pytest
import torch

from gemm_fakes import choices, python, restart, rows_of
from leantrain_gemm import GemmWarning, Problem, settings, tuning, unregister_candidate
from leantrain_gemm._formats import rows
from leantrain_gemm._formats.results import ResultsFile

STORED = Path(__file__).parents[1].joinpath("results_version_1.csv")
RESULTS = Path("results.csv")


def multiply(m=24, path=RESULTS):
    with tuning(path):
        return torch.ones(m, 40) @ torch.ones(40, 16)


def test_a_loaded_file_gives_the_same_choices_without_tuning(clock):
    fast, slow = clock.enter("fast", 1e-4), clock.enter("slow", 1e-2)
    multiply(), restart(), fast.calls.clear(), slow.calls.clear()
    stamp = RESULTS.stat().st_mtime_ns
    multiply(), multiply(m=17)
    assert (fast.calls, slow.calls) == ([(24, 16), (17, 16)], [])
    assert RESULTS.stat().st_mtime_ns == stamp
    assert list(Path().iterdir()) == [RESULTS]


def test_a_new_candidate_keeps_the_old_timings(clock):
    clock.enter("good", 5e-4)
    slow = clock.enter("slow", 1e-2)
    multiply(), slow.calls.clear()
    clock.enter("better", 2e-4)
    multiply()
    assert [(row["choice"], row["milliseconds"]) for row in rows_of()] == [
        ("better", "default=1.0 good=0.5 slow=10.0 better=0.2")
    ]
    assert slow.calls == []
    unregister_candidate("better")
    with pytest.warns(GemmWarning, match="better is absent or excluded"):
        assert multiply().eq(40).all()
    assert choices() == ["better"]


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("cpu ", "cpu Other ", "device is cpu Other"),
        ("torch=2", "torch=1", "torch is 1"),
        (f",{torch.get_num_threads()},float32", ",99,float32", "threads is 99"),
    ],
)
def test_results_of_another_machine_are_kept_but_not_used(clock, old, new, key):
    clock.enter("fast", 1e-4)
    multiply()
    RESULTS.write_text(RESULTS.read_text().replace(old, new, 1))
    settings.exclude = "fa*"
    with pytest.warns(GemmWarning, match=key):
        multiply()
    assert choices() == ["fast", "default"]


WRITER = """
import sys, torch, leantrain_gemm as gemm
gemm.settings.bucketing, gemm.settings.rotating_mib, gemm.settings.max_tuning_iterations = False, 0, 1
gemm.settings.exclude = "*"
gemm.enable("results.csv")
for m in range(int(sys.argv[1]), 10_000, 2):
    torch.ones(m, 2) @ torch.ones(2, 2)
    print(m, flush=True)
"""


def test_two_writers_that_are_killed_lose_no_finished_result():
    writers = [python("-c", WRITER, first) for first in "12"]
    finished = [writer.stdout.readline() for _ in range(40) for writer in writers]
    for writer in writers:
        writer.send_signal(signal.SIGKILL)
    finished += [line for writer in writers for line in writer.communicate()[0].split()]
    assert set(map(int, finished)) <= {problem.m for _, problem in ResultsFile(RESULTS).results}


def test_a_file_that_cannot_be_written_costs_a_warning(clock, monkeypatch):
    fast = clock.enter("fast", 1e-4)
    multiply()
    before = RESULTS.read_text()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(GemmWarning, match="No space left"):
        patch.setattr(rows.os, "fsync", full_disk), multiply(m=3)
    assert (RESULTS.read_text(), list(Path().iterdir()), fast.calls[-1]) == (before, [RESULTS], (3, 16))
    multiply(m=100)
    assert [row["m"] for row in rows_of()] == ["24", "3", "100"]


def test_version_1():
    first, second, third = ResultsFile(STORED).results.values()
    assert first.problem == Problem("float32", "nt", 0, 1024, 1536, 576, ("bias",))
    assert (first.choice, first.timings) == (
        "openblas",
        {"default": 12.5, "openblas": 10, "onednn": "failed"},
    )
    assert (second.problem.batch, second.machine.threads, third.choice) == (8, 2, "")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").replace("\n", ";;\n;;\n").encode(),
        lambda text: f"Our results\n\n{text}{text}".rstrip().replace(",", " , ").encode(),
    ],
)
def test_files_as_editors_save_them(save):
    RESULTS.write_bytes(save(STORED.read_text()))
    assert ResultsFile(RESULTS).results == ResultsFile(STORED).results


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gemm,1", "gemm,2", "version 2.*Upgrade"),
        ("leantrain-gemm,1", "Validator,PT_VERSION,2.4.1", "not a results file.*TunableOp"),
        (",1536,", ",wide,", "line 3: n must be a whole number, got 'wide'"),
        ("bfloat16", "load", "line 4: 'load nn"),
        ("openblas=10.0", "", "line 3: milliseconds has no time for openblas"),
        ("openblas=10.0", "fast", "line 3: milliseconds must list pairs .* got 'fast'"),
        ("cpu", "\0", "not text"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(old, new, message):
    RESULTS.write_text(text := STORED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        multiply()
    assert RESULTS.read_text() == text


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(rows, "MOST_BYTES", 100)
    with pytest.raises(ValueError, match="larger than"):
        ResultsFile(STORED)


def test_the_variable_always_wins(monkeypatch):
    settings.max_tuning_ms = 5
    assert settings.max_tuning_ms == 5
    monkeypatch.setenv("PYTORCH_TUNABLEOP_MAX_TUNING_DURATION_MS", "6")
    assert settings.max_tuning_ms == 6
    monkeypatch.setenv("LEANTRAIN_GEMM_MAX_TUNING_MS", "7")
    settings.max_tuning_ms = 8
    assert settings.max_tuning_ms == 7
    monkeypatch.setenv("LEANTRAIN_GEMM_FILE", "new/forced.csv")
    multiply()
    monkeypatch.setenv("LEANTRAIN_GEMM_ENABLED", "0")
    multiply(m=3)
    assert (len(rows_of("new/forced.csv")), RESULTS.exists()) == (1, False)


@pytest.mark.parametrize(
    ("variable", "name"),
    [
        ("MAX_TUNING_ITERATIONS", "max_tuning_iterations"),
        ("MAX_WARMUP_DURATION_MS", "max_warmup_ms"),
        ("MAX_WARMUP_ITERATIONS", "max_warmup_iterations"),
        ("ROTATING_BUFFER_SIZE", "rotating_mib"),
        ("ICACHE_FLUSH_ENABLED", "flush_icache"),
    ],
)
def test_the_variables_of_tunableop_and_bad_values(monkeypatch, variable, name):
    setattr(settings, name, 1)
    monkeypatch.setenv(f"PYTORCH_TUNABLEOP_{variable}", "0")
    assert getattr(settings, name) == 0
    with pytest.raises(ValueError, match=f"settings.{name} must be"):
        setattr(settings, name, -2)
    for source in (f"PYTORCH_TUNABLEOP_{variable}", f"LEANTRAIN_GEMM_{name.upper()}"):
        monkeypatch.setenv(source, "plenty")
        with pytest.raises(ValueError, match=f"{source} must be .* got 'plenty'"):
            multiply()


def test_a_misspelt_setting():
    with pytest.raises(AttributeError, match="max_tuning_ms"):
        settings.max_tuning_time = 3


def test_verbose_output_goes_through_logging(clock, capsys, caplog):
    multiply()
    assert capsys.readouterr().err == ""
    settings.verbose = True
    multiply(m=3)
    assert "float32 nn 3x16x40: chose default" in capsys.readouterr().err
    assert [record.name for record in caplog.records] == ["leantrain_gemm"]
    assert logging.getLogger("leantrain_gemm").handlers == []

"""Whatever happens around it, a product gives torch's result or torch's error."""

import contextlib
import csv
import fcntl
import multiprocessing
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch

from gemm_fakes import THEIRS, choices, restart, right, stored
from leantrain_gemm import GemmWarning, read_tunableop, tuning
from leantrain_gemm._cli.commands import main
from leantrain_gemm._common.atomic_write import write_atomically
from leantrain_gemm._formats import rows
from leantrain_gemm._runtime import routing, switch
from leantrain_gemm._tuning import tuner


def multiply(m):
    assert (torch.ones(m, 8) @ torch.ones(8, 8)).equal(torch.full((m, 8), 8.0))


def become_a_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    "mishap",
    [
        lambda path: path.write_text(path.read_text() + "my note\n"),
        lambda path: path.write_text(path.read_text().replace("leantrain-gemm,1", "leantrain-gemm,9")),
        lambda path: path.write_bytes(b"\0\1\2"),
        become_a_folder,
    ],
)
def test_a_file_that_goes_bad_during_a_run_costs_a_warning_and_stays_as_it_is(clock, mishap):
    fast, path = clock.enter("fast", 1e-4), Path("results.csv")
    with tuning(path):
        multiply(8)
        mishap(path)
        content = path.is_file() and path.read_bytes()
        with pytest.warns(GemmWarning, match="for this process only"):
            multiply(80)
    with tuning(path):  # as in the next step
        fast.calls.clear()
        multiply(80)
    assert fast.calls == [(80, 8)]
    assert content == (path.is_file() and path.read_bytes())


def test_a_folder_that_vanishes_is_made_again(clock):
    with tuning("run/results.csv"):
        multiply(8)
        shutil.rmtree("run")
        multiply(80)
    assert choices("run/results.csv") == ["default"]


def test_a_lock_that_is_never_released_does_not_hang_a_product(clock, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_SECONDS_LOCKED", 0.05)
    with Path("results.csv").open("a") as file, tuning("results.csv"):
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.warns(GemmWarning, match="keeps it locked"):
            multiply(8)


@pytest.mark.parametrize(("module", "name"), [(tuner, "measure"), (routing, "spot_check")])
def test_a_fault_in_the_tuner_itself_leaves_the_product_to_torch(clock, monkeypatch, module, name):
    clock.enter("fast", 1e-4)
    monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    with tuning("results.csv"), pytest.warns(GemmWarning, match="ZeroDivisionError"):
        multiply(8)


def test_a_kernel_that_fails_late_is_replaced_by_torchs(clock):
    faults = []
    clock.enter("fickle", 1e-4, lambda gemm: faults[0][0] if faults else right(gemm))
    with tuning("results.csv"):
        multiply(8), multiply(8)
        faults.append([])
        with pytest.warns(GemmWarning, match="fickle failed .IndexError"):
            multiply(8)
        multiply(8)


def test_deterministic_mode_runs_only_torchs_kernels(clock):
    fast = clock.enter("fast", 1e-4)
    with tuning("results.csv"), contextlib.ExitStack() as stack:
        multiply(8)
        fast.calls.clear()
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        with pytest.warns(GemmWarning, match="deterministic mode"):
            multiply(8), multiply(80)
    assert (fast.calls, choices()) == ([], ["fast"])


@pytest.mark.filterwarnings("ignore:This process")
def test_a_fork_does_not_wait_for_a_thread_that_was_tuning(clock):
    with tuning("results.csv"):
        (thread := threading.Thread(target=next(iter(switch._routers.values())).tuner._lock.acquire)).start()
        thread.join()
        (child := multiprocessing.get_context("fork").Process(target=multiply, args=(8,))).start()
        child.join(60)
        child.kill()
    assert child.exitcode == 0


def cells_that_would_run(path):
    lines = Path(path).read_text().splitlines()
    cells = [cell for separator in ",;\t" for row in csv.reader(lines, delimiter=separator) for cell in row]
    return [cell for cell in cells if re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-[\d.]+", cell)]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "x;=1+1", "'=1", '"=1"'])
def test_text_stays_text_in_each_file_that_is_written(clock, text):
    with tuning("first.csv"):
        multiply(8)
    quoted = '"' + text.replace('"', '""') + '"'
    stored(Path("first.csv").read_text().rstrip() + quoted + "\n", "ours.csv")
    stored(f"{THEIRS}Validator,ODD,{quoted}\nodd,{quoted}\nGemmTunableOp_float_NN,nn_2_2_2,{quoted},1\n")
    restart()
    for source in ("ours.csv", "theirs.csv"):
        main(["merge", source, "--output", once := f"once {source}"])
        main(["merge", once, "--output", twice := f"twice {source}"])
        assert cells_that_would_run(once) == cells_that_would_run(twice) == []
    assert Path("once ours.csv").read_text() == Path("twice ours.csv").read_text()
    if text[0] not in "'\"":
        assert read_tunableop("twice theirs.csv").validators["ODD"] == text


def test_a_write_clears_the_drafts_of_killed_writers_and_no_other_file():
    others = [Path(".a[1].csv.bak"), Path(f".b.csv.{'0' * 32}")]
    for path in (*others, Path(f".a[1].csv.{'0' * 32}")):
        path.touch()
    write_atomically("a[1].csv", b"new")
    assert {*Path().iterdir()} == {*others, Path("a[1].csv")}


def test_writers_that_clear_each_others_drafts_all_succeed():
    done = []

    def write(number):
        done.extend(write_atomically("shared", bytes([number]) * 99) for _ in range(30))

    threads = [threading.Thread(target=write, args=(number,)) for number in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(done) == 120
    assert ([path.name for path in Path().iterdir()], len(set(Path("shared").read_bytes()))) == (
        ["shared"],
        1,
    )

"""TunableOp's files, and the command."""

import sys
from pathlib import Path

import pytest
import torch

from gemm_fakes import STORED, THEIRS, choices, restart, rows_of, stored
from leantrain_gemm import read_tunableop, settings
from leantrain_gemm.__main__ import main


def test_export_makes_its_folder():
    main(["export", STORED, "-o", "new/theirs.csv"])
    assert read_tunableop("new/theirs.csv").entries


SCRIPT = """
import sys, torch
for rows in sys.argv[1:]:
    print(float((torch.ones(int(rows), 8) @ torch.ones(8, 4)).sum()))
"""


@pytest.fixture
def _own_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.usefixtures("_own_arguments")
def test_record_then_tune_then_run(clock, capsys):
    fast, run = clock.enter("fast", 2.5e-4), ["run", "--results", "results.csv"]
    main([*run, "--record", stored(SCRIPT, "train.py"), "3", "30", "31"])
    assert (choices(), fast.calls) == (["", ""], [])
    del settings.tune
    main(["tune", "results.csv"])
    assert "[2/2] float32 nn 30x4x8: fast, 4.00x" in capsys.readouterr().out
    restart(), fast.calls.clear()
    main([*run, "train.py", "3", "31"])
    assert capsys.readouterr() == (
        "96.0\n992.0\n",
        "leantrain-gemm: 2 shapes, 2 with a faster kernel, 0.0015 s saved\n",
    )
    assert fast.calls == [(3, 4), (31, 4)]
    with pytest.raises(ValueError, match="invalid literal"):
        main([*run, "train.py", "--help"])


def test_tuning_the_shapes_of_tunableop_on_two_devices(monkeypatch, capsys):
    monkeypatch.setenv("LEANTRAIN_GEMM_MAX_TUNING_ITERATIONS", "1")
    untuned = "\n".join(",".join(line.split(",")[:2]) for line in THEIRS.splitlines()[2:6])
    main(["tune", stored(untuned), "-o", "results.csv", "--devices", "cpu", "cpu"])
    assert "[4/4]" in capsys.readouterr().out
    assert sorted(row["dtype"] for row in rows_of()) == ["bfloat16", "float16", "float32", "float32"]
    assert choices() == ["default"] * 4


def test_shapes_are_tuned_with_the_threads_that_recorded_them(clock):
    threads = str(3 - min(torch.get_num_threads(), 2))
    stored(Path(STORED).read_text().replace(",2,", f",{threads},"), "recorded.csv")
    main(["tune", "recorded.csv", "-o", "results.csv"])
    assert [row["threads"] for row in rows_of()] == [threads] * 3


def test_exporting_keeps_named_solutions():
    row = "GemmAndBiasTunableOp_float_TN,tn_1536_1024_576_ld_576_576_1536,Gemm_Hipblaslt_5,1"
    main(["export", STORED, "-o", stored(row)])
    assert [entry.solution for entry in read_tunableop("theirs.csv").entries] == [
        "Gemm_Hipblaslt_5",
        "Default",
    ]


def test_show(capsys):
    main(["show", STORED, stored(THEIRS)])
    printed = " ".join(capsys.readouterr().out.split())
    assert "1024x1536x576 bias openblas 12.5 10 1.25x 1 2.5" in printed
    assert "20x30x40 accumulate not tuned" in printed
    assert "float16 nt 8x48x32: Gemm_Rocblas_-17, 0.125 ms" in printed


def test_merge():
    main(
        [
            "merge",
            STORED,
            stored(Path(STORED).read_text().replace(",1024,", ",8,"), "b.csv"),
            "-o",
            "results.csv",
        ]
    )
    assert [row["m"] for row in rows_of()] == ["1024", "64", "20", "8"]
    main(
        [
            "merge",
            stored(THEIRS),
            stored("GemmTunableOp_Half_TN,tn_48_8_32\n", "untuned.csv"),
            "-o",
            "all.csv",
        ]
    )
    assert Path("all.csv").read_text() == THEIRS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["merge", "theirs.csv", STORED, "-o", "new.csv"], "two formats"),
        (["merge", "theirs.csv", "older.csv", "-o", "new.csv"], "PT_VERSION is 2.9.1 and 2.4.0"),
        (["export", "theirs.csv", "-o", "new.csv"], "already"),
        (["show", "absent.csv"], "No such file.*absent.csv"),
        (["tune", "theirs.csv", "--devices", "cuda:99"], "no device cuda:99"),
        (["run", "absent.py"], "no script absent.py"),
    ],
)
def test_mistakes_end_with_one_line(arguments, message):
    stored(THEIRS), stored(THEIRS.replace("2.9.1", "2.4.0"), "older.csv")
    with pytest.raises(SystemExit, match=message):
        main(arguments)
    assert not Path("new.csv").exists()

"""TunableOp's files, and the command."""

import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemm_fakes import choices, python, restart, rows_of
from leantrain_gemm import Problem, read_tunableop, settings
from leantrain_gemm.__main__ import main
from leantrain_gemm._tunableop import entry_for

STORED = str(Path(__file__).with_name("results_version_1.csv"))
THEIRS = """\
Validator,PT_VERSION,2.9.1
Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-
GemmTunableOp_Half_TN,tn_48_8_32,Gemm_Rocblas_-17,0.125
GemmAndBiasTunableOp_float_TN,tn_48_8_32_ld_32_32_48,Default,inf
GemmStridedBatchedTunableOp_BFloat16_NT,nt_6_5_4_B_3_ld_6_5_6,Gemm_Hipblaslt_3,0
GemmTunableOp_tf32_NN,nn_6_5_4_ld_6_4_6,Default,1e-05,BLAS_PARAMS: - { function: matmul, M: 6, N: 5 }
ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_BFloat16_TN,tn_32_16_64_ld_64_64_32_rw_1_bias_None,Default
GemmTunableOp_c10::complex<float>_NN,nn_2_2_2,Default,1
GemmTunableOp_float_NN,nn_64_*_64_ld_64_64_64,Default,2
SoftmaxTunableOp_float,r_7,Fast,0.5
"""


def stored(text, name="theirs.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def test_reading_and_writing_lose_nothing():
    file = read_tunableop(stored(THEIRS))
    assert [entry.problem and str(entry.problem) for entry in file.entries] == [
        "float16 nt 8x48x32",
        "float32 nt 8x48x32 bias",
        "bfloat16 tn 3x5x6x4",
        "float32 nn 5x6x4 tf32",
        "float8_e4m3fn:float8_e5m2:bfloat16 nt 16x32x64 rowwise",
        None,
        None,
    ]
    assert [entry.milliseconds for entry in file.entries[:5]] == [0.125, float("inf"), 0, 1e-5, None]
    file.write("again.csv")
    assert Path("again.csv").read_text() == THEIRS


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: "sep=;\n" + text.replace(",", ";").replace("0.125", "0,125").replace("\n", ";;\n;;;\n"),
        lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
    ],
)
def test_files_as_spreadsheets_save_them(save):
    assert read_tunableop(stored(save(THEIRS))) == read_tunableop(stored(THEIRS, "clean.csv"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (THEIRS.replace("0.125", "soon"), "line 3: 'soon' is not a time"),
        (THEIRS + "Validator,PT_VERSION,2.4.0", "PT_VERSION is both 2.9.1 and 2.4.0"),
        ("name,age\nx,3", "not a file of TunableOp"),
    ],
)
def test_bad_files(text, message):
    with pytest.raises(ValueError, match=message):
        read_tunableop(stored(text))


@given(
    st.sampled_from(
        [("float16", ()), ("float32", ("tf32",)), ("float8_e4m3fnuz:float8_e5m2:float16", ("rowwise",))]
    ),
    st.sampled_from(["nn", "nt", "tn", "tt"]),
    st.tuples(st.integers(0, 3), *[st.integers(1, 9999)] * 3),
)
def test_a_problem_survives_its_row(kind, layout, sizes):
    problem = Problem(kind[0], layout, *sizes, kind[1])
    assert entry_for(problem).problem == problem


def test_export_makes_its_folder():
    main(["export", STORED, "-o", "new/theirs.csv"])
    assert read_tunableop("new/theirs.csv").entries


@pytest.mark.version_sensitive
@pytest.mark.skipif(
    not torch.__version__.startswith("2.4.") or not torch.version.cuda, reason="needs 2.4, CUDA"
)
def test_the_reader_of_torch_accepts_what_we_write():
    stored(Path(STORED).read_text().replace("2.13.0+cpu", torch.__version__), "ours.csv")
    main(["export", "ours.csv", "-o", "theirs.csv"])
    script = "from torch.cuda import tunable as t; t.set_filename('unused.csv')\n"  # else it asks for a GPU
    script += "print(t.read_file('theirs.csv'), sorted(t.get_results()))"
    assert python("-c", script).communicate()[0].strip() == (
        "True [('GemmAndBiasTunableOp_float_TN', 'tn_1536_1024_576_ld_576_576_1536', 'Default', 12.5), "
        "('GemmStridedBatchedTunableOp_BFloat16_NN', 'nn_32_64_16_B_8_ld_32_16_32', 'Default', 0.25)]"
    )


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

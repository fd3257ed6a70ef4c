"""Reading and writing the files of TunableOp."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemm_fakes import STORED, THEIRS, python, stored
from leantrain_gemm import Problem, read_tunableop
from leantrain_gemm.__main__ import main
from leantrain_gemm._formats.tunableop import entry_for


def test_reading_and_writing_lose_nothing():
    file = read_tunableop(stored(THEIRS))
    assert [entry.problem and str(entry.problem) for entry in file.entries] == [
        "float16 nt 8x48x32",
        "float32 nt 8x48x32 bias",
        "bfloat16 tn 3x5x6x4",
        "float32 nn 5x6x4 tf32",
        "float8_e5m2:float8_e4m3fn:bfloat16 nt 16x32x64 rowwise",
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

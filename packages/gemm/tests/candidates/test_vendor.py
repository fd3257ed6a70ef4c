"""What the tuner does to torch's settings for a GPU, seen through stand-ins for them."""

import errno
import fcntl
import os
from unittest import mock

import pytest
import torch

from gemm_fakes import choices
from leantrain_gemm import GemmWarning, Problem, _compat, settings, tuning
from leantrain_gemm._candidates import vendor
from leantrain_gemm._cli.conversion import as_tunableop
from leantrain_gemm._formats.machine import Machine
from leantrain_gemm._formats.results import Result, ResultsFile
from leantrain_gemm._gemm import Gemm
from leantrain_gemm._tuning import tuner

MIB = 2**20
PROBLEM = Problem("float16", "nn", 0, 8, 8, 8)
OLD = Machine("cuda AMD", "torch=2.11.0+rocm7.1 hip=7.1", 0)
NEW = OLD._replace(libraries=f"{OLD.libraries} GCN_ARCH_NAME=gfx942 HIPBLASLT_VERSION=100")


@pytest.mark.parametrize(
    ("own", "may_shrink", "variable", "expected"),
    [
        (1, False, None, 32),
        (76, False, None, 76),
        (76, True, None, 32),
        (1, True, "CUBLASLT_WORKSPACE_SIZE", 1),
        (1, True, "HIPBLASLT_WORKSPACE_SIZE", 1),
    ],
)
def test_the_workspace_on_rocm(own, may_shrink, variable, expected, monkeypatch):
    def size(new=None):
        sizes.append(new or sizes[-1])
        return sizes[-1]

    sizes = [own * MIB]
    monkeypatch.setattr(torch.backends.cuda, "cublaslt_workspace_size", size, raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setenv(variable or "UNRELATED", "1024")
    with _compat.blas_workspace(32 * MIB, may_shrink=may_shrink):
        assert size() == expected * MIB
    assert size() == own * MIB


def test_a_search_keeps_to_our_limits_and_leaves_the_users_file_alone(monkeypatch):
    tunable = mock.Mock()
    tunable.get_results.return_value, tunable.get_filename.return_value = [], "theirs.csv"
    tunable.get_max_tuning_duration.return_value, tunable.get_max_tuning_iterations.return_value = 30, 0
    monkeypatch.setattr(vendor, "tunable", tunable)
    settings.max_tuning_ms, settings.max_tuning_iterations = 5, 20
    with pytest.raises(LookupError):
        vendor._search(Gemm(*torch.ones(3, 8, 8)))
    assert tunable.mock_calls[0] == mock.call.get_results()  # before its file is named
    for setter, values in (("filename", [os.devnull, "theirs.csv"]), ("max_tuning_duration", [5, 30])):
        assert [call.args[0] for call in getattr(tunable, f"set_{setter}").mock_calls] == values
    assert [call.args[0] for call in tunable.set_max_tuning_iterations.mock_calls] == [20, 0]


@pytest.mark.parametrize(("hip", "version", "split_k", "competes"), [
    ("7.1", "2.11.0", True, True), (None, "2.13.0", True, False), (None, "2.14.0", True, True),
    ("7.1", "2.11.0", False, False),
])  # fmt: skip
def test_tunableop_competes_only_where_it_has_solutions_and_may_use_them(hip, version, split_k, competes):
    switches = mock.Mock(allow_fp16_reduced_precision_reduction_split_k=split_k)
    with (
        mock.patch.object(torch.version, "hip", hip),
        mock.patch.object(torch, "__version__", version),
        mock.patch.object(torch.backends.cuda, "matmul", switches),
        mock.patch.object(vendor, "tunable", mock.Mock(is_enabled=lambda: False)),
    ):
        assert vendor.candidates()[-1].supports(PROBLEM) == competes


def row(machine, choice):
    timings = {"default": 2.0, choice: 1.0}
    return Result(machine, PROBLEM, choice, timings, "GemmTunableOp_Half_NN nn_8_8_8 Gemm_Hipblaslt_7")


@pytest.mark.parametrize(
    ("stored", "choice", "reason"),
    [
        (OLD, "hipblaslt", None),
        (NEW, "tunableop", None),
        (OLD, "tunableop", "do not name the BLAS libraries' versions"),
        (NEW._replace(libraries=NEW.libraries + "1"), "tunableop", "HIPBLASLT_VERSION is 1001 there"),
    ],
)
def test_a_solution_holds_only_for_the_libraries_that_numbered_it(
    stored, choice, reason, monkeypatch, recwarn
):
    ResultsFile("results.csv").add([row(stored, choice)])
    monkeypatch.setattr(tuner, "machine_of", lambda device: NEW)
    result, _ = tuner.Tuner("results.csv")._result_for(PROBLEM, torch.device("cpu"), False)
    assert result.choice == ("" if reason else choice)
    said = [str(each.message) for each in recwarn if each.category is GemmWarning]
    assert [reason in text for text in said] == [True] * bool(reason)


def test_an_export_has_the_validators_of_its_rows():
    expected = {"PT_VERSION": "2.11.0", "GCN_ARCH_NAME": "gfx942", "HIPBLASLT_VERSION": "100"}
    assert as_tunableop([row(NEW, "tunableop")], untuned=False).validators == expected
    with pytest.raises(ValueError, match="do not name the versions"):
        as_tunableop([row(OLD, "tunableop")], untuned=False)


@pytest.mark.filterwarnings("error::leantrain_gemm.GemmWarning")
def test_results_are_stored_on_a_file_system_without_locks(clock, monkeypatch):
    monkeypatch.setattr(
        fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    )
    with tuning("results.csv"):
        torch.ones(64, 64) @ torch.ones(64, 64)
    assert choices() == ["default"]

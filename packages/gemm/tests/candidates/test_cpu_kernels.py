"""Each CPU candidate against fp64, and packed weights."""

import ctypes
import gc

import pytest
import torch
from hypothesis import given
from torch import nn

from gemm_cases import assert_computes, gemms
from gemm_fakes import assert_accurate, choices
from leantrain_gemm import Gemm, disable, settings, tuning
from leantrain_gemm._candidates import cpu, openblas, packed_weights
from leantrain_gemm._gemm import run_default
from leantrain_gemm._problem import problem_of
from leantrain_gemm._tuning.check import spot_check

pytestmark = pytest.mark.version_sensitive


@pytest.fixture(autouse=True)
def _several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@given(gemms([torch.float64, torch.float32, torch.float32, torch.bfloat16, torch.float16]))
def test_every_candidate_on_awkward_products(gemm):
    settings.packed_mib, problem, start = 1, problem_of(gemm, "frozen"), gemm.out.clone()
    for name, kernel, supports, *_ in [("default", run_default, bool), *cpu.candidates()]:
        if supports(problem) and not (name == "onednn" and gemm.a.itemsize == 2):  # few CPUs have those
            gemm.out.copy_(start)
            is_right = spot_check(gemm, problem)
            assert_computes(kernel, gemm)
            assert is_right(), name


def test_a_product_beyond_fp16_is_scaled_first():
    a = torch.full((4, 16), 80.0, dtype=torch.float16)
    gemm = Gemm(a, a.T, a.new_empty(4, 4), alpha=1 / 16)
    for candidate in cpu.candidates():
        if candidate.supports(problem_of(gemm)):
            assert_computes(candidate.kernel, gemm)


@given(gemms([torch.bfloat16]))
def test_upcasting_in_tiles(gemm):
    settings.workspace_mib = 4 / 1024
    assert_computes(next(item for item in cpu.candidates() if item.name == "upcast").kernel, gemm)


def test_openblas_uses_the_threads_of_torch_and_leaves_its_own_as_they_were(monkeypatch):
    library, seen = openblas._library(), []
    inside_openmp = ctypes.CDLL(torch._C.__file__).omp_get_num_threads
    monkeypatch.setitem(
        library.products,
        torch.float32,
        lambda *call: seen.append((call[3:6], inside_openmp(), library.get_threads())),
    )
    before = library.get_threads()
    openblas.run(Gemm(torch.ones(64, 8), torch.ones(8, 16), torch.ones(64, 16)))
    assert seen == [((32, 16, 8), 2, 1)] * 2
    assert library.get_threads() == before


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[3, 5].add_(0.01),
    "through numpy": lambda layer: layer.weight.numpy().__setitem__((7, 1), 1.0),
    "two swapped": lambda layer: layer.weight.data[2, :2].copy_(layer.weight[2, :2].flip(0)),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(48, 32)),
    "loaded": lambda layer: layer.load_state_dict({"weight": torch.randn(48, 32)}),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_packed_weight_is_reused_and_never_stale(clock, monkeypatch, write):
    settings.packed_mib = 1
    clock.favour("packed")
    layer, x = nn.Linear(32, 48, bias=False).requires_grad_(False), torch.randn(5, 32)
    with tuning("results.csv"):
        layer(x)
        packings, pack = [], packed_weights._compat.onednn_pack
        monkeypatch.setattr(
            packed_weights._compat, "onednn_pack", lambda *given: packings.append(1) or pack(*given)
        )
        layer(x)
        WRITES[write](layer)
        actual = layer(x), layer(x)
    assert (choices(), len(packings)) == (["packed"], 1)
    assert_accurate(actual[0], x.double() @ layer.weight.double().T)


def test_packed_weights_keep_to_their_cap_and_go_with_their_owners(clock):
    clock.favour("packed")
    model, x = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))), torch.randn(4, 256)
    expected = model.requires_grad_(False)(x)

    def held_mib():
        with tuning("results.csv"):
            torch.testing.assert_close(model(x), expected)
        return packed_weights.held_bytes() / 2**20

    assert held_mib() == 0
    settings.packed_mib = 0.6
    assert 0.5 <= held_mib() <= 0.6
    disable()
    model.requires_grad_(True)
    assert held_mib() == 0
    model.requires_grad_(False)
    assert 0.5 <= held_mib() <= 0.6
    model = None
    gc.collect()
    assert packed_weights.held_bytes() == 0

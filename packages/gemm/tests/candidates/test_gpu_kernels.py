"""The GPU candidates: on a GPU if there is one, else in Triton's interpreter, and compiled."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from gemm_cases import assert_computes, gemms
from gemm_fakes import assert_accurate, choices, restart, rows_of
from leantrain_gemm import Gemm, Problem, read_tunableop, settings, tuning
from leantrain_gemm.__main__ import main
from leantrain_gemm._candidates import registry, vendor
from leantrain_gemm._formats.tunableop import entry_for
from leantrain_gemm._problem import problem_of

pytest.importorskip("triton")
from leantrain_gemm._candidates import triton_gemm

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
GPU = triton_gemm.Gpu(is_amd=False, processors=2, shared_bytes=2**16)
SMALL = [
    triton_gemm.Config(16, 32, 64, 4, 2),
    triton_gemm.Config(32, 16, 64, 4, 2, splits=3),
    triton_gemm.Config(32, 32, 64, 4, 2, persistent=True),
]
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def launcher(config):
    return lambda gemm: triton_gemm._launch(GPU, config, gemm)


@pytest.mark.parametrize("config", SMALL, ids=lambda config: config.name)
@hypothesis_settings(max_examples=15)
@given(gemm=gemms([torch.float32, torch.float16], DEVICE, st.sampled_from([1, 33, 96])))  # bf16 needs a GPU
def test_triton_on_awkward_products(config, gemm):
    assert_computes(launcher(config), gemm)


@pytest.mark.parametrize("config", SMALL, ids=lambda config: config.name)
def test_triton_in_groups_with_wide_offsets(config, monkeypatch):
    monkeypatch.setattr(triton_gemm, "_NARROW_BYTES", 0)
    a, b, out = (torch.randn(shape, device=DEVICE) for shape in ((300, 20), (20, 40), (300, 40)))
    assert_computes(launcher(config), Gemm(a, b, out, out))


@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
@pytest.mark.parametrize("shapes", [((), ()), ((40, 1), (1, 24))])
@pytest.mark.parametrize("config", SMALL[:2], ids=lambda config: config.name)
def test_triton_with_scaled_fp8(config, shapes):
    a, b = (torch.randn(rows, 80, device=DEVICE).to(torch.float8_e4m3fn) for rows in (40, 24))
    out, scales = a.new_empty(40, 24, dtype=torch.float16), [torch.rand(s, device=DEVICE) for s in shapes]
    assert_computes(launcher(config), Gemm(a, b.T, out, torch.randn_like(out[0]), scales=tuple(scales)))


def test_configurations_are_pruned_by_shared_memory_shape_and_spills(monkeypatch):
    def offered(shared_kib, *sizes):
        found = triton_gemm.candidates(triton_gemm.Gpu(False, 132, 1024 * shared_kib))
        return " ".join(item.name for item in found if item.supports(Problem("bfloat16", "nt", 0, *sizes)))

    large, skinny = offered(227, 8192, 4096, 4096), offered(227, 4096, 8, 8192)
    assert all(part in large and part not in skinny for part in ("tiled.128x256", "persistent"))
    assert all(part in skinny and part not in large for part in ("tiled.64x16", "split16"))
    assert "128x256" not in offered(64, 8192, 4096, 4096)
    monkeypatch.setattr(triton_gemm, "_launch", lambda *_: SimpleNamespace(n_spills=12))
    with pytest.raises(ValueError, match="spills 12"):
        triton_gemm.candidates(GPU)[0].prepare(None)


@pytest.mark.repeat(when=lambda architecture, **_: architecture != "gfx942")
@pytest.mark.parametrize(
    ("architecture", "instruction"),
    [
        ("sm_80", "mma.sync"),
        ("sm_90", "wgmma"),
        ("gfx90a", "v_mfma"),
        ("gfx942", "v_mfma"),
        ("gfx950", "v_mfma"),
    ],
)
def test_triton_compiles_ahead_of_time_to_matrix_instructions(architecture, instruction):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_gemm_kernels.py")
    limit, kernels = json.loads(
        subprocess.check_output([sys.executable, script, architecture], env=environment)
    ).values()
    if architecture.startswith("gfx"):
        assert kernels.pop("flush")["instructions"] == ["s_icache_inv"]
    assert {name.split(".")[1][:5] for name in kernels if name != "fp8"} == {"tiled", "split", "persi"}
    for name, kernel in kernels.items():
        assert any(found.startswith(instruction) for found in kernel["instructions"]), name
        assert kernel["shared"] <= limit, name


class FakeTunableOp:
    """The part of `torch.cuda.tunable` that the package uses."""

    def __init__(self):
        self.enabled, self.searching, self.filename, self.rows, self.used = False, True, "own.csv", {}, []
        self.is_enabled, self.tuning_is_enabled = lambda: self.enabled, lambda: self.searching
        self.get_filename, self.get_validators = lambda: self.filename, lambda: (("PT_VERSION", "2.13.0"),)
        self.get_max_tuning_duration, self.get_max_tuning_iterations = lambda: 30, lambda: 100
        self.set_max_tuning_duration = self.set_max_tuning_iterations = int
        for setter, name in (
            ("enable", "enabled"),
            ("tuning_enable", "searching"),
            ("set_filename", "filename"),
        ):
            setattr(self, setter, lambda value, name=name: setattr(self, name, value))

    def get_results(self):
        return [(*key, solution, 0.5) for key, solution in self.rows.items()]

    def read_file(self, path):
        self.rows |= {entry[:2]: entry.solution for entry in read_tunableop(path).entries}

    def multiply(self, gemm):
        key = entry_for(problem_of(gemm))[:2]
        if self.enabled and self.searching:
            self.rows.setdefault(key, "Gemm_Hipblaslt_7")
        self.used.append(self.enabled and self.rows.get(key))
        gemm.store(gemm.a @ gemm.b)


def test_a_solution_of_tunableop_is_stored_restored_and_exported(clock, monkeypatch):
    monkeypatch.setattr(registry, "_built_in", lambda device: vendor.candidates()[-1:])
    monkeypatch.setattr(vendor, "tunableop_has_solutions", lambda: True)
    for _ in range(2):
        restart()
        monkeypatch.setattr(vendor, "tunable", fake := FakeTunableOp())
        monkeypatch.setattr(vendor, "run_default", fake.multiply)
        vendor._restore.cache_clear()
        with tuning("results.csv"):
            torch.nn.functional.linear(torch.ones(3, 7), torch.ones(5, 7))
        assert (fake.enabled, fake.searching, fake.filename) == (False, True, "own.csv")
    assert fake.used == ["Gemm_Hipblaslt_7"]
    main(["export", "results.csv", "-o", "theirs.csv"])
    row = "GemmTunableOp_float_TN,tn_5_3_7_ld_7_7_5,Gemm_Hipblaslt_7,"
    assert Path("theirs.csv").read_text().splitlines()[-1].startswith(row)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_on_a_gpu_every_family_competes_and_none_is_wrong(dtype):
    del settings.rotating_mib
    layer = torch.nn.Linear(1024, 2048, device="cuda", dtype=dtype)
    x = torch.randn(4099, 1024, device="cuda", dtype=dtype, requires_grad=True)
    library = torch.backends.cuda.preferred_blas_library()
    with tuning("results.csv"):
        (y := layer(x)).backward(y.detach())
    assert_accurate(y, x.double() @ layer.weight.double().T + layer.bias)
    assert_accurate(x.grad, y.double() @ layer.weight.double())
    for timings in (row["milliseconds"] for row in rows_of()):
        assert all(family in timings for family in ("blas=", "blaslt=", "triton.tiled"))
        assert ("tunableop=" in timings) == vendor.tunableop_has_solutions()
        assert "wrong" not in timings
    assert (len(rows_of()), torch.backends.cuda.preferred_blas_library()) == (3, library)


@needs_gpu
def test_nothing_is_tuned_during_graph_capture():
    a, graph = torch.randn(256, 256, device="cuda"), torch.cuda.CUDAGraph()
    expected = a @ a
    with tuning("results.csv"):
        with torch.cuda.graph(graph):
            product = a @ a
        assert not Path("results.csv").exists()
        graph.replay()
        torch.testing.assert_close(product, expected)
        a @ a
    assert len(choices()) == 1

"""A clock that only kernels advance, and other things that the tests share."""

import csv
import subprocess
import sys
from pathlib import Path

import torch

from leantrain_gemm import register_candidate
from leantrain_gemm._runtime import switch


def right(gemm):
    gemm.store(gemm.a.double() @ gemm.b.double())


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def kernel(self, seconds, work=right):
        def kernel(gemm):
            self.now += seconds
            kernel.calls.append(gemm.out.shape)
            work(gemm)

        kernel.calls = []
        return kernel

    def enter(self, name, seconds, work=right, **options):
        register_candidate(name, kernel := self.kernel(seconds, work), device="cpu", **options)
        return kernel

    def favour(self, name):
        candidate = self.built_in[name]
        return self.enter(name, 1e-4, candidate.kernel, supports=candidate.supports)


def rows_of(path="results.csv"):
    """Read without the package's reader."""
    first, *lines = Path(path).read_text().splitlines()
    assert first == "leantrain-gemm,1"
    return list(csv.DictReader(lines))


def choices(path="results.csv"):
    return [row["choice"] for row in rows_of(path)]


def restart():
    """As a new process would find things."""
    switch._routers.clear()


def python(*arguments):
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)


def assert_accurate(actual, expected, scale=0):
    """`expected` is in fp64."""
    tolerance = {torch.float64: 1e-12, torch.float32: 2e-5}.get(actual.dtype) or torch.finfo(actual.dtype).eps
    scale = max(scale, expected.abs().max().item())
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2 * tolerance * scale)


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

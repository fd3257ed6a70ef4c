"""A clock that only kernels advance, and other things that the tests share."""

import csv
import subprocess
import sys
from pathlib import Path

import torch

from leantrain_gemm import _switch, register_candidate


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
    _switch._routers.clear()


def python(*arguments):
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)


def assert_accurate(actual, expected, scale=0):
    """`expected` is in fp64."""
    tolerance = {torch.float64: 1e-12, torch.float32: 2e-5}.get(actual.dtype) or torch.finfo(actual.dtype).eps
    scale = max(scale, expected.abs().max().item())
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2 * tolerance * scale)

"""Tune one problem in a *trial*: check its candidates, and race those that pass."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from .._candidates.candidate import Candidate, plain_torch
from .._common.device import on_device
from .._formats.results import FAILED, WRONG, Result
from .._gemm import DEFAULT, Kernel, run_default
from .._problem import Problem, halved
from .._settings import MIB, logger, settings
from .check import agrees
from .hardware import cache_bytes, machine_of
from .operands import Operands, set_bytes
from .race import Limits, race
from .stopwatch import stopwatch_for

_SAMPLES_NEEDED = 20  # A race and its confirmation take so many.
_SCALARS = ((1.0, 1.0), (-0.5, 1.5))  # These are pairs of alpha and beta.


def measure(problem: Problem, device: torch.device, candidates: dict[str, Candidate]) -> Result:
    """Check and race the candidates for one problem.

    A problem that is too large or too slow for the limits is measured on a part of itself.
    """
    with plain_torch(), torch.no_grad(), on_device(device):
        trial = _Trial(problem, device, candidates)
        trial.prepare()
        if settings.check:
            trial.check()
        return trial.race()


class _Trial:
    def __init__(self, problem: Problem, device: torch.device, candidates: dict[str, Candidate]) -> None:
        self.problem = problem
        self.device = device
        self.candidates = dict(candidates)
        self.stopwatch = stopwatch_for(device)
        self.verdicts: dict[str, float | str] = {}
        self.notes: dict[str, str] = {}
        self.part = self._part_within_limits()
        rotating = cache_bytes(device) if settings.rotating_mib is None else settings.rotating_mib * MIB
        size = set_bytes(self.part)
        copies = min(rotating // size + 1, max(1, self._room(self.part) // size))
        self.operands = Operands(self.part, device, int(copies))

    def _room(self, part: Problem) -> float:
        """Return the bytes left for operands, beside the check's reference and a kernel's workspace."""
        workspace = min(settings.workspace_mib * MIB, 4 * set_bytes(part))
        if self.device.type == "cpu" and part.dtypes[2].itemsize < 4:
            workspace = max(workspace, 2 * part.nbytes[2])  # oneDNN may add up the whole result in float32.
        return settings.scratch_mib * MIB - 1.25 * part.nbytes[2] - workspace

    def _part_within_limits(self) -> Problem:
        part = self.problem
        while set_bytes(part) > self._room(part) and halved(part) != part:
            part = halved(part)
        gemm = Operands(part, self.device, 1).next()
        longest = (
            (settings.max_tuning_ms or math.inf) / 1000 / _SAMPLES_NEEDED / self.stopwatch.calls_per_sample
        )
        # The first call may also load a library.
        times = (self.stopwatch.seconds_per_call([functools.partial(run_default, gemm)]) for _ in range(2))
        seconds = next(times)
        most_flops = part.flops * longest / max(next(times) if seconds > longest else seconds, 1e-9)
        while part.flops > most_flops and max(part.sizes) >= 128:
            part = halved(part)
        return part

    @contextmanager
    def _skipping_failures(self, name: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise  # That says nothing about the kernel.
        except Exception as error:
            self._withdraw(name, FAILED, f"{type(error).__name__}: {error}")

    def _withdraw(self, name: str, verdict: str, reason: str) -> None:
        logger.info("%s: skipped %s. %s", self.problem, name, reason)
        self.verdicts[name] = verdict
        self.candidates.pop(name, None)

    def prepare(self) -> None:
        for name, candidate in list(self.candidates.items()):
            with self._skipping_failures(name):
                if candidate.needs_exact_shape and self.part != self.problem:
                    raise LookupError("It needs the whole shape. Raise scratch_mib or max_tuning_ms.")
                if note := candidate.prepare(self.operands.for_checking()):
                    self.notes[name] = note
                if not settings.check:
                    candidate.kernel(self.operands.for_checking())  # A first call is slow.

    def check(self) -> None:
        for alpha, beta in _SCALARS[: 1 if self.problem.is_scaled else None]:
            run_default(gemm := self.operands.for_checking()._replace(alpha=alpha, beta=beta))
            expected = gemm.out.clone()
            for name, candidate in list(self.candidates.items()):
                with self._skipping_failures(name):
                    candidate.kernel(gemm := self.operands.for_checking()._replace(alpha=alpha, beta=beta))
                    if not agrees(gemm.out, expected, self.part):
                        self._withdraw(name, WRONG, "Its result differs from torch's.")
                if name not in self.candidates:
                    self.operands.refill()  # It may have written anywhere.
            del expected

    def race(self) -> Result:
        kernels = {DEFAULT: run_default} | {name: item.kernel for name, item in self.candidates.items()}
        samplers = {name: functools.partial(self._sample, name, kernel) for name, kernel in kernels.items()}
        warmup = self._limits(settings.max_warmup_ms, settings.max_warmup_iterations)
        for sampler in samplers.values() if any(warmup) else ():
            times: list[float] = []
            while warmup.allow(times) and math.inf not in times[-1:]:
                times.append(sampler())
        limits = self._limits(settings.max_tuning_ms, settings.max_tuning_iterations)
        samplers = {name: sampler for name, sampler in samplers.items() if name not in self.verdicts}
        choice, seconds = race(samplers, limits, settings.min_gain)
        scale = 1000 * self.problem.flops / self.part.flops
        timings = {name: float(f"{scale * time:.4g}") for name, time in seconds.items()} | self.verdicts
        return Result(machine_of(self.device), self.problem, choice, timings, self.notes.get(choice, ""))

    def _limits(self, milliseconds: float, iterations: int) -> Limits:
        calls = self.stopwatch.calls_per_sample
        return Limits(milliseconds / 1000 / calls, iterations and max(1, iterations // calls))

    def _sample(self, name: str, kernel: Kernel) -> float:
        calls = [
            functools.partial(kernel, self.operands.next()) for _ in range(self.stopwatch.calls_per_sample)
        ]
        with nullcontext() if name == DEFAULT else self._skipping_failures(name):
            return self.stopwatch.seconds_per_call(calls)
        return math.inf

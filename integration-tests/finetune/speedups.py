"""Spend on compiling and tuning only what the rest of the run can earn back."""

import contextlib
import statistics
import sys
import time

import torch
import torch.distributed as dist

from models import blocks_of
from options import RANKS, Options, notify

_STEPS_TO_JUDGE = 3
_COMPILING_SECONDS = 25
_COMPILING_GAIN = 0.2  # from a cold cache, and as a share of a step
_TUNING_SHARE = 0.1
_LEAST_SECONDS_TO_TUNE = 60  # of what is left of the run


def without_compiling() -> contextlib.AbstractContextManager:
    """A graph for evaluations would not earn its time back."""
    stance = getattr(torch.compiler, "set_stance", contextlib.nullcontext)  # from torch 2.6
    return stance("force_eager")


class Speedups:
    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self._model = model
        self._options = options
        self._times = []
        self.is_compiled = False
        self._tuning_seconds = 0.0
        if options.compile:
            self._compile()
        if options.tune is not False:
            import leantrain_gemm

            leantrain_gemm.settings.tune = False  # only between steps, when the activations are free
            if isinstance(options.memory_budget, int):  # which counts neither of these
                leantrain_gemm.settings.workspace_mib = 0
                leantrain_gemm.settings.scratch_mib = min(1024, options.memory_budget / 2**22)
            try:
                leantrain_gemm.enable(options.output / "gemm.csv")
            except ValueError as error:
                sys.exit(str(error))

    @property
    def has_run(self) -> bool:
        return bool(self._times)

    def note(self, seconds: float) -> None:
        self._times = [*self._times[-20:], seconds]

    def before_a_step(self, steps_left: int) -> None:
        options = self._options
        is_known = len(self._times) >= _STEPS_TO_JUDGE
        left = steps_left * statistics.median(self._times) if is_known else 0.0
        if options.compile is None and len(self._times) == _STEPS_TO_JUDGE:
            if RANKS > 1:
                dist.all_reduce(longest := torch.tensor(left, device=options.device), dist.ReduceOp.MAX)
                left = float(longest)
            if left * _COMPILING_GAIN > _COMPILING_SECONDS:
                self._compile()
        allowance = 60 if options.tune else _TUNING_SHARE * left - self._tuning_seconds
        if options.tune or (options.tune is None and left > _LEAST_SECONDS_TO_TUNE and allowance > 0):
            from leantrain_gemm import tune_pending

            start = time.perf_counter()
            tune_pending(seconds=min(60, allowance))  # the other ranks wait in their next collective
            self._tuning_seconds += time.perf_counter() - start

    def _compile(self) -> None:
        from leantrain_compile import MissingCompilerError, compile_model

        try:
            # With eager mode's dropout, so that a run is the same whenever it is compiled.
            compile_model(self._model, blocks_of(self._model), options={"fallback_random": True})
            self.is_compiled = True
        except MissingCompilerError as error:
            if self._options.compile:
                sys.exit(f"{error}\nThis recipe also runs without one: pass --no-compile.")
            notify(f"{error}\nThis run goes on without compiling.")

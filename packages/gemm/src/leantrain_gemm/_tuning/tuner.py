"""Decide which kernel runs a problem: look it up in a results file, or tune it and add it there.

While tuning is off, a problem that the file lacks is *pending*.
"""

import threading
import time
import warnings
from collections import defaultdict

import torch

from .._candidates.candidate import Candidate
from .._candidates.registry import candidates_for
from .._candidates.vendor import TUNABLEOP
from .._formats.machine import Machine, difference, has_the_validators
from .._formats.results import WRONG, Result, ResultsFile
from .._formats.rows import PathLike
from .._gemm import DEFAULT
from .._problem import Problem, bucket_of, differs_only_in_tokens
from .._settings import GemmWarning, logger, settings
from .hardware import machine_of
from .trial import measure


class ResultUsage:
    """Counts the calls that a tuning result served in this process, and the time that finding it took."""

    def __init__(self, result: Result, calls: int = 0) -> None:
        self.result = result
        self.calls = calls
        self.tuning_seconds = 0.0

    def seconds_saved_by_a_call(self) -> float:
        result = self.result
        return (
            (result.milliseconds(DEFAULT) - result.milliseconds(result.choice)) / 1000 if result.choice else 0
        )


class Tuner:
    """Answers from one results file which kernel runs a problem, and tunes those that it lacks."""

    def __init__(self, path: PathLike) -> None:
        self.file = ResultsFile(path)
        self.usages: dict[tuple[Machine, Problem], ResultUsage] = {}
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._unsaved: list[Result] = []
        self._pending: dict[tuple[Problem, torch.device], None] = {}
        self._index()

    def after_a_fork(self) -> None:
        self._lock = threading.RLock()  # The thread that may have held the old one is gone.

    def refresh(self) -> bool:
        """Read the file again if another process or a person has changed it, and tell whether one had."""
        with self._lock:
            try:
                changed = self.file.refresh()
            except (OSError, ValueError) as error:
                self._warn_of_the_file(error)
                return False
            if changed:
                self.file.remember(self._unsaved)
                self._index()
            return changed

    def _index(self) -> None:
        self._buckets: dict[Problem, list[Result]] = defaultdict(list)
        for result in self.file.results.values():
            self._buckets[bucket_of(result.problem)].append(result)

    def choose(
        self, problem: Problem, device: torch.device, *, tune: bool
    ) -> tuple[Candidate | None, ResultUsage]:
        """Return the problem's candidate, or None for torch's own kernel, and the count of its use."""
        with self._lock:
            result, seconds = self._result_for(problem, device, tune)
            usage = self.usages.setdefault((result.machine, result.problem), ResultUsage(result))
            usage.result = result
            usage.tuning_seconds = usage.tuning_seconds + seconds
        candidate = candidates_for(problem, device).get(result.choice)
        if result.choice not in ("", DEFAULT, *candidates_for(result.problem, device)):
            self.warn(f"The kernel {result.choice} is absent or excluded, so torch's own runs in its place.")
        if candidate is not None:
            candidate.restore(result.note)
        return candidate, usage

    def tune_pending(self, deadline: float) -> bool:
        """Tune the problems that were put off, at least one, and tell whether there were any."""
        with self._lock:
            pending = [] if torch.are_deterministic_algorithms_enabled() else list(self._pending)
            for problem, device in pending:
                del self._pending[problem, device]
                self.usages.pop((machine_of(device), problem), None)  # Its calls so far saved nothing.
                self.choose(problem, device, tune=True)
                if time.monotonic() >= deadline:
                    break
            return bool(pending)

    def _result_for(self, problem: Problem, device: torch.device, tune: bool) -> tuple[Result, float]:
        machine = machine_of(device)
        known = self._find(problem, machine)
        if known is None or not known.choice:
            self.refresh()  # Another rank may have tuned it by now.
            known = self._find(problem, machine)
        result = known or Result(machine, problem)
        if not result.choice:
            self._explain_miss(problem, machine)
        if known is None and settings.record and not tune:
            self._store(result)
        candidates = candidates_for(result.problem, device)
        untimed = {name: item for name, item in candidates.items() if name not in result.timings}
        # Without its winner a result stays as it is, for the runs that have that kernel.
        if result.choice and (not untimed or result.choice not in (DEFAULT, *candidates)):
            return result, 0.0
        if not tune:
            self._pending[result.problem, device] = None
            return result, 0.0
        rivals = untimed | {name: item for name, item in candidates.items() if name == result.choice}
        start = time.perf_counter()
        try:
            measured = measure(result.problem, device, rivals)
        except torch.OutOfMemoryError:
            self.warn("There was no memory to tune in. Lower settings.scratch_mib, or tune offline.")
            return result, time.perf_counter() - start
        logger.info("%s: chose %s. Milliseconds: %s", result.problem, measured.choice, measured.timings)
        return self._store(measured._replace(machine=result.machine)), time.perf_counter() - start

    def reject(self, usage: ResultUsage, name: str, reason: str) -> None:
        """Mark as wrong a kernel that passed on the tuned shape, and then not on another of its bucket."""
        self.warn(f"The kernel {name} {reason}, so torch's own runs instead.")
        with self._lock:
            timings = usage.result.timings | {name: WRONG}
            usage.result = self._store(usage.result._replace(choice=DEFAULT, timings=timings, note=""))

    def _find(self, problem: Problem, machine: Machine) -> Result | None:
        """Find the exact shape before a near one, and else the oldest, so that later runs choose alike."""
        found = [result for result in self._near(problem) if difference(result.machine, machine) is None]
        found = [
            each for each in found if each.choice != TUNABLEOP or has_the_validators(each.machine, machine)
        ]
        return min(found, key=lambda result: (not result.choice, result.problem != problem), default=None)

    def _near(self, problem: Problem) -> list[Result]:
        return [
            result
            for result in self._buckets.get(bucket_of(problem), ())
            if result.problem == problem
            or (settings.bucketing and differs_only_in_tokens(result.problem, problem))
        ]

    def _explain_miss(self, problem: Problem, machine: Machine) -> None:
        for result in self._near(problem):
            if result.choice:
                reason = (
                    difference(result.machine, machine) or "they do not name the BLAS libraries' versions"
                )
                self.warn(f"Results in {self.file.path} are not used: {reason}.")
                return

    def _store(self, result: Result) -> Result:
        try:
            self.file.add([*self._unsaved, result])
            self._unsaved = []
        except (OSError, ValueError) as error:
            self._warn_of_the_file(error)
            self._unsaved.append(result)
            self.file.remember(self._unsaved)
        self._index()
        return self.file.results[result.machine, result.problem]

    def _warn_of_the_file(self, error: OSError | ValueError) -> None:
        cause = (
            f"{self.file.path} cannot be written ({error.strerror})." if isinstance(error, OSError) else error
        )
        self.warn(f"Results hold for this process only: {cause}")

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, GemmWarning, stacklevel=2)

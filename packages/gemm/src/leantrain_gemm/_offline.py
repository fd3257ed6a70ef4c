"""Work on files of results and of recorded shapes, ours and TunableOp's."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import _vendor
from ._candidates import DEFAULT
from ._compat import float32_precision_set
from ._machine import Machine
from ._problem import Problem, bucket_of, differs_only_in_tokens
from ._results import Result, ResultsFile, is_results_file, parse_results
from ._settings import settings
from ._tables import read_rows
from ._tunableop import TunableOpEntry, TunableOpFile, entry_for, parse_tunableop
from ._tuner import Tuner

Content = list[Result] | TunableOpFile


def read_any(path: Path) -> Content:
    rows = read_rows(path)
    return parse_results(path, rows) if not rows or is_results_file(rows) else parse_tunableop(path, rows)


class Job(NamedTuple):
    problem: Problem
    cpu_threads: int  # of the run that recorded it; 0 if that was on a GPU, or is unknown


def jobs_in(contents: list[Content]) -> list[Job]:
    """One for each bucket."""
    found: list[Job] = []
    for content in contents:
        if isinstance(content, TunableOpFile):
            found += [Job(entry.problem, 0) for entry in content.entries if entry.problem]
        else:
            found += [Job(result.problem, result.machine.threads) for result in content]
    buckets: dict[Job, list[Job]] = {}
    for job in dict.fromkeys(found):
        kept = buckets.setdefault(job._replace(problem=bucket_of(job.problem)), [])
        if not (settings.bucketing and any(differs_only_in_tokens(job.problem, j.problem) for j in kept)):
            kept.append(job)
    return [job for kept in buckets.values() for job in kept]


def tune(jobs: list[Job], contents: list[Content], output: Path, devices: list[str]) -> Iterator[Result]:
    """Each device has a process, which takes the next shape when it is free."""
    if len(devices) == 1:
        _start_worker(devices.pop, contents, output)
        yield from map(_tune_one, jobs)
        return
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        arguments = manager.list(devices).pop, contents, output
        pool = ProcessPoolExecutor(len(devices), context, _start_worker, arguments)
        try:
            for future in as_completed(pool.submit(_tune_one, job) for job in jobs):
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)


_worker: list[Any] = []  # this process's tuner and device


def _start_worker(take_device: Any, contents: list[Content], output: Path) -> None:
    device = torch.empty(0, device=take_device()).device
    _worker[:] = Tuner(output), device
    for content in contents:
        if device.type == "cuda" and isinstance(content, TunableOpFile) and content.validators:
            _vendor.offer(content)  # its solutions then compete without a new search


def _tune_one(job: Job) -> Result:
    (tuner, device), threads = _worker, torch.get_num_threads()
    precision = next((flag for flag in ("tf32", "bf16") if flag in job.problem.flags), "ieee")
    torch.set_num_threads(min(job.cpu_threads, os.cpu_count() or 1) or threads)
    try:
        with float32_precision_set(precision):
            result: Result = tuner.choose(
                job.problem, torch.device("cpu") if job.cpu_threads else device, tune=True
            )[1].result
    finally:
        torch.set_num_threads(threads)
    return result


def merge(contents: list[Content], output: Path) -> int:
    """Add to `output`, and return its number of rows. Of two results for one shape the later holds."""
    if output.exists():
        contents = [read_any(output), *contents]
    theirs = [content for content in contents if isinstance(content, TunableOpFile)]
    ours = [result for content in contents if isinstance(content, list) for result in content]
    if theirs and ours:
        raise ValueError(
            "These files are of two formats. `tune` takes TunableOp's, and `export` writes them."
        )
    if not theirs:
        (file := ResultsFile(output)).add(ours)
        return len(file.results)
    merged = TunableOpFile()
    for content in theirs:
        for key, value in content.validators.items():
            if merged.validators.setdefault(key, value) != value:
                raise ValueError(
                    f"These files cannot be merged: {key} is {merged.validators[key]} and {value}."
                )
        merged.entries += content.entries
        merged.unknown += [line for line in content.unknown if line not in merged.unknown]
    best: dict[object, TunableOpEntry] = {}
    for entry in merged.entries:
        best[entry[:2]] = max(entry, best.get(entry[:2], entry), key=_information_in)
    merged.entries = list(best.values())
    merged.write(output)
    return len(merged.entries)


def _information_in(entry: TunableOpEntry) -> int:
    return {None: 0, "Default": 1}.get(entry.solution, 2)


def as_tunableop(results: list[Result], *, untuned: bool) -> TunableOpFile:
    """Where one of our own kernels won, TunableOp gets its default."""
    if untuned:
        return TunableOpFile(entries=list(dict.fromkeys(entry_for(result.problem) for result in results)))
    tuned = [result for result in results if result.choice]
    machines = {result.machine for result in tuned}
    if len(machines) != 1:
        raise ValueError(
            f"TunableOp's results are for one machine, and this file has results for {len(machines)}. "
            "Export the shapes with --untuned, or tune them into a new file."
        )
    entries = {entry[:2]: entry for entry in map(_as_entry, tuned)}
    return TunableOpFile(_validators(machines.pop()), list(entries.values()))


def _as_entry(result: Result) -> TunableOpEntry:
    if result.choice == _vendor.TUNABLEOP and len(cells := result.note.split()) == 3:
        return TunableOpEntry(cells[0], cells[1], cells[2], result.milliseconds(result.choice))
    return entry_for(result.problem, "Default", result.milliseconds(DEFAULT))


def _validators(machine: Machine) -> dict[str, str]:
    here = _vendor.validators() if torch.cuda.is_available() else {}  # ROCm's name its libraries too
    return here | {"PT_VERSION": ".".join(machine.keys().get("torch", "").partition("+")[0].split(".")[:3])}

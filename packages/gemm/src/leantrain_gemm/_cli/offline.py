"""Tune the shapes that files name, on several devices at once.

A *job* is one problem. Each device has a *worker* process, which takes the next job when it is free.
"""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._candidates import vendor
from .._compat import float32_precision_set
from .._formats.results import Result
from .._formats.tunableop import TunableOpFile
from .._problem import Problem, bucket_of, differs_only_in_tokens
from .._settings import settings
from .._tuning.tuner import Tuner
from .conversion import Content


class Job(NamedTuple):
    problem: Problem
    cpu_threads: int  # The run that recorded it had so many. This is 0 if that was on a GPU, or is unknown.


def jobs_in(contents: list[Content]) -> list[Job]:
    """Return one job for each bucket of shapes that these files name."""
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
    """Tune the jobs, and yield their results.

    Each device has a process, which takes the next shape when it is free.
    """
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


_worker: list[Any] = []  # This holds the process's tuner and device.


def _start_worker(take_device: Any, contents: list[Content], output: Path) -> None:
    device = torch.empty(0, device=take_device()).device
    _worker[:] = Tuner(output), device
    for content in contents:
        if device.type == "cuda" and isinstance(content, TunableOpFile) and content.validators:
            vendor.offer(content)  # Its solutions then compete without a new search.


def _tune_one(job: Job) -> Result:
    (tuner, device) = _worker
    threads = torch.get_num_threads()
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

"""Run a step with every block recomputed, and record its blocks' graphs and its memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ._block import Attachment, around_calls, attach
from ._block_graph import BlockGraph
from ._compat import compilation_suspended
from ._log import FIRST_REPLAY, FORWARD, WAITING, CallLog
from ._memory import Meter
from ._operators import tensors_in
from ._policy import Policy


class Call(NamedTuple):
    block: int
    graph: BlockGraph
    input_elements: int
    input_bytes: int  # kept until backward
    linked_bytes: int  # of these, the output of the call before
    growth: int  # see _growths


class Interval(NamedTuple):
    """From the moment at which a call enters a phase until the next such moment."""

    call: int
    phase: int
    peak: int


class Profile(NamedTuple):
    calls: list[Call]
    first_peak: int  # before any block
    intervals: list[Interval]


def profile_step(blocks: list[nn.Module], step: Callable[[], object], device: torch.device) -> Profile:
    meter, marks = Meter(device), []
    logs: dict[CallLog, int] = {}

    def enter_phase(log: CallLog, phase: int) -> None:
        meter.mark()
        marks.append((log, phase))

    def new_log(block: int) -> CallLog:
        log = CallLog(device, enter_phase, next(reversed(logs), None))
        logs[log] = block
        return log

    for index, block in enumerate(blocks):
        attach(block, Attachment(Policy(), planned=True, new_log=functools.partial(new_log, index)))
    with compilation_suspended(), meter.running():
        step()

    # Equal operations share one time, which makes equal blocks equal. Noise only ever adds to a time.
    samples = defaultdict(list)
    for log in logs:
        for signature, seconds in log.timings():
            samples[signature].append(seconds)
    quartiles = {signature: sorted(times)[len(times) // 4] for signature, times in samples.items()}
    calls = [
        Call(block, log.graph(quartiles), log.input_elements, log.input_bytes, log.linked_bytes, growth)
        for (log, block), growth in zip(logs.items(), _growths(marks, meter.levels), strict=True)
    ]
    number = {log: index for index, log in enumerate(logs)}
    first, *peaks = meter.peaks
    intervals = [Interval(number[log], phase, peak) for (log, phase), peak in zip(marks, peaks, strict=True)]
    return Profile(calls, first, intervals)


class Run(NamedTuple):
    """A step as it is. A graph of the whole model hides its calls."""

    peak: int
    growths: list[int]  # of each call
    intervals: list[Interval]  # a call's whole backward is one, in the phase FIRST_REPLAY


def measure_run(step: Callable[[], object], device: torch.device) -> Run:
    meter, marks = Meter(device), []
    calls = 0

    def enter_phase(call: int, phase: int, *_: object) -> None:
        meter.mark()
        marks.append((call, phase))

    def began() -> None:
        nonlocal calls
        enter_phase(calls, FORWARD)
        calls += 1

    def ended(inputs: object, outputs: object) -> None:
        enter_phase(calls - 1, WAITING)
        passed_on = {tensor.grad_fn for tensor in tensors_in(inputs)}
        for node in {tensor.grad_fn for tensor in tensors_in(outputs)} - passed_on:
            if node is not None:
                node.register_prehook(functools.partial(enter_phase, calls - 1, FIRST_REPLAY))

    with around_calls(began, ended), meter.running():
        step()
    intervals = [Interval(*mark, peak) for mark, peak in zip(marks, meter.peaks[1:], strict=True)]
    return Run(max(meter.peaks), _growths(marks, meter.levels), intervals)


def _growths(marks: Sequence[tuple[object, int]], levels: list[int]) -> list[int]:
    """The bytes that each call adds. Up to the next call if one follows, for by then the caller has let go
    of an input of which a compiled block keeps a copy in another layout."""
    position = {mark: index for index, mark in enumerate(marks)}
    starts = [index for index, (_, phase) in enumerate(marks) if phase == FORWARD]
    growths = []
    for start in starts:
        end = position.get(
            (marks[start][0], WAITING)
        )  # none if the call raised, as a checkpoint's replay does
        growths.append(0 if end is None else levels[end + (end + 1 in starts)] - levels[start])
    return growths

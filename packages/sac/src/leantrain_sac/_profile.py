"""Run a step with every block recomputed, and record its blocks' graphs and its memory."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ._block import Attachment, around_calls, attach
from ._block_graph import BlockGraph
from ._compat import compilation_suspended
from ._log import FORWARD, WAITING, CallLog
from ._memory import Meter
from ._policy import Policy


class Call(NamedTuple):
    block: int
    graph: BlockGraph
    input_elements: int
    input_bytes: int  # kept until backward
    linked_bytes: int  # of these, the output of the call before
    growth: int  # bytes allocated after the call, less those before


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
    levels = dict(zip(marks, meter.levels, strict=False))
    calls = [
        Call(
            block,
            log.graph(quartiles),
            log.input_elements,
            log.input_bytes,
            log.linked_bytes,
            levels[log, WAITING] - levels[log, FORWARD],
        )
        for log, block in logs.items()
    ]
    number = {log: index for index, log in enumerate(logs)}
    first, *peaks = meter.peaks
    intervals = [Interval(number[log], phase, peak) for (log, phase), peak in zip(marks, peaks, strict=True)]
    return Profile(calls, first, intervals)


def measure_calls(step: Callable[[], object], device: torch.device) -> tuple[int, list[int]]:
    """The peak of the step as it is, and the growth of each call of a block. A graph hides its calls."""
    meter = Meter(device)
    with around_calls(meter.mark), meter.running():
        step()
    return max(meter.peaks), [b - a for a, b in zip(meter.levels[::2], meter.levels[1::2], strict=False)]

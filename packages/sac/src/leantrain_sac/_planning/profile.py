"""Measure a step: as a *profile*, with every block recomputed and logged, or as a plain *run*."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import nn

from .._blocks.block import Attachment, around_calls, attach, has_gradients
from .._compat import compilation_suspended
from .._eager.block_graph import FIRST_REPLAY, FORWARD, WAITING
from .._eager.call_log import CallLog
from .._policy.operators import last_nodes
from .._policy.policy import Policy
from .memory import MemoryMeter
from .step_model import FLOOR
from .timeline import Interval, MeasuredRun, Profile, ProfiledCall


def profile_step(
    blocks: list[nn.Module], step: Callable[[], object], device: torch.device, floor: Policy = FLOOR
) -> Profile:
    meter, marks = MemoryMeter(device), []
    logs: dict[CallLog, int] = {}
    found_gradients: set[CallLog] = set()

    def enter_phase(log: CallLog, phase: int) -> None:
        meter.mark()
        marks.append((log, phase))

    def new_log(block: int) -> CallLog:
        log = CallLog(device, enter_phase, next(reversed(logs), None))
        logs[log] = block
        if has_gradients(blocks[block]):
            found_gradients.add(log)
        return log

    for index, block in enumerate(blocks):
        attach(block, Attachment(floor, planned=True, new_log=functools.partial(new_log, index)))
    with compilation_suspended(), meter.running():
        step()

    # Equal operations share one time, which makes equal blocks equal. Noise only ever adds to a time.
    samples = defaultdict(list)
    for log in logs:
        for signature, seconds in log.timings():
            samples[signature].append(seconds)
    quartiles = {signature: sorted(times)[len(times) // 4] for signature, times in samples.items()}
    calls = [
        ProfiledCall(
            block,
            log.graph(quartiles),
            math.prod(log.input_shape),
            log.input_bytes,
            log.linked_bytes,
            growth,
            log.input_shape,
            log in found_gradients,
        )
        for (log, block), growth in zip(logs.items(), _growths(marks, meter.levels), strict=True)
    ]
    number = {log: index for index, log in enumerate(logs)}
    first, *peaks = meter.peaks
    intervals = [Interval(number[log], phase, peak) for (log, phase), peak in zip(marks, peaks, strict=True)]
    return Profile(calls, first, intervals)


def measure_run(step: Callable[[], object], device: torch.device) -> MeasuredRun:
    """Run a step with the blocks as they are, compiled or not, and measure its memory."""
    meter, marks = MemoryMeter(device), []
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
        for node in last_nodes(inputs, outputs):
            node.register_prehook(functools.partial(enter_phase, calls - 1, FIRST_REPLAY))

    with around_calls(began, ended), meter.running():
        step()
    intervals = [Interval(*mark, peak) for mark, peak in zip(marks, meter.peaks[1:], strict=True)]
    return MeasuredRun(max(meter.peaks), _growths(marks, meter.levels), intervals)


def _growths(marks: Sequence[tuple[object, int]], levels: list[int]) -> list[int]:
    """Return the bytes that each call adds.

    They count up to the next call if one follows, for by then the caller has let go of an input of which a
    compiled block keeps a copy in another layout.
    """
    position = {mark: index for index, mark in enumerate(marks)}
    starts = [index for index, (_, phase) in enumerate(marks) if phase == FORWARD]
    growths = []
    for start in starts:
        end = position.get(
            (marks[start][0], WAITING)
        )  # none if the call raised, as a checkpoint's replay does
        growths.append(0 if end is None else levels[end + (end + 1 in starts)] - levels[start])
    return growths

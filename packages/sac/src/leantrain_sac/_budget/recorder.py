"""Make a profile from a step, by marking on a meter where each call begins and ends."""

import functools
import hashlib
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage, nn

from .._blocks.block import has_gradients
from .._common.device import Timer
from .._compat import backward_keeps_the_graph
from .._eager.block_graph import FIRST_REPLAY, FORWARD, WAITING
from .._eager.call_log import CallLog
from .._memory.peak import Meter
from .._memory.persistent import gradient_bytes, weights_of
from .._memory.storages import bytes_on, storages_on
from .._memory.tracker import MemoryTracker
from .._policy.operators import last_nodes, shapes_of, tensors_in
from .._tiling.registry import expansion_of
from .._weak import weakly
from .profile import LOSS, Cost, Profile, ProfiledCall, Setting, tiles_of

# A tracker sees only those buffers of a compiled block that pass through torch's operators. So many more, as
# a share of those, are assumed.
_UNSEEN_SHARE = 0.5
_UNTILED_MARGIN = 1.15


@dataclass
class _Call:
    """Holds what is known of a call while its step is still running."""

    facts: ProfiledCall
    identity: int
    own_gradient_bytes: int
    timer: Timer
    begin: int  # This and `end` are indices of the meter's intervals.
    end: int | None = None
    expansion: float = 0
    log: CallLog | None = None


class StepRecorder:
    """Records the calls of the blocks on one device.

    Args:
        gradients: the bytes of the gradients that exist already.
        missed: the bytes that the step has allocated before this recorder was made.
    """

    def __init__(self, meter: Meter, device: torch.device, gradients: int = 0, missed: int = 0) -> None:
        self.had_backward = False
        self.has_collectives = False
        self._meter = meter
        self._device = device
        self._missed = missed
        self._base = 0
        self._gradients = gradients
        self._calls: list[_Call] = []
        self._first = meter.mark()
        self._phases: dict[int, tuple[int, int]] = {}  # These are a call and its phase, by interval.
        self._in_backward: dict[int, int] = {}  # This is the interval in which each call's backward begins.
        self._end_of_forward: int | None = None
        self._micro_batch = 0
        self._has_turned_back = False
        self._collectives = 0
        self._keeps_the_graph = False
        self._is_open = True
        self._last_outputs: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def begin_call(
        self, index: int, block: nn.Module, inputs: list[Tensor], setting: Setting, *, is_compiled: bool
    ) -> None:
        self._micro_batch += self._has_turned_back
        self._has_turned_back = False
        computed = [tensor for tensor in inputs if tensor.grad_fn is not None]
        chained = set(storages_on(self._device, computed)).intersection(self._last_outputs)
        tensors = [(shapes_of([t]), t.dtype, t.requires_grad) for t in (*inputs, *weights_of(block))]
        description = repr((type(block).__name__, block.training, tensors))
        tokens = sum(math.prod(shape[:-1]) for shape in shapes_of(inputs[:1]))
        facts = ProfiledCall(
            index,
            hashlib.sha256(description.encode()).hexdigest(),
            self._micro_batch,
            setting,
            Cost(),
            flops=2 * tokens * sum(weight.numel() for weight in weights_of(block) if weight.ndim > 1),
            input_shapes=shapes_of(inputs),
            hidden_bytes=sum(tensor.numel() * tensor.itemsize for tensor in inputs[:1]),
            input_bytes=bytes_on(self._device, computed[:1]),
            chained_bytes=sum(storage.nbytes() for storage in chained),
            found_gradients=has_gradients(block),
            is_compiled=is_compiled,
        )
        gradients = gradient_bytes(weights_of(block), self._device)
        begin = self._enter(len(self._calls), FORWARD)
        self._calls.append(_Call(facts, id(block), gradients, Timer(self._device), begin))
        if isinstance(self._meter, MemoryTracker):
            self._meter.sees_compiled_code |= is_compiled
            self._collectives = self._meter.collectives
            self._meter.gemm_bytes = 0

    def new_log(self) -> CallLog:
        """Return a log for the operators of the call that is running."""
        enter_phase = functools.partial(weakly(self._enter), len(self._calls) - 1)
        log = self._calls[-1].log = CallLog(self._device, enter_phase)
        return log

    def end_call(self, block: nn.Module, inputs: list[Tensor], outputs: object) -> int:
        """Return the index of the interval from which the call waits for its backward."""
        index = len(self._calls) - 1
        call = self._calls[index]
        call.timer.stop()
        length = max(
            (each.shape[1] for each in inputs[:1] if each.ndim > 2 and not each.is_nested), default=0
        )
        call.expansion = expansion_of(block, length) if tiles_of(call.facts.setting) else 0
        self._last_outputs = weakref.WeakSet(storages_on(self._device, tensors_in(outputs)))
        if isinstance(self._meter, MemoryTracker):
            self._meter.storages.add(self._last_outputs)
            call.facts = call.facts._replace(gemm_bytes=self._meter.gemm_bytes)
            self.has_collectives |= self._meter.collectives > self._collectives
        for node in last_nodes(inputs, outputs):
            node.register_prehook(functools.partial(weakly(self._begin_backward), index))
        call.end = self._enter(index, WAITING)
        return call.end

    def change_setting(self, index: int, setting: Setting) -> None:
        self._calls[index].facts = self._calls[index].facts._replace(setting=setting)

    def end_forward(self, outputs: object) -> None:
        self._end_of_forward = self._meter.mark()
        # Frozen blocks have no backward, but the step still has one.
        for node in last_nodes((), outputs):
            node.register_prehook(weakly(self._note_backward))

    def last_mark(self) -> int | None:
        """Return the interval in which this backward gives way to that of an earlier forward pass."""
        return max(self._phases) if self._in_backward else None

    def _note_backward(self, _: object) -> None:
        self.had_backward = True

    def _begin_backward(self, index: int, _: object) -> None:
        self.had_backward = True
        self._has_turned_back = True
        self._keeps_the_graph |= backward_keeps_the_graph()
        if index not in self._in_backward and self._is_open:
            self._in_backward[index] = self._enter(index, FIRST_REPLAY)

    def _enter(self, index: int, phase: int) -> int:
        if phase > FIRST_REPLAY and isinstance(self._meter, MemoryTracker):
            # FSDP resizes its storages between calls, so the many marks inside one need not look for that.
            interval = self._meter.mark(refresh=False)
        else:
            interval = self._meter.mark()
        self._phases[interval] = index, phase
        return interval

    def profile(self, chunk_bytes: int | None) -> Profile:
        """Return what the step has shown. The meter must have stopped."""
        self._is_open = False
        intervals = self._meter.intervals
        self._base = intervals[self._first].start - self._gradients - self._missed
        peaks = self._peaks_by_phase()
        seconds = _shared_times([call.log for call in self._calls if call.log is not None])
        calls: list[ProfiledCall] = []
        kept = 0
        for index, call in enumerate(self._calls):
            is_first = index == 0 or self._calls[index - 1].facts.micro_batch != call.facts.micro_batch
            kept = 0 if is_first else kept
            before = 0 if is_first and index else peaks[index - 1].get(WAITING, 0)
            calls.append(self._finish(index, peaks[index], kept, seconds)._replace(peak_before=before - kept))
            kept += calls[-1].cost.kept
            if self._is_last(index):
                calls.append(self._loss(peaks, index, kept, chunk_bytes))
        if not self._calls:
            calls.append(self._loss(peaks, -1, 0, chunk_bytes))
        first_call = self._calls[0].begin if self._calls else self._first
        last_end = self._calls[-1].end if self._calls else None
        return Profile(
            tuple(calls),
            max(interval.peak for interval in intervals[self._first :]) - self._base,
            self._gradients,
            intervals[first_call].start - self._base,
            intervals[self._end_of_forward or last_end or self._first].start - self._base - kept,
        )

    def _peaks_by_phase(self) -> dict[int, dict[int, int]]:
        """Return each call's peak in each phase. What precedes the first call is the wait of call -1."""
        peaks: dict[int, dict[int, int]] = defaultdict(dict)
        index = -1
        phase = WAITING
        for number, interval in enumerate(self._meter.intervals[self._first :], self._first):
            index, phase = self._phases.get(number, (index, phase))
            peak = interval.bound - self._base
            peaks[index][phase] = max(peak, peaks[index].get(phase, peak))
        return peaks

    def _is_last(self, index: int) -> bool:
        later = self._calls[index + 1 : index + 2]
        return not later or later[0].facts.micro_batch != self._calls[index].facts.micro_batch

    def _loss(
        self, peaks: dict[int, dict[int, int]], last: int, kept: int, chunk_bytes: int | None
    ) -> ProfiledCall:
        peak = peaks[last].get(WAITING, 0)
        if self._keeps_the_graph:
            # Such a backward frees nothing, so every call's results are still there at every peak.
            peak = max(each for by_phase in peaks.values() for each in by_phase.values())
        return ProfiledCall(
            LOSS,
            "loss",
            self._calls[last].facts.micro_batch if self._calls else 0,
            chunk_bytes,
            Cost(0, peak - kept, peak - kept),
            nanoseconds=sum(round(1e9 * call.timer.seconds()) for call in self._calls),
            gradient_bytes=self._gradients,
        )

    def _finish(
        self, index: int, peaks: dict[int, int], earlier_kept: int, seconds: dict[object, float]
    ) -> ProfiledCall:
        call = self._calls[index]
        peaks = {phase: peak - earlier_kept for phase, peak in peaks.items()}
        offset = self._base + earlier_kept
        intervals = self._meter.intervals
        # What a call keeps is counted when the next one begins. Only by then has the caller let go of an
        # input that the block has offloaded, dropped or copied into another layout.
        end = call.end if self._is_last(index) else self._calls[index + 1].begin
        kept = 0 if end is None else intervals[end].start - intervals[call.begin].start
        phase_peaks = {phase: peak for phase, peak in peaks.items() if phase >= FIRST_REPLAY}
        working = peaks[FORWARD] - (intervals[call.begin].start - offset)
        if index in self._in_backward:
            working = max(
                [
                    working,
                    *(
                        peak - (intervals[self._in_backward[index]].start - offset)
                        for peak in phase_peaks.values()
                    ),
                ]
            )
        unseen = int(_UNSEEN_SHARE * working) if call.facts.is_compiled and not self._meter.is_exact else 0
        # Of the blocks that share a compiled graph, only the first has examined its tiled parts.
        expansion = max(other.expansion for other in self._calls if other.facts.kind == call.facts.kind)
        earlier = {other.identity for other in self._calls[: index + 1]}
        finished = {
            c.identity: c.own_gradient_bytes for c in self._calls[index + 1 :] if c.identity not in earlier
        }
        return call.facts._replace(
            cost=Cost(
                kept, peaks[FORWARD] + unseen, max(phase_peaks.values(), default=peaks[FORWARD]) + unseen
            ),
            nanoseconds=max(1, round(1e9 * call.timer.seconds())),
            working_bytes=working,
            untiled_bytes=int(_UNTILED_MARGIN * expansion * call.facts.hidden_bytes),
            gradient_bytes=max(self._gradients, sum(finished.values())),
            graph=None if call.log is None else call.log.graph(seconds),
            phase_peaks=tuple(phase_peaks.items()),
        )


def _shared_times(logs: list[CallLog]) -> dict[object, float]:
    """Give equal operations one time, which makes equal blocks equal. Noise only adds, so it is a low one."""
    samples = defaultdict(list)
    for log in logs:
        for signature, seconds in log.timings():
            samples[signature].append(seconds)
    return {signature: sorted(times)[len(times) // 4] for signature, times in samples.items()}

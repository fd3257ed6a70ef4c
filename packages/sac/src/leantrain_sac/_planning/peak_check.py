"""Check the steps of an applied plan against its budget, and warn of one that went over.

The check spans a step from its first block to the end of its backward. It sees no more than the step really
held, so it raises no false alarm.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import _compat
from .._blocks.block import warn
from .._common.device import is_accelerator
from .._memory.allocator import Allocator
from .._memory.storages import StorageCounter, bytes_on
from .._memory.tracker import MemoryTracker
from .._policy.operators import last_nodes
from .._text import format_bytes


class PeakCheck:
    """Stands around the calls of a plan's first block.

    An accelerator's allocator tells of each step. On a CPU the tracker slows a step down, so it takes only
    those with larger inputs than any before, and ever fewer of the others.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._worst = budget
        self._steps = 0
        self._largest_input = 0
        self._tracker: MemoryTracker | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PeakCheck, (self._budget,)

    def run(self, block: nn.Module, call: Callable[[], Any], inputs: list[Tensor]) -> Any:
        if not inputs or self._tracker is not None or _compat.is_in_backward():
            return call()
        device = inputs[0].device
        # An input without a history may be older than the step, and so outside its budget.
        computed = [tensor for tensor in inputs if tensor.grad_fn is not None]
        if is_accelerator(device):
            return self._read_the_allocator(Allocator(device), bytes_on(device, computed), call, inputs)
        self._steps += 1
        size = bytes_on(device, inputs)
        is_due = size > self._largest_input or self._steps.bit_count() == 1
        if not is_due or device in MemoryTracker.running or _compat.is_compiled(block):
            return call()
        self._largest_input = max(size, self._largest_input)
        storages = StorageCounter(device)
        storages.add_tensors(computed)
        return self._track(MemoryTracker(storages, lambda: storages.total), call, inputs)

    def _read_the_allocator(
        self, allocator: Allocator, made: int, call: Callable[[], Any], inputs: list[Tensor]
    ) -> Any:
        before = allocator.read()

        def judge() -> None:
            if (highest := allocator.read().highest) > before.highest and allocator.peak_shows_need():
                self._judge(highest - before.allocated + made)

        outputs = call()
        for node in last_nodes(inputs, outputs)[:1]:
            node.register_prehook(lambda _: _compat.after_this_backward(judge))
        return outputs

    def _track(self, tracker: MemoryTracker, call: Callable[[], Any], inputs: list[Tensor]) -> Any:
        try:
            self._tracker = tracker
            tracker.start(lambda _: self._end(tracker))
            outputs = call()
            # A step that never has a backward ends when its graph is freed.
            graph = _Marker()
            weakref.finalize(graph, self._end, tracker).atexit = False
            for node in last_nodes(inputs, outputs):
                node.metadata[__name__] = graph
        except BaseException:
            tracker.stop()
            self._tracker = None
            raise
        return outputs

    def _end(self, tracker: MemoryTracker) -> None:
        if tracker is self._tracker and tracker.is_on_its_thread() and tracker.can_stop():
            tracker.stop()
            self._tracker = None
            self._judge(tracker.intervals[0].peak)

    def _judge(self, peak: int) -> None:
        if peak > self._worst:
            self._worst = peak + self._budget // 20  # A further warning should have something new to say.
            warn(
                f"A step held at least {format_bytes(peak)}, and its plan's budget is "
                f"{format_bytes(self._budget)}. It differs from the planned one, as by a mask, its routing "
                "or its loss. Plan on such a step, or use limit_memory."
            )


class _Marker:
    """Lives as long as the autograd graph that holds it."""

"""Check the steps of an applied plan against its budget, and warn of one that went over.

An *audit* spans a step from its first block to the end of its backward. It sees no more than the step really
held, so it raises no false alarm.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import _compat
from .._blocks.block import warn
from .._common.device import is_accelerator
from .._policy.operators import last_nodes, tensors_in
from .._text import format_bytes
from .._watching.allocator import Allocator
from .._watching.ledger import Ledger
from .._watching.watch import Watch


class Auditor:
    """Stands around the calls of a plan's first block.

    An accelerator's allocator tells of each step. On a CPU an audit slows its step, so it takes those with
    larger inputs than any before, and ever fewer of the others.
    """

    def __init__(self, budget: int) -> None:
        self._budget, self._worst, self._steps, self._most_bytes = budget, budget, 0, 0
        self._watch: Watch | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Auditor, (self._budget,)

    def run(self, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        if not inputs or self._watch is not None or _compat.is_in_backward():
            return call(*args, **kwargs)
        ledger = Ledger(inputs[0].device)
        made = [
            tensor for tensor in inputs if tensor.grad_fn is not None
        ]  # the others may be older than the step
        if is_accelerator(ledger.device):
            return self._read_the_allocator(ledger, made, call, args, kwargs)
        self._steps, size = self._steps + 1, ledger.bytes_of(inputs)
        is_due = size > self._most_bytes or self._steps.bit_count() == 1
        if not is_due or Watch.current is not None or _compat.is_compiled(block):
            return call(*args, **kwargs)
        self._most_bytes = max(size, self._most_bytes)
        ledger.note(ledger.storages(made))
        return self._watch_the_operators(ledger, call, args, kwargs)

    def _read_the_allocator(
        self, ledger: Ledger, made: list[Tensor], call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        before = (allocator := Allocator(ledger.device)).read()
        start = before.allocated - ledger.bytes_of(made)

        def judge() -> None:
            if (highest := allocator.read().highest) > before.highest:
                self._judge(highest - start)

        outputs = call(*args, **kwargs)
        for node in last_nodes((args, kwargs), outputs)[:1]:
            node.register_prehook(lambda _: _compat.after_this_backward(judge))
        return outputs

    def _watch_the_operators(self, ledger: Ledger, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        watch = self._watch = Watch(ledger, lambda: ledger.total)
        watch.start(lambda _: self._end(watch))
        graph = _Marker()
        weakref.finalize(graph, self._end, watch).atexit = False  # for a step that has no backward
        try:
            outputs = call(*args, **kwargs)
        except BaseException:
            self._end(watch)
            raise
        for node in last_nodes((args, kwargs), outputs):
            node.metadata[__name__] = graph
        return outputs

    def _end(self, watch: Watch) -> None:
        if watch is self._watch and watch.is_on_its_thread() and watch.can_stop():
            watch.stop()
            self._watch = None
            self._judge(watch.stretches[0].peak)

    def _judge(self, peak: int) -> None:
        if peak > self._worst:
            self._worst = peak + self._budget // 20  # each further warning has news
            warn(
                f"A step held at least {format_bytes(peak)}, and its plan's budget is "
                f"{format_bytes(self._budget)}. It differs from the planned one, as by a mask, its routing "
                "or its loss. Plan on such a step, or use limit_memory."
            )


class _Marker:
    """Lives as long as the autograd graph that holds it."""

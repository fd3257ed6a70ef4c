"""Follow the memory of a step operator by operator, from its first forward pass to the end of its backward.

That span includes the user's own code, such as a loss, which may enter and leave dispatch modes of its own.
So the tracker lies beneath all other modes, where it can come and go without disturbing their nesting.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage

from .. import _compat
from .._policy.operators import tensors_in
from .peak import Interval
from .storages import StorageCounter, storages_on

_COPY_THEIR_OPERANDS = ("conv", "attention", "c10d", "norm", "embedding", "sort", "index_put")
_GEMMS = ("mm.", "convolution", "attention")
# oneDNN repacks the 16-bit operands of a product, in buffers of so many bytes for each thread.
_LEAST_PACKED = 2**16
_MOST_PACKED = 2**21


class MemoryTracker(_compat.ObservingMode):
    """A `Meter` that reads the allocated bytes after each operator, and resets none of torch's statistics.

    An interval's `start` and `bound` serve to predict other steps. So they take no credit for older tensors
    that happen to be freed during this one, such as the last step's logits.

    Args:
        storages: gets the results of each operator.
        level: reads the bytes of all tensors on the device.
        highest: reads the most that there have ever been, where an allocator knows that.
        gradients: count as if this step had made them.
    """

    is_exact = False
    running: ClassVar[dict[torch.device, "MemoryTracker"]] = {}

    def __init__(
        self,
        storages: StorageCounter,
        level: Callable[[], int],
        highest: Callable[[], int] = int,
        gradients: Iterable[UntypedStorage] = (),
    ) -> None:
        super().__init__()
        self.device = storages.device
        self.storages = storages
        self.level = level
        self.intervals: list[Interval] = []
        self.collectives = 0
        self.gemm_bytes = 0  # This sums the results of compiled code's GEMMs and attention.
        self.sees_compiled_code = False
        self._highest = highest
        self._record = highest()
        self._start = self._peak = self._bound = level()
        self._made = StorageCounter(self.device)
        self._made.add(gradients)
        self._older = self._start - self._made.total
        self._alarms: dict[Callable[[], None], float] = {}
        self._lowest_alarm = math.inf
        self._thread = threading.current_thread()
        self._backward = _compat.current_backward()
        self._compilation = ExitStack()
        self._after_backward: Callable[[bool], None] | None = None
        self._is_stopping = False
        self._has_stopped = False

    def start(self, after_backward: Callable[[bool], None]) -> None:
        """Begin to track. `after_backward` hears of each backward pass, and of whether it succeeded."""
        MemoryTracker.running[self.device] = self
        self._after_backward = after_backward
        _compat.call_after_each_backward(after_backward)
        if not _compat.MODES_LET_COMPILED_CODE_RUN:
            self._compilation.enter_context(_compat.compilation_suspended())
        _compat.push_beneath_all_modes(self)

    def stop(self) -> None:
        """Stop tracking. This may be called again, and also completes a start that was interrupted."""
        self._is_stopping = True
        _compat.remove_mode(self)
        self._compilation.close()
        _compat.stop_calling_after_backward(self._after_backward)
        # The callbacks refer to the owner of this tracker, which must be free to go.
        self._after_backward = None
        self._alarms.clear()
        if MemoryTracker.running.get(self.device) is self:
            del MemoryTracker.running[self.device]
        self.mark()
        self._has_stopped = True

    def is_on_its_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def is_ended_by_this_backward(self) -> bool:
        """Tell whether a backward pass that has just returned was started where this tracker was."""
        return _compat.current_backward() == self._backward

    def can_stop(self) -> bool:
        """Tell whether the mode would stay off the stack. torch puts it back after an operator or a node."""
        if _compat.current_backward() != self._backward:
            return not _compat.is_in_backward()
        return self._is_stopping or _compat.is_active(self) or not self.is_on_its_thread()

    def call_above(self, level: float, callback: Callable[[], None]) -> None:
        """Call back once, from the first operator that leaves more than `level` bytes allocated."""
        self._alarms[callback] = level
        self._lowest_alarm = min(self._alarms.values())

    def mark(self, *, refresh: bool = True) -> int:
        if self._has_stopped:
            return len(self.intervals)
        if refresh:
            self.storages.refresh()
            self._made.refresh()
        level = self.level()
        record = self._highest()
        peak = max(self._peak, level, record if record > self._record else 0)
        self.intervals.append(Interval(self._start, peak, max(self._bound, peak)))
        self._record = record
        self._peak = level
        self._start = self._bound = max(level, self._older + self._made.total)
        return len(self.intervals)

    def discount(self, size: int, since: int) -> None:
        """Let predictions pretend that `size` bytes, which have just been freed, were gone since a mark."""
        self.mark()
        for index in range(since, len(self.intervals)):
            start, peak, bound = self.intervals[index]
            self.intervals[index] = Interval(start - size, peak, bound - size)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and any(map(_compat.is_wrapper, types)):
            return NotImplemented  # The subclass goes first, and we see what it does inside.
        if self._has_stopped or getattr(op, "is_view", False):
            return op(*args, **kwargs)
        inputs = tensors_in((args, kwargs) if kwargs else args)
        # This runs for every operator of the step, so each input is examined only once.
        dense = [tensor for tensor in inputs if _compat.has_plain_storage(tensor)]
        given = (
            [tensor.untyped_storage() for tensor in dense]
            if len(dense) == len(inputs)
            else [*storages_on(self.device, inputs)]
        )
        if self.sees_compiled_code:
            # Compiled code allocates without operators, so its buffers show only when one receives them.
            self.storages.add(storage for storage in given if storage.device == self.device)
        self.collectives += getattr(op, "namespace", "") == _compat.FUNCTIONAL_COLLECTIVES
        result = _compat.call_observing_inside(self, op, self.device, args, kwargs)
        outputs = tensors_in(result)
        if self.sees_compiled_code and any(word in str(op) for word in _GEMMS):
            self.gemm_bytes += sum(tensor.numel() * tensor.itemsize for tensor in outputs)
        made = [storage for storage in storages_on(self.device, outputs) if storage not in given]
        self.storages.add(made)
        self._made.add(made)
        level = self.level()
        self._peak = max(self._peak, level)
        self._bound = max(self._bound, max(level, self._older + self._made.total) + _scratch(op, dense))
        if level > self._lowest_alarm:
            self._sound_the_alarms(level)
        return result

    def _sound_the_alarms(self, level: int) -> None:
        due = [callback for callback, threshold in self._alarms.items() if level > threshold]
        for callback in due:
            del self._alarms[callback]
        self._lowest_alarm = min(self._alarms.values(), default=math.inf)
        for callback in due:
            callback()


def _scratch(op: Any, inputs: list[Tensor]) -> int:
    """Estimate what an operator allocates and frees inside itself, which is mostly copies of its operands."""
    dense = [tensor for tensor in inputs if tensor.ndim]
    kind = _kind_of(op)
    if kind == "attention":
        # Each thread holds a block of scores, and in backward also its gradient.
        queries = dense[0].shape[-2]
        block = (256 if queries >= 768 else 64 if queries >= 192 else 32) * min(512, queries)
        blocks = torch.get_num_threads() * (2 if "backward" in str(op) else 1)
        operands = sum(tensor.nbytes for tensor in dense)
        return max(operands, blocks * block * torch.float32.itemsize + operands // 2)
    if kind == "copying":
        return sum(tensor.nbytes for tensor in dense)
    if kind == "pointwise":
        # A CPU converts operands of mixed precision to the widest one first.
        widest = max((tensor.itemsize for tensor in dense), default=0)
        return sum(t.numel() * widest for t in dense if t.itemsize < widest and t.is_floating_point())
    copies = sum(t.nbytes for t in dense if not (t.is_contiguous() or (t.ndim > 1 and t.mT.is_contiguous())))
    if kind == "product" and dense and dense[0].is_cpu and dense[0].itemsize < 4:
        threads = torch.get_num_threads()
        return copies + threads * _LEAST_PACKED + min(sum(t.nbytes for t in dense), threads * _MOST_PACKED)
    return copies


@functools.cache
def _kind_of(op: Any) -> str:
    if "flash_attention_for_cpu" in str(op):
        return "attention"
    if any(word in str(op) for word in _COPY_THEIR_OPERANDS):
        return "copying"
    if torch.Tag.pointwise in getattr(op, "tags", ()):
        return "pointwise"
    return "product" if "mm." in str(op) else "other"

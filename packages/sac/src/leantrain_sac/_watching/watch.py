"""Follow the memory of a step, operator by operator, from its first forward until its backward has ended.

That spans the user's own code, such as a loss. So the watch lies beneath all other dispatch modes, where it
can come and go without disturbing their nesting.
"""

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .. import _compat
from .._eager.tape import state_listeners
from .._policy.operators import tensors_in
from .ledger import Ledger

_COPY_THEIR_OPERANDS = ("conv", "attention", "c10d", "norm", "embedding", "sort", "index_put")
_PACKING, _MOST_PACKED = 2**16, 2**21


class Stretch(NamedTuple):
    """Holds the bytes between two marks.

    `start` and `bound` are for forecasts, so they take no credit for older tensors that happened to be freed,
    such as the last step's logits.
    """

    start: int
    peak: int
    bound: int  # the peak, with a guess at what operators allocate inside themselves


class Watch(_compat.ObservingMode):
    """Notes each operator's results in a ledger.

    `level` reads the bytes of all tensors, and `highest` the most that there have ever been, if it is known.
    The step's `own` storages, its gradients, count as if it had made them.
    """

    current: ClassVar["Watch | None"] = None

    def __init__(
        self,
        ledger: Ledger,
        level: Callable[[], int],
        highest: Callable[[], int] = int,
        own: Iterable[UntypedStorage] = (),
    ) -> None:
        super().__init__()
        self.ledger, self.level, self.device = ledger, level, ledger.device
        self._highest, self._record = highest, highest()
        self._ceiling = math.inf
        self._error: Callable[[], Exception] = MemoryError
        self.stretches: list[Stretch] = []
        self.functional_collectives = 0
        self.sees_compiled_code = self._has_stopped = False
        self._start = self._peak = self._bound = level()
        self._made = Ledger(ledger.device)
        self._made.note(own)
        self._older = self._start - self._made.total
        self._thread, self._contexts = threading.current_thread(), ExitStack()

    def start(self, after_backward: Callable[[bool], None]) -> None:
        self._contexts.enter_context(_compat.after_each_backward(after_backward))
        self._contexts.enter_context(_compat.beneath_all_modes(self))
        state_listeners.append(self._note_made)
        self._contexts.callback(state_listeners.remove, self._note_made)
        Watch.current = self

    def _note_made(self, tensor: Tensor) -> None:
        for ledger in (self.ledger, self._made):
            ledger.note(ledger.storages([tensor]))

    def stop_above(self, ceiling: float, error: Callable[[], Exception]) -> None:
        """Raise `error` from the first operator that leaves more than `ceiling` bytes."""
        self._ceiling, self._error = ceiling, error

    def is_on_its_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def can_stop(self) -> bool:
        """Tell whether this is outside any backward pass, and outside an operator that the watch runs."""
        return not _compat.is_in_backward() and (_compat.is_active(self) or not self.is_on_its_thread())

    def stop(self) -> None:
        self.mark()
        self._contexts.close()
        Watch.current, self._has_stopped = None, True
        self.stop_above(math.inf, MemoryError)  # the error may refer to what holds this watch

    def mark(self) -> int:
        """End a stretch, and return the number of the one that begins."""
        self.ledger.refresh()
        self._made.refresh()
        level, record, self._record = self.level(), self._record, self._highest()
        peak = max(self._peak, level, self._record if self._record > record else 0)
        self.stretches.append(Stretch(self._start, peak, max(self._bound, peak)))
        self._peak = level
        self._start = self._bound = max(level, self._older + self._made.total)
        return len(self.stretches)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(_compat.is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and we see what it does inside
        if self._has_stopped or getattr(op, "is_view", False):
            return op(*args, **kwargs)
        ledger, inputs = self.ledger, tensors_in((args, kwargs))
        before = set(ledger.storages(inputs))
        if self.sees_compiled_code:  # whose buffers show only when an operator gets them
            ledger.note(before)
        self.functional_collectives += getattr(op, "namespace", "") == _compat.FUNCTIONAL_COLLECTIVES
        result = _compat.call_observing_inside(self, op, ledger.device, args, kwargs)
        made = [storage for storage in ledger.storages(tensors_in(result)) if storage not in before]
        ledger.note(made)
        self._made.note(made)
        self._peak = max(self._peak, level := self.level())
        self._bound = max(self._bound, max(level, self._older + self._made.total) + _scratch(op, inputs))
        if level > self._ceiling:
            self._ceiling = math.inf
            raise self._error()
        return result


def _scratch(op: Any, inputs: list[Tensor]) -> int:
    """Guess what an operator allocates and frees inside itself, which is mostly copies of its operands."""
    dense = [tensor for tensor in inputs if _compat.has_plain_storage(tensor) and tensor.ndim]
    name = str(op)
    if any(word in name for word in _COPY_THEIR_OPERANDS):
        return sum(tensor.nbytes for tensor in dense)
    if torch.Tag.pointwise in getattr(op, "tags", ()):  # a CPU converts mixed operands first
        widest = max((tensor.itemsize for tensor in dense), default=0)
        return sum(t.numel() * widest for t in dense if t.is_floating_point() and t.itemsize < widest)
    copies = sum(t.nbytes for t in dense if not (t.is_contiguous() or (t.ndim > 1 and t.mT.is_contiguous())))
    if "mm." in name and dense and dense[0].is_cpu and dense[0].itemsize < 4:  # oneDNN packs, on each thread
        threads = torch.get_num_threads()
        return copies + threads * _PACKING + min(sum(t.nbytes for t in dense), threads * _MOST_PACKED)
    return copies

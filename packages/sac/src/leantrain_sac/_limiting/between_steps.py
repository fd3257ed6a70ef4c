"""Check what runs between steps and leaves nothing to choose: evaluations, and the steps of optimizers."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch.optim import Optimizer

from .. import _compat
from .._budget.profile import Shapes
from .._memory.optimizer_state import is_torchs_own
from .._memory.storages import bytes_on
from .._memory.tracker import MemoryTracker
from .._policy.operators import tensors_in
from .._weak import weakly
from .batch import Batch, growth
from .steps import Steps

_Output = TypeVar("_Output")
_MOST_EVALUATIONS = 16  # This many are remembered of each family.


class Evaluations:
    """Tracks some forward passes without gradients, and bounds the peak of the others by those."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._needs: dict[Hashable, deque[tuple[Shapes, int]]] = {}

    def predict(self, batch: Batch) -> float:
        """Return a bound on the peak of all tensors. Memory may grow with the square of a length."""
        known = self._needs.get(self._family(batch), ())
        needs = (need * growth(tuple(batch.shapes), shapes) ** 2 for shapes, need in known)
        return self._steps.accounting.memory.level() + min(needs, default=math.inf)

    def track(self, forward: Callable[[], _Output], batch: Batch) -> _Output:
        accounting = self._steps.accounting
        with self._steps.tracking() as tracker:
            tracker.call_above(accounting.budget.ceiling(), accounting.stopper(batch.shape))
            outputs = forward()
        accounting.memory.add_batch(tensors_in(outputs))
        cache = bytes_on(tracker.device, batch.cached_tensors())
        accounting.judge_evaluation(tracker.intervals, tracker.level(), batch.shape, cache)
        need = max(interval.bound for interval in tracker.intervals) - tracker.intervals[0].start
        known = self._needs.setdefault(self._family(batch), deque(maxlen=_MOST_EVALUATIONS))
        known.appendleft((tuple(batch.shapes), need))
        return outputs

    def _family(self, batch: Batch) -> Hashable:
        return torch.is_autocast_enabled(self._steps.accounting.memory.device.type), *batch.flags


class OptimizerSteps:
    """Counts an optimizer's state whenever that changes, and tracks one step of any that is not torch's."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._tracking = ExitStack()
        self._tracker: MemoryTracker | None = None
        self._states: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        hooks = (
            _compat.before_optimizer_steps(weakly(self._before)),
            _compat.after_optimizer_steps(weakly(self._after)),
        )
        self.remove = weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    def interrupt(self) -> None:
        """Stop tracking a step that has raised, or that runs a forward pass inside itself."""
        if self._tracker is not None:
            self._tracker = None
            self._tracking.close()

    @_compat.never_compiled
    def _before(self, optimizer: Optimizer, *_: object) -> None:
        steps = self._steps
        memory = steps.accounting.memory
        self._settle()
        is_known = optimizer in self._states or is_torchs_own(optimizer)
        if not (is_known or memory.device in MemoryTracker.running or steps.passes):
            memory.count_survivors()
            self._tracker = self._tracking.enter_context(steps.tracking())

    @_compat.never_compiled
    def _after(self, optimizer: Optimizer, *_: object) -> None:
        accounting = self._steps.accounting
        tracker = self._tracker
        self.interrupt()
        self._settle()
        if self._states.get(optimizer) != len(optimizer.state):
            self._states[optimizer] = len(optimizer.state)
            accounting.memory.count_optimizers([optimizer])
            accounting.note_the_optimizers_step()
            # The first step has also left other things, which matter only if memory is short.
            if 2 * accounting.history.peak > accounting.budget.size:
                accounting.memory.next_search = 0
        if tracker is not None:
            accounting.judge_optimizer(tracker.intervals, tracker.level(), type(optimizer).__name__)

    def _settle(self) -> None:
        self._steps.settle(now=any(each.has_begun_its_backward() for each in self._steps.passes))

"""Check what runs between steps and leaves nothing to choose: evaluations, and the steps of optimizers."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch

from .. import _compat
from .._policy.operators import tensors_in
from .._watching.optimizers import can_be_rehearsed
from .._watching.watch import Watch
from .._weak import weakly
from .inputs import Inputs
from .steps import Steps

_MOST_EVALUATIONS = 16  # of one family


class Evaluations:
    """Watches passes without gradients, and bounds the peak of others by those."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._needs: dict[Hashable, deque[tuple[list[tuple[int, ...]], int]]] = {}

    def forecast(self, inputs: Inputs) -> float:
        """Return a bound on the peak of all tensors. Memory may grow with the square of a length."""
        known = self._needs.get(self._family(inputs), ())
        needs = (need * _growth(inputs.shapes, shapes) ** 2 for shapes, need in known)
        return self._steps.account.residents.level() + min(needs, default=math.inf)

    def watch(self, forward: Callable[[], Any], inputs: Inputs) -> Any:
        account = self._steps.account
        with self._steps.watching() as watch:
            watch.stop_above(account.ceiling(), lambda: account.too_large(inputs.shape))
            outputs = forward()
        account.residents.note_batch(tensors_in(outputs))
        account.judge_evaluation(watch.stretches, watch.level(), inputs.shape)
        need = max(stretch.bound for stretch in watch.stretches) - watch.stretches[0].start
        known = self._needs.setdefault(self._family(inputs), deque(maxlen=_MOST_EVALUATIONS))
        known.appendleft((inputs.shapes, need))
        return outputs

    def _family(self, inputs: Inputs) -> Hashable:
        return torch.is_autocast_enabled(self._steps.account.residents.device.type), *inputs.flags


class OptimizerSteps:
    """Has the residents counted when an optimizer's state changes, and watches one step of a foreign one."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._watching = steps, ExitStack()
        self._watch: Watch | None = None
        self._states: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        hooks = (
            _compat.before_optimizer_steps(weakly(self._before)),
            _compat.after_optimizer_steps(weakly(self._after)),
        )
        self.remove = weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    def interrupt(self) -> None:
        """Stop watching a step that has raised, or that runs a pass inside itself."""
        if self._watch is not None:
            self._watch = None
            self._watching.close()

    @_compat.never_compiled
    def _before(self, optimizer: Any, *_: Any) -> None:
        steps = self._steps
        steps.settle(now=any(each.is_in_its_backward() for each in steps.passes))
        if not (optimizer in self._states or can_be_rehearsed(optimizer) or Watch.current or steps.passes):
            steps.account.residents.catch_up()
            self._watch = self._watching.enter_context(steps.watching())

    @_compat.never_compiled
    def _after(self, optimizer: Any, *_: Any) -> None:
        steps, watch = self._steps, self._watch
        self.interrupt()
        steps.settle(now=any(each.is_in_its_backward() for each in steps.passes))
        if self._states.get(optimizer) != len(optimizer.state):
            self._states[optimizer] = len(optimizer.state)
            steps.account.residents.next_census = 0
        if watch is not None:
            steps.account.judge_optimizer(watch.stretches, watch.level(), type(optimizer).__name__)


def _growth(shapes: list[tuple[int, ...]], seen: list[tuple[int, ...]]) -> float:
    """Return the most that any input has grown. A side that has shrunk earns no credit."""
    ratios = (
        (max(1, a / max(b, 1)) for a, b in zip(*pair, strict=True)) for pair in zip(shapes, seen, strict=True)
    )
    return max(map(math.prod, ratios), default=1)

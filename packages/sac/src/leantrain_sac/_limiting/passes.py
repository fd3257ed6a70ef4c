"""Follow one pass from its first block until no backward can come."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._policy.operators import tensors_in
from .._watching.allocator import Reading
from .forecast import FLOOR, Batch, Choice, Shapes, all_covered
from .recording import Recording

_in_graphs: dict[int, "weakref.ref[Pass]"] = {}  # of all limits, since models share a device
_numbers = itertools.count()


class Pass:
    """Holds one forward of the model. It *waits* for as long as a backward through it may come."""

    def __init__(self, batch: Batch, shape: tuple[int, ...], device: torch.device) -> None:
        self.batch, self.shape, self.device = batch, shape, device
        self.number = next(_numbers)
        self.level = self.residents = self.first_block = 0  # `level` also has the gradients
        self.choice: Choice | None = None
        self.recording: Recording | None = None
        self.reading: Reading | None = None  # of the gauge, at the start
        self.rungs: list[int] = []
        self.lowest = self.safest = (
            FLOOR  # the rung that it may go down to, and the one that it takes unknown
        )
        self.is_alone = True  # no pass of this step, of any model, came before it
        self.checks_calls = True  # against the sizes that its basis had
        self.has_ended = self.had_backward = False
        self._hook: Callable[[], object] | None = None  # returns None once the graph has gone

    def next_rung(self, block: int, inputs: Shapes) -> int | None:
        """Return the rung of the next call, or None if the choice's basis had no such call."""
        if self.choice is None:
            return self.safest
        index, calls = len(self.rungs), self.choice.basis.calls
        if index < len(calls) and calls[index].block == block and all_covered(inputs, calls[index].inputs):
            return self.choice.rungs[index]
        return None

    def went_lowest(self) -> bool:
        return all(rung >= self.lowest for rung in self.rungs)

    def is_over_at(self, block: int) -> bool:
        """Tell whether a call of this block, from outside the model's forward, begins another pass."""
        return self.has_ended or self.had_backward or block == self.first_block

    def follow_the_graph(self, outputs: Any, when_gone: Callable[..., None]) -> None:
        """Hook into the graph, at the first call that has one, or else at the output."""
        if self._hook is None:
            node = next((each.grad_fn for each in tensors_in(outputs) if each.grad_fn is not None), None)
            if node is not None:
                node.register_prehook(hook := functools.partial(Pass._on_backward, self))
                self._hook = weakref.ref(hook, when_gone)
                _in_graphs[self.number] = weakref.ref(self, functools.partial(_in_graphs.pop, self.number))

    def fail(self) -> None:
        self.recording, self._hook = None, None

    def waits(self) -> bool:
        return not self.had_backward and self._hook is not None and self._hook() is not None

    def is_in_its_backward(self) -> bool:
        """Tell whether a watched backward has reached any of its calls."""
        return self.recording is not None and self.recording.had_backward

    def held(self) -> int:
        """Forecast the bytes that it holds until its backward."""
        return 0 if self.choice is None else self.choice.held

    def forecast(self) -> int:
        """Forecast the peak of all tensors."""
        return 0 if self.choice is None else self.residents + self.choice.peak

    def _on_backward(self, _: Any) -> None:
        self.had_backward = not _compat.backward_keeps_the_graph()


def waiting_on(device: torch.device) -> list[Pass]:
    passes = [reference() for reference in list(_in_graphs.values())]
    return [each for each in passes if each is not None and each.waits() and each.device == device]

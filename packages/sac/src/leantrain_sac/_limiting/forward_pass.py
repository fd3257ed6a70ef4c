"""Follow one forward pass on one device, from its start until no backward through it can come."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import _compat
from .._budget.estimate import Estimate
from .._budget.profile import Setting, Settings
from .._budget.recorder import StepRecorder
from .._grouping.replay import Groups
from .._memory.allocator import Reading
from .._policy.operators import tensors_in
from .profile_cache import Decision, Entry, Fallback, Request

# These are the passes of all controllers, since several models may share a device.
_in_graphs: dict[int, "weakref.ref[ForwardPass]"] = {}
_numbers = itertools.count()


class GroupedHolder(NamedTuple):
    """Describes a holder that has run in groups of rows."""

    groups: Groups
    number: int  # There were so many groups.
    predicted: int = 0  # A group takes so many bytes.
    plain: int = 0  # The whole batch would take so many under plain autograd.
    is_leanest: bool = True


class ForwardPass:
    def __init__(self, request: Request, shape: tuple[int, ...], device: torch.device) -> None:
        self.request = request
        self.shape = shape  # Reports and errors show this one.
        self.device = device
        self.number = next(_numbers)
        self.level = 0  # This much was allocated at its start.
        self.reading: Reading | None = None
        self.is_alone = True  # No other pass of its step came before it, of any model.
        self.is_followed = False
        self.decision = Decision(Fallback.ESTIMATE)
        self.estimate: Estimate | None = None
        self.precautions: Settings = ()  # A fallback turns into these at the first block.
        self.checks_calls = True
        self.keeps_while_it_can = False
        self.settings: list[Setting] = []  # These are what its calls have run with so far.
        self.chunk_bytes: int | None = None
        self.is_a_retry = False
        self.grouped: list[GroupedHolder] = []
        # Each group has its holder's index, and a tracker's intervals.
        self.replays: list[tuple[int, range]] = []
        self.ungrouped: set[int] = set()  # It is settled that these blocks get the whole batch.
        self.has_untried_groups = False
        self.why_not_grouped = ""
        self.first_block: int | None = None
        self.recorder: StepRecorder | None = None
        self.learned: Entry | None = None  # This is its own profile, once its step has ended.
        self.heap_overhead = 0
        self.has_ended = False
        self.had_backward = False
        self.began_in = _compat.current_backward()
        self.reached_in: int | None = None  # This is the backward pass that has reached its first call.
        self._hook: Callable[[], object] | None = None  # This returns None once the graph has been freed.

    @property
    def base(self) -> int:
        """These are the bytes from which a profile counts."""
        return self.level - self.request.gradients

    def is_planned(self) -> bool:
        return isinstance(self.decision.settings, tuple)

    def predicted_peak(self) -> int:
        return self.base + self.decision.peak

    def is_over_at(self, block: int) -> bool:
        """Tell whether a call of this block, from outside the model's forward, begins another pass."""
        return self.has_ended or self.had_backward or block == self.first_block

    def follow_the_graph(self, outputs: object, when_freed: Callable[..., None]) -> None:
        """Hook into the autograd graph, at the first call that has one, or else at the model's output."""
        if self._hook is None:
            node = next((each.grad_fn for each in tensors_in(outputs) if each.grad_fn is not None), None)
            if node is not None:
                hook = functools.partial(ForwardPass._on_backward, self)
                node.register_prehook(hook)
                self._hook = weakref.ref(hook, when_freed)
                _in_graphs[self.number] = weakref.ref(self, functools.partial(_in_graphs.pop, self.number))

    def fail(self) -> None:
        self.recorder = None
        self._hook = None

    def waits(self) -> bool:
        return not self.had_backward and self._hook is not None and self._hook() is not None

    def has_begun_its_backward(self) -> bool:
        """Only a profiled pass knows this before backward has reached its first call."""
        return self.recorder is not None and self.recorder.had_backward

    def _on_backward(self, _: object) -> None:
        self.had_backward = not _compat.backward_keeps_the_graph()
        self.reached_in = _compat.current_backward()


def waiting_on(device: torch.device) -> list[ForwardPass]:
    passes = [reference() for reference in list(_in_graphs.values())]
    return [each for each in passes if each is not None and each.waits() and each.device == device]

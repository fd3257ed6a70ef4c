"""Hold the *source* of deferred logits: their formula, what they alias, and whether they are still valid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._chunked.formula import Formula
from .._loss.objectives import Witness
from .checksum import Checksum, WeightGuard
from .head_pass import HeadPass

PASSED_BY = (
    "The gradient of these logits never exists, since a loss has already taken them in chunks. For a hook, "
    "retain_grad() or autograd.grad, put a hook on them before the loss, as from a forward hook on the head; "
    "or call unchunk_head."
)


class HookWatch:
    """Tells whether someone waits for the gradient of some logits, and whether a result passes them by."""

    def __init__(self) -> None:
        self.is_hooked = False
        self.is_passed = False


def _refuse_ignored_hooks(passed: list[HookWatch], gradient: Tensor | None) -> None:
    if gradient is not None and any(watch.is_hooked for watch in passed):
        raise RuntimeError(PASSED_BY)


class LogitsSource:
    """Holds the formula of some deferred logits, their aliases, and their values once they exist."""

    def __init__(self, formula: Formula, checksums: Sequence[Checksum], head_pass: HeadPass) -> None:
        self.formula = formula if torch.is_grad_enabled() else formula.detach()
        self.checksums = tuple(checksums)
        self.head_pass = head_pass
        self.values: Tensor | None = None
        # A view takes its values from its base, so that a write to either shows in both.
        self.base: LogitsSource | None = None
        self.view: tuple[Callable[..., Tensor], tuple[Any, ...]] | None = None
        self.aliased = False
        self.contiguous = True
        # All aliases share one list of the writes to any of them. Only the writer's formula has the last.
        self.writes: list[tuple[Callable[[Tensor], Tensor], Callable[..., Tensor], tuple[Any, ...]]] = []
        self.writes_known = 0
        self.unwritten: Formula | None = None  # A base keeps its formula from before those writes here.
        self.hooks = HookWatch()
        self.earlier_hooks: list[HookWatch] = []  # These belong to the logits from which this one was made.

    def is_computed(self) -> bool:
        """Tell whether the values exist, or are the only way to see what was written to an alias."""
        if self.values is not None or self.writes_known < len(self.writes):
            return True
        return self.base is not None and self.base.has_values()

    def has_values(self) -> bool:
        return self.values is not None or (self.base is not None and self.base.has_values())

    def write(self, formula: Formula, in_place: Callable[..., Tensor], args: tuple[Any, ...]) -> None:
        """Become `formula`, which ``in_place(values, *args)`` would give."""
        if self.aliased:
            if self.unwritten is None:
                self.unwritten = self.formula
            self.writes.append((self._path_from_the_base(), in_place, args))
            self.writes_known += 1
        self.formula = formula

    def _path_from_the_base(self) -> Callable[[Tensor], Tensor]:
        if self.base is None or self.view is None:
            return lambda values: values
        before = self.base._path_from_the_base()
        (function, args) = self.view
        return lambda values: function(before(values), *args)

    def hand_out(self, result: Tensor, *, is_own_values: bool = False) -> Tensor:
        """Hand out a result whose gradient goes straight to the head, past these logits and earlier ones."""
        passed = self.earlier_hooks if is_own_values else [*self.earlier_hooks, self.hooks]
        if result.requires_grad and passed and not torch.compiler.is_compiling():
            for watch in passed:
                watch.is_passed = True
            result.register_hook(functools.partial(_refuse_ignored_hooks, passed))
        return self.head_pass.hand_out(result)

    def checked_formula(self) -> Formula:
        for checksum in self.checksums:
            checksum.assert_unchanged(on_the_device=self.head_pass.must_not_wait)
        return self.formula

    def loss_options(self) -> dict[str, Any]:
        """Return what `head_cross_entropy` takes from the pass."""
        if not self.head_pass.must_not_wait or torch.compiler.is_compiling():
            return {"chunk_bytes": self.head_pass.chunk_bytes}
        head_pass = self.head_pass
        return {
            "chunk_bytes": head_pass.chunk_bytes,
            "expectation": head_pass.expectation,
            "keep": self._keep,
        }

    def _keep(self, witness: Witness) -> None:
        for checksum in self.checksums:
            if isinstance(checksum, WeightGuard):
                checksum.still_holds = witness.still_holds

    def compute(self, reason: str) -> Tensor:
        if self.values is None:
            with torch.set_grad_enabled(self.formula.requires_grad):
                if self.base is not None and self.view is not None:
                    function, args = self.view
                    values = function(self.base.compute(reason), *args)
                    self.values = values if self.formula.requires_grad else values.detach()
                else:
                    current = self.checked_formula()
                    self.values = (current if self.unwritten is None else self.unwritten).evaluate()
                    for path, in_place, numbers in self.writes:
                        in_place(path(self.values), *numbers)
                    self.hand_out(self.values, is_own_values=True)
                    self.head_pass.fall_back(reason)
        return self.values

"""What stands behind deferred logits: their formula, what they alias, and whether they are still valid."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._compat import runs_while_tracing
from ._formula import Formula
from ._stamp import Stamp


class FullLogitsWarning(UserWarning):
    """A head that was meant to be chunked computed all of its logits."""


class HeadPass:
    """One forward through a head; shared by all logits that derive from it."""

    def __init__(self, chunk_bytes: int | None, *, for_loss: bool, reported: list[str]) -> None:
        self.chunk_bytes = chunk_bytes
        self.for_loss = for_loss
        self.reported = reported  # shared with the other passes of this model
        self.expects_chunking = for_loss or torch.is_grad_enabled()
        self.accounted_for = False  # something was chunked, or the reason why not is known
        self.backward_hooks: list[Callable[..., Any]] = []

    def fall_back(self, reason: str) -> None:
        if not self.expects_chunking:
            return
        self.accounted_for, self.expects_chunking = True, False
        if torch.compiler.is_compiling():
            _warn(reason)
        elif reason not in self.reported:
            self.reported.append(reason)
            _warn(reason)

    def hand_out(self, result: Tensor) -> Tensor:
        """FSDP hooks the logits to learn that backward has begun; what replaces them must tell it instead."""
        if result.requires_grad:
            for hook in self.backward_hooks:
                result.register_hook(hook)
        return result


@runs_while_tracing
def _warn(reason: str) -> None:
    warnings.warn(f"The full logits were computed, because {reason}.", FullLogitsWarning, stacklevel=2)


class Recipe:
    def __init__(self, formula: Formula, stamps: Sequence[Stamp], head_pass: HeadPass) -> None:
        self.formula = formula if torch.is_grad_enabled() else formula.detach()
        self.stamps, self.head_pass = tuple(stamps), head_pass
        self.values: Tensor | None = None
        # A view takes its values from its base, so that a write to either shows in both.
        self.base: Recipe | None = None
        self.view: tuple[Callable[..., Tensor], tuple[Any, ...]] | None = None
        self.aliased = False
        self.contiguous = True

    def is_computed(self) -> bool:
        return self.values is not None or (self.base is not None and self.base.is_computed())

    def checked_formula(self) -> Formula:
        for stamp in self.stamps:
            stamp.check()
        return self.formula

    def compute(self, reason: str) -> Tensor:
        if self.values is None:
            with torch.set_grad_enabled(self.formula.requires_grad):
                if self.base is not None and self.view is not None:
                    function, args = self.view
                    values = function(self.base.compute(reason), *args)
                    self.values = values if self.formula.requires_grad else values.detach()
                else:
                    self.values = self.head_pass.hand_out(self.checked_formula().evaluate())
                    self.head_pass.fall_back(reason)
        return self.values

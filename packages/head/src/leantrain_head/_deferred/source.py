"""Hold the *source* of deferred logits: their formula, what they alias, and whether they are still valid."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._chunked.formula import Formula
from .._loss.objectives import Witness
from .checksum import Checksum, WeightGuard
from .head_pass import HeadPass


class LogitsSource:
    """Holds the formula of some deferred logits, their aliases, and their values once they exist."""

    def __init__(self, formula: Formula, checksums: Sequence[Checksum], head_pass: HeadPass) -> None:
        self.formula = formula if torch.is_grad_enabled() else formula.detach()
        self.checksums, self.head_pass = tuple(checksums), head_pass
        self.values: Tensor | None = None
        # A view takes its values from its base, so that a write to either shows in both.
        self.base: LogitsSource | None = None
        self.view: tuple[Callable[..., Tensor], tuple[Any, ...]] | None = None
        self.aliased = False
        self.contiguous = True

    def is_computed(self) -> bool:
        return self.values is not None or (self.base is not None and self.base.is_computed())

    def checked_formula(self) -> Formula:
        for checksum in self.checksums:
            checksum.assert_unchanged(on_the_device=self.head_pass.is_hurried)
        return self.formula

    def loss_options(self) -> dict[str, Any]:
        """Return what `head_cross_entropy` takes from the pass."""
        if not self.head_pass.is_hurried or torch.compiler.is_compiling():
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
                    self.values = self.head_pass.hand_out(self.checked_formula().evaluate())
                    self.head_pass.fall_back(reason)
        return self.values

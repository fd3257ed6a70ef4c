"""Follow one *pass*, a forward through a head, and warn if it *falls back* to the full logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._counting import Expectation
from .._tiling import byte_limit
from .._whole import warn_of_full_logits
from .checksum import Checksum, WeightGuard


class HeadPass:
    """Holds what all logits of one forward through a head share."""

    def __init__(self, chunk_bytes: int | None, *, for_loss: bool, reported: list[str]) -> None:
        self.chunk_bytes = chunk_bytes
        self.owner: nn.Module | None = None  # This is the model, until the head is called.
        self.for_loss = for_loss
        self.reported = reported  # The other passes of this model share this list.
        self.expects_chunking = for_loss or torch.is_grad_enabled()
        self.accounted_for = False  # Something was chunked, or the reason why not is known.
        self.backward_hooks: list[Callable[..., Any]] = []
        # In the eager forward of a step with labels, nothing may wait for the device or sum a weight.
        self.must_not_wait = for_loss and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        self.expectation: Expectation | None = None
        self._guards: list[WeightGuard] = []

    def keep_to_the_budget(self, device: torch.device) -> None:
        """Take smaller chunks if leantrain-sac has asked for that, which it does while the blocks run."""
        if self.owner is None or torch.compiler.is_compiling():
            return
        if self.expects_chunking and (asked := _chunk_bytes_asked_of(self.owner)) is not None:
            self.chunk_bytes = min(asked, byte_limit(self.chunk_bytes, device))
        self.owner = None

    def guard(self, weight: Tensor) -> Checksum:
        if not self.must_not_wait or torch.compiler.is_compiling() or weight.numel() == 0:
            return Checksum(weight)
        self._guards.append(guard := WeightGuard(weight))
        return guard

    def end_the_forward(self) -> None:
        """From here on, whoever reads the logits wants them, and may have changed the weights."""
        self.expects_chunking = False
        self.must_not_wait = False
        while self._guards:
            self._guards.pop().close()

    def fall_back(self, reason: str) -> None:
        """Warn, once for each reason, that logits which should have been chunked were computed whole."""
        if not self.expects_chunking:
            return
        self.accounted_for = True
        self.expects_chunking = False
        if torch.compiler.is_compiling():
            warn_of_full_logits(reason)
        elif reason not in self.reported:
            self.reported.append(reason)
            warn_of_full_logits(reason)

    def hand_out(self, result: Tensor) -> Tensor:
        """Give a result the hooks that were put on the logits.

        FSDP hooks the logits to learn that backward has begun; what replaces them must tell it instead.
        """
        if result.requires_grad:
            for hook in self.backward_hooks:
                result.register_hook(hook)
        return result


def _chunk_bytes_asked_of(module: nn.Module) -> int | None:
    """Look for the attribute that docs/architecture.md describes. All blocks have it, so the ends will do."""
    if (asked := vars(module).get("_leantrain_chunk_bytes")) is not None:
        return int(asked)
    children = list(module.children())
    if isinstance(module, nn.ModuleList):
        children = children[:1] + children[1:][-1:]
    return next(filter(None, map(_chunk_bytes_asked_of, children)), None)

"""Hold what the blocks share during one call of the model."""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._compat import is_in_func_transform, write_count
from .attention import Examples
from .inventory import Inventories
from .layout import Layout


class Batch:
    """Moves tensors in and out of the blocks that run on the kept tokens.

    The model's own loop gets each block's output in the padded shape. If it hands that on unchanged, the next
    block takes the row that it was made from. Then the padded tensor is neither saved nor differentiated.
    """

    def __init__(
        self,
        layout: Layout,
        mask: Tensor | None,
        inventories: Inventories,
        *,
        keeps_outputs: bool = False,
        is_probe: bool = False,
    ) -> None:
        self.layout = layout
        self.mask = mask
        self.inventories = inventories
        self.is_probe = is_probe
        self.has_gradients = torch.is_grad_enabled()
        self.has_skipped = False
        self._keeps_outputs = keeps_outputs
        # Whoever keeps the padded tensors may ask for their gradients, so those have to stay in the graph.
        self._rows = None if keeps_outputs else WeakTensorKeyDictionary()
        self._examples: dict[int, Examples] = {}

    def examples(self, window: int) -> Examples:
        if window not in self._examples:
            self._examples[window] = Examples.of(self.layout, window)
        return self._examples[window]

    def of_some_rows(self, rows: range) -> "Batch":
        mask = None if self.mask is None else self.mask[rows.start : rows.stop]
        return Batch(
            self.layout.of_some_rows(rows), mask, self.inventories, keeps_outputs=self._keeps_outputs
        )

    def narrow(self, padded: Tensor, *, is_flat: bool) -> Tensor:
        known = None if self._rows is None else self._rows.get(padded)
        if known is not None and known[1] == (write_count(padded), padded.requires_grad):
            row: Tensor = known[0]
            return row
        with _unseen_by_checkpoints():
            return self._remember(padded, self.layout.narrow(padded, is_flat=is_flat))

    def widen(self, row: Tensor) -> Tensor:
        with _unseen_by_checkpoints():
            padded = self.layout.widen(row)
        self._remember(padded, row)
        return padded

    def end(self) -> None:
        self._rows = None

    def _remember(self, padded: Tensor, row: Tensor) -> Tensor:
        if self._rows is None or row is padded or padded.is_inference():
            return row
        if padded.requires_grad == row.requires_grad:
            self._rows[padded] = row, (write_count(padded), padded.requires_grad)
        return row


def _unseen_by_checkpoints() -> Any:
    """A checkpoint around a block must see the same tensors saved twice, whether or not a row was at hand."""
    if is_in_func_transform():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda index: index, lambda index: index)


class Recordings:
    """Finds what transformers' own hooks record during a block's call, such as a router's logits."""

    def __init__(self) -> None:
        module = sys.modules.get("transformers.utils.output_capturing")
        collector = (module and module._active_collector.get()) or {}
        # Attention's weights are recorded only where it keeps the padded shape.
        lists = [each for key, each in collector.items() if type(each) is list and "attentions" not in key]
        self._starts = [(each, len(each)) for each in lists]

    def widen(self, batch: Batch, known: dict[int, Tensor]) -> None:
        """Give them the batch's shape. `known` has padded tensors by the identity of their rows."""
        for recorded, start in self._starts:
            for index, item in enumerate(recorded[start:], start):
                if isinstance(item, Tensor):
                    recorded[index] = known[id(item)] if id(item) in known else batch.widen(item)

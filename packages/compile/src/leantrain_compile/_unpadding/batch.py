"""Hold what the blocks share during one call of the model."""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._common.mask_functions import Pattern
from .._compat import is_in_func_transform, write_count
from .._tokens.attention import Examples
from .._tokens.layout import Layout
from .inventory import Inventories
from .sharing import Prefixes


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
        prefixes: Prefixes | None = None,
        *,
        has_whole_blocks: bool,
        keeps_outputs: bool = False,
        is_probe: bool = False,
    ) -> None:
        self.unshared = layout
        self.mask = mask
        self.inventories = inventories
        self.prefixes = prefixes
        self.has_whole_blocks = has_whole_blocks
        self.is_probe = is_probe
        self.has_gradients = torch.is_grad_enabled()
        self.has_skipped = False
        self.skipped_by_groups = 0  # This counts tokens, if the batch runs a few rows at a time.
        self._keeps_outputs = keeps_outputs
        # Whoever keeps the padded tensors may ask for their gradients, so those have to stay in the graph.
        self._rows = None if keeps_outputs else WeakTensorKeyDictionary()
        self._examples: dict[tuple[Pattern, bool], Examples] = {}

    @property
    def layout(self) -> Layout:
        return (self.prefixes and self.prefixes.tree) or self.unshared

    @property
    def skipped(self) -> int:
        """Count the places that have not gone through the blocks' MLPs."""
        return self.layout.slots - self.layout.tokens if self.has_skipped else self.skipped_by_groups

    def examples(self, pattern: Pattern, *, is_for_a_graph: bool) -> Examples:
        key = pattern, is_for_a_graph
        if key not in self._examples:
            self._examples[key] = Examples.of(self.layout, pattern, is_for_a_graph=is_for_a_graph)
        return self._examples[key]

    def of_some_rows(self, rows: range) -> "Batch":
        layout = self.unshared.of_some_rows(rows)
        return Batch(
            layout,
            None if self.mask is None else self.mask[rows.start : rows.stop],
            self.inventories,
            self.prefixes and self.prefixes.of_some_rows(rows, layout),
            has_whole_blocks=self.has_whole_blocks,
            keeps_outputs=self._keeps_outputs,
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

    def end(self, *, has_failed: bool = False) -> None:
        self._rows = None
        if self.prefixes is not None and not has_failed:
            self.prefixes.end()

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

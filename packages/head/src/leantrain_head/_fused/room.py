"""Find *room* for a sweep's tiles, and keep as many of them for backward as there is room for.

There are two places. The *scratch* is the memory that `chunk_bytes` allows. And the weight's gradient, which
nothing fills until backward, holds the first tiles: each beyond what is written while it is still needed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._common.prediction import rounds_of
from .._tiling import ALIGNMENT, Tiling

Place = tuple[int, int]  # This is a tile's first column and its first row.


class Room:
    def __init__(
        self,
        tiling: Tiling,
        tokens: int,
        weight: Tensor,
        dtype: torch.dtype,
        *,
        keeps: bool,
        gradient: Tensor | None = None,
    ) -> None:
        """Without `keeps`, all tiles take turns in one slot. `gradient` may hold some."""
        self.tiling = tiling
        self._dtype = dtype
        self._device = weight.device
        self._stride = tiling.columns + (-tiling.columns % ALIGNMENT if tiling.columns > ALIGNMENT else 0)
        self.in_the_gradient = {} if gradient is None else self._places_in(tokens, gradient)
        self.gradient = gradient
        self.strips: Sequence[int] = range(0, len(weight), tiling.columns)
        self.blocks = range(0, tokens, tiling.rows)
        others = [
            (column, row)
            for column in self.strips
            for row in self.blocks
            if (column, row) not in self.in_the_gradient
        ]
        # The last tile is in the slot that those which are not kept have used before it.
        self._slots = {place: slot for slot, place in enumerate(others[::-1][: tiling.slots if keeps else 0])}
        self._scratch: Tensor | None = None
        self.strips = rounds_of(self.strips, self._device)

    def holds(self, place: Place) -> bool:
        return place in self.in_the_gradient or place in self._slots

    def tile(self, place: Place, rows: int, columns: int, *, by_columns: bool) -> Tensor:
        if place in self.in_the_gradient:
            memory = self.in_the_gradient[place]
        else:
            if self._scratch is None:
                shape = max(1, len(self._slots)), self.tiling.rows * self._stride
                self._scratch = torch.empty(shape, dtype=self._dtype, device=self._device)
            memory = self._scratch[self._slots.get(place, 0)]
        if by_columns:
            return memory[: rows * columns].view(columns, rows).T
        return memory[: rows * self._stride].view(rows, self._stride)[:, :columns]

    def strips_for_backward(self) -> list[int]:
        """Order the strips so that no kept tile is overwritten. Take each strip's blocks backwards."""
        in_the_gradient = [column for column in self.strips if (column, 0) in self.in_the_gradient]
        return [*in_the_gradient, *self.strips[len(in_the_gradient) :][::-1]]

    def give_up(self, *, in_the_gradient_too: bool) -> None:
        self._slots = {}
        self._scratch = None
        if in_the_gradient_too:
            self.in_the_gradient = {}
            self.gradient = None

    def _places_in(self, tokens: int, gradient: Tensor) -> dict[Place, Tensor]:
        rows, columns, _ = self.tiling
        memory = gradient.view(-1).view(torch.uint8)
        written = columns * gradient.shape[1] * gradient.element_size()
        needed = tokens * self._stride * self._dtype.itemsize
        first, step = (math.ceil(size / 256) * 256 for size in (written, max(written, needed)))
        return {
            (strip * columns, row): memory[offset : offset + needed].view(self._dtype)[row * self._stride :]
            for strip, offset in enumerate(range(first, len(memory) - needed + 1, step))
            for row in range(0, tokens, rows)
        }

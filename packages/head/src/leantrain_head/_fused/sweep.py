"""Sweep over *strips* of the vocabulary, and in each over *blocks* of tokens, forward and then backward.

Forward sums up each token's softmax, and with it the *weighted* mean of the weight's rows, which is all that
the hidden states' gradient needs. Backward finishes the weight's gradient strip by strip, from the tiles that
were kept and from the others, projected again. Nothing here is traced or differentiated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_class_weight
from .._precision import accumulate, accumulation_dtype
from .._tiles import engine
from .._tiles.settings import Settings, suits_exponentials
from .._tiles.summary import Coefficients, with_whole_target
from .._tiles.tile import Running, Tile, project
from .room import Place, Room
from .vocabulary import Vocabulary


class Operands(NamedTuple):
    hidden: Tensor  # (tokens, width)
    weight: Tensor  # (classes, width)
    bias: Tensor | None
    target: Tensor  # (tokens,)
    class_weight: Tensor | None


@dataclass
class Kept:
    """Holds what forward leaves for backward."""

    room: Room
    shifts: dict[Place, Tensor] = field(default_factory=dict)  # Only tiles that hold exponentials have one.
    weighted: Tensor | None = None
    last_shift: Tensor | None = None  # This is the shift of `weighted`.

    @property
    def has_exponentials(self) -> bool:
        return len(self.shifts) > 0 or self.weighted is not None


class Sweep:
    """Holds a head, and sweeps it for any of its tokens."""

    def __init__(self, operands: Operands, settings: Settings, needs: Sequence[bool]) -> None:
        self.operands = operands
        self.settings = settings
        self.needs = needs
        self.weight = operands.weight
        self.device = operands.hidden.device
        self.vocabulary = Vocabulary.locate(self.weight, operands.target, settings.group)
        self.engine = engine.engine_on(self.device, settings.dtype)
        self.dtype = self.engine.gemm_dtype
        self.wide = accumulation_dtype(settings.dtype)
        self.bias = None if operands.bias is None else operands.bias.to(self.dtype)
        self.smoothing = self._smoothing_weights(operands.class_weight)

    def tokens_at(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden states and the targets of some rows, which are all in order if they are all."""
        hidden = self.operands.hidden
        target = self.operands.target
        if len(rows) < len(target):
            hidden = hidden.index_select(0, rows)
            target = target[rows]
        return hidden.to(self.dtype).contiguous(), target.contiguous()

    def sums_strips(self, dtype: torch.dtype, in_blocks: bool) -> bool:
        """Tell whether a strip of a gradient in `dtype` is made in fp32 first, and not by one GEMM."""
        return dtype.itemsize == 2 and (in_blocks or not dtype == self.dtype == torch.bfloat16)

    def forward(self, hidden: Tensor, target: Tensor, room: Room) -> tuple[Tensor, Kept]:
        """Return the summary of these tokens over the whole vocabulary."""
        kept = Kept(room)
        size = room.tiling.rows
        overwrites = any(self.needs) and suits_exponentials(self.settings)
        if overwrites and self.needs[0]:
            kept.weighted = torch.zeros_like(hidden, dtype=self.wide)
        states = {
            row: Running.first(
                hidden[row : row + size],
                self.wide,
                None if kept.weighted is None else kept.weighted[row : row + size],
                overwrites=overwrites,
            )
            for row in room.blocks
        }
        for column in room.strips:
            weight, bias = self._strip(column, room)
            for row in room.blocks:
                tile = self._tile((column, row), target, room)
                states[row] = state = self.engine.absorb(
                    hidden[row : row + size], weight, bias, tile, states[row], self.settings
                )
                if state.shift is not None and room.holds((column, row)):
                    kept.shifts[column, row] = state.shift
                if state.weighted is not None:
                    accumulate(state.weighted, tile.values, weight, first=column == 0)
        if kept.weighted is not None:
            kept.last_shift = torch.cat([state.shift for state in states.values() if state.shift is not None])
        return self.vocabulary.merge_ranks(torch.cat([state.summary for state in states.values()], 1)), kept

    def backward(
        self,
        hidden: Tensor,
        target: Tensor,
        by: Coefficients,
        kept: Kept,
        totals: Sequence[Tensor],
        lift: Tensor | None = None,
        *,
        adds: bool = False,
    ) -> Tensor | None:
        """Return this rank's share of the gradient of `hidden`. `totals` get the weight's and the bias's.

        Args:
            by: the coefficients, which `lift` has multiplied. Only a 16-bit total is divided by it again.
            adds: the totals hold the sums of other tokens. The bias's always starts from what it holds.
        """
        (needs_hidden, needs_weight, needs_bias) = self.needs
        room = kept.room
        whole = with_whole_target(by, self.settings.softcap)
        blocks = [slice(row, row + room.tiling.rows) for row in room.blocks]
        summed = torch.zeros_like(hidden, dtype=self.wide) if needs_hidden and kept.weighted is None else None
        is_swept = needs_weight or needs_bias or summed is not None
        stacks = [
            [torch.stack([row[rows] for row in each]) for each in (by, whole)] for rows in blocks if is_swept
        ]
        for column in room.strips_for_backward() if is_swept else ():
            columns = slice(column, column + room.tiling.columns)
            is_read = summed is not None or not all(room.holds((column, row)) for row in room.blocks)
            head = self._strip(column, room) if is_read else (self.weight, None)
            strip = total = totals[0][columns]
            if self.sums_strips(strip.dtype, len(blocks) > 1):
                total = torch.empty_like(strip, dtype=self.wide)
            for rows, stack in zip(blocks[::-1], stacks[::-1], strict=True):
                left, right = self._factors((column, rows.start), hidden[rows], target, head, stack, kept)
                if summed is not None:
                    accumulate(summed[rows], left, head[0], first=False)
                if needs_weight:
                    accumulate(total, left.T, right, first=rows is blocks[-1] and not adds)
                if needs_bias:
                    totals[1][columns].add_(left.sum(0, dtype=self.wide))
                del right  # Its memory must be free before the next one is made.
            if total is not strip:
                strip.copy_(total if lift is None else total.div_(lift))
        return summed if kept.weighted is None else self._from_weighted(target, whole, kept, blocks)

    def _factors(
        self,
        place: Place,
        hidden: Tensor,
        target: Tensor,
        head: tuple[Tensor, Tensor | None],
        coefficients: list[Tensor],
        kept: Kept,
    ) -> tuple[Tensor, Tensor]:
        """Return the two matrices whose product is a tile's share of the weight's gradient."""
        tile = self._tile(place, target, kept.room)
        (for_projections, for_exponentials) = coefficients
        if not kept.room.holds(place):
            project(hidden, *head, tile)
        elif place in kept.shifts:
            return tile.values, self.engine.finish(
                tile, kept.shifts[place], for_exponentials, hidden, wholly=self.needs[2]
            )
        self.engine.write_gradient(tile, for_projections, self.settings)
        return tile.values, hidden

    def _from_weighted(self, target: Tensor, by: Coefficients, kept: Kept, blocks: list[slice]) -> Tensor:
        assert kept.weighted is not None
        assert kept.last_shift is not None
        gradient = kept.weighted.mul_((kept.last_shift - by.peak).exp_().mul_(by.softmax)[:, None])
        local = target - self.vocabulary.start
        row = local.clamp(0, len(self.weight) - 1)
        onehot = by.onehot.where(row == local, 0)[:, None]
        for rows in blocks:
            gradient[rows].addcmul_(self.weight.index_select(0, row[rows]).to(self.dtype), onehot[rows])
        if self.smoothing is not None:
            mean = gradient.new_zeros(1, gradient.shape[1])
            # This brings the values near 1, which fp16 needs.
            weights = (self.smoothing * self.vocabulary.size).to(self.dtype)[None]
            for column in kept.room.strips:
                weight = self._strip(column, kept.room)[0]
                accumulate(mean, weights[:, column : column + len(weight)], weight, first=False)
            gradient.addcmul_(by.smoothing[:, None], mean, value=1 / self.vocabulary.size)
        return gradient

    def _strip(self, column: int, room: Room) -> tuple[Tensor, Tensor | None]:
        columns = slice(column, column + room.tiling.columns)
        return self.weight[columns].to(self.dtype), None if self.bias is None else self.bias[columns]

    def _tile(self, place: Place, target: Tensor, room: Room) -> Tile:
        (column, row) = place
        (rows, columns, _) = room.tiling
        target = target[row : row + rows]
        columns = min(columns, len(self.weight) - column)
        # A CPU's BLAS is faster on few rows if they are stored by columns.
        by_columns = self.device.type == "cpu" and not self.engine.uses_kernels
        values = room.tile(place, len(target), columns, by_columns=by_columns)
        smoothing = None if self.smoothing is None else self.smoothing[column : column + columns]
        return Tile(values, self.vocabulary.start + column, target, smoothing)

    def _smoothing_weights(self, class_weight: Tensor | None) -> Tensor | None:
        start = self.vocabulary.start
        size = self.vocabulary.size
        check_class_weight(class_weight, self.device, size)
        if not self.settings.label_smoothing:
            return None
        if class_weight is None:
            return torch.full((len(self.weight),), 1 / size, dtype=self.wide, device=self.device)
        return class_weight[start : start + len(self.weight)].to(self.wide) / size

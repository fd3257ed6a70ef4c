"""Loop over *blocks* of tokens and *tiles* of the vocabulary. Nothing here is traced or differentiated."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_class_weight
from .._counting import over_counted
from .._precision import accumulate, accumulation_dtype
from .._tiles import engine
from .._tiles.settings import Settings
from .._tiles.summary import (
    Coefficients,
    Summary,
    TokenValues,
    blank_summary,
    coefficients,
    cross_entropy_upstream,
    merge,
    target_weights,
    token_values,
)
from .._tiles.torch_tiles import exponentials_to_gradient, exponentiate
from .._tiling import choose_tiling
from .vocabulary import Vocabulary

_TERMS = slice(Coefficients._fields.index("softmax"), None)  # those that are in units of the gradient


class Operands(NamedTuple):
    hidden: Tensor  # (tokens, width)
    weight: Tensor  # (classes, width)
    bias: Tensor | None
    target: Tensor  # (tokens,)
    class_weight: Tensor | None


def run_forward(operands: Operands, settings: Settings, needs: Sequence[bool]) -> list[Tensor]:
    """Return the summary, then the gradients of the summed cross-entropy that `needs` asks for.

    `needs` and the gradients are in the order hidden, weight, bias; unneeded ones are empty.
    """
    target, vocabulary = operands.target, Vocabulary.locate(operands.weight, operands.target, settings.group)

    def over(counted: Tensor) -> list[Tensor]:
        sweep = _Sweep(operands, settings, needs, vocabulary, counted, summarizes=True)
        summary = blank_summary(len(target), sweep.wide, sweep.device)
        weights = target_weights(target, operands.class_weight, settings.ignore_index)
        for block in sweep.blocks():
            summary[:, block.rows] = part = sweep.summarize(block)
            if any(needs):
                upstream = cross_entropy_upstream(token_values(part), weights[block.rows], settings)
                if block.first:
                    sweep.choose_lift(part, upstream, at_least=weights * settings.scale)
                sweep.differentiate(block, part, upstream)
        return [summary, *sweep.finish()]

    with torch.autocast(operands.hidden.device.type, enabled=False):
        return over_counted(target, settings.ignore_index, vocabulary.size, over)


def run_backward(
    operands: Operands, settings: Settings, needs: Sequence[bool], summary: Tensor, upstream: Tensor
) -> list[Tensor]:
    """Return the gradients for any `upstream`, a ``(4, tokens)`` stack of `TokenValues`."""
    target, vocabulary = operands.target, Vocabulary.locate(operands.weight, operands.target, settings.group)

    def over(counted: Tensor) -> list[Tensor]:
        sweep = _Sweep(operands, settings, needs, vocabulary, counted, summarizes=False)
        for block in sweep.blocks():
            if block.first:
                sweep.choose_lift(summary[:, counted], TokenValues(*upstream[:, counted]))
            sweep.differentiate(block, summary[:, block.rows], TokenValues(*upstream[:, block.rows]))
        return sweep.finish()

    with torch.autocast(operands.hidden.device.type, enabled=False):
        return over_counted(target, settings.ignore_index, vocabulary.size, over, again=True)


def empty_gradients(operands: Operands, settings: Settings, needs: Sequence[bool]) -> list[Tensor]:
    shapes = (operands.hidden.shape, operands.weight.shape, operands.weight.shape[:1])
    dtype = accumulation_dtype(settings.dtype)
    return [
        operands.hidden.new_empty(shape if needed else (0,), dtype=dtype)
        for shape, needed in zip(shapes, needs, strict=True)
    ]


class _TokenBlock(NamedTuple):
    first: bool
    rows: Tensor
    hidden: Tensor
    target: Tensor


class _Sweep:
    def __init__(
        self,
        operands: Operands,
        settings: Settings,
        needs: Sequence[bool],
        vocabulary: Vocabulary,
        counted: Tensor,
        *,
        summarizes: bool,
    ):
        hidden, weight, bias, target, class_weight = operands
        self.hidden, self.target, self.settings, self.needs = hidden, target, settings, needs
        self.device, self.wide = hidden.device, accumulation_dtype(settings.dtype)
        self.engine = engine.engine_for(self.device, settings.dtype)
        dtype = self.engine.gemm_dtype

        self.vocabulary, self.counted = vocabulary, counted
        self.smoothing = self._smoothing_weights(class_weight, len(weight))
        self.lift: Tensor | None = None

        # Narrowing is done once, as autocast does it. Widening is done by the tile, to spare a large copy.
        self.weight = weight if weight.dtype.itemsize < dtype.itemsize else weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.gradients = empty_gradients(operands, settings, needs)
        self.gradients[0].zero_()
        self.gradients[2].zero_()

        self.fused = None if any(needs) else self.engine.project_and_summarize
        # The torch path too can work inside the tile, which spares the gradient a second exp().
        plain = dtype == self.wide and settings.softcap is None and not settings.entropy
        self.exponentiates = plain and not self.engine.uses_kernels
        self.tile_peaks: dict[int, Tensor] = {}
        reads_twice = summarizes and any(needs)
        self.tiling = choose_tiling(
            max(1, len(self.counted)),
            self.vocabulary.widest,
            dtype,
            self.device,
            settings.chunk_bytes,
            reads_twice=reads_twice,
            in_place=self.engine.uses_kernels or (reads_twice and plain and self.weight.dtype == dtype),
        )
        self.buffer: Tensor | None = None

    def blocks(self) -> Iterator[_TokenBlock]:
        size = max(1, len(self.counted)) if self.fused else self.tiling.rows
        for start in range(0, len(self.counted), size):
            rows = self.counted[start : start + size]
            hidden = self.hidden.index_select(0, rows).to(self.engine.gemm_dtype)
            yield _TokenBlock(start == 0, rows, hidden, self.target[rows])

    def summarize(self, block: _TokenBlock) -> Tensor:
        target = block.target - self.vocabulary.start
        if self.fused:
            weight = self.weight.to(block.hidden.dtype)
            summary = merge(
                self.fused(block.hidden, weight, self.bias, target, self.smoothing, self.settings)
            )
        else:
            parts, summarize = [], exponentiate if self.exponentiates else self.engine.summarize
            for columns, weight, smoothing, tile in self._tiles(block):
                self._project(block, columns, weight, tile)
                parts.append(summarize(tile, target - columns.start, smoothing, self.settings))
                if self.exponentiates and self.tiling.keeps_logits:
                    self.tile_peaks[columns.start] = Summary(*parts[-1]).peak
                if self.settings.predict:
                    Summary(*parts[-1]).predicted.add_(columns.start)
                if len(parts) == 32:  # keeps memory level however large the vocabulary
                    parts = [merge(torch.stack(parts))]
            summary = merge(torch.stack(parts))
        if self.settings.predict:
            Summary(*summary).predicted.add_(self.vocabulary.start)
        return self.vocabulary.merge_ranks(summary)

    def choose_lift(self, summary: Tensor, upstream: TokenValues, at_least: Tensor | None = None) -> None:
        """Choose the power of two that lifts such a gradient near the top of fp16's range, until `finish`.

        Probabilities of a large vocabulary would otherwise underflow before any loss scale reaches them.
        """
        if self.engine.gemm_dtype == torch.float16:
            largest = torch.stack(coefficients(summary, upstream, self.settings.scale))[_TERMS].abs().max()
            if at_least is not None:
                largest = largest.maximum(at_least.abs().max())
            lift = torch.exp2(11 - largest.log2().floor())
            self.lift = lift.where((largest > 1e-30) & largest.isfinite(), 1)

    def differentiate(self, block: _TokenBlock, summary: Tensor, upstream: TokenValues) -> None:
        needs_hidden, needs_weight, needs_bias = self.needs
        hidden_gradient, weight_gradient, bias_gradient = self.gradients
        factors = coefficients(summary, upstream, self.settings.scale)
        stacked = torch.stack(factors)
        if self.lift is not None:
            stacked[_TERMS].mul_(self.lift)
        target = block.target - self.vocabulary.start
        rows, width = block.hidden.shape
        if needs_hidden:
            block_gradient = self._matrix(summary.new_empty(rows * width), rows, width)
        for columns, weight, smoothing, tile in self._tiles(block):
            if not self.tiling.keeps_logits:
                self._project(block, columns, weight, tile)
            if (peak := self.tile_peaks.get(columns.start)) is not None:
                exponentials_to_gradient(tile, peak, target - columns.start, smoothing, stacked)
            else:
                self.engine.write_gradient(tile, target - columns.start, smoothing, stacked, self.settings)
            if needs_hidden:
                accumulate(block_gradient, tile, weight, first=columns.start == 0)
            if needs_weight:
                accumulate(weight_gradient[columns], tile.T, block.hidden, first=block.first)
            if needs_bias:
                bias_gradient[columns].add_(tile.sum(0, dtype=self.wide))
        if needs_hidden:
            hidden_gradient.index_copy_(0, block.rows, block_gradient)

    def finish(self) -> list[Tensor]:
        if len(self.counted) == 0:
            self.gradients[1].zero_()
        if self.lift is not None:
            for gradient in self.gradients:
                gradient.div_(self.lift)
        if self.needs[0]:
            self.vocabulary.sum_ranks(self.gradients[0])
        return self.gradients

    def _tiles(self, block: _TokenBlock) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor]]:
        """Yield each range of columns with its weights, smoothing weights and memory for its logits."""
        classes, (most_rows, width, keeps_logits) = len(self.weight), self.tiling
        if self.buffer is None:
            self.buffer = block.hidden.new_empty(most_rows * (classes if keeps_logits else width))
        rows = len(block.rows)
        for start in range(0, classes, width):
            columns = slice(start, start + width)
            weight = self.weight[columns].to(block.hidden.dtype)
            memory = self.buffer[start * rows if keeps_logits else 0 :]
            smoothing = None if self.smoothing is None else self.smoothing[columns]
            yield columns, weight, smoothing, self._matrix(memory, rows, len(weight))

    def _matrix(self, memory: Tensor, rows: int, columns: int) -> Tensor:
        """View memory as a matrix, row-major for the kernels.

        It is column-major for the CPU, whose BLAS is faster that way at few rows.
        """
        memory = memory[: rows * columns]
        if self.device.type == "cpu" and not self.engine.uses_kernels:
            return memory.view(columns, rows).T
        return memory.view(rows, columns)

    def _project(self, block: _TokenBlock, columns: slice, weight: Tensor, tile: Tensor) -> None:
        if self.bias is None:
            torch.mm(block.hidden, weight.T, out=tile)
        else:
            torch.addmm(self.bias[columns], block.hidden, weight.T, out=tile)

    def _smoothing_weights(self, class_weight: Tensor | None, local_classes: int) -> Tensor | None:
        start, size = self.vocabulary.start, self.vocabulary.size
        check_class_weight(class_weight, self.device, size)
        if not self.settings.label_smoothing:
            return None
        if class_weight is None:
            return torch.full((local_classes,), 1 / size, dtype=self.wide, device=self.device)
        return class_weight[start : start + local_classes].to(self.wide) / size

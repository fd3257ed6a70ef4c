"""Say when the two halves of a sweep run, on which tokens, and in how much memory.

*Across* autograd's own forward and backward, a sweep takes all tokens, so that each strip of the weight's
gradient is written once. What it keeps meanwhile *waits* under its summary. *At once*, the summed loss of an
fp32 head takes a few whole rows at a time and adds up their gradients, which never projects a tile again.
"""

import weakref
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.prediction import rounds_of
from .._counting import over_counted
from .._precision import accumulation_dtype, autocast_as
from .._tiles.settings import Settings, suits_exponentials
from .._tiles.summary import (
    Coefficients,
    TokenValues,
    blank_summary,
    coefficients,
    cross_entropy_upstream,
    target_weights,
    token_values,
)
from .._tiling import Tiling, byte_limit, choose_tiling, whole_rows
from .._whole import note_a_chunked_loss
from .room import Room
from .sweep import Kept, Operands, Sweep

# These coefficients are in units of the gradient.
_TERMS = slice(Coefficients._fields.index("softmax"), None)


class _Waiting(NamedTuple):
    counted: Tensor
    kept: Kept


# For each device, by the summary's storage, which is all that passes through a compiled graph.
# Backward can do without an entry, at the price of projecting again.
_waiting: defaultdict[torch.device, MutableMapping[torch.UntypedStorage, _Waiting]] = defaultdict(
    weakref.WeakKeyDictionary
)


def run_forward(operands: Operands, settings: Settings, needs: Sequence[bool]) -> Tensor:
    """Return the summary, and prepare the gradients that `needs` asks for: of hidden, weight and bias."""
    sweep = _start(operands, settings, needs)
    (_, weight, _, target, _) = operands
    keeps = any(needs[1:]) or (needs[0] and not suits_exponentials(settings))

    def over(counted: Tensor) -> Tensor:
        summary = blank_summary(len(target), sweep.wide, sweep.device)
        if len(counted) > 0:
            gradient = weight.new_empty(weight.shape) if needs[1] else None
            room = _room_for_all(sweep, len(counted), keeps=keeps, gradient=gradient)
            summary[:, counted], kept = sweep.forward(*sweep.tokens_at(counted), room)
            if not keeps:
                room.give_up(in_the_gradient_too=True)
            if any(needs):
                _waiting[sweep.device][summary.untyped_storage()] = _Waiting(counted, kept)
        return summary

    with autocast_as(None, sweep.device):
        return over_counted(target, settings.ignore_index, sweep.vocabulary.size, over)


def run_backward(
    operands: Operands, settings: Settings, needs: Sequence[bool], summary: Tensor, upstream: Tensor
) -> list[Tensor]:
    """Return `empty_gradients`, filled for any `upstream`: a ``(4, tokens)`` stack of `TokenValues`.

    `settings` asks only for the values that did get a gradient.
    """
    waiting = _waiting[summary.device].pop(summary.untyped_storage(), None)
    if waiting is not None and waiting.kept.has_exponentials and not suits_exponentials(settings):
        waiting = None
    sweep = _start(operands, settings, needs)
    (hidden, _, _, target, _) = operands

    def over(counted: Tensor, kept: Kept | None = None) -> list[Tensor]:
        if len(counted) == 0:
            return [gradient.zero_() for gradient in empty_gradients(operands, settings, needs, hidden.dtype)]
        kept = kept or Kept(_room_for_all(sweep, len(counted), keeps=False))
        reused = kept.room.gradient
        totals = empty_gradients(
            operands, settings, (False, needs[1] and reused is None, needs[2]), hidden.dtype
        )
        totals[1] = totals[1] if reused is None else reused
        totals[2].zero_()
        by = coefficients(summary[:, counted], TokenValues(*upstream[:, counted]), settings.scale)
        lift = _lift_for(sweep, by)
        rows = sweep.backward(*sweep.tokens_at(counted), _lifted(by, lift), kept, totals[1:], lift)
        kept.room.give_up(in_the_gradient_too=True)
        totals[0] = totals[0] if rows is None else rows
        totals[0] = _finished(sweep, totals, lift)[0].to(hidden.dtype)
        if needs[0] and len(counted) < len(target):
            totals[0] = hidden.new_zeros(hidden.shape).index_copy_(0, counted, totals[0])
        return totals

    with autocast_as(None, sweep.device):
        if waiting is not None:
            return over(*waiting)
        return over_counted(target, settings.ignore_index, sweep.vocabulary.size, over, again=True)


def run_at_once(operands: Operands, settings: Settings, needs: Sequence[bool]) -> list[Tensor]:
    """Return the summary, then the gradients of the summed cross-entropy, all in the accumulation dtype."""
    sweep = _start(operands, settings, needs)
    target = operands.target
    # The weight is cast once, as autocast does it, and not for each block.
    if sweep.dtype.itemsize < sweep.weight.itemsize:
        sweep.weight = sweep.weight.to(sweep.dtype)
    weights = target_weights(target, operands.class_weight, settings.ignore_index)

    def over(counted: Tensor) -> list[Tensor]:
        summary = blank_summary(len(target), sweep.wide, sweep.device)
        totals = empty_gradients(operands, settings, needs, sweep.wide)
        lift = None
        if len(counted) == 0:
            return [summary, *[total.zero_() for total in totals]]
        totals[0].zero_()
        totals[2].zero_()
        room, size = _room_for_rows(sweep, len(counted), totals[1] if needs[1] else None)
        for first in rounds_of(range(0, len(counted), size), sweep.device):
            rows = counted[first : first + size]
            tokens = sweep.tokens_at(rows)
            part, kept = sweep.forward(*tokens, room)
            summary[:, rows] = part
            by = coefficients(
                part, cross_entropy_upstream(token_values(part), weights[rows], settings), settings.scale
            )
            if first == 0:
                lift = _lift_for(sweep, by, at_least=weights * settings.scale)
            gradient = sweep.backward(*tokens, _lifted(by, lift), kept, totals[1:], lift, adds=first > 0)
            if gradient is not None:
                totals[0].index_copy_(0, rows, gradient)
        return [summary, *_finished(sweep, totals, lift)]

    with autocast_as(None, sweep.device):
        return over_counted(target, settings.ignore_index, sweep.vocabulary.size, over)


def empty_gradients(
    operands: Operands, settings: Settings, needs: Sequence[bool], hidden_dtype: torch.dtype
) -> list[Tensor]:
    """Return memory for the gradients of hidden, weight and bias; none for those that are not needed."""
    hidden, weight = operands[:2]
    kinds = (
        (hidden.shape, hidden_dtype),
        (weight.shape, weight.dtype),
        (weight.shape[:1], accumulation_dtype(settings.dtype)),
    )
    return [
        hidden.new_empty(shape if needed else (0,), dtype=dtype)
        for (shape, dtype), needed in zip(kinds, needs, strict=True)
    ]


def _start(operands: Operands, settings: Settings, needs: Sequence[bool]) -> Sweep:
    """Take the room from earlier sweeps that still wait, so that their tiles share one limit."""
    note_a_chunked_loss()
    for waiting in list(_waiting[operands.hidden.device].values()):
        waiting.kept.room.give_up(in_the_gradient_too=needs[1])
    return Sweep(operands, settings, needs)


def _room_for_all(sweep: Sweep, tokens: int, *, keeps: bool, gradient: Tensor | None = None) -> Room:
    (classes, width) = sweep.weight.shape
    limit = byte_limit(sweep.settings.chunk_bytes, sweep.device)
    # The weighted sums and one copy of the hidden states count too, as far as that leaves good tiles.
    beside = tokens * width * (sweep.wide.itemsize + sweep.dtype.itemsize) if any(sweep.needs) else 0
    limit = max(limit - beside, limit // 2)
    tiling = _tiling(sweep, tokens, classes, limit, in_blocks=False)
    if tiling.rows < tokens:
        tiling = _tiling(sweep, tokens, classes, limit, in_blocks=True)
    return Room(tiling, tokens, sweep.weight, sweep.dtype, keeps=keeps, gradient=gradient)


def _room_for_rows(sweep: Sweep, tokens: int, gradient: Tensor | None) -> tuple[Room, int]:
    """Return room for some whole rows and their number, or else what room there is for all tokens."""
    classes = len(sweep.weight)
    limit = byte_limit(sweep.settings.chunk_bytes, sweep.device)
    rows = whole_rows(tokens, sweep.vocabulary.widest * sweep.dtype.itemsize, limit, sweep.device)
    if rows is None:
        return _room_for_all(sweep, tokens, keeps=True, gradient=gradient), tokens
    columns = _tiling(sweep, rows, classes, limit, in_blocks=False).columns
    tiling = Tiling(rows, columns, slots=-(-classes // columns))
    return Room(tiling, rows, sweep.weight, sweep.dtype, keeps=True), rows


def _tiling(sweep: Sweep, tokens: int, classes: int, limit: int, *, in_blocks: bool) -> Tiling:
    weight = sweep.weight
    dtype = sweep.dtype
    cast = dtype.itemsize if weight.dtype != dtype else 0
    summed = sweep.wide.itemsize if sweep.needs[1] and sweep.sums_strips(weight.dtype, in_blocks) else 0
    return choose_tiling(
        tokens,
        classes,
        dtype.itemsize,
        limit,
        sweep.device,
        in_place=sweep.engine.uses_kernels,
        column_bytes=weight.shape[1] * (cast + summed),
    )


def _lift_for(sweep: Sweep, by: Coefficients, at_least: Tensor | None = None) -> Tensor | None:
    """Choose the power of two that lifts such a gradient near the top of fp16's range.

    Probabilities of a large vocabulary would otherwise underflow before any loss scale reaches them.
    """
    if sweep.dtype != torch.float16:
        return None
    largest = torch.stack(list(by)[_TERMS]).abs().max()
    if at_least is not None:
        largest = largest.maximum(at_least.abs().max())
    return torch.exp2(11 - largest.log2().floor()).where((largest > 1e-30) & largest.isfinite(), 1)


def _lifted(by: Coefficients, lift: Tensor | None) -> Coefficients:
    return by if lift is None else Coefficients(*by[: _TERMS.start], *[term * lift for term in by[_TERMS]])


def _finished(sweep: Sweep, totals: list[Tensor], lift: Tensor | None) -> list[Tensor]:
    for total in totals:
        if lift is not None and total.element_size() > 2:
            total.div_(lift)
    if sweep.needs[0]:
        sweep.vocabulary.sum_ranks(totals[0])
    return totals

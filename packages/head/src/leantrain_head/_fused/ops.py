"""Show each sweep to a compiler as one custom op, at any number of tokens.

Eager calls skip the op, so that FLOP counters and other dispatch modes see the GEMMs.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._compat import define_op, is_traced
from .._precision import accumulation_dtype
from .._tiles.settings import SETTINGS_SCHEMA, Settings
from .._tiles.summary import SUMMARY_ROWS
from .schedules import empty_gradients, run_at_once, run_backward, run_forward
from .sweep import Operands

_ARGUMENTS = (
    f"Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, {SETTINGS_SCHEMA}, "
    "bool[] needs"
)


def forward(operands: Operands, settings: Settings, needs: Sequence[bool]) -> Tensor:
    if is_traced(operands.hidden):
        summary: Tensor = _forward_op(*operands, *settings, list(needs))
        return summary
    return run_forward(operands, settings, needs)


def backward(
    operands: Operands, settings: Settings, needs: Sequence[bool], summary: Tensor, upstream: Tensor
) -> list[Tensor]:
    if is_traced(operands.hidden):
        return list(_backward_op(*operands, *settings, list(needs), summary, upstream))
    return run_backward(operands, settings, needs, summary, upstream)


def at_once(operands: Operands, settings: Settings, needs: Sequence[bool]) -> list[Tensor]:
    if is_traced(operands.hidden):
        return list(_at_once_op(*operands, *settings, list(needs)))
    return run_at_once(operands, settings, needs)


def _regroup(flat: Sequence[Any]) -> tuple[Any, ...]:
    middle = len(Operands._fields)
    end = middle + len(Settings._fields)
    return Operands(*flat[:middle]), Settings(*flat[middle:end]), *flat[end:]


def _summary_shape(operands: Operands, settings: Settings, needs: Sequence[bool]) -> Tensor:
    shape = (SUMMARY_ROWS, operands.target.shape[0])
    return operands.hidden.new_empty(shape, dtype=accumulation_dtype(settings.dtype))


def _backward_shapes(operands: Operands, settings: Settings, needs: Sequence[bool]) -> tuple[Tensor, ...]:
    return tuple(empty_gradients(operands, settings, needs, operands.hidden.dtype))


def _at_once_shapes(operands: Operands, settings: Settings, needs: Sequence[bool]) -> tuple[Tensor, ...]:
    summary = _summary_shape(operands, settings, needs)
    return summary, *empty_gradients(operands, settings, needs, summary.dtype)


_forward_op = define_op(
    f"summarize({_ARGUMENTS}) -> Tensor",
    run=lambda *flat: run_forward(*_regroup(flat)),
    shapes=lambda *flat: _summary_shape(*_regroup(flat)),
)
_backward_op = define_op(
    f"differentiate({_ARGUMENTS}, Tensor summary, Tensor upstream) -> (Tensor, Tensor, Tensor)",
    run=lambda *flat: tuple(run_backward(*_regroup(flat))),
    shapes=lambda *flat: _backward_shapes(*_regroup(flat)[:3]),
)
_at_once_op = define_op(
    f"sum_at_once({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    run=lambda *flat: tuple(run_at_once(*_regroup(flat))),
    shapes=lambda *flat: _at_once_shapes(*_regroup(flat)),
)

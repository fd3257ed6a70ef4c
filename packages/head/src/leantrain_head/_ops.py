"""The sweeps as custom ops, which a compiler sees as one node at any number of tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._compat import define_op, is_traced
from ._settings import SETTINGS_SCHEMA, Settings, accumulation_dtype
from ._summary import SUMMARY_ROWS
from ._sweep import Operands, empty_gradients, run_backward, run_forward

_ARGUMENTS = (
    f"Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, {SETTINGS_SCHEMA}, "
    "bool[] needs"
)


def forward(operands: Operands, settings: Settings, needs: Sequence[bool]) -> list[Tensor]:
    # Eager calls skip the op, so that FLOP counters and other dispatch modes see the GEMMs.
    if is_traced(operands.hidden):
        return list(_forward_op(*operands, *settings, list(needs)))
    return run_forward(operands, settings, needs)


def backward(
    operands: Operands, settings: Settings, needs: Sequence[bool], summary: Tensor, upstream: Tensor
) -> list[Tensor]:
    if is_traced(operands.hidden):
        return list(_backward_op(*operands, *settings, list(needs), summary, upstream))
    return run_backward(operands, settings, needs, summary, upstream)


def _regroup(flat: Sequence[Any]) -> tuple[Any, ...]:
    middle = len(Operands._fields)
    end = middle + len(Settings._fields)
    return Operands(*flat[:middle]), Settings(*flat[middle:end]), *flat[end:]


def _forward_shapes(operands: Operands, settings: Settings, needs: Sequence[bool]) -> list[Tensor]:
    shape = (SUMMARY_ROWS, operands.target.shape[0])
    summary = operands.hidden.new_empty(shape, dtype=accumulation_dtype(settings.dtype))
    return [summary, *empty_gradients(operands, settings, needs)]


_forward_op = define_op(
    "forward",
    f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    run=lambda *flat: tuple(run_forward(*_regroup(flat))),
    shapes=lambda *flat: tuple(_forward_shapes(*_regroup(flat))),
)
_backward_op = define_op(
    "backward",
    f"({_ARGUMENTS}, Tensor summary, Tensor upstream) -> (Tensor, Tensor, Tensor)",
    run=lambda *flat: tuple(run_backward(*_regroup(flat))),
    shapes=lambda *flat: tuple(empty_gradients(*_regroup(flat)[:3])),
)

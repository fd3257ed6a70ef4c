"""Show a tiled part to autograd, the tape and the compiler as one operator.

An operator takes only tensors and numbers. So a *ticket*, a tensor whose values mean nothing, stands for the
stages of one call for as long as its storage lives.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from .._compat import UNPACKING_KEEPS_HOOKS, define_op
from .._policy.operators import own_operators
from .loop import Stage, run_backward, run_differentiable_backward, run_forward
from .pieces import PiecewiseStage

# This is a result's width, its dtype, and whether it is made without GEMMs.
ResultKind = tuple[int, torch.dtype, bool]
AnyStage = Stage | PiecewiseStage  # Only the first kind can share a ticket with others.
_stages: "WeakKeyDictionary[UntypedStorage, Sequence[Any]]" = WeakKeyDictionary()


def ticket_for(stages: Sequence[AnyStage], like: Tensor) -> Tensor:
    ticket = like.new_empty(1, dtype=torch.uint8, device="cpu")
    _stages[ticket.untyped_storage()] = stages
    return ticket


def stages_of(ticket: Tensor) -> Sequence[Any]:
    if (stages := _stages.get(ticket.untyped_storage())) is None:
        raise RuntimeError(
            "A hook has replaced what a tiled part saved for backward by a copy. Offload with "
            "Policy(offload=True) instead, or drop `tiles`."
        )
    return stages


class Tiled(torch.autograd.Function):
    """Runs the last of a ticket's stages on `inputs`. Backward runs all of them, from `source`.

    Without a `source` there is one stage. `tensors` are those of all stages.
    """

    @staticmethod
    def forward(
        ctx: Any,
        ticket: Tensor,
        result: ResultKind,
        needs: tuple[bool, ...],
        inputs: Tensor,
        source: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.needs = needs
        ctx.has_source = source is not None
        saved = [inputs if source is None else source, *tensors]
        # Workaround (drop with torch 2.5): unpacking a parameter under saved-tensor hooks clears its hooks.
        ctx.is_differentiable = UNPACKING_KEEPS_HOOKS and not torch.compiler.is_compiling()
        ctx.save_for_backward(
            ticket, *(saved if ctx.is_differentiable else [each.detach() for each in saved])
        )
        values: Tensor = TILED(inputs, ticket, list(tensors), *result)
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        ticket, inputs, *tensors = ctx.saved_tensors
        if torch.compiler.is_compiling():
            found = TILED_BACKWARD(inputs, [ticket], tensors, list(ctx.needs), upstream)
        elif torch.is_grad_enabled():
            if not ctx.is_differentiable:
                raise RuntimeError("A tiled part has a second derivative from torch 2.5, in eager mode.")
            found = run_differentiable_backward(stages_of(ticket), inputs, tensors, ctx.needs, upstream)
        else:
            found = _backward(inputs, [ticket], tensors, ctx.needs, upstream)
        first, *others = [
            found[sum(ctx.needs[:index])] if need else None for index, need in enumerate(ctx.needs)
        ]
        return None, None, None, *((None, first) if ctx.has_source else (first, None)), *others


def _forward(inputs: Tensor, ticket: Tensor, tensors: Sequence[Tensor], *_: object) -> Tensor:
    stage = stages_of(ticket)[-1]
    if isinstance(stage, PiecewiseStage):
        return stage.forward([inputs, *tensors])
    return run_forward(stage, inputs, tensors[len(tensors) - len(stage.names) :])


def _backward(
    inputs: Tensor, tickets: list[Tensor], tensors: Sequence[Tensor], needs: Sequence[bool], upstream: Tensor
) -> list[Tensor]:
    stages = [stage for ticket in tickets for stage in stages_of(ticket)]
    if isinstance(stages[0], PiecewiseStage):
        return stages[0].backward([inputs, *tensors], needs, upstream)
    return run_backward(stages, inputs, tensors, needs, upstream)


TILED = define_op(
    "tiled(Tensor inputs, Tensor ticket, Tensor[] tensors, int width, ScalarType dtype, bool is_light) "
    "-> Tensor",
    _forward,
    lambda inputs, _, __, width, dtype, is_light: inputs.new_empty(*inputs.shape[:-1], width, dtype=dtype),
)
TILED_BACKWARD = define_op(
    "tiled_backward(Tensor inputs, Tensor[] tickets, Tensor[] tensors, bool[] needs, Tensor upstream) "
    "-> Tensor[]",
    _backward,
    lambda inputs, _, tensors, needs, __: [
        each.new_empty(each.shape) for each, need in zip((inputs, *tensors), needs, strict=True) if need
    ],
)
# The tape calls the Python, so that FLOP counters and the memory tracker see what happens inside.
own_operators[TILED] = _forward

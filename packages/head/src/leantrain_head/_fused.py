"""Autograd for a linear head: per-token values with any upstream gradient, and the faster summed loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _engine, _ops
from ._compat import is_traced
from ._settings import Settings
from ._summary import (
    Summary,
    TokenValues,
    cross_entropy,
    cross_entropy_upstream,
    target_weights,
    token_values,
)
from ._sweep import Operands


def fused_values(operands: Operands, settings: Settings) -> tuple[TokenValues, Tensor]:
    """Each token's values and its predicted class. One GEMM now; backward projects again."""
    values, predicted = _Values.apply(*operands, settings, _needs(operands))
    return TokenValues(*values.unbind()), predicted


def fused_loss_sum(operands: Operands, settings: Settings) -> Tensor:
    """The summed cross-entropy. Its gradients are made in the same pass, and backward only scales them."""
    loss: Tensor = _LossSum.apply(*operands, settings, _needs(operands))
    return loss


def _needs(operands: Operands) -> tuple[bool, ...]:
    # Not `ctx.needs_input_grad`, which is true under no_grad as well.
    tensors = operands.hidden, operands.weight, operands.bias
    return tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        settings: Settings,
        needs: tuple[bool, ...],
    ) -> tuple[Tensor, Tensor]:
        operands = Operands(hidden, weight, bias, target, class_weight)
        summary = _ops.forward(operands, settings, (False, False, False))[0]
        ctx.settings, ctx.needs = settings, needs
        ctx.save_for_backward(*operands, summary)
        return torch.stack(list(token_values(summary))), Summary(*summary.unbind()).predicted.long()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return _to_inputs(
            _ops.backward(Operands(*saved[:5]), ctx.settings, ctx.needs, saved[5], upstream), ctx.needs
        )


class _LossSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        settings: Settings,
        needs: tuple[bool, ...],
    ) -> Tensor:
        operands = Operands(hidden, weight, bias, target, class_weight)
        summary, *gradients = _ops.forward(operands, settings, needs)
        ctx.settings, ctx.needs = settings, needs
        if torch.compiler.is_compiling():
            ctx.save_for_backward(*gradients)
        else:
            ctx.gradients, ctx.weight_dtype = gradients, weight.dtype
            ctx.save_for_backward(*operands, summary)
        weights = target_weights(target, class_weight, settings.ignore_index)
        return cross_entropy(token_values(summary), weights, settings).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():
            return _to_inputs([gradient * scale for gradient in ctx.saved_tensors], ctx.needs)
        # Scaled in place and handed over, so that no second weight-sized tensor exists.
        # Another backward through a retained graph has to make them again.
        (hidden, weight, bias), ctx.gradients = ctx.gradients or _remake_gradients(ctx), None
        if ctx.needs[1] and ctx.weight_dtype.itemsize < weight.itemsize and not is_traced(weight):
            engine = _engine.engine_for(weight.device, ctx.settings.dtype)
            weight = engine.narrow(weight, scale, ctx.weight_dtype)
        else:
            weight.mul_(scale)
        return _to_inputs([hidden.mul_(scale), weight, bias.mul_(scale)], ctx.needs)


def _remake_gradients(ctx: Any) -> list[Tensor]:
    *tensors, summary = ctx.saved_tensors
    operands = Operands(*tensors)
    weights = target_weights(operands.target, operands.class_weight, ctx.settings.ignore_index)
    upstream = cross_entropy_upstream(token_values(summary), weights, ctx.settings)
    return _ops.backward(operands, ctx.settings, ctx.needs, summary, torch.stack(upstream))


def _to_inputs(gradients: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """One entry for each argument of `forward`. Autograd casts each gradient to its owner's dtype."""
    return (*[gradients[index] if needs[index] else None for index in range(3)], None, None, None, None)

"""Show the sweeps to autograd.

*Token values* take any upstream gradient, and finish their gradients in backward. The *summed loss* of an
fp32 head makes them in forward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._precision import accumulation_dtype, autocast_as
from .._tiles.settings import Settings, suits_exponentials
from .._tiles.summary import (
    Summary,
    TokenValues,
    cross_entropy,
    target_weights,
    token_values,
    values_of_logits,
)
from .._whole import backward_is_differentiated, differentiable_gradients, note_a_chunked_loss
from . import ops
from .sweep import Operands


def fused_values(operands: Operands, settings: Settings) -> tuple[TokenValues, Tensor]:
    """Return each token's values and its predicted class."""
    # A view keeps the weight's present storage for backward, as `F.linear` does, even if `.data` is swapped.
    operands = Operands(operands.hidden, operands.weight.view_as(operands.weight), *operands[2:])
    *values, predicted = _TokenValuesFunction.apply(*operands, settings, _needs(operands))
    return TokenValues(*values), predicted


def sums_at_once(operands: Operands, settings: Settings) -> bool:
    """Tell whether `fused_loss_sum` takes fewer GEMMs, and needs no wider copy of the weight's gradient."""
    needs_hidden, needs_weight, needs_bias = _needs(operands)
    if needs_weight:
        return operands.weight.dtype == accumulation_dtype(settings.dtype)
    return needs_bias or (needs_hidden and not suits_exponentials(settings))


def fused_loss_sum(operands: Operands, settings: Settings) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy, and the summary.

    Its gradients are made in the same pass, and backward only scales them.
    """
    loss, summary = _LossSumFunction.apply(*operands, settings, _needs(operands))
    return loss, summary.detach()


def _needs(operands: Operands) -> tuple[bool, ...]:
    # Not `ctx.needs_input_grad`, which is true under no_grad as well.
    tensors = operands.hidden, operands.weight, operands.bias
    return tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors)


class _TokenValuesFunction(torch.autograd.Function):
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
    ) -> tuple[Tensor, ...]:
        operands = Operands(hidden, weight, bias, target, class_weight)
        summary = ops.forward(operands, settings, needs)
        ctx.settings = settings
        ctx.needs = needs
        if torch.compiler.is_compiling():
            ctx.save_for_backward(*operands, summary)
        else:
            ctx.save_for_backward(*operands)
            ctx.summary = summary  # Here it is out of reach of hooks that would put a copy in its place.
            ctx.set_materialize_grads(False)
        return *token_values(summary), Summary(*summary.unbind()).predicted.long()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        summary = saved[5] if torch.compiler.is_compiling() else ctx.summary
        upstream = torch.stack([torch.zeros_like(summary[0]) if g is None else g for g in gradients[:4]])
        if backward_is_differentiated():
            return _with_a_graph(ctx, lambda values: torch.stack(list(values)), upstream)
        settings = _for_backward(
            ctx.settings, smoothed=gradients[2] is not None, entropy=gradients[3] is not None
        )
        return _to_inputs(
            ops.backward(Operands(*saved[:5]), settings, ctx.needs, summary, upstream), ctx.needs
        )


def _for_backward(settings: Settings, *, smoothed: bool, entropy: bool) -> Settings:
    """Leave out the values that got no gradient."""
    fields: dict[str, Any] = dict(zip(Settings._fields, settings, strict=True))
    fields["label_smoothing"] = settings.label_smoothing if smoothed else 0.0
    return Settings(**{**fields, "entropy": settings.entropy and entropy, "only_reports": False})


class _LossSumFunction(torch.autograd.Function):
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
        summary, *gradients = ops.at_once(operands, settings, needs)
        ctx.settings = settings
        ctx.needs = needs
        if torch.compiler.is_compiling():
            ctx.save_for_backward(*gradients)
        else:
            ctx.gradients = gradients
            ctx.save_for_backward(*operands)
        weights = target_weights(target, class_weight, settings.ignore_index)
        return cross_entropy(token_values(summary), weights, settings).sum(), summary.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():
            return _to_inputs([gradient * scale for gradient in ctx.saved_tensors], ctx.needs)
        if backward_is_differentiated():
            _, _, _, target, class_weight = ctx.saved_tensors
            weights = target_weights(target, class_weight, ctx.settings.ignore_index)
            return _with_a_graph(
                ctx, lambda values: cross_entropy(values, weights, ctx.settings).sum(), scale
            )
        note_a_chunked_loss()
        # Scaled in place and handed over, so that no second weight-sized tensor exists.
        # Another backward through a retained graph has to make them again.
        gradients = ctx.gradients
        ctx.gradients = None
        gradients = gradients or ops.at_once(Operands(*ctx.saved_tensors), ctx.settings, ctx.needs)[1:]
        return _to_inputs([gradient.mul_(scale) for gradient in gradients], ctx.needs)


def _with_a_graph(
    ctx: Any, result_of: Callable[[TokenValues], Tensor], upstream: Tensor
) -> tuple[Tensor | None, ...]:
    """Do a backward in plain operators, on the full logits."""
    operands = Operands(*ctx.saved_tensors[:5])
    settings = ctx.settings
    if settings.group is not None:
        raise RuntimeError(
            "A loss over a sharded vocabulary has no second derivative. Gather the weight for that step."
        )

    def result(*head: Tensor) -> Tensor:
        with autocast_as(None, operands.hidden.device):
            logits = F.linear(*[tensor.to(settings.dtype) for tensor in head])
            logits = logits.to(accumulation_dtype(settings.dtype)) * settings.scale
            if settings.softcap is not None:
                logits = settings.softcap * torch.tanh(logits / settings.softcap)
            counted = operands.target != settings.ignore_index
            columns = operands.target.where(counted, 0)[:, None]
            values = values_of_logits(logits, columns, operands.class_weight, settings)
            return result_of(TokenValues(*[value.where(counted, 0) for value in values]))

    head = [tensor for tensor in operands[:3] if tensor is not None]
    return _to_inputs(differentiable_gradients(result, head, upstream), ctx.needs)


def _to_inputs(gradients: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Return one gradient for each argument of `forward`.

    Autograd casts each gradient to its owner's dtype.
    """
    return (*[gradients[index] if needs[index] else None for index in range(3)], None, None, None, None)

"""Show the sweeps to autograd and to the compiler.

*Token values* take any upstream gradient, and project again in backward. The *summed loss* makes its
gradients in forward, and is faster. A compiler sees each sweep as one custom op, at any number of tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import define_op, is_traced
from .._precision import accumulation_dtype, autocast_as
from .._tiles import engine
from .._tiles.settings import SETTINGS_SCHEMA, Settings
from .._tiles.summary import (
    SUMMARY_ROWS,
    Summary,
    TokenValues,
    cross_entropy,
    cross_entropy_upstream,
    target_weights,
    token_values,
    values_of_logits,
)
from .._whole import backward_is_differentiated, differentiable_gradients
from .sweep import Operands, empty_gradients, run_backward, run_forward


def fused_values(operands: Operands, settings: Settings) -> tuple[TokenValues, Tensor]:
    """Return each token's values and its predicted class. It takes one GEMM, and backward projects again."""
    # A view keeps the weight's present storage for backward, as `F.linear` does, even if `.data` is swapped.
    operands = Operands(operands.hidden, operands.weight.view_as(operands.weight), *operands[2:])
    values, predicted = _TokenValuesFunction.apply(*operands, settings, _needs(operands))
    return TokenValues(*values.unbind()), predicted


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
    ) -> tuple[Tensor, Tensor]:
        operands = Operands(hidden, weight, bias, target, class_weight)
        summary = _forward_sweep(operands, settings, (False, False, False))[0]
        ctx.settings, ctx.needs = settings, needs
        ctx.save_for_backward(*operands, summary)
        return torch.stack(list(token_values(summary))), Summary(*summary.unbind()).predicted.long()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if backward_is_differentiated():
            return _with_a_graph(ctx, lambda values: torch.stack(list(values)), upstream)
        return _to_inputs(
            _backward_sweep(Operands(*saved[:5]), ctx.settings, ctx.needs, saved[5], upstream), ctx.needs
        )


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
        summary, *gradients = _forward_sweep(operands, settings, needs)
        ctx.settings, ctx.needs = settings, needs
        if torch.compiler.is_compiling():
            ctx.save_for_backward(*gradients)
        else:
            ctx.gradients, ctx.weight_dtype = gradients, weight.dtype
            ctx.save_for_backward(*operands, summary)
        weights = target_weights(target, class_weight, settings.ignore_index)
        return cross_entropy(token_values(summary), weights, settings).sum(), summary.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():
            return _to_inputs([gradient * scale for gradient in ctx.saved_tensors], ctx.needs)
        if backward_is_differentiated():
            _, _, _, target, class_weight, _ = ctx.saved_tensors
            weights = target_weights(target, class_weight, ctx.settings.ignore_index)
            return _with_a_graph(
                ctx, lambda values: cross_entropy(values, weights, ctx.settings).sum(), scale
            )
        # Scaled in place and handed over, so that no second weight-sized tensor exists.
        # Another backward through a retained graph has to make them again.
        (hidden, weight, bias), ctx.gradients = ctx.gradients or _remake_gradients(ctx), None
        if ctx.needs[1] and ctx.weight_dtype.itemsize < weight.itemsize and not is_traced(weight):
            narrow = engine.engine_for(weight.device, ctx.settings.dtype).narrow
            weight = narrow(weight, scale, ctx.weight_dtype)
        else:
            weight.mul_(scale)
        return _to_inputs([hidden.mul_(scale), weight, bias.mul_(scale)], ctx.needs)


def _with_a_graph(
    ctx: Any, result_of: Callable[[TokenValues], Tensor], upstream: Tensor
) -> tuple[Tensor | None, ...]:
    """Do a backward in plain operators, on the full logits."""
    operands, settings = Operands(*ctx.saved_tensors[:5]), ctx.settings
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


def _remake_gradients(ctx: Any) -> list[Tensor]:
    *tensors, summary = ctx.saved_tensors
    operands = Operands(*tensors)
    weights = target_weights(operands.target, operands.class_weight, ctx.settings.ignore_index)
    upstream = cross_entropy_upstream(token_values(summary), weights, ctx.settings)
    return _backward_sweep(operands, ctx.settings, ctx.needs, summary, torch.stack(upstream))


def _to_inputs(gradients: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Return one gradient for each argument of `forward`.

    Autograd casts each gradient to its owner's dtype.
    """
    return (*[gradients[index] if needs[index] else None for index in range(3)], None, None, None, None)


_ARGUMENTS = (
    f"Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, {SETTINGS_SCHEMA}, "
    "bool[] needs"
)


def _forward_sweep(operands: Operands, settings: Settings, needs: Sequence[bool]) -> list[Tensor]:
    # Eager calls skip the op, so that FLOP counters and other dispatch modes see the GEMMs.
    if is_traced(operands.hidden):
        return list(_forward_op(*operands, *settings, list(needs)))
    return run_forward(operands, settings, needs)


def _backward_sweep(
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

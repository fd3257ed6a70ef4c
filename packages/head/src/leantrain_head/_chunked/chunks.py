"""Apply a row-wise function to formulas, one *chunk* of tokens at a time, and again in backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.prediction import rounds_of
from .._compat import is_ordinary, is_traced
from .._precision import accumulate, accumulation_dtype, autocast_as, autocast_dtype
from .._tiling import byte_limit
from .._whole import backward_is_differentiated, differentiable_gradients, note_a_chunked_loss
from .formula import Evaluator, Formula, Node

# A graph unrolls the loop, so there the number of chunks may not depend on the number of tokens.
_TRACED_CHUNKS = 8


def map_chunks(
    function: Callable[..., Tensor],
    formulas: Sequence[Formula],
    chunk_bytes: int | None,
    *,
    counted: Tensor | None = None,
    temporaries: int = 2,
) -> Tensor:
    """Apply `function` to the formulas' values, which it gets as ``(some tokens, classes)`` matrices.

    Args:
        counted: a mask of the tokens to compute, or outside a graph their positions. Others give zero.
        temporaries: how many matrices of that size `function` holds at once, with its backward.
    """
    token_shape = formulas[0].shape[:-1]
    flat = [_flatten(formula) for formula in formulas]
    mask = None if counted is None else counted.reshape(-1)
    result: Tensor
    if is_traced(flat[0].inputs[0]):
        result = _map_traced(function, flat, mask)
    else:
        loop = _ChunkLoop(function, flat, chunk_bytes, mask, temporaries)
        inputs = [tensor for formula in flat for tensor in formula.inputs]
        result = _Recomputed.apply(loop, *inputs, *loop.trainable)
    return result.reshape((*token_shape, *result.shape[1:]))


def formula_gradients(formula: Formula, upstream: Tensor, chunk_bytes: int | None) -> list[Tensor | None]:
    """Turn the gradient of a formula's values into those of its inputs and `trainable_tensors`."""
    with torch.enable_grad():
        flat = _flatten(formula)
    loop = _ChunkLoop(lambda logits: logits, [flat], chunk_bytes)
    gradients = loop.backward(flat.inputs, upstream.reshape(flat.shape))
    shapes = [tensor.shape for tensor in (*formula.inputs, *loop.trainable)]
    return [None if g is None else g.reshape(shape) for g, shape in zip(gradients, shapes, strict=True)]


def trainable_tensors(formulas: Sequence[Formula]) -> list[Tensor]:
    return list({id(tensor): tensor for formula in formulas for tensor in formula.root.trainable()}.values())


def _flatten(formula: Formula) -> Formula:
    return formula.with_inputs([tensor.reshape(-1, tensor.shape[-1]) for tensor in formula.inputs])


def _map_traced(function: Callable[..., Tensor], formulas: Sequence[Formula], mask: Tensor | None) -> Tensor:
    from torch.utils.checkpoint import checkpoint  # This is slow to import on older releases.

    tokens = formulas[0].shape[0]
    size = tokens // _TRACED_CHUNKS + 2  # The size is never 0 or 1, on which the compiler would specialise.

    def run(rows: Tensor) -> Tensor:
        return function(*[f.with_inputs([t[rows] for t in f.inputs]).evaluate() for f in formulas])

    positions = torch.arange(_TRACED_CHUNKS * size, device=formulas[0].device)
    chunks = positions.clamp(max=tokens - 1).view(_TRACED_CHUNKS, size).unbind()
    padded = torch.cat([checkpoint(run, rows, use_reentrant=False) for rows in chunks])
    result: Tensor = padded[torch.arange(tokens, device=padded.device)]
    return result if mask is None else result.where(mask.view(-1, *[1] * (result.ndim - 1)), 0)


class _ChunkLoop:
    """Runs forward and backward of `map_chunks`, on formulas with one token dimension.

    It keeps none of their inputs, so that autograd decides how long those live.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        formulas: Sequence[Formula],
        chunk_bytes: int | None,
        counted: Tensor | None = None,
        temporaries: int = 0,
    ) -> None:
        self.function = function
        self.roots = [(formula.root, formula.device) for formula in formulas]
        self.tokens = formulas[0].shape[0]
        self.device = formulas[0].device
        self.autocast = autocast_dtype(self.device)
        self.input_needs = [tensor.requires_grad for formula in formulas for tensor in formula.inputs]
        self.trainable = trainable_tensors(formulas)
        self.operands = [t for formula in formulas for t in formula.root.operands() if is_ordinary(t)]
        # Of the present storages, as plain autograd would save them, and without the tensors' hooks.
        self.aliases = {id(tensor): tensor.detach() for tensor in (*self.operands, *self.trainable)}

        matrices = temporaries + max(formula.root.count() for formula in formulas)
        row_bytes = matrices * formulas[0].classes * accumulation_dtype(formulas[0].dtype).itemsize
        rows = torch.arange(self.tokens, device=self.device) if counted is None else counted
        rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        self.chunks = rounds_of(
            rows.split(max(1, byte_limit(chunk_bytes, self.device) // row_bytes)), self.device
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        result = None
        for rows in self.chunks:
            part = self._run(Evaluator(), _select(inputs, rows))
            if result is None:
                result = part.new_zeros(self.tokens, *part.shape[1:])
            result[rows] = part
        assert result is not None  # Even no tokens split into one, empty, chunk.
        return result

    def backward(self, inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor | None]:
        """Return the gradients of the inputs, then of `trainable`."""
        if backward_is_differentiated():
            return differentiable_gradients(self._whole, [*inputs, *self.trainable], upstream)
        totals = {i: torch.zeros_like(inputs[i]) for i, needed in enumerate(self.input_needs) if needed}
        evaluator = _AccumulatingEvaluator(self.trainable, self.aliases)
        for rows in self.chunks:
            selected = _select(inputs, rows)
            wanted = [selected[i].requires_grad_() for i in totals]
            with torch.enable_grad():
                part = self._run(evaluator, selected)
            gradients = evaluator.backward(part, upstream[rows], wanted)
            for total, gradient in zip(totals.values(), gradients, strict=True):
                if gradient is not None:
                    total[rows.to(total.device)] = gradient
        return [*(totals.get(i) for i in range(len(inputs))), *evaluator.totals.values()]

    def _whole(self, *tensors: Tensor) -> Tensor:
        rows = torch.cat(list(self.chunks))
        count = len(self.input_needs)
        evaluator = Evaluator(dict(zip(map(id, self.trainable), tensors[count:], strict=True)))
        part = self._run(evaluator, [tensor[rows.to(tensor.device)] for tensor in tensors[:count]])
        return part.new_zeros(self.tokens, *part.shape[1:]).index_copy(0, rows, part)

    def _run(self, evaluator: Evaluator, inputs: list[Tensor]) -> Tensor:
        note_a_chunked_loss()
        remaining = iter(inputs)
        values = [evaluator.run(root, remaining, device) for root, device in self.roots]
        with autocast_as(self.autocast, self.device):
            return self.function(*values)


def _select(inputs: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [tensor.detach()[rows.to(tensor.device)] for tensor in inputs]


class _AccumulatingEvaluator(Evaluator):
    """Sums the gradients of `trainable` over chunks in fp32; those of linear weights without a temporary."""

    def __init__(self, trainable: list[Tensor], aliases: dict[int, Tensor]) -> None:
        self.totals = {id(t): t.new_zeros(t.shape, dtype=accumulation_dtype(t.dtype)) for t in trainable}
        self.aliases = aliases
        self.leaves = {key: aliases[key].detach().requires_grad_() for key in self.totals}
        super().__init__(aliases | self.leaves)
        self.projections: list[tuple[Tensor, Tensor, Tensor]] = []  # (output, input, the weight's total)

    def apply(self, node: Node, args: list[Any]) -> Tensor:
        if node.name != "linear" or id(args[1]) not in self.totals or not torch.is_grad_enabled():
            return super().apply(node, args)
        result = super().apply(node, [args[0], self.aliases[id(args[1])], *args[2:]])
        self.projections.append((result.requires_grad_(), args[0], self.totals[id(args[1])]))
        return result

    def backward(self, output: Tensor, upstream: Tensor, inputs: list[Tensor]) -> list[Tensor | None]:
        """Add this chunk's share to the totals, and return the gradients of `inputs`."""
        projections = self.projections
        self.projections = []
        if not output.requires_grad:
            return [None] * len(inputs)
        by = [*self.leaves.values(), *(result for result, _, _ in projections), *inputs]
        gradients = iter(torch.autograd.grad(output, by, upstream, allow_unused=True))
        for total, gradient in zip(self.totals.values(), gradients, strict=False):
            if gradient is not None:
                total += gradient
        for (_, hidden, total), gradient in zip(projections, gradients, strict=False):
            if gradient is not None:
                accumulate(total, gradient.T, hidden.to(gradient.dtype), first=False)
        return list(gradients)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: _ChunkLoop, *tensors: Tensor) -> Tensor:
        ctx.loop = loop
        # The operands too, so that autograd refuses one that is edited meanwhile.
        ctx.save_for_backward(*tensors, *[tensor for tensor in loop.operands if not tensor.is_inference()])
        return loop.forward(tensors[: len(loop.input_needs)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.loop.backward(ctx.saved_tensors[: len(ctx.loop.input_needs)], upstream)

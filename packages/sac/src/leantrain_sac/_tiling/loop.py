"""Loop over the tiles, forward and backward. A *stage* is one part as it was when it was called."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.prediction import rounds_of
from .pieces import PiecewiseStage, autocasting
from .replicas import replica_of

GEMMS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Stage(NamedTuple):
    replica: nn.Module  # The replica lacks its tensors.
    names: tuple[str, ...]  # These are the names of those tensors.
    autocast: torch.dtype | None
    tiles: int
    idle_gemms: frozenset[int]  # No gradient reads the results of these, as of an MLP's last GEMM.

    def bound_to(self, tensors: Sequence[Tensor]) -> nn.Module:
        return replica_of(self.replica, dict(zip(self.names, tensors, strict=True)))

    def call(self, bound: nn.Module, inputs: Tensor) -> Tensor:
        with autocasting(inputs.device, self.autocast):
            result: Tensor = bound.forward(inputs)
        return result


class SkippingGemms(_compat.UnguardedDispatchMode):
    """Counts GEMMs, and leaves some out. Their results may hold anything."""

    def __init__(self, skipped: frozenset[int]) -> None:
        super().__init__()
        self.count = 0
        self._skipped = skipped

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op in GEMMS:
            self.count += 1
            if self.count - 1 in self._skipped:
                return args[-1].new_empty(args[-2].shape[0], args[-1].shape[1])
        return op(*args, **(kwargs or {}))


def run_forward(stage: Stage, inputs: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    with _compat.as_at_the_top_level(), torch.no_grad():
        bound = stage.bound_to(tensors)
        rows = _as_rows(inputs.detach())
        result = None
        for tile in _tiles(rows, stage.tiles):
            values = stage.call(bound, _as_input(rows[tile], inputs.ndim))
            if result is None:
                result = values.new_empty(*inputs.shape[:-1], values.shape[-1])
            _as_rows(result)[tile] = _as_rows(values)
    assert result is not None
    return result


def run_backward(
    stages: Sequence[Stage],
    inputs: Tensor,
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor]:
    """Return the gradients of stages that follow one another: those of `inputs` and `tensors` in `needs`."""
    with _compat.as_at_the_top_level(), torch.no_grad():
        leaves = [each.detach().requires_grad_(need) for each, need in zip(tensors, needs[1:], strict=True)]
        remaining = iter(leaves)
        modules = [stage.bound_to([next(remaining) for _ in stage.names]) for stage in stages]
        trained = [leaf for leaf in leaves if leaf.requires_grad]
        # Adding up tiles in 16 bits would lose a bit of precision each time that their number is quadrupled.
        totals = [
            each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, torch.float32))
            for each in trained
        ]
        rows = _as_rows(inputs.detach())
        upstream = _as_rows(upstream.detach())
        of_inputs = [inputs.new_empty(inputs.shape)] if needs[0] else []
        for tile in _tiles(rows, stages[-1].tiles):
            with torch.enable_grad():
                start = values = _as_input(rows[tile].requires_grad_(needs[0]), inputs.ndim)
                for stage, module in zip(stages, modules, strict=True):
                    skips = stage is stages[-1] and stage.idle_gemms
                    with SkippingGemms(stage.idle_gemms) if skips else nullcontext():
                        values = stage.call(module, values)
            found = torch.autograd.grad(
                values, [*trained, *[start] * needs[0]], upstream[tile].view_as(values)
            )
            for total, gradient in zip(totals, found, strict=False):
                total.add_(gradient)
            for whole in of_inputs:
                _as_rows(whole)[tile] = _as_rows(found[-1])
            del found, values
        return of_inputs + [totals.pop(0).to(leaf.dtype) for leaf in trained]


def run_differentiable_backward(
    stages: Sequence[Stage | PiecewiseStage],
    inputs: Tensor,
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor]:
    """Do the same for `create_graph`. That keeps all results anyway, so it takes no tiles."""
    # An alias of each tensor receives only this call's part of a gradient, and runs none of its hooks.
    aliases = [
        each.view_as(each) if need else each for each, need in zip((inputs, *tensors), needs, strict=True)
    ]
    remaining = iter(aliases)
    values = next(remaining)
    for stage in stages:
        if isinstance(stage, PiecewiseStage):
            values = stage.result(aliases)
        else:
            values = stage.call(stage.bound_to([next(remaining) for _ in stage.names]), values)
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
    return list(torch.autograd.grad(values, wanted, upstream, create_graph=True, materialize_grads=True))


def _tiles(rows: Tensor, most: int) -> Iterator[slice]:
    tokens = len(rows)
    size = max(1, -(-tokens // most))
    size += -size % 64 if size > 256 else 0
    return (slice(start, start + size) for start in rounds_of(range(0, max(1, tokens), size), rows.device))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _as_input(rows: Tensor, ndim: int) -> Tensor:
    return rows.view(*[1] * (ndim - 2), *rows.shape)

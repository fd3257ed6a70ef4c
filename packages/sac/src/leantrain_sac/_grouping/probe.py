"""Establish that the rows of a batch do not meet in a holder, by comparing two rows with each one alone."""

import gc
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._policy.operators import tensors_in
from .._tiling.probe import leaves_behind, nodes_behind
from .._tiling.replicas import state_of
from .rows import Dims, Unsplittable, doubled_dim, rows_of
from .states import RandomStates, saving_nothing
from .trace import HAS_A_CAPACITY, LongSlices, RowTrace, Source
from .trees import Tree, is_a_cache
from .trials import HolderCall, run, trial

_MEET = "lets one row of the batch change another's result"


class Split(NamedTuple):
    """Says where the rows lie in a holder's inputs and outputs."""

    inputs: Dims
    outputs: Dims
    is_random: bool
    # Other outputs are computed from these, as from the hidden states of early layers.
    inner: tuple[int, ...]


class _Run(NamedTuple):
    outputs: list[Tensor]
    others: str  # This describes all of the result but its tensors.
    hidden: torch.Size  # This is the shape of the first block's input.
    choices: list[int]
    is_random: bool
    tosses_a_coin: bool
    inner: tuple[int, ...]


def check_the_modules(holder: nn.Module) -> None:
    """Rule out what can be told without a trial."""
    for path, module in holder.named_modules():
        if isinstance(module, _compat.BatchNorm) and (module.training or module.running_mean is None):
            raise Unsplittable(f"has batch normalisation in {path}, whose statistics come from all rows")
        if any(
            "capacity" in name and type(each) in (int, float) and each > 0
            for name, each in vars(module).items()
        ):
            raise Unsplittable(HAS_A_CAPACITY)
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise Unsplittable("has layers that are not initialised yet")
    if not _compat.is_whole_or_under_fsdp2(holder):
        raise Unsplittable("is sharded in another way than by FSDP2 units that lie wholly inside it")


def probe(call: HolderCall, dims: Dims) -> Split:
    """Return where the rows lie, or raise `Unsplittable`."""
    # In full precision, weaker mixing stands out from rounding.
    with trial(call, with_hooks=True), _compat.autocast_disabled():
        first = _run(call, dims, range(1), fills_caches=True)
        random = RandomStates(())
        state = state_of(call.module, 0)
        second = _run(call, dims, range(1, 2))
        if state_of(call.module, 0) != state:
            raise Unsplittable("changes its state on each call")
        if not random.are_unchanged_outside_torch():
            raise Unsplittable(
                "draws from Python's or NumPy's generator, on which its mixing of rows may depend"
            )
        both = _run(call, dims, range(2))
        outputs = _dims_of_the_outputs(first, both)
        _compare(first, both, range(1), outputs, HAS_A_CAPACITY if both.choices else _MEET)
        _compare(second, both, range(1, 2), outputs, HAS_A_CAPACITY if both.choices else _MEET)
        if set(first.choices) != set(both.choices):
            raise Unsplittable(HAS_A_CAPACITY)

        for coin in (0.0, 0.999) if both.tosses_a_coin else ():
            alone, together = (_run(call, dims, rows, coin=coin) for rows in (range(1, 2), range(2)))
            _compare(alone, together, range(1, 2), _dims_of_the_outputs(alone, together), _MEET)

        # A NaN shows mixing that is too weak to stand out, or that a weight of zero still hides.
        if (hidden_dim := doubled_dim(first.hidden, both.hidden)) is None:
            raise Unsplittable("gives its blocks a tensor that has no dimension for the rows")
        if both.choices:
            second = _run(call, dims, range(1, 2), crowds_experts=True)
        both = _run(call, dims, range(2), crowds_experts=True, spoiled_dim=hidden_dim)
        _compare(second, both, range(1, 2), outputs, HAS_A_CAPACITY if both.choices else _MEET)
    return Split(dims, outputs, both.is_random, both.inner)


def _run(
    call: HolderCall,
    dims: Dims,
    rows: range,
    *,
    fills_caches: bool = False,
    crowds_experts: bool = False,
    spoiled_dim: int | None = None,
    coin: float = 0.5,
) -> _Run:
    """Run some rows. With `spoiled_dim`, the first block gets NaN for the first of them."""
    inputs = call.inputs_for(dims, rows)
    trace = RowTrace(inputs, keeps_kernels=False, crowds_experts=crowds_experts, coin=coin)
    shapes: list[torch.Size] = []

    def before_a_block(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        shapes.append(hidden.shape)
        if spoiled_dim is None or len(shapes) > 1 or not hidden.is_floating_point():
            return None
        spoiled = hidden.clone()
        rows_of(spoiled, spoiled_dim, range(1), len(rows)).fill_(math.nan)
        return _compat.tree_map_only(Tensor, lambda each: spoiled if each is hidden else each, (args, kwargs))

    hooks = [block.register_forward_pre_hook(before_a_block, with_kwargs=True) for block in call.blocks]
    with LongSlices(trace), trace, saving_nothing():
        results = run(call.forward, call.arguments.skeleton, inputs)
    for hook in hooks:
        hook.remove()
    _check_the_results(results, [*inputs, *call.module.parameters()], trace)
    outputs = [each.detach().clone() for each in results.tensors[len(inputs) :]]
    others = repr(results.skeleton)
    inner = _inner_outputs(results.tensors[len(inputs) :])
    del results
    if not fills_caches and _has_left_something(trace):
        raise Unsplittable("keeps a tensor of each call, as a hook that collects features or losses does")
    return _Run(
        outputs,
        others,
        (*shapes, torch.Size())[0],
        trace.choices,
        trace.is_random,
        trace.tosses_a_coin,
        inner,
    )


def _check_the_results(results: Tree, own: list[Tensor], trace: RowTrace) -> None:
    for item in results.objects:
        if not is_a_cache(item):
            raise Unsplittable(f"returns a {type(item).__name__}, which cannot be put together from groups")
    if not all(map(_compat.is_ordinary, results.tensors)):
        raise Unsplittable("returns a special kind of tensor, which cannot be put together from groups")
    if not all(map(trace.is_new, leaves_behind(results.tensors) - set(own))):
        raise Unsplittable("trains a tensor that is neither its input nor its parameter")


def _inner_outputs(outputs: list[Tensor]) -> tuple[int, ...]:
    behind = nodes_behind(
        [node for each in outputs if each.grad_fn for node, _ in each.grad_fn.next_functions]
    )
    return tuple(index for index, output in enumerate(outputs) if output.grad_fn in behind)


def _has_left_something(trace: RowTrace) -> bool:
    def is_left() -> bool:
        return any(source >= Source.ROUTING for source in trace.made.values())

    return is_left() and (gc.collect(), is_left())[1]


def _dims_of_the_outputs(one: _Run, both: _Run) -> Dims:
    dims = tuple(doubled_dim(a.shape, b.shape) for a, b in zip(one.outputs, both.outputs, strict=False))
    if one.others != both.others or None in dims:
        raise Unsplittable("returns something for the batch as a whole, such as a loss")
    return dims


def _compare(alone: _Run, both: _Run, rows: range, dims: Dims, reason: str) -> None:
    for expected, output, dim in zip(alone.outputs, both.outputs, dims, strict=True):
        if expected.is_meta:
            continue  # Only the first real batch can tell.
        actual = rows_of(output, dim, rows, 2)
        tolerance = torch.finfo(actual.dtype).eps ** 0.5 if actual.is_floating_point() else 0
        a, b = (each.float().nan_to_num(0, 0, 0) for each in (actual, expected))
        if (
            a.shape != b.shape
            or not actual.isnan().equal(expected.isnan())
            or (a - b).norm() > tolerance * b.norm()
        ):
            raise Unsplittable(reason)

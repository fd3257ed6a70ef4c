"""Measure what one row takes in a holder, for a prediction of any number of them."""

import math
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from .._blocks.block import Attachment, follow
from .._policy import Policy
from .._policy.operators import tensors_in
from .rows import Dims, Unsplittable
from .trace import RowTrace, Source
from .trials import HolderCall, run, trial


class BlockCall(NamedTuple):
    block: int  # This counts among the holder's blocks.
    input: int
    saved: int  # Plain autograd keeps so much for its backward.


class RowMemory(NamedTuple):
    """Holds bytes for each row, unless a comment says otherwise."""

    calls: tuple[BlockCall, ...]
    outside: int  # This is saved outside the blocks, as by embeddings.
    largest: int  # This is the largest tensor.
    kept: int  # These are the holder's outputs, and the gradients of its inputs.
    fixed: int  # Any number of rows needs this once: weights in another precision, say.
    shape: tuple[int, ...]  # This is the shape of the first block's input.
    flops: int

    @property
    def tokens(self) -> int:
        return math.prod(self.shape) // self.shape[-1 if len(self.shape) < 4 else 1]

    def scaled(self, factor: float) -> "RowMemory":
        def scale(size: int) -> int:
            return math.ceil(factor * size)

        calls = tuple(BlockCall(each.block, scale(each.input), scale(each.saved)) for each in self.calls)
        outside, largest, kept = map(scale, (self.outside, self.largest, self.kept))
        return RowMemory(calls, outside, largest, kept, self.fixed, self.shape, scale(self.flops))


def measure_a_row(call: HolderCall, dims: Dims) -> RowMemory:
    """Run a forward pass that keeps nothing, and count what it would have kept."""
    inputs = call.inputs_for(dims, range(1))
    trace = RowTrace(inputs, keeps_kernels=True, crowds_experts=False)
    counter = _SavedBytes(trace, call.blocks)
    with trial(call, with_hooks=False):
        for block in call.blocks:
            block.register_forward_pre_hook(counter.begin, with_kwargs=True)
            block.register_forward_hook(counter.end)
        with trace, torch.autograd.graph.saved_tensors_hooks(counter.count, lambda nothing: nothing):
            results = run(call.forward, call.arguments.skeleton, inputs)
    if not counter.calls:
        raise Unsplittable("calls none of the blocks")
    kept = [*results.tensors[len(inputs) :], *(each for each in inputs if each.requires_grad)]
    return RowMemory(
        tuple(counter.calls),
        counter.total - sum(each.saved for each in counter.calls),
        max(size for source, size in trace.largest.items() if source is not Source.WEIGHTS),
        sum(tensor.numel() * tensor.itemsize for tensor in kept),
        counter.of_weights + trace.largest[Source.WEIGHTS],
        counter.shape,
        trace.flops,
    )


def measure_its_peak(call: HolderCall, dims: Dims, policy: Policy) -> int:
    """Return what one row takes with this policy on each block, apart from the weights' gradients."""
    inputs = call.inputs_for(dims, range(1))
    trace = RowTrace(inputs, keeps_kernels=True, crowds_experts=False)
    starts: list[Tensor] = []

    def note_the_start(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not starts:
            starts.append(tensors_in((args, kwargs))[0].requires_grad_())

    with trial(call, with_hooks=False):
        for block in call.blocks:
            block.register_forward_pre_hook(note_the_start, with_kwargs=True)
            follow(block, Attachment(policy, planned=True))
        with trace:
            results = run(call.forward, call.arguments.skeleton, inputs).tensors[len(inputs) :]
            # A sum stands in for the loss, so that the outputs are freed as they would be there.
            loss = sum(each.sum() for each in results if each.requires_grad)
            del results
            if isinstance(loss, Tensor):
                torch.autograd.grad(loss, starts, allow_unused=True)
    return trace.peak


class _SavedBytes:
    """Sums what autograd would save, block by block."""

    def __init__(self, trace: RowTrace, blocks: list[nn.Module]) -> None:
        self.calls: list[BlockCall] = []
        self.total = 0
        self.of_weights = 0
        self.shape: tuple[int, ...] = ()
        self._trace = trace
        self._blocks = blocks
        self._seen: WeakSet[UntypedStorage] = WeakSet()
        self._input = 0
        self._before = 0

    def count(self, tensor: Tensor) -> None:
        is_new = self._trace.is_new(tensor) and tensor.untyped_storage() not in self._seen
        if is_new:
            self._seen.add(storage := tensor.untyped_storage())
            if self._trace.source_of(tensor) is Source.WEIGHTS:
                self.of_weights += storage.nbytes()
            else:
                self.total += storage.nbytes()

    def begin(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        first = tensors_in((args, kwargs))[0]
        self.shape = self.shape or tuple(first.shape)
        self._input = first.numel() * first.itemsize
        self._before = self.total

    def end(self, block: nn.Module, *_: object) -> None:
        self.calls.append(BlockCall(self._blocks.index(block), self._input, self.total - self._before))

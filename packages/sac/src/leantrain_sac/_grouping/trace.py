"""Follow the operators of a trial on a row or two, and stop at one that rules groups out."""

import enum
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._eager.call_log import gemm_flops
from .._memory.storages import StorageCounter
from .._policy.operators import OpTraits, argument, draws_random_numbers, tensors_in, traits_of
from .rows import Unsplittable

aten = torch.ops.aten
_ROUTERS = (aten.topk.default, aten.sort.default, aten.sort.stable, aten.max.dim, aten.argmax.default)
_LIMITS = (aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar)
HAS_A_CAPACITY = "has experts with a capacity, for which the rows compete"


class Source(enum.IntEnum):
    """Says what a tensor's values follow from."""

    WEIGHTS = 0  # This also stands for anything else that is older than the trial.
    SHAPES = 1
    ROUTING = 2  # These are a router's indices, and all that is made of them alone.
    QUEUE = 3  # These count the tokens that have been routed so far.
    ROWS = 4


class RowTrace(_compat.UnguardedDispatchMode):
    """Notes the source of each new tensor. Random numbers become constants, so that trials are comparable.

    Args:
        keeps_kernels: attention keeps its dropout, as it must where its memory is of interest.
        crowds_experts: all tokens go to the same experts, which shows whether those have a capacity.
        coin: what a single random number comes out as. The code may branch on it.
    """

    def __init__(
        self, inputs: Sequence[Tensor], *, keeps_kernels: bool, crowds_experts: bool, coin: float = 0.5
    ) -> None:
        super().__init__()
        self.made: WeakKeyDictionary[UntypedStorage, Source] = WeakKeyDictionary()
        self.largest = dict.fromkeys(Source, 0)
        self.peak = 0  # This leaves out what follows from the weights alone.
        self.flops = 0
        self.is_random = False
        self.tosses_a_coin = False
        self._coin = coin
        self.choices: list[int] = []  # Each router has picked so many.
        self._given = {tensor.untyped_storage() for tensor in inputs}
        self._alive = StorageCounter(inputs[0].device)
        self._keeps_kernels = keeps_kernels
        self._crowds_experts = crowds_experts

    def is_new(self, tensor: Tensor) -> bool:
        return _compat.has_plain_storage(tensor) and tensor.untyped_storage() in self.made

    def source_of(self, tensor: Tensor) -> Source:
        if not _compat.has_plain_storage(tensor):
            return Source.WEIGHTS
        storage = tensor.untyped_storage()
        return Source.ROWS if storage in self._given else self.made.get(storage, Source.WEIGHTS)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        traits = traits_of(op)
        inputs = tensors_in((args, kwargs))
        source = max(map(self.source_of, inputs), default=Source.SHAPES)
        written = self._check_the_effects(traits, args, kwargs)
        if op in _LIMITS and source is Source.QUEUE and args[1] > 1:
            raise Unsplittable(HAS_A_CAPACITY)  # It may lie beyond what the trial's few tokens can reach.
        is_random = torch.Tag.nondeterministic_seeded in op.tags and draws_random_numbers(
            traits, args, kwargs
        )
        self.is_random |= is_random
        if op is _compat.TO_COPY and self._crowds_experts and args[0].is_floating_point():
            # A trial's NaN must not become an index, which on a GPU would end the process.
            is_index = not (kwargs.get("dtype") or args[0].dtype).is_floating_point
            args = [args[0].nan_to_num()] if is_index else args
        result = self._without_chance(traits, args, kwargs) if is_random else op(*args, **kwargs)

        outputs = [tensor for tensor in tensors_in(result) if _compat.has_plain_storage(tensor)]
        known = {tensor.untyped_storage() for tensor in inputs if _compat.has_plain_storage(tensor)}
        if op is aten.cumsum.default and source is Source.ROUTING:
            source = Source.QUEUE
        if op is aten.mm.default and _compat.is_in_backward() and not args[0].is_contiguous():
            source = Source.WEIGHTS  # This product sums over the tokens, and so is a weight's gradient.
        if op is aten.lift_fresh.default:  # This one hands on a new tensor from Python's numbers.
            written = outputs
        for tensor in (*written, *(each for each in outputs if each.untyped_storage() not in known)):
            self.made[tensor.untyped_storage()] = source
            self.largest[source] = max(self.largest[source], tensor.untyped_storage().nbytes())
            if source is not Source.WEIGHTS:
                self._alive.add([tensor.untyped_storage()])
        self.peak = max(self.peak, self._alive.total)
        if op in _ROUTERS and source is Source.ROWS and args[0].is_floating_point() and args[0].ndim > 1:
            self._route(traits, args, kwargs, outputs[-1])
        self.flops += gemm_flops(op, inputs, outputs)
        return result

    def _check_the_effects(self, traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """Return the tensors to which an operator is about to write."""
        if traits.is_collective:
            raise Unsplittable("runs collectives of its own, which the other ranks would wait for")
        if argument(traits, "generator", args, kwargs) is not None or traits.has_hidden_state:
            raise Unsplittable("draws random numbers that cannot be drawn again")
        if traits.is_view or argument(traits, "training", args, kwargs) is False or _compat.is_in_backward():
            return []
        written = tensors_in([argument(traits, name, args, kwargs) for name in traits.writes])
        if not all(map(self.is_new, written)):
            raise Unsplittable("writes to its input or its state")
        return written

    def _without_chance(self, traits: OpTraits, args: Any, kwargs: dict[str, Any]) -> Any:
        rate = "p" if traits.op is aten.native_dropout.default else "dropout_p"
        if rate not in traits.arguments:
            drawn = traits.op(*args, **kwargs)
            if drawn.numel() == 1 and drawn.is_floating_point() and "bernoulli" not in traits.name:
                self.tosses_a_coin = True
                return drawn.fill_(self._coin)
            # Dropout then keeps everything, and so does a test of a uniform number against a small rate.
            return drawn.fill_(1 if "bernoulli" in traits.name else 0.5 if drawn.is_floating_point() else 0)
        if self._keeps_kernels:
            return traits.op(*args, **kwargs)
        named = dict(zip(traits.arguments, args, strict=False)) | kwargs
        return traits.op(**named | {rate: 0.0})

    def _route(self, traits: OpTraits, args: Any, kwargs: dict[str, Any], indices: Tensor) -> None:
        self.made[indices.untyped_storage()] = Source.ROUTING
        count = argument(traits, "k", args, kwargs)
        self.choices.append(count or 0)
        dim = argument(traits, "dim", args, kwargs)
        if self._crowds_experts and dim in (None, -1, args[0].ndim - 1):
            is_ordered = traits.op in _ROUTERS[:3]
            indices.copy_(torch.arange(indices.shape[-1] if is_ordered else 1, device=indices.device))


class LongSlices(TorchFunctionMode):
    """Looks for a slice that would cut a longer list of routed tokens short. That runs no operator."""

    def __init__(self, trace: RowTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.__getitem__ and self._trace.source_of(args[0]) is Source.ROUTING:
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if isinstance(first, slice) and type(first.stop) is int and first.stop > len(args[0]):
                raise Unsplittable(HAS_A_CAPACITY)
        return function(*args, **(kwargs or {}))

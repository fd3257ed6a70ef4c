"""Trace a part on fake tensors, for a few tokens and for millions, and rule out what no numbers could."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._policy.operators import OpTraits, argument, draws_random_numbers, tensors_in, traits_of
from .loop import GEMMS, Stage
from .replicas import state_of, tensor_at, tensor_names

SHORT = 7
_LONG = 2**21 + 7
_KNOW_THEIR_PLACE = ("cumsum", "cumprod", "cummax", "cummin", "arange", "linspace")


class Unfit(Exception):
    """A part must not be tiled. The text completes a sentence that begins with its name."""


class Traced(NamedTuple):
    width: int  # This is the width of the result.
    dtype: torch.dtype
    saved: float  # This is the bytes that it would save for backward, over those of its input.
    largest: float  # This is the same ratio for the largest tensor that it makes.
    gemms: int
    idle_gemms: frozenset[int]  # Nothing that backward reads follows from these.


class _Step(NamedTuple):
    op: str
    numbers: tuple[Any, ...]
    size: int  # This is the bytes that it makes, or minus those that it views.


class _Trace(_compat.UnguardedDispatchMode):
    """Lists a part's operators, and stops at one that rules tiling out."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.gemms = 0
        self.read_in_backward = set[int]()
        # Each storage that the part has made, with the GEMMs that it follows from.
        self.made: WeakKeyDictionary[UntypedStorage, set[int]] = WeakKeyDictionary()

    def pack(self, tensor: Tensor) -> Tensor:
        self.read_in_backward |= self.made.get(tensor.untyped_storage(), set())
        return tensor.detach()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        traits = traits_of(op)
        written = check_the_operator(traits, args, kwargs, self.made)
        result = op(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        outputs = tensors_in(result)
        # No trial can show that a router has no capacity, since that may lie beyond the trial's length.
        makes_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in outputs)
        if makes_indices or any(word in traits.name for word in _KNOW_THEIR_PLACE):
            raise Unfit("routes or numbers its tokens")

        known = [tensor.untyped_storage() for tensor in inputs]
        gemms = set[int]().union(*(self.made.get(storage, ()) for storage in known))
        if op in GEMMS:
            gemms.add(self.gemms)
            self.gemms += 1
        new = [tensor for tensor in outputs if tensor.untyped_storage() not in known]
        self.made.update({tensor.untyped_storage(): gemms for tensor in (*new, *written)})
        if outputs:
            # Shapes come as lists, and the bounds of a view show in its size.
            numbers = [item for item in (*args, *kwargs.values()) if isinstance(item, int | float)]
            with _compat.without_modes():
                constants = [each.tolist() for each in inputs if type(each) is Tensor and each.numel() == 1]
            size = sum(tensor.nbytes for tensor in new) or -outputs[0].nbytes
            self.steps.append(_Step(traits.name, (*numbers * (not traits.is_view), *constants), size))
        return result


def check_the_operator(
    traits: OpTraits, args: Any, kwargs: dict[str, Any], made: Container[UntypedStorage]
) -> list[Tensor]:
    """Raise if an operator may not run for each tile, and again in backward. Return what it writes to."""
    if traits.is_collective or not traits.is_known:
        raise Unfit(f"calls {traits.name}, which may have effects of its own")
    if draws_random_numbers(traits, args, kwargs):
        raise Unfit("draws random numbers")
    written = tensors_in([argument(traits, name, args, kwargs) for name in traits.writes])
    if any(tensor.untyped_storage() not in made for tensor in written):
        raise Unfit("writes to its input or its state")
    return written


class _NoPointers(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.data_ptr:
            raise Unfit("runs a kernel that cannot be traced")
        return function(*args, **(kwargs or {}))


def trace(stage: Stage, tensors: Sequence[Tensor], like: Tensor) -> Traced:
    """Require the same operators and numbers at both lengths. `like` is an input of the short one."""
    (short, _), (long, traced) = (_trace_at(length, stage, tensors, like) for length in (SHORT, _LONG))
    if len(short) != len(long) or any(
        repr(a[:2]) != repr(b[:2]) or b.size not in (a.size, a.size * _LONG / SHORT)
        for a, b in zip(short, long, strict=True)
    ):
        raise Unfit("depends on the number of tokens")
    given = like.nbytes * _LONG / SHORT
    returned = given * traced.width * traced.dtype.itemsize / (like.shape[-1] * like.itemsize)
    growing = [b.size for a, b in zip(short, long, strict=True) if b.size > max(0, a.size)]
    if sum(growing) - returned < min(given, returned):
        raise Unfit("makes too little beside its result to gain from tiles")
    return traced._replace(largest=max(growing) / given)


def _trace_at(
    length: int, stage: Stage, tensors: Sequence[Tensor], like: Tensor
) -> tuple[list[_Step], Traced]:
    with _compat.fake_tensors() as faked:
        bound = stage.bound_to([faked(tensor) for tensor in tensors])
        inputs = torch.empty((*like.shape[:-2], length, like.shape[-1]), dtype=like.dtype, device=like.device)
        inputs = inputs.requires_grad_().view_as(inputs)
        state = state_of(bound)
        held = {name: tensor_at(bound, name) for name in tensor_names(bound)}
        mode = _Trace()
        with _NoPointers(), mode, torch.autograd.graph.saved_tensors_hooks(mode.pack, lambda tensor: tensor):
            result = stage.call(bound, inputs)
    if not isinstance(result, Tensor) or result.shape[:-1] != inputs.shape[:-1]:
        raise Unfit("does not return one row for each token")
    # An autograd function may hold more than it saves.
    others = {
        storage: gemms for storage, gemms in mode.made.items() if storage is not result.untyped_storage()
    }
    idle = frozenset(range(mode.gemms)).difference(mode.read_in_backward, *others.values())
    saved = sum(storage.nbytes() for storage in others) / inputs.nbytes
    traced = Traced(result.shape[-1], result.dtype, saved, 0, mode.gemms, idle)
    del result, others
    if (
        state_of(bound) != state
        or mode.made
        or any(tensor_at(bound, name) is not held[name] for name in held)
    ):
        raise Unfit("keeps something of each call")
    return mode.steps, traced

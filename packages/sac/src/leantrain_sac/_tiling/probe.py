"""Find out whether a part treats each token alone: by tracing it at two lengths, and then on numbers.

It runs on a twin with random weights, since a branch that starts at zero would hide what it mixes.
"""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._joining import is_mixin
from .._policy.operators import argument, draws_random_numbers, tensors_in, traits_of
from .loop import SkippingGemms, Stage, run_backward, run_forward
from .twins import state_of, tensor_at, twin_of

Kind = tuple[torch.dtype, bool]  # of a tensor: its dtype in the call, and whether it is trained
_SHORT, _LONG = 7, 2**21 + 7
_KNOW_THEIR_PLACE = ("cumsum", "cumprod", "cummax", "cummin", "arange", "linspace")
_LAST_GEMMS = 3  # an adapted layer has as many


class Call(NamedTuple):
    """Describes a call of a part, at any number of tokens."""

    ndim: int
    width: int
    dtype: torch.dtype
    device: torch.device
    autocast: torch.dtype | None
    kinds: tuple[Kind, ...]  # of the part's tensors


class Finding(NamedTuple):
    width: int  # of the result
    dtype: torch.dtype
    saved: float  # the bytes that it would save for backward, over those of its input
    largest: float  # the same for the largest tensor that it makes
    reached: tuple[bool, ...]  # whether each of the part's tensors gets a gradient
    idle_gemms: frozenset[int]
    has_gemms: bool


class _Unfit(Exception):
    pass


def examine(part: nn.Module, names: tuple[str, ...], call: Call) -> Finding | str:
    """Return what tiling needs to know of a part, or why it must not be tiled."""
    python_random = random.getstate()
    call = call._replace(device=torch.device("cpu")) if call.device.type == "meta" else call
    try:
        _check_the_modules(part)
        stage = Stage(twin_of(part, dict.fromkeys(names)), names, call.autocast, 3, frozenset())
        with _compat.unobserved(), torch.enable_grad():
            tensors = [
                _stand_in(tensor_at(part, name), kind, call.device)
                for name, kind in zip(names, call.kinds, strict=True)
            ]
            traced = _check_the_traces(stage, tensors, call)
            if random.getstate() != python_random:
                raise _Unfit("draws random numbers")
            if call.device.type == "cpu" and call.dtype.itemsize == 2 and call.autocast is None:
                # Most CPUs would take minutes over 16-bit GEMMs of a real size.
                tensors = [_widened(tensor) for tensor in tensors]
                call = call._replace(dtype=torch.float32)
            return Finding(*traced, *_check_the_numbers(stage, tensors, call))
    except _Unfit as reason:
        return str(reason)
    except Exception as error:  # whatever the part's own code raises, the real call shows again
        return f"fails on made-up tokens ({type(error).__name__})"
    finally:
        random.setstate(python_random)


def _check_the_modules(part: nn.Module) -> None:
    for module in part.modules():
        if module is not part and (_compat.has_hooks(module) or "forward" in vars(module)):
            raise _Unfit("has hooks inside, which would see tiles")
        if any(
            is_mixin(kind) and "_tiles" not in vars(kind)
            for kind in type(module).__mro__[:-2]
            if "forward" in vars(kind)
        ):
            raise _Unfit("holds a module that is sharded, or has a policy, of its own")


def _stand_in(real: Tensor, kind: Kind, device: torch.device) -> Tensor:
    shape, (dtype, is_trained) = real.shape, kind
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return real
    values = torch.empty(shape, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(len(shape))
    if len(shape) < 2:
        return values.uniform_(0.5, 1.5, generator=generator).requires_grad_(is_trained)
    return values.normal_(0, max(shape) ** -0.5, generator=generator).requires_grad_(is_trained)


def _widened(tensor: Tensor) -> Tensor:
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if is_narrow else tensor


def _shape(call: Call, length: int) -> tuple[int, ...]:
    return (*[2] * (call.ndim - 2), length, call.width)


class _Trace(_compat.UnguardedDispatchMode):
    """Lists a part's operators with the bytes that each makes, and stops at one that rules tiling out."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[str, int]] = []
        self.made: list[ref[torch.UntypedStorage]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(op)
        if traits.is_collective or not traits.is_known:
            raise _Unfit(f"calls {traits.name}, which may have effects of its own")
        if draws_random_numbers(traits, args, kwargs):
            raise _Unfit("draws random numbers")
        written = tensors_in([argument(traits, name, args, kwargs) for name in traits.writes])
        if any(ref(tensor.untyped_storage()) not in self.made for tensor in written):
            raise _Unfit("writes to its input or its state")
        result = op(*args, **kwargs)
        outputs = tensors_in(result)
        # No trial can show that a router has no capacity, since that may lie beyond the trial's length.
        if any(word in traits.name for word in _KNOW_THEIR_PLACE) or any(
            t.dtype in (torch.int32, torch.int64) for t in outputs
        ):
            raise _Unfit("routes or numbers its tokens")
        known = [tensor.untyped_storage() for tensor in tensors_in((args, kwargs))]
        new = [tensor for tensor in outputs if tensor.untyped_storage() not in known]
        self.made += [ref(tensor.untyped_storage()) for tensor in new]
        if outputs:
            self.steps.append((traits.name, sum(tensor.nbytes for tensor in new) or -outputs[0].nbytes))
        return result


class _NoPointers(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.data_ptr:
            raise _Unfit("runs a kernel that cannot be traced")
        return function(*args, **(kwargs or {}))


def _check_the_traces(
    stage: Stage, tensors: Sequence[Tensor], call: Call
) -> tuple[int, torch.dtype, float, float]:
    """Require the same operators for few tokens and for millions. Return the first fields of a finding."""
    traces = []
    for length in (_SHORT, _LONG):
        with _compat.fake_tensors() as faked:
            bound = stage.bound_to([faked(tensor) for tensor in tensors])
            inputs = torch.empty(_shape(call, length), dtype=call.dtype, device=call.device)
            inputs = inputs.requires_grad_().view_as(inputs)
            before = state_of(bound)
            with _NoPointers(), _Trace() as trace:
                result = stage.call(bound, inputs)
        if not isinstance(result, Tensor) or result.shape[:-1] != inputs.shape[:-1]:
            raise _Unfit("does not return one row for each token")
        alive = sum(storage.nbytes() for storage in (each() for each in trace.made) if storage is not None)
        sizes, kind = (inputs.nbytes, result.nbytes), (result.shape[-1], result.dtype)
        del result
        if state_of(bound) != before or any(storage() is not None for storage in trace.made):
            raise _Unfit("keeps something of each call")
        traces.append(trace.steps)
    short, long = traces
    if len(short) != len(long) or any(
        a[0] != b[0] or b[1] not in (a[1], a[1] * _LONG / _SHORT) for a, b in zip(short, long, strict=True)
    ):
        raise _Unfit("depends on the number of tokens")
    growing = [b[1] for a, b in zip(short, long, strict=True) if b[1] > max(0, a[1])]
    if sum(growing) - sizes[1] < min(sizes):
        raise _Unfit("makes too little beside its result to gain from tiles")
    return *kind, (alive - sizes[1]) / sizes[0], max(growing) / sizes[0]


def _check_the_numbers(
    stage: Stage, tensors: Sequence[Tensor], call: Call
) -> tuple[tuple[bool, ...], frozenset[int], bool]:
    generator, bound = torch.Generator(call.device).manual_seed(0), stage.bound_to(tensors)
    inputs = torch.randn(_shape(call, _SHORT), generator=generator, dtype=call.dtype, device=call.device)
    trained = [inputs.requires_grad_(), *(tensor for tensor in tensors if tensor.requires_grad)]
    with SkippingGemms(frozenset()) as gemms:
        result = stage.call(bound, inputs.view_as(inputs))
    if _leaves(result) - set(map(id, trained)):
        raise _Unfit("trains a tensor that is not its own")
    upstream = torch.randn(result.shape, generator=generator, dtype=result.dtype, device=call.device)
    found = torch.autograd.grad(result, trained, upstream, allow_unused=True)
    gets_gradient = {
        id(tensor) for tensor, gradient in zip(trained, found, strict=True) if gradient is not None
    }
    needs = [id(tensor) in gets_gradient for tensor in (inputs, *tensors)]
    expected = [result, *(gradient for gradient in found if gradient is not None)]
    precision = max(
        torch.finfo(each).eps for each in (call.dtype, result.dtype, call.autocast or torch.float32)
    )

    def agree(actual: Sequence[Tensor], wanted: Sequence[Tensor]) -> bool:
        pairs = [(a.detach().float(), b.detach().float()) for a, b in zip(actual, wanted, strict=True)]
        return all(bool((a - b).norm() <= min(0.05, 64 * precision) * b.norm()) for a, b in pairs)

    def is_idle(gemm: int) -> bool:
        with SkippingGemms(frozenset([gemm]), math.nan):
            poisoned = stage.call(bound, inputs.view_as(inputs))
        gradients = torch.autograd.grad(poisoned, [t for t in trained if id(t) in gets_gradient], upstream)
        return agree(gradients, expected[1:])

    # A NaN shows mixing that is too weak to stand out from rounding.
    others = (torch.arange(inputs[..., 0].numel(), device=call.device) % 3 != 1).view(inputs.shape[:-1])
    alone = stage.call(bound, inputs.detach().masked_fill(others[..., None], math.nan))[~others]
    last = range(max(0, gemms.count - _LAST_GEMMS), gemms.count)
    stage = stage._replace(idle_gemms=frozenset(filter(is_idle, last)))
    tiled = [run_forward(stage, inputs, tensors), *run_backward([stage], inputs, tensors, needs, upstream)]
    if not needs[0] or not agree([alone, *tiled], [result[~others], *expected]):
        raise _Unfit("mixes tokens")
    return tuple(needs[1:]), stage.idle_gemms, gemms.count > 0


def _leaves(tensor: Tensor) -> set[int]:
    """Return the identities of the tensors in which a backward from `tensor` would end."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}

"""Find out whether a part treats each token alone: by its trace, and then on numbers.

It runs on a replica with random weights, since a branch that starts at zero would hide what it mixes.
"""

import math
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.joining import is_mixin
from .loop import SkippingGemms, Stage, run_backward, run_forward
from .replicas import replica_of, tensor_at
from .trace import SHORT, Traced, Unfit, trace

Kind = tuple[torch.dtype, bool]  # This is a tensor's dtype in the call, and whether it is trained.


class Call(NamedTuple):
    """Describes a call of a part, at any number of tokens."""

    ndim: int
    width: int
    dtype: torch.dtype
    device: torch.device
    autocast: torch.dtype | None
    kinds: tuple[Kind, ...]  # These describe the part's tensors.


class Finding(NamedTuple):
    traced: Traced
    reached: tuple[bool, ...]  # This tells whether each of the part's tensors gets a gradient.


def examine(part: nn.Module, names: tuple[str, ...], call: Call) -> Finding | str:
    """Return what tiling needs to know of a part, or why it must not be tiled."""
    try:
        _check_the_modules(part)
        stage = Stage(replica_of(part, dict.fromkeys(names)), names, call.autocast, 3, frozenset())
        with _compat.unobserved(), torch.enable_grad(), _without_other_generators():
            kinds = zip(names, call.kinds, strict=True)
            tensors = [_stand_in(tensor_at(part, name), kind, call.device) for name, kind in kinds]
            inputs = _random((*[2] * (call.ndim - 2), SHORT, call.width), call.dtype, call.device)
            traced = trace(stage, tensors, inputs)
            if inputs.is_meta:  # There are no numbers to check, and a real device examines the part again.
                return Finding(traced, tuple(is_trained for _, is_trained in call.kinds))
            if call.device.type == "cpu" and call.dtype.itemsize == 2 and call.autocast is None:
                # Most CPUs would take minutes over 16-bit GEMMs of a real size.
                inputs, *tensors = map(_widened, (inputs, *tensors))
            return Finding(traced, _check_the_numbers(stage, tensors, inputs, traced))
    except Unfit as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise  # That says nothing of the part, and must not be remembered as its finding.
    except Exception as error:  # Whatever the part's own code raises, the real call shows again.
        return f"fails on made-up tokens ({type(error).__name__})"


@contextmanager
def _without_other_generators() -> Iterator[None]:
    """Refuse a part that draws from Python's or NumPy's generator, and put those back."""
    generators = [(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy.random"):
        generators.append((numpy.get_state, numpy.set_state))
    states = [get() for get, _ in generators]
    try:
        yield
    finally:
        has_drawn = pickle.dumps([get() for get, _ in generators]) != pickle.dumps(states)
        for (_, put), state in zip(generators, states, strict=True):
            put(state)
        if has_drawn:
            raise Unfit("draws random numbers")


def _check_the_modules(part: nn.Module) -> None:
    for module in part.modules():
        if torch.nn.utils.parametrize.is_parametrized(module):
            raise Unfit("has a parametrization, which each tile would compute again")
        if hasattr(module, "__del__"):
            raise Unfit("has a finalizer, which would act on the part when a copy of it goes")
        if module is not part and (_compat.has_hooks(module) or "forward" in vars(module)):
            raise Unfit("has hooks inside, which would see tiles")
        if any(
            is_mixin(kind) and "_tiles" not in vars(kind)
            for kind in type(module).__mro__[:-2]
            if "forward" in vars(kind)
        ):
            raise Unfit("holds a module that is sharded, or has a policy, of its own")


def _stand_in(real: Tensor, kind: Kind, device: torch.device) -> Tensor:
    shape = real.shape
    (dtype, is_trained) = kind
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return real
    values = torch.empty(shape, dtype=dtype, device=device)
    generator = _generator(device, len(shape))
    if len(shape) < 2:
        return values.uniform_(0.5, 1.5, generator=generator).requires_grad_(is_trained)
    return values.normal_(0, max(shape) ** -0.5, generator=generator).requires_grad_(is_trained)


def _widened(tensor: Tensor) -> Tensor:
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if is_narrow else tensor


def _random(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=_generator(device, shape[-1]), dtype=dtype, device=device)


def _generator(device: torch.device, seed: int) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)


def _check_the_numbers(
    stage: Stage, tensors: Sequence[Tensor], inputs: Tensor, traced: Traced
) -> tuple[bool, ...]:
    """Compare the part with its tiled self. Return whether each of its tensors gets a gradient."""
    bound = stage.bound_to(tensors)
    trained = [inputs.requires_grad_(), *(tensor for tensor in tensors if tensor.requires_grad)]
    with SkippingGemms(frozenset()) as gemms:
        result = stage.call(bound, inputs.view_as(inputs))
    if gemms.count != traced.gemms:
        raise Unfit("runs other operators than it traces")
    if leaves_behind([result]) - set(trained):
        raise Unfit("trains a tensor that is not its own")
    upstream = _random(result.shape, result.dtype, result.device).flip(-1)
    found = dict(zip(trained, torch.autograd.grad(result, trained, upstream, allow_unused=True), strict=True))
    needs = [found.get(tensor) is not None for tensor in (inputs, *tensors)]

    # A NaN shows mixing that is too weak to stand out from rounding.
    others = (torch.arange(inputs[..., 0].numel(), device=inputs.device) % 3 != 1).view(inputs.shape[:-1])
    alone = stage.call(bound, inputs.detach().masked_fill(others[..., None], math.nan))[~others]
    stage = stage._replace(idle_gemms=traced.idle_gemms)
    actual = [
        alone,
        run_forward(stage, inputs, tensors),
        *run_backward([stage], inputs, tensors, needs, upstream),
    ]
    expected = [result[~others], result, *(gradient for gradient in found.values() if gradient is not None)]
    dtypes = inputs.dtype, result.dtype, stage.autocast or torch.float32
    tolerance = min(0.05, 64 * max(torch.finfo(dtype).eps for dtype in dtypes))
    pairs = [(a.detach().float(), b.detach().float()) for a, b in zip(actual, expected, strict=True)]
    if not needs[0] or not all((a - b).norm() <= tolerance * b.norm() for a, b in pairs):
        raise Unfit("mixes tokens")
    return tuple(needs[1:])


def leaves_behind(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Return the tensors in which a backward from these would end."""
    return {
        node.variable
        for node in nodes_behind([each.grad_fn for each in tensors])
        if hasattr(node, "variable")
    }


def nodes_behind(nodes: Sequence[Any]) -> set[Any]:
    """Return these nodes of autograd, and all that a backward from them would reach."""
    seen = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen

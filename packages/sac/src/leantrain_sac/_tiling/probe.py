"""Find out whether a part treats each token alone: by its trace, and then on numbers.

It runs on a replica with random weights, since a branch that starts at zero would hide what it mixes.
"""

import math
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _compat
from .._common.joining import is_mixin
from .._policy.operators import tensors_in, traits_of
from .loop import SkippingGemms, Stage, run_backward, run_forward
from .registry import Expansion
from .replicas import replica_of, tensor_at
from .trace import SHORT, Traced, Unfit, check_the_operator, trace

_Fit = TypeVar("_Fit")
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

    @property
    def expansion(self) -> Expansion:
        return Expansion(self.traced.saved, self.traced.largest)


def examining(examine: Callable[[], _Fit]) -> _Fit | str:
    """Return what tiling needs to know of a module, or why it must not be tiled."""
    try:
        with _compat.unobserved(), torch.enable_grad(), _without_other_generators():
            return examine()
    except Unfit as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise  # That says nothing of the module, and must not be remembered as its finding.
    except Exception as error:  # Whatever the module's own code raises, the real call shows again.
        return f"fails on made-up tokens ({type(error).__name__})"


def examine(part: nn.Module, names: tuple[str, ...], call: Call) -> Finding:
    check_the_modules(part)
    stage = Stage(replica_of(part, dict.fromkeys(names)), names, call.autocast, 3, frozenset())
    kinds = zip(names, call.kinds, strict=True)
    tensors = [stand_in(tensor_at(part, name), kind, call.device) for name, kind in kinds]
    inputs = random_tensor((*[2] * (call.ndim - 2), SHORT, call.width), call.dtype, call.device)
    traced = trace(stage, tensors, inputs)
    if inputs.is_meta:  # There are no numbers to check, and a real device examines the part again.
        return Finding(traced, tuple(is_trained for _, is_trained in call.kinds))
    if call.device.type == "cpu" and call.dtype.itemsize == 2 and call.autocast is None:
        # Most CPUs would take minutes over 16-bit GEMMs of a real size.
        inputs, *tensors = map(_widened, (inputs, *tensors))
    return Finding(traced, _check_the_numbers(stage, tensors, inputs, traced))


class Effects(_compat.UnguardedDispatchMode):
    """Stops a run at an operator that tiles must not repeat, and notes the bytes of each result."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self._made: WeakSet[UntypedStorage] = WeakSet()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        check_the_operator(traits_of(op), args, kwargs, self._made)
        result = op(*args, **kwargs)
        known = [each.untyped_storage() for each in tensors_in((args, kwargs))]
        for storage in (each.untyped_storage() for each in tensors_in(result)):
            if storage not in known:
                self._made.add(storage)
                self.sizes.append(storage.nbytes())
        return result


def agree(actual: Tensor | Callable[[], Tensor], expected: Tensor, autocast: torch.dtype | None) -> bool:
    """Tell whether two results differ only by rounding. A function that fails does not agree."""
    try:
        actual = actual if isinstance(actual, Tensor) else actual()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = _tolerance_for(expected.dtype, autocast or torch.float32)
    return bool(
        (actual.detach().float() - expected.detach().float()).norm()
        <= tolerance * expected.detach().float().norm()
    )


def _tolerance_for(*dtypes: torch.dtype) -> float:
    return min(0.05, 64 * max(torch.finfo(dtype).eps for dtype in dtypes))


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


def check_the_modules(part: nn.Module) -> None:
    for module in part.modules():
        if torch.nn.utils.parametrize.is_parametrized(module):
            raise Unfit("has a parametrization, which each tile would compute again")
        if hasattr(module, "__del__"):
            raise Unfit("has a finalizer, which would act on the part when a copy of it goes")
        if module is not part and (_compat.has_hooks(module) or "forward" in vars(module)):
            raise Unfit("has hooks inside, which would see tiles")
        if any(
            is_mixin(kind) and not hasattr(kind, "_tiles")
            for kind in type(module).__mro__[:-2]
            if "forward" in vars(kind)
        ):
            raise Unfit("holds a module that is sharded, or has a policy, of its own")


def stand_in(real: Tensor, kind: Kind, device: torch.device) -> Tensor:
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


def random_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=_generator(device, shape[-1] + seed), dtype=dtype, device=device)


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
    upstream = random_tensor(result.shape, result.dtype, result.device).flip(-1)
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
    tolerance = _tolerance_for(inputs.dtype, result.dtype, stage.autocast or torch.float32)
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

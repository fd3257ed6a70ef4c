"""Count the memory and the time of operators on the meta device."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._common.device import available_accelerator
from .._common.made_up_values import MadeUpValues
from .._eager.call_log import gemm_flops
from .._memory.peak import Interval
from .._memory.storages import StorageCounter, storages_on
from .._policy.operators import NEVER_TENSORS, tensors_in, traits_of
from .kernels import scratch_of

META = torch.device("meta")
# These are FLOPs and bytes in a second, for a CPU and for an accelerator. Only their ratio decides anything.
_SPEEDS = {True: (1e11, 2e10), False: (3e14, 2e12)}


class MetaMeter(_compat.ObservingMode):
    """A `Meter` that allocates nothing, and a `Prediction` for the other packages."""

    is_exact = True
    runs_on = META

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.seconds = 0.0
        self.intervals: list[Interval] = []
        self._storages = StorageCounter(META)
        self._values = MadeUpValues(self._with_known_shapes)
        self._shapes: dict[Hashable, Any] = {}
        self._is_here = device.type == available_accelerator()
        self._start = 0
        self._peak = 0

    @contextmanager
    def running(self) -> Iterator["MetaMeter"]:
        self._storages = StorageCounter(META)
        self.intervals = []
        self._start = self._peak = 0
        yield self
        self.mark()

    def mark(self) -> int:
        self.intervals.append(Interval(self._start, self._peak, self._peak))
        self._start = self._peak = self._storages.total
        return len(self.intervals)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, _compat.OpOverload):
            return op(*args, **kwargs)
        traits = traits_of(op)
        if traits.is_own or (self._is_here and _compat.is_composite_on(op, self.device.type)):
            with self:
                return (traits.call if traits.is_own else op.decompose)(*args, **kwargs)
        with _compat.torch_functions_disabled():
            return traits.call(*args, **kwargs) if op.is_view else self._count(op, args, kwargs)

    def _count(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        result = self._values.call(op, args, kwargs, inputs)
        outputs = tensors_in(result)
        given = set(storages_on(META, inputs))
        before = self._storages.total
        self._storages.add(storage for storage in storages_on(META, outputs) if storage not in given)
        # autograd adds two gradients in place, unless it finds that tensors or a mode are special.
        is_a_sum = (
            op is torch.ops.aten.add.Tensor and _compat.is_in_backward() and not torch.is_grad_enabled()
        )
        level = before if is_a_sum else self._storages.total
        self._peak = max(self._peak, level + scratch_of(traits_of(op).name, args, outputs, self.device))
        flops, bandwidth = _SPEEDS[self.device.type == "cpu"]
        moved = (
            0
            if traits_of(op).is_uninitialised
            else sum(each.numel() * each.itemsize for each in inputs + outputs)
        )
        self.seconds += max(_flops_of(op, inputs, outputs) / flops, moved / bandwidth)
        return result

    def _with_known_shapes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most meta kernels are slow Python, and every block asks them the same."""
        traits = traits_of(op)
        if (
            traits.is_view
            or traits.is_collective
            or (key := _describe((args, tuple(kwargs.items())))) is None
        ):
            return op(*args, **kwargs)
        if (op, key) in self._shapes:
            made = [args[0] if each is None else _empty(*each) for each in self._shapes[op, key]]
            return made[0] if len(made) == 1 else tuple(made)
        result = op(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        given = set(storages_on(META, tensors_in((args, kwargs))))
        if all(type(each) is Tensor and each.is_meta and each.layout is torch.strided for each in outputs):
            if args and result is args[0] and not traits.is_uninitialised and "set_" not in traits.name:
                self._shapes[op, key] = [None]
            elif given.isdisjoint(each.untyped_storage() for each in outputs):
                self._shapes[op, key] = [(each.shape, each.stride(), each.dtype) for each in outputs]
        return result


def _describe(item: Any) -> Hashable:
    """Return all that the shapes of an operator's results depend on, or None if that is unknown."""
    if type(item) in NEVER_TENSORS or isinstance(item, torch.memory_format):
        return type(item).__name__, item
    if isinstance(item, Tensor):
        return (
            (item.shape, item.stride(), item.dtype) if item.is_meta and item.layout is torch.strided else None
        )
    parts = tuple(map(_describe, item)) if isinstance(item, list | tuple) else (None,)
    return None if None in parts else parts


def _empty(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=META)


def _flops_of(op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    name = traits_of(op).name
    if "attention" in name and len(inputs) > 1 and inputs[1].ndim == 4:
        return 4 * inputs[0].numel() * inputs[1].shape[-2]
    if "gemm_4bit" in name:
        return 2 * math.prod(outputs[0].shape) * inputs[0].shape[-1]
    return gemm_flops(op, inputs, outputs) if "mm" in name or "convolution" in name else 0

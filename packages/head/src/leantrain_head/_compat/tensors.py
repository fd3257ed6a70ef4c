"""Reach the state of tensors, and the kernels that only some versions have."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._common.torch_internals import is_ordinary

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor
    from typing_extensions import TypeIs


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def tensor_without_storage(cls: type[Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def become(tensor: Tensor, other: Tensor) -> None:
    """Give one Python object another tensor's class, attributes, memory and place in autograd."""
    tensor.__class__ = type(other)
    vars(tensor).update(vars(other))
    torch._C._swap_tensor_impl(tensor, other)


def _mixed_addmm(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)


def _mixed_mm_and_add(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    # Workaround (drop with torch 2.10): `addmm` refuses an fp32 addend beside 16-bit operands, although `mm`
    # can give an fp32 result from 2.8, https://github.com/pytorch/pytorch/pull/167931.
    product = torch.mm(left, right, out_dtype=total.dtype)
    (total.add_ if beta else total.copy_)(product)


@functools.cache
def mixed_gemm(
    device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor, Tensor, Tensor, int], None] | None:
    """Return what does ``total = beta * total + left @ right`` on 16-bit operands and an fp32 total.

    The product is never rounded to 16 bits. Where the device cannot do that, this returns None.
    """
    if device.type == "meta":  # There is no result to check.
        return _mixed_addmm if "dtype_out" in torch.ops.aten.addmm.overloads() else None
    for gemm in (_mixed_addmm, _mixed_mm_and_add):
        total = torch.ones(16, 16, dtype=torch.float32, device=device)
        operand = torch.ones(16, 16, dtype=dtype, device=device)
        try:
            gemm(total, operand, operand, 1)
        except torch.OutOfMemoryError:
            raise  # That says nothing of the operator, and must not be remembered.
        except (TypeError, RuntimeError):
            continue
        if (total == 17).all():
            return gemm
    return None


def is_dtensor(tensor: Tensor) -> "TypeIs[DTensor]":
    # By its interface: the class has moved between modules, and is slow to import.
    return not is_ordinary(tensor) and hasattr(tensor, "placements")


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Return the most bytes that `run` holds on `device` at once, above what is live at its start."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = [
        event
        for event in profile.kineto_results.events()
        # The profiler does not know a plug-in device by its name.
        if event.name() == "[memory]" and (event.device_type().name == "CPU") == (device.type == "cpu")
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def inner_tensors(tensor: Any) -> list[Tensor] | None:
    """Return the tensors that a wrapper subclass, such as a quantised weight, is made of."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]

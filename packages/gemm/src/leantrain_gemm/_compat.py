"""Hold every private name of torch and every difference between its versions."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from ._common.torch_internals import AroundBackward as AroundBackward
from ._common.torch_internals import autocast_disabled as autocast_disabled
from ._common.torch_internals import is_in_backward as is_in_backward
from ._common.torch_internals import never_compiled as never_compiled

# Every call passes this key, after autograd, autocast, modes and subclasses. Products have no kernel there,
# so ours replaces none, and torch's own is one step further on.
_KEY = DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_DENSE = frozenset(
    (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.XPU, DispatchKey.MPS, DispatchKey.PrivateUse1)
)

SCALED_MM = "_scaled_mm"


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def has_scaled_mm() -> bool:
    """Tell whether the fp8 product has one result and required scales, as from torch 2.5."""
    return len(overload(SCALED_MM)._schema.returns) == 1


def dispatcher_kernel(name: str, intercept: Callable[..., Tensor | None]) -> Callable[..., Any]:
    """Make a kernel that calls `intercept` on dense tensors, and torch's kernel if that returns None."""
    redispatch = overload(name)._handle.redispatch_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys & _BELOW
        result = intercept(*args, **kwargs) if keys.highestPriorityTypeId() in _DENSE else None
        return redispatch(keys, *args, **kwargs) if result is None else result

    return torch.compiler.disable(kernel)  # type: ignore[no-any-return]


@contextmanager
def kernels_registered(kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Register kernels on the dispatcher itself.

    `torch.library` would refuse a second vendored copy, and is slower.
    """
    library: Any = torch._C._dispatch_library("IMPL", "aten", "")
    try:
        for name, kernel in kernels.items():
            library.impl(name, _KEY, kernel, True)
        yield
    finally:
        library.reset()


def is_intercepted() -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", _KEY))


# From torch 2.9 each backend has a precision, and the older getter raises once one of them is set.
if hasattr(torch.backends, "fp32_precision"):

    def float32_precision(on_gpu: bool) -> str:
        backend: Any = torch.backends.cuda if on_gpu else torch.backends.mkldnn
        return str(backend.matmul.fp32_precision)

else:

    def float32_precision(on_gpu: bool) -> str:
        level = torch.get_float32_matmul_precision()
        return "tf32" if on_gpu and level != "highest" else "bf16" if level == "medium" else "ieee"


def allows_split_k(dtype: torch.dtype) -> bool:
    """Read torch's switch, from 2.10, by which a result's bits stay the same at any batch size."""
    name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)
    switch = f"allow_{name}_reduced_precision_reduction_split_k"
    return name is None or bool(getattr(torch.backends.cuda.matmul, switch, True))


def tunableop_has_solutions() -> bool:
    """Tell whether TunableOp knows other kernels than the default, which on CUDA it does from torch 2.14."""
    return bool(torch.version.hip) or tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)


def is_frozen_weight(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, torch.nn.Parameter) and not base.requires_grad


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product


def onednn_pack(weight: Tensor, rows: int) -> tuple[Tensor, int]:
    """Return the weight in oneDNN's layout, and its bytes."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return packed, torch.ops.mkldnn._nbytes(packed)


@functools.cache
def openmp_parallel() -> Any:
    """Return the C function that runs another on each of torch's threads, or None without OpenMP."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@contextmanager
def blas_workspace(nbytes: int, *, may_shrink: bool) -> Iterator[None]:
    """Set the workspace of cuBLASLt and hipBLASLt for a while, unless the user's variable sets it."""
    resize = getattr(torch.backends.cuda, "cublaslt_workspace_size", None)
    variables = ["CUBLASLT_WORKSPACE_SIZE", *["HIPBLASLT_WORKSPACE_SIZE"] * bool(torch.version.hip)]
    own = resize() if resize is not None else (76 if torch.version.hip else 1) * 2**20
    if not os.environ.keys().isdisjoint(variables) or (nbytes < own and not may_shrink):
        yield
        return
    if resize is None:  # Older releases read the variable, once.
        os.environ[variables[0]] = str(nbytes // 1024)
        restore: Callable[[], object] = functools.partial(os.environ.pop, variables[0], None)
    else:
        restore = functools.partial(resize, own)
        resize(nbytes)
    try:
        yield
    finally:
        restore()


@contextmanager
def float32_precision_set(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision({"tf32": "high", "bf16": "medium"}.get(precision, "highest"))
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


# Inductor keeps a thread here that waits for its compiling processes.
COMPILE_WORKERS = "torch._inductor.compile_worker"

"""Read operators' schemas, and list those that differ between versions."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload

# Operators whose schemas do not say what they are.
UNTAGGED_VIEW = "_unsafe_view"
CONVERSION = "_to_copy"


MATH_ATTENTION = torch.ops.aten._scaled_dot_product_attention_math
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention
EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention


@contextmanager
def composites_replaced_on_meta(kernels: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Let these operators, which are made of others, be made of different ones for meta tensors."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradMeta")
        yield
    finally:
        library._destroy()


def shortest_call_of(op: OpOverload) -> Callable[..., Any]:
    """Return the C function behind an operator, unless a subclass has more to do in Python."""
    return op._op if type(op) is OpOverload else op


def registered_op_names() -> set[str]:
    return {name.split(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}


_GEMMS = "mm addmm bmm baddbmm addbmm mv addmv convolution _scaled_mm _grouped_mm _int_mm"


_ATTENTION = (
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable _flash_attention_forward _efficient_attention_forward"
)


def gemm_ops() -> list[str]:
    return [name for name in _GEMMS.split() if hasattr(torch.ops.aten, name)]


def attention_ops() -> list[str]:
    return [name for name in _ATTENTION.split() if hasattr(torch.ops.aten, name)]


@functools.cache
def is_composite_on(op: OpOverload, kind: str) -> bool:
    """Tell whether this machine's accelerator lacks a kernel for an operator, and takes it apart."""
    if op.namespace != "aten":
        return False
    keys = "CompositeImplicitAutograd", torch._C._dispatch_key_for_device(kind)
    has_parts, has_a_kernel = (torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    return has_parts and not has_a_kernel

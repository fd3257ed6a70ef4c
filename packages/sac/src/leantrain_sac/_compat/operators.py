"""Read operators' schemas, and list those that differ between versions."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

# Operators whose schemas do not say what they are.
UNTAGGED_VIEW = "_unsafe_view"
CONVERSION = "_to_copy"


def schema_of(op: OpOverload) -> Any:
    return op._schema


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

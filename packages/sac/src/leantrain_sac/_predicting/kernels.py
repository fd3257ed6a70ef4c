"""Choose the kernels that a real device would, where the meta device would keep more for backward."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._common.device import available_accelerator

_HALVES = (torch.float16, torch.bfloat16)


@contextmanager
def kernels_of(device: torch.device) -> Iterator[None]:
    kernels: dict[str, Callable[..., Tensor]] = {
        "scaled_dot_product_attention": functools.partial(_attention, device)
    }
    if device.type != "cpu":
        kernels["dropout"] = _dropout
    with _compat.composites_replaced_on_meta(kernels):
        yield


def _dropout(inputs: Tensor, rate: float, is_training: bool) -> Tensor:
    """An accelerator keeps one byte for each element, where a CPU keeps a tensor like the input."""
    result: Tensor = torch.native_dropout(inputs, rate, True)[0] if is_training and rate > 0 else inputs
    return result


def _attention(
    device: torch.device,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_cuda = device.type == "cuda"
    is_grouped = query.shape[-3:-2] != key.shape[-3:-2]
    is_flash = query.dtype in _HALVES and mask is None and query.shape[-1] == value.shape[-1] <= 256
    if is_cuda:
        is_fused = query.dtype in _HALVES or (query.dtype == torch.float32 and not is_grouped)
    else:
        is_fused = (
            not dropout
            and query.shape[-1] == value.shape[-1]
            and not (mask is not None and mask.requires_grad)
        )
    is_fused &= is_cuda or device.type != available_accelerator() or _has_fused_attention(device)
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)  # Every kernel takes a mask that is added to the scores.
    if query.ndim != 4 or not is_fused:
        options = {"enable_gqa": True} if enable_gqa else {}
        result = _compat.MATH_ATTENTION(query, key, value, mask, dropout, is_causal, scale=scale, **options)[
            0
        ]
    elif not is_cuda:
        result = _compat.CPU_ATTENTION(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    elif is_flash:
        result = _compat.FLASH_ATTENTION(query, key, value, dropout, is_causal, scale=scale)[0]
    else:
        mask = mask if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        result = _compat.EFFICIENT_ATTENTION(query, key, value, mask, True, dropout, is_causal, scale=scale)[
            0
        ]
    return cast(Tensor, result)


@functools.cache
def _has_fused_attention(device: torch.device) -> bool:
    with _compat.unobserved(), torch.enable_grad():
        tokens = torch.ones(1, 1, 8, 64, device=device, requires_grad=True)
        return "Attention" in type(F.scaled_dot_product_attention(tokens, tokens, tokens).grad_fn).__name__


def scratch_of(name: str, args: Any, outputs: list[Tensor], device: torch.device) -> int:
    """Return what a kernel allocates and frees inside itself, where that is much."""
    if "gemm_4bit" in name:  # It unpacks the weight first.
        return int(math.prod(args[2]) * args[0].itemsize)
    if "attention_backward" in name and device.type == "cuda":
        # By FlashAttention's source: the queries' gradient in fp32, and the other two for each head of them.
        return int(4 * args[1].numel() * args[1].itemsize)
    if "attention_for_cpu" in name and device.type == "cpu":
        # Each thread has a tile of scores in fp32, and in backward one of their gradients too.
        query, key = args[1:3] if "backward" in name else args[:2]
        rows = 256 if query.shape[-2] >= 768 else 64 if query.shape[-2] >= 192 else 32
        tile = min(rows, query.shape[-2]) * min(512, key.shape[-2]) * torch.float32.itemsize
        return int(torch.get_num_threads() * tile * (1 + ("backward" in name)))
    if "aten.convolution" in name and device.type == "cpu" and args[0].is_contiguous():
        # oneDNN works in a layout of its own. Backward has to convert the result's gradient as well.
        operands = [args[0], args[1] if "backward" in name else outputs[0]]
        return sum(each.numel() * each.itemsize for each in operands)
    return 0

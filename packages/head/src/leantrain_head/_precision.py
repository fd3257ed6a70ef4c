"""Choose the dtypes of the head's arithmetic, and multiply in them.

Products are *computed in* the dtype that autocast would give them. Sums over tiles and chunks are taken in
the *accumulation dtype*, fp32 or wider.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ._common.prediction import autocast_kind
from ._compat import mixed_gemm


def accumulate(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """Do ``total += left @ right``. With `first`, `total` may be uninitialised and is overwritten."""
    beta = 0 if first else 1
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    elif gemm := mixed_gemm(total.device, left.dtype):
        gemm(total, left, right, beta)
    else:
        if first:
            total.zero_()
        total.add_(left @ right)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def computed_in(tensor: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return tensor.dtype if autocast is None or tensor.dtype == torch.float64 else autocast


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = autocast_kind(device)
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def autocast_as(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[Any]:
    if dtype == autocast_dtype(device):
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)

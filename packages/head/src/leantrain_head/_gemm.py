"""Matrix products that add up in fp32, whatever the precision of their operands."""

import torch
from torch import Tensor

from ._compat import has_mixed_addmm, mixed_addmm


def accumulate(total: Tensor, left: Tensor, right: Tensor, *, first: bool, alpha: float = 1.0) -> None:
    """``total += alpha * left @ right``. With `first`, `total` may be uninitialised and is overwritten."""
    beta = 0 if first else 1
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=beta, alpha=alpha, out=total)
    elif has_mixed_addmm(total.device, left.dtype):
        mixed_addmm(total, left, right, beta=beta, alpha=alpha)
    else:
        if first:
            total.zero_()
        total.add_(left @ right, alpha=alpha)

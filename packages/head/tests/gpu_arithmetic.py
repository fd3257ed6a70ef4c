"""Give Triton's interpreter and the CPU's GEMMs the arithmetic of a GPU."""

import numpy as np
import torch

from devices import DEVICE
from leantrain_head._fused import sweep


def compute_like_a_gpu(monkeypatch):
    """The interpreter truncates to bf16 and multiplies its bits. A CPU's 16-bit GEMMs have no fp32 result."""
    if DEVICE.type != "cpu":
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return plain_cast(self, widened(source), dtype)
        bits = torch.tensor(source.data).bfloat16().view(torch.int16)
        return TensorHandle(bits.numpy().view(np.uint16), tl.bfloat16)

    def accumulate(total, left, right, *, first):
        wide = total.float().addmm(left.float(), right.float(), beta=0 if first else 1)
        total.copy_(wide)

    plain_cast, plain_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: plain_dot(self, widened(a), widened(b), *rest),
    )
    monkeypatch.setattr(sweep, "accumulate", accumulate)

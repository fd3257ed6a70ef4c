"""From projections to logits, for the kernels that read them."""

import triton
import triton.language as tl


@triton.jit
def scale_and_cap(projections, scale, softcap, CAPPED: tl.constexpr):
    logits = projections.to(tl.float32) * scale
    if CAPPED:
        # tanh, from operations that every back end and the interpreter have
        decay = tl.exp(-2.0 * tl.abs(logits) / softcap)
        magnitude = softcap * (1.0 - decay) / (1.0 + decay)
        logits = tl.where(logits < 0, -magnitude, magnitude)
    return logits

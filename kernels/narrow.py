"""Scale an fp32 gradient and round it to its owner's dtype, in one pass over memory."""

import triton
import triton.language as tl


@triton.jit
def narrow_kernel(wide_ptr, narrow_ptr, factor_ptr, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(wide_ptr + index, mask=index < size) * tl.load(factor_ptr)
    tl.store(narrow_ptr + index, scaled.to(narrow_ptr.dtype.element_ty), mask=index < size)

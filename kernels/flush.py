"""Empty the instruction caches of an AMD GPU, as the kernels between two GEMMs of a real step do."""

import triton
import triton.language as tl


@triton.jit
def flush_instruction_cache_kernel(sink_ptr):
    # The invalidation takes effect after 16 idle cycles.
    zero = tl.inline_asm_elementwise(
        "s_icache_inv\ns_nop 15\nv_mov_b32 $0, 0", "=v", [], dtype=tl.int32, is_pure=False, pack=1
    )
    tl.store(sink_ptr, zero, mask=tl.program_id(0) == 0)

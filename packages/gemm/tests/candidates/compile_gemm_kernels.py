"""Compile the GEMM kernel for the architecture in argv, without that GPU, and print what came out.

The launcher runs on CPU tensors, and Triton's own binder specialises its arguments as it would on the GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from leantrain_gemm import Gemm
from leantrain_gemm._candidates import triton_gemm

SHARED_KIB = {"sm_80": 163, "sm_90": 227, "gfx90a": 64, "gfx942": 64, "gfx950": 160}
FP8 = {"sm_90": torch.float8_e4m3fn, "gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}


class Compiler:
    """Stands in for a kernel."""

    def __init__(self, kernel, target):
        self.kernel, self.target, self.backend = kernel, target, make_backend(target)

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **kwargs):
        binder = create_function_from_signature(self.kernel.signature, self.kernel.params, self.backend)
        options, *source = self.kernel._pack_args(self.backend, kwargs, *binder(*args, **kwargs))
        return triton.compile(ASTSource(self.kernel, *source), target=self.target, options=vars(options))


def describe(compiled):
    assembly = compiled.asm.get("amdgcn") or compiled.asm["ptx"]
    if "amdgcn" in compiled.asm:
        spilled = re.search(r"\.vgpr_spill_count:\s*(\d+)", assembly)[1]
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
        spilled = re.search(rb"STACK:(\d+)", usage)[1]
    instructions = set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|v_mfma|s_icache_inv)\S*", assembly))
    return {"shared": compiled.metadata.shared, "spilled": int(spilled), "instructions": sorted(instructions)}


def main(architecture, whole_space=None):
    is_amd = architecture.startswith("gfx")
    target = GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture[3:]), 32)
    gpu = triton_gemm.Gpu(is_amd, 100, 1024 * SHARED_KIB[architecture])
    triton_gemm.gemm_kernel = Compiler(triton_gemm.gemm_kernel, target)

    def compiled(config, dtype, scales=None):
        a, b = (torch.empty(256, 4096, dtype=dtype) for _ in range(2))
        out = torch.empty(256, 256, dtype=torch.bfloat16)
        return describe(triton_gemm._launch(gpu, config, Gemm(a, b.T, out, out[0].clone(), scales=scales)))

    configs = triton_gemm.configs(gpu)
    if not whole_space:
        configs = list({(config.splits > 1, config.persistent): config for config in configs[::-1]}.values())
    results = {config.name: compiled(config, torch.bfloat16) for config in configs}
    if architecture in FP8:
        triton_gemm._NARROW_BYTES = 0  # so that 64-bit offsets are compiled too
        config = triton_gemm.Config(64, 64, 128, 4, 2)
        results["fp8"] = compiled(config, FP8[architecture], (torch.ones(256, 1), torch.ones(1, 256)))
    if is_amd:
        flush = Compiler(triton_gemm.flush_instruction_cache_kernel, target)
        results["flush"] = describe(flush.compile(torch.empty(1, dtype=torch.int32), num_warps=1))
    print(json.dumps({"limit": gpu.shared_bytes, "kernels": results}))


if __name__ == "__main__":
    main(*sys.argv[1:])

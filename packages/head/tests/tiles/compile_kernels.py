"""Compile every kernel for the GPU architecture in argv, without that GPU, and print what came out."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from leantrain_head._tiles import triton_tiles as tiles
from leantrain_head._tiles.tile import shift_rule
from leantrain_head._tiling import MOST_COLUMNS

FP32 = ("smoothing", "earlier", "parts", "summary", "shift", "weighted", "coefficients")
POINTERS = {"target_ptr": "*i64", **{f"{name}_ptr": "*fp32" for name in FP32}}
DESCRIPTORS = {
    "hidden": ("BLOCK_ROWS", "BLOCK_WIDTH"),
    "weight": ("PART_COLUMNS", "BLOCK_WIDTH"),
    "tile": ("BLOCK_ROWS", "PART_COLUMNS"),
}


def build(kernel, config, dtype, everything, target):
    signature, constants, hints = {}, {}, {}
    for index, name in enumerate(kernel.arg_names):
        if name.isupper() or name == ("scaled_ptr" if everything else "smoothing_ptr"):
            signature[name] = "constexpr"
            constants[name] = config.get(name, everything) if name.isupper() else None
        elif name in DESCRIPTORS:
            signature[name] = f"tensordesc<{dtype}{[config[size] for size in DESCRIPTORS[name]]}>"
        elif name in ("scale", "softcap"):
            signature[name] = "fp32"
        else:
            signature[name] = POINTERS.get(name, f"*{dtype}") if name.endswith("_ptr") else "i32"
            if name not in ("rows", "start", "parts"):
                hints[index,] = [["tt.divisibility", 16]]
    options = {name: value for name, value in config.items() if name.islower()}
    return triton.compile(ASTSource(kernel, signature, constants, hints), target=target, options=options)


def spilled(compiled):
    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(architecture):
    rocm = architecture.startswith("gfx")
    lanes = 32 if architecture.startswith("gfx1") else 64
    target = GPUTarget("hip", architecture, lanes) if rocm else GPUTarget("cuda", int(architecture[3:]), 32)
    results = {}
    for name, dtype, everything in (
        ("bf16", torch.bfloat16, False),
        ("fp16", torch.float16, True),
        ("fp32", torch.float32, False),
    ):
        shared = dict(zip(("STEP", "HEADROOM"), shift_rule(dtype), strict=True), OVERWRITES=True)
        kernels = {
            tiles.pass_kernel: tiles.PASS_CONFIG,
            tiles.logits_gradient_kernel: tiles.GRADIENT_CONFIG,
            tiles.finish_kernel: tiles.FINISH_CONFIG,
        }
        if dtype.itemsize == 2:
            kernels[tiles.epilogue_kernel] = tiles.epilogue_config(architecture, capped=everything)
        widths = min(config.get("PART_COLUMNS", MOST_COLUMNS) for config in kernels.values())
        kernels[tiles.merge_kernel] = {
            **tiles.MERGE_CONFIG,
            "PART_COLUMNS": widths,
            "PLACES": 2 * MOST_COLUMNS // widths,
        }
        for kernel, config in kernels.items():
            compiled = build(kernel, shared | config, name, everything, target)
            results[f"{kernel.__name__} {name} {'everything' if everything else 'plain'}"] = {
                "binary_bytes": len(compiled.asm["hsaco" if rocm else "cubin"]),
                "shared_bytes": compiled.metadata.shared,
                "spilled": spilled(compiled),
                "assembly": compiled.asm["amdgcn" if rocm else "ptx"],
            }
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])

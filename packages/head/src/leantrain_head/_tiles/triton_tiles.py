"""Launch the Triton kernels on a tile, with the signatures of `torch_tiles`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from .._kernels.logits_gradient import logits_gradient_kernel
from .._kernels.logits_summary import projection_summary_kernel, tile_summary_kernel
from .._kernels.narrow import narrow_kernel
from .settings import Settings
from .summary import SUMMARY_ROWS

SUMMARY_COLUMNS = 4096
GRADIENT_CONFIG = {"BLOCK_COLUMNS": 4096, "num_warps": 8}
NARROW_CONFIG = {"BLOCK": 2048, "num_warps": 4}
# Enough programs to fill the largest GPUs several times over.
_TARGET_PROGRAMS = 2048


def summary_config(*, extras: bool) -> dict[str, int]:
    return {"BLOCK_COLUMNS": SUMMARY_COLUMNS, "num_warps": 8 if extras else 4}


def projection_config(dtype: torch.dtype, *, extras: bool, architecture: str) -> dict[str, int]:
    """Size blocks for each family's least shared memory: 227 KiB on Hopper, 99 on sm_86, 64 on CDNA.

    Entropy, prediction and smoothing are `extras`; they spill registers unless the block is narrower.
    So does everything on RDNA, which has fewer.
    """
    rocm, hopper = architecture.startswith("gfx"), architecture.startswith("sm_9")
    is_wide = dtype.itemsize == 2 and not extras and not architecture.startswith("gfx1")
    return {
        "BLOCK_ROWS": 128 if dtype.itemsize == 2 else 64,
        "BLOCK_COLUMNS": (256 if hopper else 128) if is_wide else 64,
        "BLOCK_WIDTH": 64 if dtype.itemsize == 2 else 32,
        "num_warps": 8,
        "num_stages": 2 if rocm else 3,
    }


def summarize(tile: Tensor, target: Tensor, smoothing: Tensor | None, settings: Settings) -> Tensor:
    rows, columns = tile.shape
    summary = tile.new_empty(SUMMARY_ROWS, rows, dtype=torch.float32)
    with _on_device(tile):
        tile_summary_kernel[(rows,)](
            tile,
            target,
            smoothing,
            summary,
            rows,
            columns,
            tile.stride(0),
            **_logit_arguments(settings),
            PREDICT=settings.predict,
            **summary_config(extras=_has_extras(settings, smoothing)),
        )
    return summary


def write_gradient(
    tile: Tensor, target: Tensor, smoothing: Tensor | None, coefficients: Tensor, settings: Settings
) -> None:
    rows, columns = tile.shape
    with _on_device(tile):
        logits_gradient_kernel[(rows, triton.cdiv(columns, GRADIENT_CONFIG["BLOCK_COLUMNS"]))](
            tile,
            target,
            smoothing,
            coefficients,
            rows,
            columns,
            tile.stride(0),
            **_logit_arguments(settings),
            **GRADIENT_CONFIG,
        )


def project_and_summarize(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: Tensor | None,
    settings: Settings,
) -> Tensor:
    (rows, width), columns = hidden.shape, len(weight)
    extras, architecture = _has_extras(settings, smoothing), _architecture_of(hidden.device)
    config = projection_config(hidden.dtype, extras=extras, architecture=architecture)
    row_blocks = triton.cdiv(rows, config["BLOCK_ROWS"])
    column_blocks = triton.cdiv(columns, config["BLOCK_COLUMNS"])
    blocks_per_part = triton.cdiv(column_blocks, triton.cdiv(_TARGET_PROGRAMS, row_blocks))
    parts = triton.cdiv(column_blocks, blocks_per_part)
    summaries = hidden.new_empty(parts, SUMMARY_ROWS, rows, dtype=torch.float32)
    with _on_device(hidden):
        projection_summary_kernel[(row_blocks, parts)](
            hidden.contiguous(),
            weight.contiguous(),
            None if bias is None else bias.contiguous(),
            target,
            smoothing,
            summaries,
            rows,
            columns,
            width,
            blocks_per_part * config["BLOCK_COLUMNS"],
            **_logit_arguments(settings),
            PREDICT=settings.predict,
            **config,
        )
    return summaries


def narrow(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    result, size = torch.empty_like(gradient, dtype=dtype), gradient.numel()
    with _on_device(gradient):
        narrow_kernel[(triton.cdiv(size, NARROW_CONFIG["BLOCK"]),)](
            gradient, result, factor, size, **NARROW_CONFIG
        )
    return result


def _architecture_of(device: torch.device) -> str:
    if device.type != "cuda":
        return "interpreter"
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName) if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def _has_extras(settings: Settings, smoothing: Tensor | None) -> bool:
    return settings.entropy or settings.predict or smoothing is not None


def _logit_arguments(settings: Settings) -> dict[str, Any]:
    return {
        "scale": float(settings.scale),
        "softcap": float(settings.softcap or 0),
        "CAPPED": settings.softcap is not None,
        "ENTROPY": settings.entropy,
    }


def _on_device(tensor: Tensor) -> AbstractContextManager[Any]:
    # Triton launches on the current device, whichever one holds the tensors.
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()

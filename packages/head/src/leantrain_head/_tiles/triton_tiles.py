"""Launch the Triton kernels on a tile, with the signatures of `torch_tiles`.

Triton launches on the current device, whichever one holds the tensors, so each launch sets that first.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from .._common.device import on_device
from .._kernels.logits_gradient import finish_kernel, logits_gradient_kernel
from .._kernels.logits_summary import epilogue_kernel, merge_kernel, pass_kernel
from .._tiling import MOST_COLUMNS
from .settings import Settings
from .tile import Running, Tile, project, shift_rule

PASS_CONFIG = {"PART_COLUMNS": 4096, "num_warps": 8}
MERGE_CONFIG = {"BLOCK": 1024, "num_warps": 2}
GRADIENT_CONFIG = {"BLOCK_COLUMNS": 4096, "num_warps": 8}
FINISH_CONFIG = {"BLOCK": 2048, "num_warps": 4}


def epilogue_config(architecture: str, *, capped: bool) -> dict[str, int]:
    """Size blocks for each family's registers and least shared memory: 227 KiB on Hopper, 99 on sm_86."""
    rocm = architecture.startswith("gfx")
    hopper = architecture.startswith("sm_9")
    return {
        "BLOCK_ROWS": 128,
        "PART_COLUMNS": 64
        if architecture.startswith(("gfx1", "sm_8"))
        else 256
        if hopper and not capped
        else 128,
        "BLOCK_WIDTH": 64,
        "GROUP_ROWS": 8,
        "num_warps": 8,
        "num_stages": 2 if rocm else 3,
    }


def absorb(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile, running: Running, settings: Settings
) -> Running:
    """Use the vendor's GEMM, and one pass over the tile."""
    project(hidden, weight, bias, tile)
    values = tile.values
    (rows, columns) = tile.values.shape

    def summarize(parts: Tensor, shared: dict[str, Any]) -> None:
        pass_kernel[(rows, len(parts))](
            values, tile.target, tile.smoothing, running.summary, parts, rows, columns, values.stride(0),
            tile.start, ENTROPY=settings.entropy, PREDICT=settings.predict, **shared, **PASS_CONFIG,
        )  # fmt: skip

    return _in_parts(summarize, PASS_CONFIG["PART_COLUMNS"], tile, running, settings)


def absorb_in_epilogue(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile, running: Running, settings: Settings
) -> Running:
    """Use a GEMM of our own and no pass, where `suits_epilogue`. It never leaves projections in the tile."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # This exists from Triton 3.4.

    config = epilogue_config(_architecture_of(hidden.device), capped=settings.softcap is not None)
    down = config["BLOCK_ROWS"]
    across = config["PART_COLUMNS"]
    deep = config["BLOCK_WIDTH"]
    blocks = (hidden, [down, deep]), (weight, [across, deep]), (tile.values, [down, across])
    rows, columns = tile.values.shape

    def summarize(parts: Tensor, shared: dict[str, Any]) -> None:
        epilogue_kernel[(triton.cdiv(rows, down) * len(parts),)](
            *[TensorDescriptor.from_tensor(*block) for block in blocks], tile.target, running.summary, parts,
            rows, columns, hidden.shape[1], tile.start, **shared, **config,
        )  # fmt: skip

    return _in_parts(summarize, across, tile, running, settings)


def suits_epilogue(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile, settings: Settings
) -> bool:
    """Tell whether that GEMM can serve. More sums than the plain loss's would not fit its registers."""
    if bias is not None or tile.smoothing is not None or settings.entropy or settings.predict:
        return False
    return all(
        matrix.element_size() == 2
        and matrix.stride(1) == 1
        and matrix.stride(0) % 8 == matrix.data_ptr() % 16 == 0
        for matrix in (hidden, weight, tile.values)
    )


def _in_parts(
    summarize: Callable[[Tensor, dict[str, Any]], None],
    part_columns: int,
    tile: Tile,
    running: Running,
    settings: Settings,
) -> Running:
    values = tile.values
    (rows, columns) = tile.values.shape
    weighted = running.weighted
    parts = running.summary.new_empty(triton.cdiv(columns, part_columns), *running.summary.shape)
    summary = torch.empty_like(running.summary)
    shift = None if running.shift is None else torch.empty_like(running.shift)
    rule = dict(zip(("STEP", "HEADROOM"), shift_rule(values.dtype), strict=True))
    with on_device(values.device):
        summarize(parts, {"OVERWRITES": shift is not None, **rule, **_logit_arguments(settings)})
        merge_kernel[(rows,)](
            running.summary, parts, summary, shift, values, weighted, rows, len(parts), columns,
            values.stride(0), 0 if weighted is None else weighted.shape[1],
            SMOOTHED=tile.smoothing is not None, ENTROPY=settings.entropy, PREDICT=settings.predict,
            PART_COLUMNS=part_columns, PLACES=2 * MOST_COLUMNS // part_columns, **rule, **MERGE_CONFIG,
        )  # fmt: skip
    return Running(summary, shift, weighted)


def write_gradient(tile: Tile, coefficients: Tensor, settings: Settings) -> None:
    values = tile.values
    (rows, columns) = tile.values.shape
    with on_device(values.device):
        logits_gradient_kernel[(rows, triton.cdiv(columns, GRADIENT_CONFIG["BLOCK_COLUMNS"]))](
            values, tile.target, tile.smoothing, coefficients, rows, columns, values.stride(0), tile.start,
            ENTROPY=settings.entropy, **_logit_arguments(settings), **GRADIENT_CONFIG,
        )  # fmt: skip


def finish(tile: Tile, shift: Tensor, coefficients: Tensor, hidden: Tensor, *, wholly: bool) -> Tensor:
    """Put each token's factor on its hidden state, which spares a pass over the tile.

    The one tile that holds a token's target takes the factor itself. That term is by far the largest, and
    so it is rounded once, as in plain PyTorch.
    """
    values = tile.values
    (rows, columns) = tile.values.shape
    # In fp16 the scaled hidden states would underflow.
    wholly = wholly or tile.smoothing is not None or values.dtype == torch.float16
    scaled = None if wholly else torch.empty_like(hidden)
    with on_device(values.device):
        finish_kernel[(rows,)](
            values, tile.target, tile.smoothing, coefficients, shift, hidden, scaled,
            rows, columns, values.stride(0), tile.start, hidden.shape[1], **FINISH_CONFIG,
        )  # fmt: skip
    return hidden if scaled is None else scaled


def _architecture_of(device: torch.device) -> str:
    if device.type != "cuda":
        return "interpreter"
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName) if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def _logit_arguments(settings: Settings) -> dict[str, Any]:
    softcap = settings.softcap
    return {"scale": float(settings.scale), "softcap": float(softcap or 0), "CAPPED": softcap is not None}

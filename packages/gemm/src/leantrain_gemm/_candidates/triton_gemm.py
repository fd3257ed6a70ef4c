"""Offer the Triton GEMM as candidates, one for each *configuration* of block sizes, on NVIDIA and AMD."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .._common.device import on_device
from .._compat import allows_split_k, float32_precision
from .._gemm import Gemm
from .._kernels.flush import flush_instruction_cache_kernel
from .._kernels.gemm import gemm_kernel
from .._problem import Problem
from .._settings import MIB, settings
from .candidate import Candidate

_GROUP_ROWS = 8  # So many rows of tiles share their columns through the L2 cache.
_NARROW_BYTES = 2**31  # 32-bit offsets reach this far.


class Gpu(NamedTuple):
    is_amd: bool
    processors: int
    shared_bytes: int


class Config(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int  # The depth is in bytes, so that one search space serves all dtypes.
    warps: int
    stages: int
    splits: int = 1  # The dimension k is split into so many parts.
    persistent: bool = False

    @property
    def name(self) -> str:
        kind = "persistent" if self.persistent else f"split{self.splits}" if self.splits > 1 else "tiled"
        return f"triton.{kind}.{self.rows}x{self.columns}x{self.depth_bytes}.w{self.warps}.s{self.stages}"

    def options(self, itemsize: int) -> dict[str, Any]:
        return {
            "BLOCK_M": self.rows,
            "BLOCK_N": self.columns,
            "BLOCK_K": self.depth_bytes // itemsize,
            "GROUP_ROWS": _GROUP_ROWS,
            "SPLITS": self.splits,
            "PERSISTENT": self.persistent,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


_NVIDIA = [
    Config(128, 256, 128, 8, 3),
    Config(256, 128, 128, 8, 3),
    Config(128, 128, 128, 8, 4),
    Config(128, 128, 64, 4, 4),
    Config(128, 64, 128, 4, 4),
    Config(64, 128, 128, 4, 4),
    Config(64, 64, 128, 4, 3),
    Config(64, 16, 256, 4, 3),
    Config(16, 64, 256, 4, 3),
    Config(64, 64, 128, 4, 4, splits=4),
    Config(64, 16, 256, 4, 3, splits=16),
    Config(16, 64, 256, 4, 3, splits=16),
    Config(128, 256, 128, 8, 3, persistent=True),
    Config(128, 128, 128, 8, 3, persistent=True),
]
_AMD = [
    Config(256, 256, 128, 8, 2),
    Config(256, 128, 128, 8, 2),
    Config(128, 256, 64, 8, 2),
    Config(128, 128, 128, 4, 2),
    Config(128, 64, 128, 4, 2),
    Config(64, 64, 128, 4, 2),
    Config(64, 16, 256, 4, 2),
    Config(16, 64, 256, 4, 2),
    Config(64, 64, 128, 4, 2, splits=4),
    Config(64, 16, 256, 4, 2, splits=16),
    Config(16, 64, 256, 4, 2, splits=16),
    Config(256, 128, 128, 8, 2, persistent=True),
    Config(128, 128, 128, 8, 2, persistent=True),
]


def describe(device: torch.device) -> Gpu:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Gpu(
        torch.version.hip is not None, properties["multiprocessor_count"], properties["max_shared_mem"]
    )


def configs(gpu: Gpu) -> list[Config]:
    """Return the configurations whose pipeline can fit the shared memory.

    Triton refuses to launch one that needs more.
    """
    return [
        config
        for config in (_AMD if gpu.is_amd else _NVIDIA)
        if (config.rows + config.columns) * config.depth_bytes * (config.stages - 1) <= gpu.shared_bytes
    ]


def candidates(gpu: Gpu) -> list[Candidate]:
    def candidate(config: Config) -> Candidate:
        return Candidate(
            config.name,
            functools.partial(_launch, gpu, config),
            functools.partial(_suits, gpu, config),
            functools.partial(_refuse_spills, gpu, config),
        )

    return list(map(candidate, configs(gpu)))


def _suits(gpu: Gpu, config: Config, problem: Problem) -> bool:
    """Tell whether a configuration could win on the problem, since each one costs a compilation."""
    tiles = (
        (problem.batch or 1) * triton.cdiv(problem.m, config.rows) * triton.cdiv(problem.n, config.columns)
    )
    if (
        problem.dtype == "float64"
        or config.rows >= 2 * max(problem.m, 64)
        or config.columns >= 2 * max(problem.n, 64)
    ):
        return False
    if (config.rows == 16 and problem.m > 64) or (config.columns == 16 and problem.n > 64):
        return False
    if config.splits > 1:
        if not allows_split_k(problem.dtypes[0]):
            return False
        partial_bytes = 4 * config.splits * (problem.batch or 1) * problem.m * problem.n
        is_deep = problem.k * problem.dtypes[0].itemsize >= 2 * config.splits * config.depth_bytes
        return tiles < 2 * gpu.processors and is_deep and partial_bytes <= settings.workspace_mib * MIB
    return bool(tiles > gpu.processors) or not config.persistent


def _refuse_spills(gpu: Gpu, config: Config, gemm: Gemm) -> str:
    if spills := getattr(_launch(gpu, config, gemm), "n_spills", 0):
        raise ValueError(f"it spills {spills} registers")
    return ""


def _launch(gpu: Gpu, config: Config, gemm: Gemm) -> Any:
    if config.splits == 1:
        return _launch_kernel(gpu, config, gemm, gemm.out)
    # Partial sums rather than atomic additions, so that every run gives the same bits.
    partials = gemm.out.new_empty((config.splits, *gemm.out.shape), dtype=torch.float32)
    kernel = _launch_kernel(gpu, config, Gemm(gemm.a, gemm.b, partials[0]), partials)
    gemm.store(partials.sum(0))
    return kernel


def _launch_kernel(gpu: Gpu, config: Config, gemm: Gemm, target: Tensor) -> Any:
    a, b, out = gemm[:3]
    (batch, m, n) = (1, *out.shape)[-3:]
    k = a.shape[-1]
    addend, scale_a, scale_b = (
        None if part is None else part.expand_as(out)
        for part in (gemm.addend, *(gemm.scales or (None, None)))
    )
    tiles = batch * triton.cdiv(m, config.rows) * triton.cdiv(n, config.columns)
    allows_tf32 = a.dtype != torch.float32 or float32_precision(True) == "tf32"
    with on_device(a.device):
        return gemm_kernel[min(tiles, gpu.processors) if config.persistent else tiles, config.splits](
            *(a, b, target, addend, scale_a, scale_b, float(gemm.alpha), float(gemm.beta), batch, m, n, k),
            *(*_strides(a), *_strides(b), *_strides(out)[:2], *_strides(addend)),
            *(_strides(scale_a)[1], _strides(scale_b)[2]),
            PRECISION=None if allows_tf32 else "ieee",
            # Hopper adds fp8 products in fewer bits, unless it is told to widen the sum now and then.
            NARROW_SUMS=config.depth_bytes if a.itemsize == 1 and not gemm.fast_accumulation else None,
            EVEN_K=k % (config.splits * config.depth_bytes // a.itemsize) == 0,
            WIDE_OFFSETS=any(
                t.untyped_storage().nbytes() >= _NARROW_BYTES for t in (a, b, target, addend) if t is not None
            ),
            **config.options(a.itemsize),
        )


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else (0, *tensor.stride())[-3:]


def instruction_cache_flush(device: torch.device) -> Callable[[], object]:
    """Return a call that flushes the instruction cache of every compute unit."""
    sink = torch.empty(1, dtype=torch.int32, device=device)
    return functools.partial(
        flush_instruction_cache_kernel[(32 * describe(device).processors,)], sink, num_warps=1
    )

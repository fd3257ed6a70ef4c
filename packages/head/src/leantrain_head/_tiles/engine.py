"""Choose the *engine* of a device: the code that works on a tile, and the precision of the GEMMs.

The Triton kernels are compared with the torch path on first use, and are used only if they agree.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.prediction import prediction_for
from .._compat import mixed_gemm
from .._precision import accumulation_dtype, autocast_as
from . import torch_tiles
from .comparison import Absorb, Comparison
from .settings import Settings
from .tile import Tile


class TileEngine(NamedTuple):
    """Holds the functions that work on a tile, and the dtype of the GEMMs around them."""

    gemm_dtype: torch.dtype
    absorb: Absorb = torch_tiles.absorb
    write_gradient: Callable[[Tile, Tensor, Settings], None] = torch_tiles.write_gradient
    finish: Callable[..., Tensor] = torch_tiles.finish

    @property
    def uses_kernels(self) -> bool:
        return self.absorb is not torch_tiles.absorb


def engine_on(device: torch.device, dtype: torch.dtype) -> TileEngine:
    """A prediction runs no kernels. The torch path keeps to the same limit as they do."""
    if (prediction := prediction_for(device)) is None:
        return engine_for(device, dtype)
    return TileEngine(accumulation_dtype(dtype) if prediction.device.type == "cpu" else dtype)


@functools.cache
def engine_for(device: torch.device, dtype: torch.dtype) -> TileEngine:
    # Most CPUs emulate half-precision GEMMs, many times slower than upcasting. And an fp16 GEMM
    # without an fp32 result has no scale at which it is safe from both overflow and underflow.
    if device.type == "cpu" or (dtype == torch.float16 and not mixed_gemm(device, dtype)):
        dtype = accumulation_dtype(dtype)
    if device.type == "cuda" and dtype != torch.float64:
        return checked_kernels(device, dtype)
    return TileEngine(dtype)


def checked_kernels(device: torch.device, dtype: torch.dtype) -> TileEngine:
    """Return the Triton engine if it agrees with the torch path on this device, and else the torch path."""
    try:
        kernels = unchecked_kernels(dtype)
        full = Settings(dtype, label_smoothing=0.1, scale=0.7, softcap=3.0, entropy=True, predict=True)
        for settings, steep in ((Settings(dtype), False), (Settings(dtype), True), (full, False)):
            with autocast_as(None, device):
                comparison = Comparison(device, settings, steep=steep)
                comparison.check_absorb(kernels.absorb)
                comparison.check_write_gradient(kernels.write_gradient)
                comparison.check_finish(kernels.finish)
    except torch.OutOfMemoryError:
        raise  # That says nothing of the kernels, and must not be remembered.
    except Exception as error:  # A missing module, a compiler error and a wrong result all end alike.
        warnings.warn(
            f"leantrain_head cannot use its Triton kernels for {dtype} on {device}, so the slower torch path "
            "runs. Check that the Triton release that belongs to this torch is installed, and that a "
            f"vendored copy includes _kernels. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return TileEngine(dtype)
    return kernels


def unchecked_kernels(dtype: torch.dtype) -> TileEngine:
    from . import race, triton_tiles

    return TileEngine(dtype, race.absorb, triton_tiles.write_gradient, triton_tiles.finish)

"""Choose the *engine* of a device: the code that works on a tile, and the precision of the GEMMs.

The Triton kernels are compared with the torch path on first use, and are used only if they agree.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import has_mixed_addmm
from .._precision import accumulation_dtype
from . import torch_tiles
from .settings import Settings
from .summary import Summary, TokenValues, coefficients, merge, token_values


class TileEngine(NamedTuple):
    """Holds the functions that work on a tile, and the dtype of the GEMMs around them."""

    gemm_dtype: torch.dtype
    summarize: Callable[[Tensor, Tensor, Tensor | None, Settings], Tensor] = torch_tiles.summarize
    write_gradient: Callable[[Tensor, Tensor, Tensor | None, Tensor, Settings], None] = (
        torch_tiles.write_gradient
    )
    # Kernels only: the summaries of parts of the vocabulary, straight from the head's operands.
    project_and_summarize: (
        Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor | None, Settings], Tensor] | None
    ) = None
    narrow: Callable[[Tensor, Tensor, torch.dtype], Tensor] = torch_tiles.narrow

    @property
    def uses_kernels(self) -> bool:
        return self.project_and_summarize is not None


@functools.cache
def engine_for(device: torch.device, dtype: torch.dtype) -> TileEngine:
    # Most CPUs emulate half-precision GEMMs, many times slower than upcasting. And an fp16 GEMM
    # without an fp32 result has no scale at which it is safe from both overflow and underflow.
    if device.type == "cpu" or (dtype == torch.float16 and not has_mixed_addmm(device, dtype)):
        dtype = accumulation_dtype(dtype)
    if device.type == "cuda" and dtype != torch.float64:
        return checked_kernels(device, dtype)
    return TileEngine(dtype)


def checked_kernels(device: torch.device, dtype: torch.dtype) -> TileEngine:
    """Return the Triton engine if it agrees with the torch path on this device, and else the torch path."""
    try:
        from .triton_tiles import narrow, project_and_summarize, summarize, write_gradient

        kernels = TileEngine(dtype, summarize, write_gradient, project_and_summarize, narrow)
        plain = Settings(dtype)
        full = Settings(dtype, label_smoothing=0.1, scale=0.7, softcap=3.0, entropy=True, predict=True)
        for settings in (plain, full):
            _compare_with_torch(kernels, device, settings)
    except Exception as error:  # a missing module, a compiler error and a wrong result all end alike
        warnings.warn(
            f"leantrain_head cannot use its Triton kernels for {dtype} on {device}, so the slower torch path "
            "runs. Check that the Triton release that belongs to this torch is installed, and that a "
            f"vendored copy includes _kernels. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return TileEngine(dtype)
    return kernels


def _compare_with_torch(kernels: TileEngine, device: torch.device, settings: Settings) -> None:
    assert kernels.project_and_summarize is not None
    tokens, width, classes = 5, 24, 1031
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").to(device)

    # Small multiples of 1/4 make the projection exact in every dtype, TF32 included.
    hidden = (draw(-1, 2, tokens, width) / 4).to(settings.dtype)
    weight = draw(-2, 3, classes, width).to(settings.dtype)
    target = draw(0, classes, tokens)
    smoothing = draw(1, 4, classes).float() / classes if settings.label_smoothing else None
    tile = hidden @ weight.T

    expected = torch_tiles.summarize(tile, target, smoothing, settings)
    fused = merge(kernels.project_and_summarize(hidden, weight, None, target, smoothing, settings))
    computed = None if settings.entropy else TokenValues._fields.index("entropy")
    for summary in (kernels.summarize(tile, target, smoothing, settings), fused):
        actual, wanted = token_values(summary)[:computed], token_values(expected)[:computed]
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(Summary(*summary).predicted, Summary(*expected).predicted)

    upstream = TokenValues(*draw(1, 4, len(TokenValues._fields), tokens).float())
    factors = torch.stack(coefficients(expected, upstream, settings.scale))
    gradient = tile.clone()
    kernels.write_gradient(gradient, target, smoothing, factors, settings)
    torch_tiles.write_gradient(tile, target, smoothing, factors, settings)
    tolerance = max(1e-4, 2 * torch.finfo(settings.dtype).eps)
    torch.testing.assert_close(gradient, tile, rtol=tolerance, atol=1e-5)
    torch.testing.assert_close(kernels.narrow(tile.float(), factors.new_full((), 2), tile.dtype), 2 * tile)

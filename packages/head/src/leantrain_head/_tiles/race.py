"""Decide, once for each kind of tile, whether our GEMM with an epilogue beats the vendor's and a pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._common.device import Timer
from . import triton_tiles
from .comparison import Comparison
from .settings import Settings
from .tile import Running, Tile

FEWEST_LOGITS = 2**24  # A smaller tile is over too soon to be timed, or to matter.
_ROUNDS = 5
_CHECKED_TOKENS = 133  # These fill more than one block.
_winners: dict[tuple[object, ...], bool] = {}


def absorb(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile, running: Running, settings: Settings
) -> Running:
    way = triton_tiles.absorb
    if (
        running.shift is not None
        and tile.values.numel() >= FEWEST_LOGITS
        and not torch.are_deterministic_algorithms_enabled()  # Another run may have another winner.
        and triton_tiles.suits_epilogue(hidden, weight, bias, tile, settings)
    ):
        kind = (hidden.device, hidden.dtype, hidden.shape[1], settings.softcap is None)
        if kind not in _winners:
            _winners[kind] = _epilogue_wins(hidden, weight, tile, running._replace(weighted=None), settings)
        if _winners[kind]:
            way = triton_tiles.absorb_in_epilogue
    return way(hidden, weight, bias, tile, running, settings)


def _epilogue_wins(hidden: Tensor, weight: Tensor, tile: Tile, running: Running, settings: Settings) -> bool:
    ours, vendors = [
        functools.partial(way, hidden, weight, None, tile, running, settings)
        for way in (triton_tiles.absorb_in_epilogue, triton_tiles.absorb)
    ]
    try:
        for steep in (False, True):
            comparison = Comparison(hidden.device, settings, steep=steep, tokens=_CHECKED_TOKENS)
            comparison.check_absorb(triton_tiles.absorb_in_epilogue)
        ours()
    except Exception:  # An older Triton, a compiler error and a wrong result all leave the default in place.
        return False
    vendors()
    return all(
        milliseconds(ours, hidden.device) < milliseconds(vendors, hidden.device) for _ in range(_ROUNDS)
    )


def milliseconds(run: Callable[[], object], device: torch.device) -> float:
    run()  # This keeps the device busy while the host launches the timed run.
    timer = Timer(device)
    run()
    timer.stop()
    return 1000 * timer.seconds()

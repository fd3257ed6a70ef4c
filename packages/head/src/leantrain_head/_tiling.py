"""Cut the logits to a byte limit, into *blocks* of tokens and *tiles* of the vocabulary."""

from typing import NamedTuple

import torch

MIB = 2**20
_ALIGNMENT = 16
# Where the work makes tile-sized temporaries, a tile is a small part of the limit.
_TILES_PER_CHUNK = 24


class Tiling(NamedTuple):
    rows: int
    columns: int
    keeps_logits: bool  # a block's tiles all stay in memory, so the gradient needs no second projection


class _DeviceDefaults(NamedTuple):
    chunk_bytes: int
    fewest_rows: int  # below this, three thin GEMMs take longer than four well-shaped ones
    good_rows: int


_CPU = _DeviceDefaults(chunk_bytes=48 * MIB, fewest_rows=32, good_rows=512)
_ACCELERATOR = _DeviceDefaults(chunk_bytes=1024 * MIB, fewest_rows=512, good_rows=4096)


def _defaults_for(device: torch.device) -> _DeviceDefaults:
    return _CPU if device.type == "cpu" else _ACCELERATOR


def byte_limit(chunk_bytes: int | None, device: torch.device) -> int:
    return _defaults_for(device).chunk_bytes if chunk_bytes is None else chunk_bytes


def choose_tiling(
    tokens: int,
    classes: int,
    dtype: torch.dtype,
    device: torch.device,
    chunk_bytes: int | None,
    *,
    reads_twice: bool,
    in_place: bool,
) -> Tiling:
    """Choose the largest blocks and tiles that the byte limit holds.

    Args:
        reads_twice: the pass needs each logit for the summary and again for the gradient.
        in_place: the per-tile work makes no temporaries, so one tile may fill the limit.
    """
    defaults = _defaults_for(device)
    elements = max(1, byte_limit(chunk_bytes, device) // dtype.itemsize)
    tile_elements = elements if in_place else max(1, elements // _TILES_PER_CHUNK)
    whole_rows = elements // classes
    keeps_logits = reads_twice and whole_rows >= min(tokens, defaults.fewest_rows)
    most_rows = whole_rows if keeps_logits else min(defaults.good_rows, int(tile_elements**0.5))
    rows = _even_share(tokens, most_rows)
    if keeps_logits and in_place:
        return Tiling(rows, classes, keeps_logits)
    return Tiling(rows, _even_share(classes, max(1, tile_elements // rows)), keeps_logits)


def _even_share(size: int, limit: int) -> int:
    """Return the length of the fewest equal pieces within `limit`, aligned where that adds no piece."""
    pieces = -(-size // limit)
    share = -(-size // pieces)
    aligned = -(-share // _ALIGNMENT) * _ALIGNMENT
    return min(size, aligned if aligned <= limit else share)

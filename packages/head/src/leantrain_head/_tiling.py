"""Cut the logits to a byte limit, into *blocks* of tokens and *tiles* of the vocabulary."""

import math
from typing import NamedTuple

import torch

from ._common.prediction import predicted_device

MIB = 2**20
MOST_COLUMNS = 2**15  # This must be a power of two.
ALIGNMENT = 16
# Where the work makes tile-sized temporaries, a tile is a small part of the limit.
_TILES_PER_CHUNK = 12


class Tiling(NamedTuple):
    rows: int
    columns: int
    slots: int  # The limit holds so many tiles.


class _DeviceDefaults(NamedTuple):
    chunk_bytes: int
    tile_bytes: int  # Larger ones leave a CPU's cache, and on a GPU leave more of the limit unused.
    fewest_rows: int  # Below this, three thin GEMMs take longer than four well-shaped ones.
    good_columns: int  # With fewer, adding up the hidden states' gradient takes longer than its GEMM.


_CPU = _DeviceDefaults(chunk_bytes=48 * MIB, tile_bytes=4 * MIB, fewest_rows=32, good_columns=1024)
_ACCELERATOR = _DeviceDefaults(
    chunk_bytes=1024 * MIB, tile_bytes=256 * MIB, fewest_rows=512, good_columns=4096
)


def _defaults_for(device: torch.device) -> _DeviceDefaults:
    return _CPU if predicted_device(device).type == "cpu" else _ACCELERATOR


def byte_limit(chunk_bytes: int | None, device: torch.device) -> int:
    return _defaults_for(device).chunk_bytes if chunk_bytes is None else chunk_bytes


def whole_rows(tokens: int, row_bytes: int, limit: int, device: torch.device) -> int | None:
    """Return the length of blocks whose logits all fit the limit, or None if those would be too thin."""
    most = limit // row_bytes
    return _even_share(tokens, most) if most >= min(tokens, _defaults_for(device).fewest_rows) else None


def choose_tiling(
    tokens: int,
    classes: int,
    itemsize: int,
    limit: int,
    device: torch.device,
    *,
    in_place: bool,
    column_bytes: int = 0,
) -> Tiling:
    """Choose tiles that take in as many of the tokens as they can, and that fill the limit.

    Args:
        in_place: the work on a tile makes no temporaries, for which a part of the limit would stay free.
        column_bytes: what a tile needs beside its logits, for each class.
    """
    defaults = _defaults_for(device)
    room = limit // itemsize
    if in_place:
        size = room // -(-limit // defaults.tile_bytes)
    else:
        size = max(1, min(room // _TILES_PER_CHUNK, defaults.tile_bytes // itemsize))
        room -= (3 if itemsize > 2 else 6) * size
    if column_bytes:
        size = min(size, max(1, room * 3 // 4))
    rows = _even_share(tokens, max(1, size // min(classes, defaults.good_columns, math.isqrt(2 * size))))
    columns = _even_share(classes, max(1, min(size // rows, MOST_COLUMNS, limit // max(1, 4 * column_bytes))))
    return Tiling(rows, columns, max(1, (room - columns * column_bytes // itemsize) // (rows * columns)))


def _even_share(size: int, limit: int) -> int:
    """Return the length of the fewest equal pieces within `limit`, aligned if the limit is long enough."""
    step = ALIGNMENT if limit >= ALIGNMENT and size > limit else 1
    pieces = -(-size // (limit // step * step))
    return -(-size // (pieces * step)) * step

"""Take the checksums of a folder's files, shared out among the ranks, at the speed of memory.

A hash of every byte would take longer than loading them. So each *piece* of a file is read as a matrix of
64-bit words, and only the wrapping sums of its rows and columns are hashed.
"""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .ranks import on_each_rank, rank_and_count

# A piece stays in a core's cache, and is too small for torch to start threads of its own.
_ROWS = 128
_COLUMNS = 255
_PIECE = 8 * _ROWS * _COLUMNS
_PIECES_A_RUN = 128
_THREADS = 4


def checksums_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """All ranks call this. Each reads the files that it wrote, which its machine may still have cached."""
    rank, count = rank_and_count()
    own = [name for name in names if int(next(iter(re.findall(r"\d+", name)), 0)) % count == rank]
    shares = on_each_rank(lambda: {name: _checksum(folder / name) for name in own})
    return dict(sorted(item for share in shares for item in share.items()))


def _checksum(path: Path) -> str:
    size = path.stat().st_size
    with ThreadPoolExecutor(_THREADS) as threads:
        runs = threads.map(lambda start: _hash_of_run(path, start), range(0, size, _PIECE * _PIECES_A_RUN))
        return f"{size} {hashlib.sha256(b''.join(runs)).hexdigest()}"


def _hash_of_run(path: Path, start: int) -> bytes:
    piece = bytearray(_PIECE)
    sums = bytearray(8 * (_ROWS + _COLUMNS))
    digest = hashlib.sha256()
    words = torch.frombuffer(piece, dtype=torch.int64).view(_ROWS, _COLUMNS)
    rows, columns = torch.frombuffer(sums, dtype=torch.int64).split([_ROWS, _COLUMNS])
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECES_A_RUN):
            if not (length := file.readinto(piece)):
                break
            piece[length:] = bytes(_PIECE - length)
            torch.sum(words, 1, out=rows)
            torch.sum(words, 0, out=columns)
            digest.update(sums)
    return digest.digest()

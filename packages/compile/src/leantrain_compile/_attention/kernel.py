"""Build the C++ kernel beside this file, and call it on tensors.

The backward of one key head is divided into *parts*, so that few heads still keep all threads busy.
With *bounds*, one row holds several examples end to end, and these are where each begins and the last ends:
first for the queries, and below that for the keys. An example's last query belongs to its last key.
"""

import ctypes
import functools
import math
import sys
from pathlib import Path

import torch
from torch import Tensor

from .._compat import build_library

_TILE = 64
LANES = 16  # The C++ source has this many at its widest.
_MOST_PARTS = 16


class _Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("steps", ctypes.c_int64 * 4))


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "heads", "key_heads", "queries", "keys", "width")),
        *((name, ctypes.c_int64) for name in ("parts", "threads", "scratch_step")),
        ("scratch", ctypes.c_void_p),
        ("bounds", ctypes.c_void_p),
        ("scale", ctypes.c_float),
        *((name, _Tensor) for name in ("query", "key", "value", "out", "logsumexp")),
        *((name, _Tensor) for name in ("d_out", "d_query", "d_key", "d_value")),
    )


def runs_here() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    out, logsumexp = blank_results(query)
    run("attend", query, key, value, scale, out=out, logsumexp=logsumexp[..., None])
    return out, logsumexp


def differentiate(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    scale: float | None,
    bounds: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    parts = _parts_for(len(key) * key.shape[1], torch.get_num_threads())
    d_query = by_token(query)
    sums = key.new_zeros(2, len(key), parts, *key.shape[1:])
    d_key, d_value = sums.flatten(2, 3)
    tensors = {"out": out, "logsumexp": logsumexp[..., None], "d_out": d_out, "d_query": d_query}
    run("differentiate", query, key, value, scale, bounds, parts, d_key=d_key, d_value=d_value, **tensors)
    return d_query, torch.sum(sums[0], 1, out=by_token(key)), torch.sum(sums[1], 1, out=by_token(value))


def _parts_for(heads: int, threads: int) -> int:
    """Return the fewest parts for each key head that keep the threads busy.

    Each holds gradients of its own.
    """
    busy = {parts: heads * parts / math.ceil(heads * parts / threads) for parts in range(1, _MOST_PARTS + 1)}
    return next(parts for parts in busy if busy[parts] >= 0.9 * max(busy.values()))


def blank_results(query: Tensor) -> tuple[Tensor, Tensor]:
    """Allocate the output and log-sum-exp in the layouts of torch's operator, which the graph expects."""
    return torch.empty_like(query), by_token(query[..., 0])


def by_token(like: Tensor) -> Tensor:
    """Allocate a tensor of this shape, in the layout that the projections around attention read."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def run(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    bounds: Tensor | None = None,
    parts: int = 1,
    **tensors: Tensor,
) -> None:
    (batch, heads, queries, width) = query.shape
    (_, key_heads, keys, _) = key.shape
    if not key.shape == value.shape == (batch, key_heads, keys, width) or heads % key_heads:
        raise ValueError(
            f"Attention got shapes that do not match: {query.shape}, {key.shape}, {value.shape}."
        )
    if bounds is not None:
        bounds = bounds.int().contiguous()
        batch = bounds.shape[1] - 1
        queries = int(bounds[0].diff().max())
    tensors |= {"query": query, "key": key.contiguous(), "value": value.contiguous()}
    scratch = query.new_empty(torch.get_num_threads(), _TILE * (6 * width + 2 * _TILE))
    call = _Call(
        *(batch, heads, key_heads, queries, keys, width, parts, *scratch.shape, scratch.data_ptr()),
        bounds=None if bounds is None else bounds.data_ptr(),
        scale=width**-0.5 if scale is None else scale,
        **{name: _Tensor(tensor.data_ptr(), tensor.stride()) for name, tensor in tensors.items()},
    )
    getattr(library(), name)(ctypes.byref(call))


@functools.cache
def library() -> ctypes.CDLL:
    return build_library(Path(__file__).with_suffix(".cpp").read_text())

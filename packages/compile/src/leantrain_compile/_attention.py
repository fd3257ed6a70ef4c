"""Causal attention for compiled fp32 graphs on an x86 CPU.

torch's kernel computes much of the masked half, leaves threads idle when key heads are few, and calls a BLAS
that is slow on some processors. The swap follows the partitioner, so policies see torch's operators.
"""

import ctypes
import functools
import hashlib
import math
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ._compat import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    arguments_of,
    build_library,
    is_surely,
    with_graph_pass,
)

_NAMESPACE = re.sub(r"\W", "_", __name__)
_TILE, _LANES = 64, 16  # as in the C++ source, at its widest
_MOST_PARTS = 16


class _Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("steps", ctypes.c_int64 * 4))


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "heads", "key_heads", "queries", "keys", "width")),
        *((name, ctypes.c_int64) for name in ("parts", "threads", "scratch_step")),
        ("scratch", ctypes.c_void_p),
        ("scale", ctypes.c_float),
        *((name, _Tensor) for name in ("query", "key", "value", "out", "logsumexp")),
        *((name, _Tensor) for name in ("d_out", "d_query", "d_key", "d_value")),
    )


def runs_here() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def with_attention(inductor: Any, inputs: list[Any]) -> Any:
    """That backend, made to use this attention where it applies."""
    if not runs_here() or not all(value.is_cpu for value in inputs if isinstance(value, Tensor)):
        return inductor
    _operators()  # a graph from a cache calls them by name, and meets no pass
    fingerprint = hashlib.sha256(_NAMESPACE.encode() + Path(__file__).read_bytes()).hexdigest()
    return with_graph_pass(inductor, _swap_attention, fingerprint)


@functools.cache
def _operators() -> tuple[Any, Any]:
    """Forward and backward, registered on first use."""
    forward = torch.library.custom_op(f"{_NAMESPACE}::attend", _attend, mutates_args=())
    forward.register_fake(lambda query, key, value, scale: _blank_results(query))
    backward = torch.library.custom_op(f"{_NAMESPACE}::differentiate", _differentiate, mutates_args=())
    backward.register_fake(lambda d_out, query, key, value, *_: tuple(map(_by_token, (query, key, value))))
    namespace = getattr(torch.ops, _NAMESPACE)
    return namespace.attend.default, namespace.differentiate.default


def _swap_attention(graph: Graph) -> None:
    inputs = ("query", "key", "value")
    forward, backward = _operators()
    swaps = {
        CPU_ATTENTION: (forward, (*inputs, "scale")),
        CPU_ATTENTION_BACKWARD: (backward, ("grad_out", *inputs, "out", "logsumexp", "scale")),
    }
    for node in graph.nodes:
        if node.op == "call_function" and node.target in swaps and _suits(given := arguments_of(node)):
            _library()  # here, the user's options for inductor's compiler are in force
            node.target, names = swaps[node.target]
            node.args, node.kwargs = tuple(given[name] for name in names), {}


def _suits(given: dict[str, Any]) -> bool:
    query, key, value = (given[name].meta["val"] for name in ("query", "key", "value"))
    return (
        given["is_causal"] is True
        and given["attn_mask"] is None
        and given["dropout_p"] == 0
        and not isinstance(given["scale"], Node)
        and query.dtype == key.dtype == value.dtype == torch.float32
        and is_surely(query.shape[-1] % _LANES == 0)
        and is_surely(query.numel() * key.numel() > 0)
    )


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    out, logsumexp = _blank_results(query)
    _run("attend", query, key, value, scale, out=out, logsumexp=logsumexp[..., None])
    return out, logsumexp


def _differentiate(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    parts = _parts_for(len(key) * key.shape[1], torch.get_num_threads())
    d_query, sums = _by_token(query), key.new_zeros(2, parts, *key.shape)
    d_key, d_value = sums.flatten(1, 2)
    tensors = {"out": out, "logsumexp": logsumexp[..., None], "d_out": d_out, "d_query": d_query}
    _run("differentiate", query, key, value, scale, parts, d_key=d_key, d_value=d_value, **tensors)
    return d_query, torch.sum(sums[0], 0, out=_by_token(key)), torch.sum(sums[1], 0, out=_by_token(value))


def _parts_for(heads: int, threads: int) -> int:
    """The fewest for each key head that keep the threads busy. Each holds gradients of its own."""
    busy = {parts: heads * parts / math.ceil(heads * parts / threads) for parts in range(1, _MOST_PARTS + 1)}
    return next(parts for parts in busy if busy[parts] >= 0.9 * max(busy.values()))


def _blank_results(query: Tensor) -> tuple[Tensor, Tensor]:
    """In the layouts of torch's operator, which the rest of the graph and the backward were traced for."""
    return torch.empty_like(query), _by_token(query[..., 0])


def _by_token(like: Tensor) -> Tensor:
    """In the layout that the projections around attention read."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def _run(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    parts: int = 1,
    **tensors: Tensor,
) -> None:
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if not key.shape == value.shape == (batch, key_heads, keys, width) or heads % key_heads:
        raise ValueError(
            f"Attention got shapes that do not match: {query.shape}, {key.shape}, {value.shape}."
        )
    tensors |= {"query": query, "key": key.contiguous(), "value": value.contiguous()}
    scratch = query.new_empty(torch.get_num_threads(), _TILE * (6 * width + 2 * _TILE))
    call = _Call(
        *(batch, heads, key_heads, queries, keys, width, parts, *scratch.shape, scratch.data_ptr()),
        scale=width**-0.5 if scale is None else scale,
        **{name: _Tensor(tensor.data_ptr(), tensor.stride()) for name, tensor in tensors.items()},
    )
    getattr(_library(), name)(ctypes.byref(call))


@functools.cache
def _library() -> ctypes.CDLL:
    return build_library(Path(__file__).with_suffix(".cpp").read_text())

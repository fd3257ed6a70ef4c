"""Attend within each example of one row, on any device. Tensors are (1, heads, tokens, width)."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._attention.examples import attend_to_examples, visible_within
from .._compat import EFFICIENT_ATTENTION, FLASH_ATTENTION

_TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # which allow for TF32
_WIDTHS = (*range(8, 193, 8), 256)  # of a head, for which every GPU has their backward
# The dtypes in which torch's variable-length kernels were right, and faster than `in_rows`.
_winners: dict[str, tuple[torch.dtype, ...]] = {}


class Span(NamedTuple):
    """Says which keys a query sees, and how they are weighed."""

    bounds: Tensor
    longest: int
    window: int = 0  # the keys that a query sees, or 0 for all before it
    scale: float | None = None
    dropout: float = 0.0


def attend(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    width = query.shape[-1]
    if not span.dropout and value.shape[-1] == width:
        if query.is_cpu:
            return attend_to_examples(query, key, value, span.bounds, span.scale, span.window)
        is_covered = width in _WIDTHS and not (span.window and query.dtype == torch.float32)
        if is_covered and query.dtype in _winners.get(str(query.device), ()):
            return at_variable_lengths(query, key, value, span)
    return in_rows(query, key, value, span)


def in_rows(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    """Give each example a row for attention alone. What fills a row comes last, so no real query sees it."""
    bounds, tokens = span.bounds.long(), torch.arange(query.shape[2], device=query.device)
    row = (tokens[:, None] >= bounds[1:]).sum(1)
    column = tokens - bounds[row]

    def spread(tensor: Tensor) -> Tensor:
        rows = tensor.new_zeros(len(bounds) - 1, span.longest, tensor.shape[1], tensor.shape[3])
        return rows.index_put((row, column), tensor[0].transpose(0, 1)).transpose(1, 2)

    key, value = (_for_each_head(spread(each), query) for each in (key, value))
    mask = visible_within(span.window, span.longest, query.device) if 0 < span.window < span.longest else None
    out = F.scaled_dot_product_attention(
        spread(query), key, value, mask, span.dropout, is_causal=mask is None, scale=span.scale
    )
    return out.transpose(1, 2)[row, column].transpose(0, 1)[None]


def at_variable_lengths(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    lengths = (span.bounds.contiguous(),) * 2 + (span.longest,) * 2
    if query.dtype == torch.float32:
        # Workaround (no fix up to torch 2.16): this kernel's backward cannot be traced with a `scale`.
        query = query if span.scale is None else query * (span.scale * query.shape[-1] ** 0.5)
        inputs = [_for_each_head(each, query).transpose(1, 2).contiguous() for each in (query, key, value)]
        out: Tensor = EFFICIENT_ATTENTION(*inputs, None, *lengths, 0.0, 1, True)[0]
    else:
        inputs = [each[0].transpose(0, 1).contiguous() for each in (query, key, value)]
        window = {"window_size_left": span.window - 1, "window_size_right": 0} if span.window else {}
        out = FLASH_ATTENTION(*inputs, *lengths, 0.0, True, False, scale=span.scale, **window)[0][None]
    return out.transpose(1, 2)


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // tensor.shape[1]
    return tensor if group == 1 else tensor[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def hold_the_race(device: torch.device) -> None:
    """Check and time the variable-length kernels, once for each GPU, before any block runs there."""
    if device.type == "cuda" and str(device) not in _winners:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
            _winners[str(device)] = tuple(dtype for dtype in _TOLERANCES if wins(device, dtype))


def wins(device: torch.device, dtype: torch.dtype) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    bounds = torch.tensor([0, 1, 38, 550, 679, 979, 1043], dtype=torch.int32, device=device)
    *inputs, upstream = (
        torch.randn(1, heads, 1043, 64, generator=generator, device=device, dtype=dtype, requires_grad=True)
        for heads in (8, 2, 2, 8)
    )

    def step(kernel: Callable[..., Tensor], window: int = 0) -> list[Tensor]:
        out = kernel(*inputs, Span(bounds, 512, window, 0.1))
        return [out, *torch.autograd.grad(out, inputs, upstream)]

    try:
        for window in (0,) if dtype == torch.float32 else (0, 3):
            for actual, expected in zip(
                step(at_variable_lengths, window), step(in_rows, window), strict=True
            ):
                if not (actual - expected).float().norm() <= _TOLERANCES[dtype] * expected.float().norm():
                    return False
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError:  # as on a GPU that is too old for them
        return False
    ours, rows = (_seconds(functools.partial(step, each), device) for each in (at_variable_lengths, in_rows))
    return ours < rows


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(5):
        torch.get_device_module(device.type).synchronize(device)
        start = time.perf_counter()
        step()
        torch.get_device_module(device.type).synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)

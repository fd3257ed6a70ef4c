"""Attend within each example of one row, on any device. Tensors are (1, heads, tokens, width)."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._attention.examples import attend_to_examples, visible_within
from .._common.device import Timer, is_accelerator
from .._compat import EFFICIENT_ATTENTION, FLASH_ATTENTION, has_kernel, traces_faithfully

_TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # These allow for TF32.
_WIDTHS = (*range(8, 193, 8), 256)  # Every GPU has the kernels' backward for heads of these widths.
# Where torch's variable-length kernels have proved right, and faster than `in_rows`.
Verdict = Literal["nowhere", "eager", "everywhere"]
_verdicts: dict[str, dict[torch.dtype, Verdict]] = {}


class Span(NamedTuple):
    """Says which keys a query sees, and how they are weighed."""

    bounds: Tensor
    longest: int
    window: int = 0  # A query sees so many keys, or with 0 all before it.
    scale: float | None = None
    dropout: float = 0.0


def attend(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    width = query.shape[-1]
    if not span.dropout and value.shape[-1] == width:
        if query.is_cpu:
            return attend_to_examples(query, key, value, span.bounds, span.scale, span.window)
        is_covered = width in _WIDTHS and not (span.window and query.dtype == torch.float32)
        verdict = _verdicts.get(str(query.device), {}).get(query.dtype, "nowhere")
        if is_covered and (
            verdict == "everywhere" or (verdict == "eager" and not torch.compiler.is_compiling())
        ):
            return at_variable_lengths(query, key, value, span)
    return in_rows(query, key, value, span)


def in_rows(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    """Give each example a row for attention alone. What fills a row comes last, so no real query sees it."""
    bounds = span.bounds.long()
    tokens = torch.arange(query.shape[2], device=query.device)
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


def choose_attention_kernels(device: torch.device) -> None:
    """Check and time the variable-length kernels, once for each device, before any block runs there."""
    if str(device) not in _verdicts and is_accelerator(device):
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            _verdicts[str(device)] = {dtype: judge(device, dtype) for dtype in _TOLERANCES}


def judge(device: torch.device, dtype: torch.dtype) -> Verdict:
    """Say where the variable-length kernel may replace `in_rows`."""
    if not has_kernel(EFFICIENT_ATTENTION if dtype == torch.float32 else FLASH_ATTENTION, device):
        return "nowhere"
    generator = torch.Generator(device).manual_seed(0)
    # Some kernels round the longest length up, which a round number would hide.
    bounds = torch.tensor([0, 1, 38, 547, 679, 979, 1043], dtype=torch.int32, device=device)
    *inputs, upstream = (
        torch.randn(1, heads, 1043, 64, generator=generator, device=device, dtype=dtype, requires_grad=True)
        for heads in (8, 2, 2, 8)
    )

    def step(kernel: Callable[..., Tensor], window: int = 0) -> list[Tensor]:
        out = kernel(*inputs, Span(bounds, 509, window, 0.1))
        return [out, *torch.autograd.grad(out, inputs, upstream)]

    ours, rows = (functools.partial(step, kernel) for kernel in (at_variable_lengths, in_rows))
    verdict: Verdict = "nowhere"
    try:
        for window in (0,) if dtype == torch.float32 else (0, 3):
            for actual, expected in zip(ours(window), rows(window), strict=True):
                if not (actual - expected).float().norm() <= _TOLERANCES[dtype] * expected.float().norm():
                    return "nowhere"
        if _seconds(ours, device) < _seconds(rows, device):
            verdict = "eager"
            # Workaround (no fix up to torch 2.16): on ROCm the log-sum-exp can have another shape than a
            # trace expects, and inductor then fails, https://github.com/pytorch/pytorch/issues/171568.
            if traces_faithfully(ours):
                verdict = "everywhere"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # The GPU may be too old for the kernel, or torch may be unable to trace it.
        pass
    return verdict


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(5):
        timer = Timer(device)
        step()
        timer.stop()
        times.append(timer.seconds())
    return min(times)

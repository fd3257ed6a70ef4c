"""Attend within each example of one row, on any device. Tensors are (1, heads, tokens, width)."""

import functools
import itertools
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
_CAUSAL_FROM_BOTTOM_RIGHT = 2
# Where torch's variable-length kernels have proved right, and faster than `in_rows`.
Verdict = Literal["nowhere", "eager", "everywhere"]
_verdicts: dict[str, dict[torch.dtype, Verdict]] = {}


class Keys(NamedTuple):
    """Lists each example's tokens, where examples share prefixes. Its queries are the last of them."""

    tokens: Tensor
    bounds: Tensor
    longest: int


class Span(NamedTuple):
    """Says which keys a query sees, and how they are weighed."""

    bounds: Tensor
    longest: int
    window: int = 0  # A query sees so many keys, or with 0 all before it.
    scale: float | None = None
    dropout: float = 0.0
    is_causal: bool = True
    keys: Keys | None = None  # Without these, an example's keys are its queries.


def attend(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    width = query.shape[-1]
    if not span.dropout and value.shape[-1] == width:
        if query.is_cpu:
            keys, key_bounds = (None, None) if span.keys is None else (span.keys.tokens, span.keys.bounds)
            return attend_to_examples(
                query, key, value, span.bounds, keys, key_bounds, span.scale, span.window, span.is_causal
            )
        is_covered = width in _WIDTHS and not (span.window and query.dtype == torch.float32)
        verdict = _verdicts.get(str(query.device), {}).get(query.dtype, "nowhere")
        if is_covered and (
            verdict == "everywhere" or (verdict == "eager" and not torch.compiler.is_compiling())
        ):
            return at_variable_lengths(query, key, value, span)
    return in_rows(query, key, value, span)


def in_rows(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    """Give each example a row for attention alone. What fills a row comes after its tokens."""
    key, value, key_bounds, longest = _for_each_example(key, value, span)
    ends = span.bounds.long()[1:]
    lengths = key_bounds.long().diff()

    def places(count: int, ends: Tensor) -> tuple[Tensor, Tensor]:
        tokens = torch.arange(count, device=query.device)
        row = (tokens[:, None] >= ends).sum(1)
        return row, tokens - (ends - lengths)[row]

    def spread(tensor: Tensor, places: tuple[Tensor, Tensor]) -> Tensor:
        rows = tensor.new_zeros(len(ends), longest, tensor.shape[1], tensor.shape[3])
        return rows.index_put(places, tensor[0].transpose(0, 1)).transpose(1, 2)

    of_queries = places(query.shape[2], ends)
    of_keys = of_queries if span.keys is None else places(key.shape[2], key_bounds.long()[1:])
    key, value = (_for_each_head(spread(each, of_keys), query) for each in (key, value))
    mask = None
    if not span.is_causal:
        mask = torch.arange(longest, device=query.device) < lengths.clamp(min=1)[:, None, None, None]
    elif 0 < span.window < longest:
        mask = visible_within(span.window, longest, longest, query.device)
    out = F.scaled_dot_product_attention(
        spread(query, of_queries), key, value, mask, span.dropout, is_causal=mask is None, scale=span.scale
    )
    return out.transpose(1, 2)[of_queries].transpose(0, 1)[None]


def at_variable_lengths(query: Tensor, key: Tensor, value: Tensor, span: Span) -> Tensor:
    """Both kernels let an example's last query see its last key."""
    key, value, key_bounds, most_keys = _for_each_example(key, value, span)
    lengths = span.bounds.contiguous(), key_bounds.contiguous(), span.longest, most_keys
    if query.dtype == torch.float32:
        # Workaround (no fix up to torch 2.16): this kernel's backward cannot be traced with a `scale`.
        query = query if span.scale is None else query * (span.scale * query.shape[-1] ** 0.5)
        inputs = [_for_each_head(each, query).transpose(1, 2).contiguous() for each in (query, key, value)]
        mask_type = _CAUSAL_FROM_BOTTOM_RIGHT if span.is_causal else 0
        out: Tensor = EFFICIENT_ATTENTION(*inputs, None, *lengths, 0.0, mask_type, True)[0]
    else:
        inputs = [each[0].transpose(0, 1).contiguous() for each in (query, key, value)]
        window = {"window_size_left": span.window - 1, "window_size_right": 0} if span.window else {}
        out = FLASH_ATTENTION(*inputs, *lengths, 0.0, span.is_causal, False, scale=span.scale, **window)[0][
            None
        ]
    return out.transpose(1, 2)


def _for_each_example(key: Tensor, value: Tensor, span: Span) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return the examples' keys and values end to end, with their bounds and the most that one has."""
    if span.keys is None:
        return key, value, span.bounds, span.longest
    tokens = span.keys.tokens
    key, value = (each.transpose(1, 2).index_select(1, tokens).transpose(1, 2) for each in (key, value))
    return key, value, span.keys.bounds, span.keys.longest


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
    ends = [0, 1, 38, 547, 679, 979, 1043]
    bounds = torch.tensor(ends, dtype=torch.int32, device=device)
    *inputs, upstream = (
        torch.randn(1, heads, 1043, 64, generator=generator, device=device, dtype=dtype, requires_grad=True)
        for heads in (8, 2, 2, 8)
    )

    plain = Span(bounds, 509, scale=0.1)
    # Here each example but the first also sees the row's first token, and the last three the second example.
    prefixes = [0, 1, 1, 38, 38, 38]
    paths = [
        [*range(prefix), *range(start, end)]
        for prefix, start, end in zip(prefixes, ends, ends[1:], strict=False)
    ]
    key_bounds = torch.tensor([0, *itertools.accumulate(map(len, paths))], dtype=torch.int32, device=device)
    tree = plain._replace(keys=Keys(torch.tensor([*itertools.chain(*paths)], device=device), key_bounds, 510))
    spans = [plain, tree, plain._replace(is_causal=False)]
    if dtype != torch.float32:
        spans += [plain._replace(window=3), tree._replace(window=3)]

    def step(kernel: Callable[..., Tensor], span: Span = plain) -> list[Tensor]:
        out = kernel(*inputs, span)
        return [out, *torch.autograd.grad(out, inputs, upstream)]

    ours, rows = (functools.partial(step, kernel) for kernel in (at_variable_lengths, in_rows))
    verdict: Verdict = "nowhere"
    try:
        for span in spans:
            for actual, expected in zip(ours(span), rows(span), strict=True):
                if not (actual - expected).float().norm() <= _TOLERANCES[dtype] * expected.float().norm():
                    return "nowhere"
        if _seconds(ours, device) < _seconds(rows, device):
            verdict = "eager"
            # Workaround (no fix up to torch 2.16): on ROCm the log-sum-exp can have another shape than a
            # trace expects, and inductor then fails, https://github.com/pytorch/pytorch/issues/171568.
            if traces_faithfully(lambda: (ours(plain), ours(tree))):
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

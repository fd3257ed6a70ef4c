"""Attend within each example of one row, on a CPU, as one operator for any number of examples.

It calls torch's kernel for each, until the swap sets `in_kernel`. A *window* is how many keys a query sees,
its own included; 0 stands for all.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from . import kernel
from .kernel import by_token

NAMESPACE = re.sub(r"\W", "_", __name__)


def attend_to_examples(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None, window: int
) -> Tensor:
    """`register` has to come first, since Dynamo cannot trace that."""
    out: Tensor = getattr(torch.ops, NAMESPACE).attention(query, key, value, bounds, scale, window, False)[0]
    return out


@functools.cache
def register() -> None:
    forward = torch.library.custom_op(f"{NAMESPACE}::attention", _attend, mutates_args=())
    forward.register_fake(lambda query, *_: _blank_results(query))
    backward = torch.library.custom_op(f"{NAMESPACE}::attention_backward", _differentiate, mutates_args=())
    backward.register_fake(lambda d_out, out, logsumexp, *inputs: tuple(map(by_token, inputs[:3])))

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:4])
        ctx.options = inputs[4:]

    def gradients(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(d_out, *ctx.saved_tensors, *ctx.options), None, None, None, None

    forward.register_autograd(gradients, setup_context=save)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float | None,
    window: int,
    in_kernel: bool,
) -> tuple[Tensor, Tensor]:
    out, logsumexp = _blank_results(query)
    if in_kernel and not 0 < window < bounds.diff().max():
        kernel.run("attend", query, key, value, scale, bounds, out=out, logsumexp=logsumexp[..., None])
        return out, logsumexp
    for span, inputs, mask in _examples(query, key, value, bounds, window):
        out[span], logsumexp[span] = CPU_ATTENTION(*inputs, 0.0, mask is None, attn_mask=mask, scale=scale)
    return out, logsumexp


def _differentiate(
    d_out: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float | None,
    window: int,
    in_kernel: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if in_kernel and not 0 < window < bounds.diff().max():
        return kernel.differentiate(d_out, query, key, value, out, logsumexp, scale, bounds)
    d_query, d_key, d_value = map(by_token, (query, key, value))
    for span, inputs, mask in _examples(query, key, value, bounds, window):
        d_query[span], *repeated = CPU_ATTENTION_BACKWARD(
            d_out[span], *inputs, out[span], logsumexp[span], 0.0, mask is None, attn_mask=mask, scale=scale
        )
        d_key[span], d_value[span] = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in repeated)
    return d_query, d_key, d_value


def _examples(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, window: int
) -> Iterator[tuple[Any, list[Tensor], Tensor | None]]:
    """Yield each example's index, its inputs with a key for each head, and a mask if the window matters."""
    group = query.shape[1] // key.shape[1]
    for start, end in itertools.pairwise(bounds.tolist()):
        span = (slice(None), slice(None), slice(start, end))
        mask = None
        if 0 < window < end - start:
            mask = query.new_zeros(end - start, end - start)
            mask.masked_fill_(~visible_within(window, end - start, query.device), -torch.inf)
        shared = [each[span].repeat_interleave(group, 1) for each in (key, value)]
        if start < end:
            yield span, [query[span].contiguous(), *shared], mask


def visible_within(window: int, length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


def _blank_results(query: Tensor) -> tuple[Tensor, Tensor]:
    return by_token(query), by_token(query[..., 0]).to(torch.promote_types(query.dtype, torch.float32))

"""Attend within each example of one row, on a CPU, as one operator for any number of examples.

It calls torch's kernel for each, until the swap sets `in_kernel`. A *window* is how many keys a query sees,
its own included; 0 stands for all. Where examples share prefixes, `keys` lists the tokens of each, and its
queries are the last of those.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from . import kernel
from .kernel import by_token

NAMESPACE = re.sub(r"\W", "_", __name__)


def attend_to_examples(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    keys: Tensor | None,
    key_bounds: Tensor | None,
    scale: float | None,
    window: int,
    is_causal: bool,
) -> Tensor:
    """`register` has to come first, since Dynamo cannot trace that."""
    attention = getattr(torch.ops, NAMESPACE).attention
    out: Tensor = attention(query, key, value, bounds, keys, key_bounds, scale, window, is_causal, False)[0]
    return out


@functools.cache
def register() -> None:
    forward = torch.library.custom_op(f"{NAMESPACE}::attention", _attend, mutates_args=())
    forward.register_fake(lambda query, *_: _blank_results(query))
    backward = torch.library.custom_op(f"{NAMESPACE}::attention_backward", _differentiate, mutates_args=())
    backward.register_fake(lambda d_out, out, logsumexp, *inputs: tuple(map(by_token, inputs[:3])))

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:6])
        ctx.options = inputs[6:]

    def gradients(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(d_out, *ctx.saved_tensors, *ctx.options), *[None] * 7

    forward.register_autograd(gradients, setup_context=save)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    keys: Tensor | None,
    key_bounds: Tensor | None,
    scale: float | None,
    window: int,
    is_causal: bool,
    in_kernel: bool,
) -> tuple[Tensor, Tensor]:
    out, logsumexp = _blank_results(query)
    row = _Row.of(bounds, keys, key_bounds, window, is_causal)
    if in_kernel and row.suits_the_kernel():
        kernel.run(
            "attend",
            query,
            row.gather(key),
            row.gather(value),
            scale,
            row.all_bounds(),
            out=out,
            logsumexp=logsumexp[..., None],
        )
        return out, logsumexp
    for piece in row.pieces(query):
        span = piece.queries
        part, part_sum = CPU_ATTENTION(
            *piece.inputs(query, key, value), 0.0, piece.is_causal, attn_mask=piece.mask, scale=scale
        )
        if piece.is_a_prefix:
            # Two softmaxes become one when each is weighed by its share of the sum.
            share = torch.sigmoid(part_sum - logsumexp[span])[..., None]
            part = torch.lerp(out[span].to(share.dtype), part.to(share.dtype), share)
            part_sum = torch.logaddexp(part_sum, logsumexp[span])
        out[span] = part
        logsumexp[span] = part_sum
    return out, logsumexp


def _differentiate(
    d_out: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    keys: Tensor | None,
    key_bounds: Tensor | None,
    scale: float | None,
    window: int,
    is_causal: bool,
    in_kernel: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    row = _Row.of(bounds, keys, key_bounds, window, is_causal)
    if in_kernel and row.suits_the_kernel():
        d_query, d_key, d_value = kernel.differentiate(
            d_out, query, row.gather(key), row.gather(value), out, logsumexp, scale, row.all_bounds()
        )
        return d_query, row.add_up(d_key, key), row.add_up(d_value, value)
    d_query = by_token(query)
    # A shared key gets a gradient from each of its examples, and their sum should be rounded only once.
    sums = [by_token(each).to(logsumexp.dtype).zero_() for each in (key, value)]
    for piece in row.pieces(query):
        span = piece.queries
        of_queries, *repeated = CPU_ATTENTION_BACKWARD(
            d_out[span],
            *piece.inputs(query, key, value),
            out[span],
            logsumexp[span],
            0.0,
            piece.is_causal,
            attn_mask=piece.mask,
            scale=scale,
        )
        d_query[span] = d_query[span] + of_queries if piece.is_a_prefix else of_queries
        for total, each in zip(sums, repeated, strict=True):
            total[:, :, piece.keys] += each.unflatten(1, (key.shape[1], -1)).sum(2)
    return d_query, sums[0].to(key.dtype), sums[1].to(value.dtype)


class _Piece(NamedTuple):
    """Describes one call of torch's kernel. If that is causal, its first query sees only its first key."""

    queries: tuple[slice, ...]
    keys: slice | Tensor
    is_causal: bool = False
    mask: Tensor | None = None
    is_a_prefix: bool = False  # The same queries have had their own keys in the piece before.

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        group = query.shape[1] // key.shape[1]
        return [
            query[self.queries].contiguous(),
            *(each[:, :, self.keys].repeat_interleave(group, 1) for each in (key, value)),
        ]


class _Row(NamedTuple):
    bounds: Tensor
    keys: Tensor | None  # This is None if nothing is shared.
    key_bounds: Tensor
    window: int  # This is 0 if it hides nothing.
    is_causal: bool

    @classmethod
    def of(
        cls, bounds: Tensor, keys: Tensor | None, key_bounds: Tensor | None, window: int, is_causal: bool
    ) -> "_Row":
        if key_bounds is None or key_bounds.equal(bounds):
            keys = None
            key_bounds = bounds
        return cls(bounds, keys, key_bounds, window if 0 < window < key_bounds.diff().max() else 0, is_causal)

    def suits_the_kernel(self) -> bool:
        return self.is_causal and not self.window

    def all_bounds(self) -> Tensor:
        return torch.stack([self.bounds, self.key_bounds])

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor if self.keys is None else tensor.index_select(2, self.keys)

    def add_up(self, gradient: Tensor, like: Tensor) -> Tensor:
        return gradient if self.keys is None else by_token(like).zero_().index_add_(2, self.keys, gradient)

    def pieces(self, query: Tensor) -> Iterator[_Piece]:
        spans = (itertools.pairwise(each.tolist()) for each in (self.bounds, self.key_bounds))
        for (start, end), (first, last) in zip(*spans, strict=True):
            queries = (slice(None), slice(None), slice(start, end))
            if start == end:
                continue
            if 0 < self.window < last - first:
                first = max(first, last - (end - start) - self.window + 1)
                mask = query.new_zeros(end - start, last - first)
                mask.masked_fill_(
                    ~visible_within(self.window, end - start, last - first, query.device), -torch.inf
                )
                yield _Piece(queries, self._tokens(first, last), mask=mask)
                continue
            yield _Piece(queries, slice(start, end), self.is_causal)
            if last - first > end - start:
                yield _Piece(queries, self._tokens(first, last - (end - start)), is_a_prefix=True)

    def _tokens(self, first: int, last: int) -> slice | Tensor:
        """Return where some keys of one example lie. Most prefixes lie in one piece, which is faster."""
        if self.keys is None:
            return slice(first, last)
        start = int(self.keys[first])
        end = int(self.keys[last - 1]) + 1
        return slice(start, end) if end - start == last - first else self.keys[first:last]


def visible_within(window: int, queries: int, keys: int, device: torch.device) -> Tensor:
    """Return a causal mask in which the last query belongs to the last key."""
    earlier = keys - queries
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(earlier).triu(earlier + 1 - window)


def _blank_results(query: Tensor) -> tuple[Tensor, Tensor]:
    return by_token(query), by_token(query[..., 0]).to(torch.promote_types(query.dtype, torch.float32))

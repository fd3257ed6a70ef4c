"""Find out, on a few made-up tokens, whether a layer of unknown code is *row-wise*, and so can be chunked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._common.snapshot import Snapshot
from .._compat import is_traced
from .._precision import accumulation_dtype


def why_not_row_wise(
    layer: nn.Module,
    forward: Callable[[Tensor], Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> str | None:
    """Say why a token's output depends on more than that token and the layer's parameters, or return None."""
    name = type(layer).__name__
    batch = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    rows = batch.reshape(-1, shape[-1])
    # The last token again: in another place, among other tokens, in a flat batch.
    shuffled = torch.cat([rows[-1:], 1 - 3 * rows[:-1]])
    buffers = {key: buffer.clone() for key, buffer in layer.named_buffers()}
    with state_restored(layer):
        try:
            together = forward(batch)
            apart = forward(shuffled)
            same_token = together.reshape(len(rows), -1)[-1].detach(), apart[0].detach()
        except Exception as error:  # Whatever the layer's code raises, the real call shows again.
            return f"{name} failed on a trial batch of tokens ({type(error).__name__}: {error})"
        if together.shape != (*shape[:-1], *apart.shape[1:]) or apart.ndim != 2:
            return f"{name} does not return one row of logits for each token"
        if _leaves(together) - {id(parameter) for parameter in layer.parameters()}:
            return f"{name} uses a trainable tensor that is not among its parameters"
        if together.is_meta or (is_traced(together) and not torch.compiler.is_compiling()):
            return None
        if not all(_identical(layer.get_buffer(key), saved) for key, saved in buffers.items()):
            return f"{name} updates its buffers on every call"
    first, second = (values.nan_to_num(0, 0, 0).to(accumulation_dtype(values.dtype)) for values in same_token)
    if (first - second).abs().max() > 16 * torch.finfo(together.dtype).eps * first.abs().max():
        return f"{name} is random, or mixes tokens with each other"
    return None


@contextmanager
def state_restored(module: nn.Module, *, checks_weights: bool = False) -> Iterator[None]:
    snapshot = Snapshot(module, checks_weights=checks_weights)
    try:
        yield
    finally:
        snapshot.restore()


def _identical(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())


def _leaves(tensor: Tensor) -> set[int]:
    """Return the identities of the tensors in which a backward from `tensor` would end."""
    seen = set()
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}

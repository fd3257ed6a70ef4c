"""Find out in backward whether a loss has read the outputs at padding, before any optimizer can step."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._common.device import current_stream, has_streams, record_event
from .._compat import after_this_backward, tree_leaves


def watch_for_reads(
    output: object, is_wrong: Tensor, refuse: Callable[[], None], *, also_frozen: bool
) -> None:
    """`is_wrong` has the batch's shape, and marks the places that no loss may read."""
    for tensor in dict.fromkeys(each for each in tree_leaves(output) if isinstance(each, Tensor)):
        has_tokens = tensor.shape[:2] == is_wrong.shape or tensor.shape[:1] == (is_wrong.numel(),)
        if has_tokens and tensor.is_floating_point() and (tensor.requires_grad or also_frozen):
            tensor.requires_grad_().register_hook(functools.partial(_inspect, is_wrong.flatten(), refuse))


def _inspect(is_wrong: Tensor, refuse: Callable[[], None], gradient: Tensor | None) -> None:
    if gradient is None:
        return
    is_read = torch.linalg.vector_norm(gradient.reshape(len(is_wrong), -1), torch.inf, 1) > 0
    finding = (is_read & is_wrong.to(gradient.device)).any()
    if not has_streams(gradient.device):
        if finding:
            refuse()
        return
    # The host waits for this only once it has queued the whole backward, so the device never idles.
    finding = finding.to("cpu", non_blocking=True)
    arrival = record_event(current_stream(gradient.device))

    def check() -> None:
        arrival.synchronize()
        if finding:
            refuse()

    after_this_backward(check)

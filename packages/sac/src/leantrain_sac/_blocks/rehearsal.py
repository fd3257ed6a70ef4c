"""Run the user's step again and again in a *rehearsal*, which leaves no trace of it."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .._compat import before_optimizer_steps, reshard


@contextmanager
def rehearsal(
    model: nn.Module, step: Callable[[], object], *, accumulates: bool = False
) -> Iterator[Callable[[], None]]:
    """Yield a function to call before each run of `step`, so that all runs start alike.

    They start without gradients, or with `accumulates` from those that exist.
    """
    if not callable(step):
        raise TypeError(f"step must be a function that runs forward and backward, got {type(step).__name__}.")
    reshard(model)
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    sums = [
        (local_part(g), local_part(g).to("cpu", copy=True))
        for g in gradients.values()
        if accumulates and g is not None
    ]
    buffers = [
        (module, name, buffer, local_part(buffer).to("cpu", copy=True))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    gpus = list({parameter.device for parameter in gradients if parameter.is_cuda})
    states = random.getstate(), torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in gpus]

    def reset() -> None:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient if accumulates else None
        for gradient, content in sums:
            gradient.copy_(content)
        for module, name, buffer, content in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if not local_part(buffer).cpu().equal(content):
                local_part(buffer).copy_(content)
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        for gpu, state in zip(gpus, states[2], strict=True):
            torch.cuda.set_rng_state(state, gpu)

    try:
        with before_optimizer_steps(_refuse_optimizer):
            yield reset
    finally:
        reset()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def local_part(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a tensor, outside autograd."""
    part: torch.Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    return part


def _refuse_optimizer(*_: Any) -> None:
    raise ValueError("step calls an optimizer, which would train the model. Pass only forward and backward.")

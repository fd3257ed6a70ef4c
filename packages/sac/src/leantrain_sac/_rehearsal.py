"""Run the user's step again and again, and leave no trace of it."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ._compat import before_optimizer_steps


@contextmanager
def rehearsal(model: nn.Module, step: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """Gives a function to call before each run of `step`: all runs start alike, and without gradients."""
    if not callable(step):
        raise TypeError(f"step must be a function that runs forward and backward, got {type(step).__name__}.")
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    buffers = [
        (module, name, buffer, buffer.detach().to("cpu", copy=True))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    gpus = list({parameter.device for parameter in gradients if parameter.is_cuda})
    states = random.getstate(), torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in gpus]

    def reset() -> None:
        for parameter in gradients:
            parameter.grad = None
        for module, name, buffer, content in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if not buffer.detach().cpu().equal(content):
                buffer.detach().copy_(content)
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


def _refuse_optimizer(*_: Any) -> None:
    raise ValueError("step calls an optimizer, which would train the model. Pass only forward and backward.")

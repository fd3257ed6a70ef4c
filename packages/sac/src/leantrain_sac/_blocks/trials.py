"""Run the user's step again and again in a series of trials, which leaves no trace of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from .._common.snapshot import Snapshot, local_part
from .._compat import before_optimizer_steps, reshard
from .._stepping import without_steps
from .._tiling.replicas import OWN_STATE
from .block import STATE


@contextmanager
def trials(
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
    snapshot = Snapshot(model, ignored=(*STATE, *OWN_STATE, "_row_groups", "_row_grouper"))

    def reset() -> None:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient if accumulates else None
        for gradient, content in sums:
            gradient.copy_(content)
        snapshot.restore()

    try:
        with before_optimizer_steps(_refuse_optimizer), without_steps():
            yield reset
    finally:
        reset()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def _refuse_optimizer(*_: object) -> None:
    raise ValueError("step calls an optimizer, which would train the model. Pass only forward and backward.")

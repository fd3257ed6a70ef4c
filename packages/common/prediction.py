"""Tell whether a step without values is a prediction, and for which device.

One package makes a prediction, and the others follow it; docs/architecture.md is their contract.
"""

import contextvars
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import torch

_Item = TypeVar("_Item")
_NAME = "leantrain_prediction"  # Packages cannot import one another, so they find the variable by its name.


class Prediction(AbstractContextManager[Any], Protocol):
    """This is the dispatch mode that runs the step's operators."""

    runs_on: torch.device  # This is the meta device, or the CPU for fake tensors.
    device: torch.device
    seconds: float  # The operators so far would have taken this long there.


_running: contextvars.ContextVar[Prediction] = contextvars.ContextVar(_NAME)


@contextmanager
def announced(prediction: Prediction) -> Iterator[None]:
    token = _running.set(prediction)
    try:
        yield
    finally:
        _running.reset(token)


def prediction_for(device: torch.device) -> Prediction | None:
    if device.type not in ("meta", "cpu") or torch.compiler.is_compiling():
        return None
    values = (value for variable, value in contextvars.copy_context().items() if variable.name == _NAME)
    return next((each for each in values if each.runs_on.type == device.type), None)


def predicted_device(device: torch.device) -> torch.device:
    """Return the device whose choices a computation on this one should make."""
    prediction = prediction_for(device)
    return device if prediction is None else prediction.device


def autocast_kind(device: torch.device) -> str | None:
    """Return the type under which autocast knows a device. A prediction keeps its state under the CPU's."""
    if device.type != "meta":
        return device.type
    return None if prediction_for(device) is None else "cpu"


def rounds_of(items: Sequence[_Item], device: torch.device) -> Sequence[_Item]:
    """Return the rounds of a loop. A prediction runs only two, since later ones take what the second does."""
    return items if prediction_for(device) is None else items[:2]

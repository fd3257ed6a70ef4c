"""Tell whether a step without values is a prediction, and for which device.

One package makes a prediction, and the others follow it; docs/architecture.md is their contract.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import torch

from .patching import replaced

_Item = TypeVar("_Item")
_NAME = "leantrain_prediction"  # Packages cannot import one another, so it is an attribute of the thread.


class Prediction(AbstractContextManager[Any], Protocol):
    """This is the dispatch mode that runs the step's operators."""

    runs_on: torch.device  # This is the meta device, or the CPU for fake tensors.
    device: torch.device
    seconds: float  # The operators so far would have taken this long there.


@contextmanager
def announced(prediction: Prediction) -> Iterator[None]:
    with replaced(threading.current_thread(), _NAME, prediction):
        yield


def prediction_for(device: torch.device) -> Prediction | None:
    if device.type not in ("meta", "cpu") or torch.compiler.is_compiling():
        return None
    prediction: Prediction | None = getattr(threading.current_thread(), _NAME, None)
    return prediction if prediction is not None and prediction.runs_on.type == device.type else None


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

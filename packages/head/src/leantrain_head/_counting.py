"""Find the tokens that *count*, those whose target is not ignored, without leaving a GPU idle.

The host needs their number to size the work. Asking the device for it would wait for all that is queued, with
nothing queued behind. So a model's labels are counted before its blocks run, the work is queued for that
*expected* number, and only then is the true one awaited. If they differ, the work is done again.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ._checks import bad_target, is_outside
from ._common.device import current_stream, has_streams, record_event

_Result = TypeVar("_Result")
_PADDING = -100  # This marks padding among a model's labels.
_expected: WeakTensorKeyDictionary = WeakTensorKeyDictionary()  # Each target has its `Expectation` here.
# Each target has the number that a forward pass found here.
_known: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


class _OnItsWay:
    """Holds numbers that travel to the host. Waiting for them does not wait for work that is queued later."""

    def __init__(self, numbers: list[Tensor]) -> None:
        device = numbers[0].device
        self._on_host = torch.stack(numbers).to("cpu", non_blocking=has_streams(device))
        self._arrival = record_event(current_stream(device)) if has_streams(device) else None

    def wait(self) -> list[int]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._on_host.tolist()


class Expectation:
    """Counts a model's labels, and learns its `shift`: 0 or 1 leading labels that its loss leaves out.

    The shift is None for a model that does something else, where guessing would only cost time.
    """

    def __init__(self, labels: Tensor, shift: int) -> None:
        counts = labels != _PADDING
        self.shift: int | None = shift
        self._numbers = _OnItsWay([counts.sum(), counts[..., 1:].sum()])

    def apply_to(self, target: Tensor) -> None:
        _expected[target] = self

    def number(self) -> int | None:
        return None if self.shift is None else self._numbers.wait()[self.shift]

    def learn(self, true_number: int) -> None:
        numbers = self._numbers.wait()
        self.shift = numbers.index(true_number) if true_number in numbers else None


def over_counted(
    target: Tensor, ignore_index: int, classes: int, work: Callable[[Tensor], _Result], *, again: bool = False
) -> _Result:
    """Check a flat target, and return `work` of the positions that count. It may first get wrong ones.

    A backward asks `again`, and is spared the wait.
    """
    ignored = target == ignore_index
    order = ignored.to(torch.uint8).argsort(stable=True)
    if (known := _known.get(target)) is not None and again:
        return work(order[:known])
    outside = is_outside(target, classes, ignore_index)
    truth = _OnItsWay([(~ignored).sum(), outside.sum()])
    expectation = _expected.pop(target, None)
    guess = None if expectation is None else expectation.number()
    results = [] if guess is None else [work(order[:guess])]
    number, bad = truth.wait()
    if bad:
        raise bad_target(target[outside][0].item(), classes, ignore_index)
    _known[target] = number
    if guess == number:
        return results.pop()
    results.clear()
    if expectation is not None:
        expectation.learn(number)
    return work(order[:number])

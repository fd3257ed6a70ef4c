"""Hold a run against its budget on one device: raise if it cannot fit, warn if it went over, and report."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable

import torch

from .._blocks.block import warn
from .._planning.planner import BudgetError
from .._text import format_bytes, format_least
from .._watching.residents import Residents
from .._watching.watch import Stretch
from .budget import BudgetSpec
from .forecast import CHEAP, OFFLOADED, PLAIN, TILED
from .report import MemoryReport, ShapeRow, describe

_MOST_ROWS = 10_000
_GRAIN = 512  # rooms come in so many sizes, so that choices can be remembered
_SMALLER_BATCH = (
    "Use a smaller batch with more accumulation, or shorter sequences. For a language model, "
    "leantrain_head.chunk_head removes the logits."
)
_SMALLER_MODEL = (
    "Raise the budget, train fewer parameters as with LoRA, take an optimizer with less state, or shard the "
    "model."
)
_FEWER_OTHERS = (
    "Other tensors are other models, data on this device, or logits that an evaluation gathers (Trainer has "
    "preprocess_logits_for_metrics for those)."
)
_Row = tuple[tuple[int, ...], int, int, int, int, int]


class DeviceIsFull(BudgetError, torch.OutOfMemoryError):
    """A GPU ran out with every block recomputed. Those who catch torch's error to halve a batch still do."""


class Account:
    """Knows the budget in bytes, the residents, and the peaks so far.

    It calls `forget` when the forecasts have proved wrong, and counts a `revision` whenever the room changes.
    """

    def __init__(self, spec: BudgetSpec, device: torch.device, forget: Callable[[], None]) -> None:
        self.residents, self._spec, self._forget = Residents(device), spec, forget
        self.budget = self.watches_due = self.revision = 0
        self._peak = self._watched = self._correction = self._lost = 0
        self._contents: dict[str, int] = {}
        self._passes: Counter[_Row] = Counter()
        self._peaks: dict[_Row, int] = {}

    def room(self, residents: int) -> int:
        room = self.budget - self._correction - self._lost - residents
        return room - room % (1 + self.budget // _GRAIN)

    def ceiling(self) -> float:
        """Return the level at which a batch must stop. A full GPU raises, but a full host kills."""
        with contextlib.suppress(ValueError):
            if not self.residents.gauge.is_exact:
                return max(self.budget, BudgetSpec().bytes_on(self.residents.device, self.residents.level()))
        return math.inf

    def watch_next(self, steps: int = 1) -> None:
        self.watches_due = max(self.watches_due, steps)

    def after_a_census(self, *, trains: bool) -> None:
        """Raise if the residents leave no room for the optimizer's step."""
        residents = self.residents
        self._correction //= 2  # a spike may not have been a step's
        self.budget = self.budget or self._spec.bytes_on(residents.device, residents.level())
        self.revision += 1
        self.watch_next()
        contents = self._lasting() | (self._of_the_optimizers_step() if trains else {})
        if (least := sum(contents.values())) > self.budget and trains:
            raise BudgetError(
                f"A budget of {format_bytes(self.budget)} is too small for any batch. The run needs at least "
                f"{format_least(least)}: {describe(contents)}. {_advice(contents, _SMALLER_MODEL)}",
                least,
            )

    def count(self, shape: tuple[int, ...], rungs: list[int], peak: int | None) -> None:
        plain, cheap, offloaded = rungs.count(PLAIN), rungs.count(CHEAP), rungs.count(OFFLOADED)
        key = shape, plain, cheap, len(rungs) - plain - cheap, rungs.count(TILED) + offloaded, offloaded
        if rungs and (key in self._passes or len(self._passes) < _MOST_ROWS):
            self._passes[key] += 1
            if peak is not None:
                self._peaks[key] = max(peak, self._peaks.get(key, 0))

    def judge_training(
        self, stretches: list[Stretch], level: int | None, shape: tuple[int, ...], *, was_safest: bool
    ) -> None:
        """Take in a watched step. `level` is the watch's at its end, if that can be trusted."""
        self.watches_due = max(0, self.watches_due - 1)
        to_come = self.residents.optimizer.state_to_come
        peak, least, contents = self._take_in(
            stretches, level, to_come, "activations, gradients and the loss"
        )
        if was_safest and peak + to_come > self.budget:
            at_least = sum((self._lasting() | self._of_the_optimizers_step()).values())
            subject = f"Even with every block recomputed, a batch of the shape {list(shape)}"
            raise self._refusal(subject, contents, max(least, at_least), _SMALLER_BATCH)
        if peak > self.budget:
            self.went_over(peak)

    def judge_evaluation(self, stretches: list[Stretch], level: int, shape: tuple[int, ...]) -> None:
        peak, least, contents = self._take_in(stretches, level, 0, "the evaluation")
        if peak > self.budget:
            raise self._refusal(f"An evaluation of the shape {list(shape)}", contents, least, _SMALLER_BATCH)

    def judge_optimizer(self, stretches: list[Stretch], level: int, name: str) -> None:
        peak, least, contents = self._take_in(stretches, level, 0, "gradients, and the optimizer's step")
        if peak > self.budget:
            raise self._refusal(f"The step of {name}", contents, least, _SMALLER_MODEL)

    def went_over(self, peak: int, *, roughly: bool = False, unexplained: bool = False) -> None:
        """Correct for a step over the budget. One that is `unexplained` may escape a watch again."""
        self._correction += (peak - self.budget) * unexplained
        self._peak = max(self._peak, peak)
        self._start_afresh()
        warn(
            f"A step took {'about ' * roughly}{format_bytes(peak)}, over the budget of "
            f"{format_bytes(self.budget)}. Later steps recompute more."
        )

    def ran_out(self, forecast: int, consequence: str) -> None:
        """Stay below a `forecast` from now on, since the device had less than the budget promised."""
        room = self.budget - self._lost - self.residents.counted
        left = min(room, forecast - self.residents.counted) * 9 // 10
        self._lost += max(0, min(room - left, room // 3))  # a short batch says little of what the device has
        self._start_afresh()
        warn(f"The device ran out of memory within the budget. {consequence}")

    def too_large(self, shape: tuple[int, ...]) -> BudgetError:
        return BudgetError(self._describe_a_stop(shape), self.budget + 1)

    def out_of_memory(self, error: Exception, shape: tuple[int, ...]) -> DeviceIsFull:
        return DeviceIsFull(f"{error}\n{self._describe_a_stop(shape)}", self.budget + 1)

    def report(self) -> MemoryReport:
        rows = [
            ShapeRow(*key[:4], passes, self._peaks.get(key), *key[4:]) for key, passes in self._passes.items()
        ]
        rows.sort(key=lambda row: (math.prod(row.shape), row[:4]))
        rest = {"what no watch saw": self._peak - sum(self._contents.values())}
        contents = self._contents | {name: size for name, size in rest.items() if size > 0}
        return MemoryReport(self.budget, self._peak, contents, tuple(rows), self._watched)

    def _start_afresh(self) -> None:
        self._forget()
        self.revision += 1

    def _take_in(
        self, stretches: list[Stretch], level: int | None, to_come: int, name: str
    ) -> tuple[int, int, dict[str, int]]:
        """Return a watch's peak, a budget for it, and what fills that with `to_come` more of optimizer."""
        peak, gone = max(stretch.peak for stretch in stretches), 0
        if level is not None and peak + to_come > self.budget:
            gone = self.residents.discount_what_has_gone(level)
        least = math.ceil(1.01 * (max(stretch.bound for stretch in stretches) - gone + to_come))
        peak, lasting = peak - gone, self._lasting(with_future=to_come > 0)
        contents = lasting | {name: peak + to_come - sum(lasting.values())}
        self._watched += 1
        if peak + to_come > self._peak:
            self._peak, self._contents = peak + to_come, contents
        return peak, least, contents

    def _lasting(self, *, with_future: bool = True) -> dict[str, int]:
        residents, needs = self.residents, self.residents.optimizer
        return {
            "weights": residents.weights,
            "optimizer state": needs.state + needs.state_to_come * with_future,
            "other tensors": max(0, residents.counted - residents.weights - needs.state),
        }

    def _of_the_optimizers_step(self) -> dict[str, int]:
        residents = self.residents
        return {
            "gradients": residents.gradients,
            "the optimizer's temporaries": residents.optimizer.temporaries,
        }

    def _refusal(self, subject: str, contents: dict[str, int], least: int, advice: str) -> BudgetError:
        return BudgetError(
            f"{subject} does not fit a budget of {format_bytes(self.budget)}. It takes {describe(contents)}. "
            f"The least budget that works for it is {format_least(least)}. {_advice(contents, advice)}",
            least,
        )

    def _describe_a_stop(self, shape: tuple[int, ...]) -> str:
        return (
            f"Even with every block recomputed, a batch of the shape {list(shape)} needs more than the "
            f"device has, beside {describe(self._lasting())}. The budget is {format_bytes(self.budget)}. "
            f"{_SMALLER_BATCH}"
        )


def _advice(contents: dict[str, int], otherwise: str) -> str:
    return (
        f"{_FEWER_OTHERS} {otherwise}"
        if 2 * contents["other tensors"] > sum(contents.values())
        else otherwise
    )

"""Hold what a run has taken against its budget: refuse what cannot fit, and warn of what went over."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from .._blocks.block import warn
from .._budget.errors import (
    OUT_OF_MEMORY,
    DeviceIsFull,
    advice_for_a_batch,
    advice_for_a_model,
    describe,
)
from .._budget.estimate import Estimate, ModelFacts, guess_the_peak
from .._budget.options import peak_with
from .._errors import BudgetError
from .._memory.peak import Interval
from .._memory.persistent import PersistentMemory
from .._text import format_bytes, format_least
from .budget import Budget, BudgetSpec
from .forward_pass import ForwardPass
from .history import History
from .profile_cache import ProfileCache

_OTHER_TENSORS = (
    "Other tensors are other models, data on this device, or logits that an evaluation gathers (Trainer has "
    "preprocess_logits_for_metrics for those)."
)
_SMALLEST_MARGIN = 1.01


class Accounting:
    """Holds what all parts of the limit share on one device, and has the last word on each peak."""

    def __init__(self, spec: BudgetSpec, facts: ModelFacts) -> None:
        self.facts = facts
        self.memory = PersistentMemory(facts.device)
        self.budget = Budget(spec, self.memory)
        self.profiles = ProfileCache()
        self.history = History()
        self.is_profile_due = False

    def check_the_optimizers_step(self, inputs: Sequence[Tensor]) -> None:
        """Raise if weights, gradients and the optimizer alone exceed the budget."""
        if (
            self.budget.is_strict
            and (least := sum((contents := self._in_the_optimizers_step()).values())) > self.budget.size
        ):
            # Nothing has run yet, so a budget that is to work for these inputs has to be a generous one.
            guesses = [
                guess_the_peak(self.facts, each) for each in inputs if each.ndim and not each.is_nested
            ]
            enough = least + max(guesses, default=0)
            raise BudgetError(
                f"A budget of {format_bytes(self.budget.size)} is too small for any batch. The run needs at "
                "least "
                f"{format_least(least)}: {describe(contents)}. With this batch, {format_least(enough)} "
                f"should do. {self._advice(contents, self._for_the_model())}",
                enough,
            )

    def note_the_optimizers_step(self) -> None:
        self.history.note_peak(self._in_the_optimizers_step(), is_measured=False)

    def note_the_allocators_peak(self, peak: int) -> None:
        contents = self._with_the_rest(self._lasting(), peak, "activations, gradients and the loss")
        self.history.note_peak(contents, is_measured=True)

    def count(self, passes: list[ForwardPass], peak: int | None) -> None:
        self.history.count(passes, peak, self._lasting)

    def judge_training(
        self, intervals: list[Interval], level: int | None, passes: list[ForwardPass], *, was_leanest: bool
    ) -> None:
        """`level` is the tracker's at its end, if that can be trusted."""
        to_come = self.memory.optimizer.state_to_come
        peak, least, contents = self._take_in(
            intervals, level, to_come, "activations, gradients and the loss"
        )
        if was_leanest and self.budget.is_strict and peak + to_come > self.budget.size:
            self.profiles.forget_the_checks()
            least = max(least, sum(self._in_the_optimizers_step().values()))
            largest = max(passes, key=lambda each: math.prod(each.shape))
            raise self._refusal(_subject(largest), contents, least, self._for_a_batch(largest))
        if peak > self.budget.size and not was_leanest:
            self.went_over(peak)

    def judge_evaluation(
        self, intervals: list[Interval], level: int, shape: tuple[int, ...], cache: int
    ) -> None:
        peak, least, contents = self._take_in(intervals, level, 0, "the evaluation", cache)
        if peak > self.budget.size and self.budget.is_strict:
            subject = f"An evaluation of the shape {list(shape)}"
            raise self._refusal(subject, contents, least, advice_for_a_batch(self.facts))

    def judge_optimizer(self, intervals: list[Interval], level: int, name: str) -> None:
        peak, least, contents = self._take_in(intervals, level, 0, "gradients, and the optimizer's step")
        if peak > self.budget.size and self.budget.is_strict:
            raise BudgetError(
                self._describe_a_refusal(f"The step of {name}", contents, least, self._for_the_model()), least
            )

    def went_over(self, peak: int, *, roughly: bool = False) -> None:
        """Learn afresh after a step above the budget."""
        self.history.note_peak(
            self._with_the_rest(self._lasting(), peak, "the step"), is_measured=not roughly
        )
        self.profiles.forget()
        if self.budget.is_strict:
            warn(
                f"A step took {'about ' * roughly}{format_bytes(peak)}, over the budget of "
                f"{format_bytes(self.budget.size)}. Later steps recompute more."
            )

    def ran_out(self, predicted_peak: int, consequence: str) -> None:
        """Aim lower from now on, since the device had less than the budget promised."""
        self.budget.stay_below(predicted_peak)
        warn(f"The device ran out of memory within the budget. {consequence}")

    def stopper(self, current: ForwardPass | tuple[int, ...]) -> Callable[[], None]:
        """Return what ends a batch before the host would end the process."""

        def stop() -> None:
            message, least = self._describe_a_stop(current)
            raise BudgetError(f"{message} {OUT_OF_MEMORY}", least)

        return stop

    def device_is_full(self, error: Exception, current: ForwardPass) -> DeviceIsFull:
        message, least = self._describe_a_stop(current)
        return DeviceIsFull(f"{error}\n{message} {OUT_OF_MEMORY}", least)

    def _take_in(
        self, intervals: list[Interval], level: int | None, to_come: int, name: str, cache: int = 0
    ) -> tuple[int, int, dict[str, int]]:
        """Return a tracker's peak, and a budget for it and what would fill that with `to_come` more bytes."""
        peak = max(interval.peak for interval in intervals)
        gone = 0
        if level is not None and peak + to_come > self.budget.size:
            gone = self.memory.discount_what_has_gone(level)
        peak -= gone
        least = math.ceil(
            _SMALLEST_MARGIN * (max(peak, max(each.bound for each in intervals) - gone) + to_come)
        )
        lasting = self._lasting(cache)
        self.history.note_peak(self._with_the_rest(lasting, peak, name), is_measured=True)
        self.history.profiled_steps += 1
        contents = self._with_the_rest(lasting, peak, name)
        contents["optimizer state"] += to_come
        return peak, least, contents

    def _lasting(self, cache: int = 0) -> dict[str, int]:
        memory = self.memory
        others = max(0, memory.counted - memory.weights - memory.optimizer.state)
        contents = {
            "weights": memory.weights,
            "optimizer state": memory.optimizer.state,
            "other tensors": max(0, others - cache),
        }
        return contents | {"key-value cache": cache} if cache else contents

    def _with_the_rest(self, contents: dict[str, int], total: int, name: str) -> dict[str, int]:
        return contents | {name: total - sum(contents.values())}

    def _in_the_optimizers_step(self) -> dict[str, int]:
        contents = self._lasting()
        contents["optimizer state"] += self.memory.optimizer.state_to_come
        return contents | {
            "gradients": self.memory.gradients,
            "the optimizer's temporaries": self.memory.optimizer.temporaries,
        }

    def _for_the_model(self) -> str:
        optimizer = self.memory.optimizer
        return advice_for_a_model(self.facts, self.memory.weights, optimizer.state + optimizer.state_to_come)

    def _advice(self, contents: dict[str, int], advice: str) -> str:
        return (
            f"{_OTHER_TENSORS} {advice}" if 2 * contents["other tensors"] > sum(contents.values()) else advice
        )

    def _refusal(self, subject: str, contents: dict[str, int], least: int, advice: str) -> BudgetError:
        return BudgetError(
            f"{OUT_OF_MEMORY} {self._describe_a_refusal(subject, contents, least, advice)}", least
        )

    def _describe_a_refusal(self, subject: str, contents: dict[str, int], least: int, advice: str) -> str:
        return (
            f"{subject} does not fit a budget of {format_bytes(self.budget.size)}. It takes "
            f"{describe(contents)}. The least budget that works for it is {format_least(least)}. "
            f"{self._advice(contents, advice)}"
        )

    def _describe_a_stop(self, current: ForwardPass | tuple[int, ...]) -> tuple[str, int]:
        """A batch that never finished has no measured need, so this gives an estimate."""
        least = self.budget.size * 10 // 9
        if isinstance(current, ForwardPass):
            # A pass may run out before its first block, and then only its input tells of its tokens.
            hidden = (*current.shape[:2], self.facts.width)
            estimate = current.estimate or Estimate.of(
                self.facts, hidden, math.prod(hidden) * self.facts.itemsize
            )
            least = max(least, current.base + self.memory.optimizer.state_to_come + peak_with(estimate))
        message = (
            f"{_subject(current)} needs more than the device has, beside {describe(self._lasting())}. "
            f"The budget is {format_bytes(self.budget.size)}, and the batch may need about "
            f"{format_bytes(least)}. {self._for_a_batch(current)}"
        )
        return message, least

    def _for_a_batch(self, current: ForwardPass | tuple[int, ...]) -> str:
        return advice_for_a_batch(self.facts, "" if isinstance(current, tuple) else current.why_not_grouped)


def _subject(current: ForwardPass | tuple[int, ...]) -> str:
    is_grouped = not isinstance(current, tuple) and current.grouped
    shape = current if isinstance(current, tuple) else current.shape
    means = " in groups of rows" if is_grouped else ""
    return f"Even with every block recomputed{means}, a batch of the shape {list(shape)}"

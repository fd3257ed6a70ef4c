"""Hold a run against its budget on one device: raise if it cannot fit, warn if it went over, and report."""

import math
from collections import Counter

import torch
from torch import nn

from .._blocks.block import warn
from .._planning.planner import BudgetError
from .._text import format_bytes
from .budget import BudgetSpec
from .forecast import CHEAP, FLOOR, PLAIN
from .report import MemoryReport, ShapeRow, describe
from .residents import Residents
from .watch import Stretch

_MOST_ROWS = 10_000


class Account:
    """Knows the budget in bytes, the residents, and the peaks so far."""

    def __init__(self, spec: BudgetSpec, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"limit_memory works on a CPU, CUDA or ROCm, but the model is on {device}.")
        self.residents, self._spec = Residents(device), spec
        self.budget = self._peak = self._watched = self._correction = self._last_peak = 0
        self._high_water: int | None = None
        self._contents: dict[str, int] = {}
        self._passes: Counter[tuple[tuple[int, ...], int, int, int]] = Counter()
        self._peaks: dict[tuple[tuple[int, ...], int, int, int], int] = {}

    def room(self, residents: int) -> int:
        return self.budget - self._correction - residents

    def take_census(self, model: nn.Module, *, trains: bool) -> None:
        """Count the residents afresh, and raise if they leave no room for the optimizer's step."""
        residents = self.residents
        residents.take_census(model)
        level, self._correction = self._level(), self._correction // 2  # a spike may not have been a step's
        self.budget = self.budget or self._spec.bytes_on(residents.device, level)
        if (least := self._optimizer_peak() if trains else level) > self.budget:
            temporaries = {"the optimizer's temporaries": residents.optimizer.temporaries * trains}
            contents = self._lasting() | {"gradients": residents.gradients * trains} | temporaries
            raise BudgetError(
                f"A budget of {format_bytes(self.budget)} is too small for any batch. The run needs at least "
                f"{_exactly(least)}: {describe(contents)}. Raise the budget, train fewer parameters as with "
                "LoRA, take an optimizer with less state, or shard the model.",
                least,
            )

    def was_surprised(self, high_water: int) -> bool:
        """Tell by the device's highest mark whether a step that was not watched may have gone over."""
        before, on_gpu = self._high_water, self.residents.device.type == "cuda"
        if before is None or high_water < before:  # the user may reset a GPU's
            self._high_water = high_water
            return False
        if on_gpu and high_water > max(before, self.budget):
            self._correction += high_water - self.budget
            self._warn(high_water)
        elif on_gpu or high_water - before <= max(self.budget - self._last_peak, self.budget // 100, 2**20):
            return False
        self._high_water, self.residents.next_census = high_water, 0
        return True

    def count(self, shape: tuple[int, ...], rungs: list[int], peak: int, *, watched: bool) -> None:
        """Count a pass. Unless it was watched, `peak` is a forecast."""
        key, self._last_peak = (shape, rungs.count(PLAIN), rungs.count(CHEAP), rungs.count(FLOOR)), peak
        if rungs and (key in self._passes or len(self._passes) < _MOST_ROWS):
            self._passes[key] += 1
            if watched:
                self._peaks[key] = max(peak, self._peaks.get(key, 0))

    def judge(
        self, stretches: list[Stretch], shape: tuple[int, ...], *, was_safest: bool, trains: bool
    ) -> None:
        """Take in a watched step."""
        residents, peak = self.residents, max(stretch.peak for stretch in stretches)
        to_come, lasting = residents.optimizer.state_to_come * trains, self._lasting()
        contents = lasting | {"activations, gradients and the loss": peak + to_come - sum(lasting.values())}
        self._watched += 1
        if residents.device.type == "cpu":
            self._high_water = None
        if peak + to_come > self._peak:
            self._peak, self._contents = peak + to_come, contents
        if was_safest and peak + to_come > self.budget:
            bound = max(stretch.bound for stretch in stretches) + to_come
            least = max(math.ceil(1.01 * bound), self._optimizer_peak() * trains)
            raise BudgetError(
                f"A batch of the shape {list(shape)} does not fit a budget of {format_bytes(self.budget)}"
                f"{', even with every block recomputed' * trains}. It takes {describe(contents)}. The least "
                f"budget that works is {_exactly(least)}. {self.advice()}",
                least,
            )
        if peak > self.budget:
            self._warn(peak)

    def advice(self) -> str:
        return (
            "Use a smaller batch with more accumulation, or shorter sequences. For a language model, "
            "leantrain_head.chunk_head removes the logits."
        )

    def report(self) -> MemoryReport:
        rows = [ShapeRow(*key, passes, self._peaks.get(key)) for key, passes in self._passes.items()]
        rows.sort(key=lambda row: (math.prod(row.shape), row[:4]))
        return MemoryReport(self.budget, self._peak, self._contents, tuple(rows), self._watched)

    def _level(self) -> int:
        return self.residents.read(0, self.residents.gradients * self.residents.have_gradients())[0]

    def _optimizer_peak(self) -> int:
        needs = self.residents.optimizer
        return self._level() + self.residents.gradients + needs.state_to_come + needs.temporaries

    def _lasting(self) -> dict[str, int]:
        residents, needs = self.residents, self.residents.optimizer
        return {
            "weights": residents.weights,
            "optimizer state": needs.state + needs.state_to_come,
            "other tensors": max(0, self._level() - residents.weights - needs.state),
        }

    def _warn(self, peak: int) -> None:
        warn(
            f"A step took {format_bytes(peak)}, over the budget of {format_bytes(self.budget)}. Later steps "
            "recompute more."
        )


def _exactly(size: int) -> str:
    return f"{math.ceil(size / 2**20 * 100) / 100:.2f} MiB ({size} bytes)"

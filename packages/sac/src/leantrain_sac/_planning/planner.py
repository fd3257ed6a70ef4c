"""Find the fastest plan within a budget: profile, solve, then run the answer to confirm it.

A *trial* is such a run. An *assignment* is a policy, or None, for each block.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._blocks.apply import Blocks, list_blocks, warn_of_other_checkpointing
from .._blocks.block import Attachment, Measured, attach, attachment_of, attachments_preserved, in_a_graph
from .._blocks.rehearsal import rehearsal
from .._compat import graphs_compiled, is_compiled
from .._eager.block_graph import FORWARD, WAITING
from .._offloading.courier import host_room
from .._offloading.link import link_for
from .._policy.policy import Policy
from .._snapshot import local_part
from .._text import format_bytes, format_least, parse_bytes
from .._tiling.parts import TILES
from .plan import BlockPlan, Plan, class_name, parameter_count
from .profile import measure_run, profile_step
from .step_model import FLOOR, Assignment, StepModel
from .timeline import MeasuredRun

_Item = TypeVar("_Item")
_MOST_TRIALS = 4
_CLOSING_TRIALS = 2  # for a compiled step, among the policies whose memory has been measured
_CLOSE_ENOUGH = 0.02
_TILED, _OFFLOADED = Policy(tiles=TILES), Policy(tiles=TILES, offload=True)
_FEWEST_TOKENS = 16 * TILES


class BudgetError(ValueError):
    """No plan fits. `smallest` is the least budget that one does, in bytes."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


def plan(
    model: nn.Module,
    blocks: Blocks,
    step: Callable[[], object],
    budget: int | str,
    *,
    gradients_allocated: bool = False,
    max_policies: int = 5,
    group: "dist.ProcessGroup | None" = None,
) -> Plan:
    """Find the fastest plan under which `step` was measured to stay within `budget`. It is not yet applied.

    Runs `step` several times, and leaves parameters, gradients, buffers and random state as they were.

    Args:
        step: runs forward and backward on the largest batch, compiled if training is.
        budget: the step's peak above what is allocated at its start: bytes, or a size such as "6GiB".
        gradients_allocated: every step will find the gradients that exist now, and add to them.
        max_policies: how many policies compiled blocks of one kind may try. Each compiles a graph.
        group: these ranks all call `plan` and get the same plan. By default all ranks, if there are any.
    """
    modules, limit = list_blocks(blocks), parse_bytes(budget)
    if not isinstance(model, nn.Module) or not set(modules) <= set(model.modules()):
        raise ValueError("model must be the module that contains all of the blocks.")
    if type(max_policies) is not int or max_policies < 1:
        raise ValueError(f"max_policies must be a whole number from 1, got {max_policies!r}.")
    warn_of_other_checkpointing(modules)

    def search(*, accumulates: bool) -> Plan:
        with attachments_preserved(modules), rehearsal(model, step, accumulates=accumulates) as reset:
            return _Planner(model, modules, step, reset, max_policies, group).search(limit)

    has_gradients = all(_gather(any(parameter.grad is not None for parameter in model.parameters()), group))
    if gradients_allocated and not has_gradients:
        raise ValueError("gradients_allocated is set, but the model has no gradients. Run one step first.")
    try:
        if not gradients_allocated:
            return search(accumulates=False)  # such a plan also fits a step that finds its gradients
    except BudgetError:
        if not has_gradients:
            raise
    return search(accumulates=True)


def _gather(item: _Item, group: Any) -> list[_Item]:
    if not (dist.is_available() and dist.is_initialized()):
        return [item]
    items = [item] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group)
    return items


class _Planner:
    """Searches for a plan.

    Ranks take the same decisions from the same gathered numbers, so their steps stay in lockstep.
    """

    last_run: MeasuredRun

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        step: Callable[[], object],
        reset: Callable[[], None],
        max_policies: int,
        group: Any,
    ) -> None:
        self.blocks, self.step, self.reset = blocks, step, reset
        self.max_policies = max_policies
        self.gather: Callable[[Any], list[Any]] = functools.partial(_gather, group=group)
        owned = [*(parameter for block in blocks for parameter in block.parameters()), *model.parameters()]
        self.device = owned[0].device if owned else torch.device("cpu")
        self.kinds = [(class_name(block), *(p.shape for p in block.parameters())) for block in blocks]
        self.has_other_ranks = len(self.gather(None)) > 1
        self.measured: dict[Assignment, int] = {}
        # The first floor on which the device does not run out.
        floors = [FLOOR, _TILED, *[_OFFLOADED] * (link_for(self.device) is not None)]
        first = next((floor for floor in floors[:-1] if self._survives(self._on(floor))), None)
        if first is None:
            self._measure(self._on(first := floors[-1]))
        self.model = self._model_of(first)
        if self.measured[self.floor] > (1 + _CLOSE_ENOUGH) * self.model.peak(self.floor):
            self._measure(self.floor)  # the first step may have tuned kernels, or filled a cache

    @property
    def floor(self) -> Assignment:
        return self._on(self.model.floor)

    def _on(self, policy: Policy) -> Assignment:
        return (policy,) * len(self.blocks)

    def _model_of(self, floor: Policy) -> StepModel:
        """Profile a floor that has just run."""
        ran_eagerly = any(
            attachment.eager_calls for attachment in map(attachment_of, self.blocks) if attachment
        )
        self.reset()
        profiles = self.gather((profile_step(self.blocks, self.step, self.device, floor), ran_eagerly))
        if not all(any(call.graph.stages for call in profile.calls) for profile, _ in profiles):
            raise ValueError(
                "No backward pass went through these blocks. step must call them with gradients enabled, "
                "and then call backward()."
            )
        profile, ran_eagerly = max(profiles, key=lambda item: max(i.peak for i in item[0].intervals))
        return StepModel(profile, len(self.blocks), compiled=not ran_eagerly, floor=floor)

    def _go_below_the_floor(self, budget: int) -> None:
        """Offer runs and offloading, and change to a floor of tiles if that gets there sooner."""
        # Runs and offloading act between graphs.
        acts_between = not self.model.compiled or all(map(is_compiled, self.blocks))
        rooms = self.gather(host_room(self.device))
        host = min(rooms) if all(rooms) else None
        whole, run = self.model, self.last_run
        if acts_between:
            whole.add_options_below_the_floor(host)
        tokens = max(math.prod(call.input_shape[:-1]) for call in whole.profile.calls)
        if whole.floor != FLOOR or tokens < _FEWEST_TOKENS or not self._survives(self._on(_TILED)):
            return
        if self.measured[self._on(_TILED)] < (1 - _CLOSE_ENOUGH) * self.measured[self.floor]:
            tiled = self._model_of(_TILED)
            if acts_between:
                tiled.add_options_below_the_floor(host)
            if self._outlook(tiled, budget) < self._outlook(whole, budget):
                self.model = tiled
                return
        self.last_run = run
        del self.measured[self._on(_TILED)]

    def _outlook(self, model: StepModel, budget: int) -> tuple[int, float]:
        """Return by how much a model's best plan would miss the budget, and its added time."""
        floor = self._on(model.floor)
        error = self.measured[floor] - model.peak(floor)
        choice = model.solve(max(budget - error, model.least_peak())) or floor
        return max(0, model.peak(choice) + error - budget), sum(seconds for _, seconds in model.costs(choice))

    def search(self, budget: int) -> Plan:
        budget = min(self.gather(budget))
        if self.measured[self.floor] > budget:
            self._go_below_the_floor(budget)
        error = self._learn_from(self.floor) if self.model.compiled else 0
        predicted = {self.floor: self.model.peak(self.floor) + error}
        trials, margin, lost = _MOST_TRIALS + self.model.compiled * _CLOSING_TRIALS, 0, 0
        for trial in range(trials + 1):
            fitting = [choice for choice, peak in self.measured.items() if peak <= budget]
            room = budget - error - margin - lost
            choice = self._solve(room, explores=trial < _MOST_TRIALS) if trial < trials else None
            if choice is None and not fitting:
                choice = self._solve(self.model.least_peak())
            if choice is None or choice in self.measured:
                break
            predicted[choice] = self.model.peak(choice) + error
            if not self._survives(choice):
                lost = budget - (predicted[choice] + predicted[self.floor]) // 2  # halfway to the floor
                continue
            miss = self.measured[choice] - predicted[choice]
            if self.measured[choice] <= budget and miss >= -_CLOSE_ENOUGH * budget:
                break
            error, margin = self._learn_from(choice), (self.measured[choice] > budget) * trial * budget // 100
        fitting = [choice for choice, peak in self.measured.items() if peak <= budget]
        if not fitting:
            raise self._budget_error(budget)
        best = min(fitting, key=self._seconds)
        return self._plan(best, budget, predicted[best])

    def _learn_from(self, choice: Assignment) -> int:
        """Correct the model by the last run, and return what it still misses."""
        if self.model.compiled:
            self.model.calibrate(choice, self.last_run)
        return self.measured[choice] - self.model.peak(choice)

    def _solve(self, budget: int, *, explores: bool = True) -> Assignment | None:
        if not self.model.compiled:
            return self.model.solve(budget)
        compiled = {pair for tried in self.measured for pair in self._graphs_of(tried)}
        choice = self.model.solve(budget) if explores else self._solve_among(budget, compiled)
        # Drop the policy that is missed least, until few enough are new. Two at a time leave room to correct.
        while choice is not None:
            new = [pair for pair in self._graphs_of(choice) if pair not in compiled]
            excess = [
                pair for pair in new if _count(new, pair) > min(2, self.max_policies - _count(compiled, pair))
            ]
            if not excess:
                break
            others = [self._solve_among(budget, compiled | set(new) - {pair}) for pair in excess]
            choice = min(filter(None, others), key=self._seconds, default=None)
        return choice

    def _solve_among(self, budget: int, pairs: set[tuple[Any, Policy | None]]) -> Assignment | None:
        return self.model.solve(
            budget, lambda block, policy: (self.kinds[block], in_a_graph(policy)) in pairs
        )

    def _graphs_of(self, choice: Assignment) -> list[tuple[Any, Policy | None]]:
        return list(dict.fromkeys(zip(self.kinds, map(in_a_graph, choice), strict=True)))

    def _seconds(self, choice: Assignment) -> float:
        return sum(seconds for _, seconds in self.model.costs(choice))

    def _measure(self, choice: Assignment) -> int:
        for block, policy in zip(self.blocks, choice, strict=True):
            # With a size, even a block without a policy has the class and the graph that `apply` gives it.
            attach(block, None if policy is None else Attachment(policy, planned=True), sys.maxsize)
        graphs = graphs_compiled()
        run, compiled = self._run(), graphs_compiled() > graphs
        if any(self.gather(compiled)):  # compiling allocates too
            run = self._run()
        self.last_run = max(self.gather(run))
        self.measured[choice] = self.last_run.peak
        return self.measured[choice]

    def _survives(self, choice: Assignment) -> bool:
        """Measure a trial, and tell whether the device had the memory. With other ranks, that must raise."""
        try:
            self._measure(choice)
        except torch.OutOfMemoryError:
            if self.has_other_ranks:
                raise
            return False
        return True

    def _run(self) -> MeasuredRun:
        self.reset()
        return measure_run(self.step, self.device)

    def _plan(self, choice: Assignment, budget: int, predicted: int) -> Plan:
        entries, measures = [], []
        for index, (kept, seconds) in enumerate(self.model.costs(choice)):
            block, calls = self.blocks[index], [c for c in self.model.profile.calls if c.block == index]
            largest = max((call.input_elements for call in calls), default=None)
            entries.append(
                BlockPlan(choice[index], class_name(block), parameter_count(block), largest, kept, seconds)
            )
            shapes = frozenset(call.input_shape for call in calls if call.input_shape)
            measures.append(Measured(shapes, any(call.found_gradients for call in calls)) if shapes else None)
        peak = self.measured[choice]
        return Plan(tuple(entries), budget, predicted, peak, self.model, _measured=tuple(measures))

    def _budget_error(self, budget: int) -> BudgetError:
        choice, smallest = min(self.measured.items(), key=lambda item: item[1])
        timeline, profile = self.model.timeline(choice), self.model.profile
        moment = timeline.index(max(timeline))
        call, phase, _ = profile.intervals[moment]
        phases = {profile.calls[call].block: phase for call, phase, _ in profile.intervals[: moment + 1]}
        kept = sum(
            cost[0] for block, cost in enumerate(self.model.costs(choice)) if phases.get(block) == WAITING
        )
        finished = [self.blocks[block] for block, phase in phases.items() if phase > WAITING]
        gradients = sum(
            local_part(p).nbytes for block in finished for p in block.parameters() if p.requires_grad
        )
        place = {
            FORWARD: "in the forward pass of",
            WAITING: "outside the blocks (in the loss, perhaps), after",
        }
        return BudgetError(
            f"A budget of {format_bytes(budget)} is too small. The smallest that fits is "
            f"{format_least(smallest)}. That peak lies "
            f"{place.get(phase, 'in or just after the backward pass of')} block {profile.calls[call].block}: "
            f"about {format_bytes(kept)} kept by blocks, {format_bytes(gradients)} of their gradients, and "
            f"{format_bytes(max(0, smallest - kept - gradients))} of working memory, the loss and other "
            "gradients. Use a smaller batch, smaller blocks, fewer trained parameters or a chunked loss"
            + (
                ", or compile the blocks one by one, so that their inputs can be dropped too."
                if self.model.compiled and not all(map(is_compiled, self.blocks))
                else "."
            ),
            smallest,
        )


def _count(pairs: Any, like: tuple[Any, Policy | None]) -> int:
    return sum(kind == like[0] for kind, _ in pairs)

"""Find the fastest plan within a budget: profile the step, solve, and run the answer to confirm it."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._blocks.apply import Blocks, list_blocks, warn_of_other_checkpointing
from .._blocks.block import (
    Measured,
    attachments_preserved,
    class_name,
    in_a_graph,
)
from .._blocks.trials import trials
from .._budget.cost_model import CostModel, Filter
from .._budget.errors import check_that_it_holds, plan_refusal
from .._budget.estimate import Estimate
from .._budget.options import OPTIONS, precautions
from .._budget.profile import LOSS, RECOMPUTE_ALL, Profile, Setting, Settings
from .._compat import is_compiled
from .._errors import BudgetError
from .._policy import Policy
from .._predicting.prediction import device_to_predict_for, predicting, weight_bytes
from .._text import parse_bytes
from .group_planner import GroupPlanner
from .plan import BlockPlan, Plan, parameter_count
from .runner import Runner, gather

_Item = TypeVar("_Item")
_Graph = tuple[object, Policy | None]  # A compiled block has a graph for each kind of block and policy.
_MOST_TRIALS = 4
# A compiled step gets so many more, among the policies whose memory has been measured by then.
_CLOSING_TRIALS = 2
_CLOSE_ENOUGH = 0.02


def plan(
    model: nn.Module,
    blocks: Blocks,
    step: Callable[[], object],
    budget: int | str,
    *,
    gradients_allocated: bool = False,
    max_policies: int = 5,
    group: "dist.ProcessGroup | None" = None,
    device: torch.device | str | None = None,
) -> Plan:
    """Find the fastest plan under which `step` was measured to stay within `budget`.

    It runs `step` four to ten times, and more if it needs tiles or groups of rows. Call it after all other
    transforms. For a model and a batch on the meta device it allocates nothing, and predicts. A later step
    that goes over warns; on a CPU, only eager steps 1, 2, 4, 8 and so on, and those with larger inputs, are
    checked. Evaluations are outside a plan.

    Args:
        model: its parameters, gradients and buffers, and the random state, are left as they were.
        blocks: the modules that may be recomputed.
        step: runs forward and backward on the largest batch, compiled if training is. Put forward passes that
            get no backward under `torch.no_grad`.
        budget: the step's peak above what is allocated at its start: bytes, or a size such as "6GiB".
            Gradients count, and what a GPU's allocator reserves beyond the tensors does not.
        gradients_allocated: every step will find the gradients that exist now, and add to them. This is also
            assumed if they exist and nothing else fits.
        max_policies: how many policies compiled blocks of one kind may try. Each compiles a graph.
        group: these ranks all call `plan`, and get one plan that fits them all. By default all ranks.
        device: the kind to predict for, such as "cuda". By default this machine's accelerator, or its CPU.

    Returns:
        A `Plan`, which is not yet applied.

    Raises:
        BudgetError: nothing fits. Its message says what fills the peak.
        ValueError: `step` calls an optimizer, or runs no backward through the blocks.
    """
    modules = list_blocks(blocks)
    limit = parse_bytes(budget)
    check_that_it_holds(model, modules)
    if type(max_policies) is not int or max_policies < 1:
        raise ValueError(f"max_policies must be a whole number from 1, got {max_policies!r}.")
    target = device_to_predict_for(model, device)
    warn_of_other_checkpointing(modules)

    def search(*, accumulates: bool) -> Plan:
        with (
            nullcontext() if target is None else predicting(model, target) as meter,
            attachments_preserved(modules),
            trials(model, step, accumulates=accumulates) as reset,
        ):
            runner = Runner(model, modules, step, reset, group, meter)
            found = _search(runner, max_policies, min(gather(limit, group)))
            if target is None:
                return found
            return dataclasses.replace(
                found,
                predicted_peak=found.measured_peak,
                measured_peak=None,
                predicted_for=target.type,
                weight_bytes=weight_bytes(model),
            )

    has_gradients = all(gather(any(parameter.grad is not None for parameter in model.parameters()), group))
    if gradients_allocated and not has_gradients:
        raise ValueError("gradients_allocated is set, but the model has no gradients. Run one step first.")
    try:
        if not gradients_allocated:
            return search(accumulates=False)  # Such a plan also fits a step that finds its gradients.
    except BudgetError:
        if not has_gradients:
            raise
    return search(accumulates=True)


def _search(runner: Runner, max_policies: int, budget: int) -> Plan:
    """Try the whole batch first. Groups of rows come in where that does not fit, or only at a high price."""
    try:
        planner = _Planner(runner, max_policies)
        found = planner.search(budget)
    except BudgetError as error:
        return GroupPlanner(runner, budget).after_a_refusal(error)
    except torch.OutOfMemoryError as error:
        if runner.has_other_ranks():
            raise
        full = error.with_traceback(None)  # That would hold the memory of the step that failed.
    else:
        has_runs = any(each.policy is not None and each.policy.recompute_output for each in found.blocks)
        return (has_runs and GroupPlanner(runner, budget).if_faster(planner.added_passes(found))) or found
    return GroupPlanner(runner, budget).after_a_refusal(full)


class _Planner:
    """Searches for a plan. Its settings have an entry for each block, and one for the loss."""

    def __init__(self, runner: Runner, max_policies: int) -> None:
        self._runner = runner
        self._max_policies = max_policies
        self._kinds = [(class_name(block), *(p.shape for p in block.parameters())) for block in runner.blocks]
        self._start, profile = self._first_run()
        self._model = CostModel(runner.log(self._start), runner.facts, by_block=True)
        if runner.peaks[self._start] > (1 + _CLOSE_ENOUGH) * self._peak(self._start):
            profile = runner.measure(self._start)  # The first step may have tuned kernels, or filled a cache.
        # Runs and offloading act between graphs, so one graph of the whole model cannot have them.
        self._acts_between = not runner.is_compiled or all(map(is_compiled, runner.blocks))
        self._error = self._learn(self._start, profile)

    def _first_run(self) -> tuple[Settings, Profile]:
        """Recompute every block, and add one option after another while the device runs out of memory."""
        settings: Settings = (*[RECOMPUTE_ALL] * len(self._runner.blocks), None)
        for count in range(1, len(OPTIONS) + 1):
            estimate = Estimate.of(self._runner.facts, *self._runner.first_input)
            leaner = precautions(estimate, 0, OPTIONS[:count])
            if count == 1 or leaner != settings:
                settings = leaner
                if (profile := self._runner.try_to_measure(settings)) is not None:
                    return settings, profile
        return settings, self._runner.measure(settings)

    def search(self, budget: int) -> Plan:
        peaks = self._runner.peaks
        last_resorts = peaks[self._start] > budget or any(map(_is_a_last_resort, self._start))
        leanest = self._explore() if last_resorts else None
        # These depend on no timing. So a budget that one of them fits will be met again on another day.
        repeatable = [*peaks, leanest]
        predicted = {settings: self._peak(settings) + self._error for settings in peaks}
        most_trials = _MOST_TRIALS + (_CLOSING_TRIALS if self._runner.is_compiled else 0)
        margin = 0
        lost = 0
        for trial in range(most_trials + 1):
            room = budget - self._error - margin - lost
            settings = (
                self._solve(room, last_resorts, explores=trial < _MOST_TRIALS)
                if trial < most_trials
                else None
            )
            if (settings is None or settings in peaks) and min(peaks.values()) > budget:
                settings = leanest
            if settings is None or settings in peaks:
                break
            predicted[settings] = self._peak(settings) + self._error
            if (profile := self._runner.try_to_measure(settings)) is None:
                lost = budget - (predicted[settings] + predicted[self._start]) // 2
                continue
            if predicted[settings] - _CLOSE_ENOUGH * budget <= peaks[settings] <= budget:
                break
            self._error = self._learn(settings, profile)
            margin = trial * budget // 100 if peaks[settings] > budget else 0
        fitting = [settings for settings, peak in peaks.items() if peak <= budget]
        if not fitting:
            raise self._refusal(
                budget, min((each for each in repeatable if each in peaks), key=peaks.__getitem__)
            )
        best = self._agreed(min(fitting, key=self._seconds))
        return self._plan(best, budget, predicted[best])

    def added_passes(self, found: Plan) -> float:
        settings = (*(each.policy for each in found.blocks), found.chunk_bytes)
        return self._model.recomputed_share(self._model.for_each_call(settings))

    def _explore(self) -> Settings | None:
        """Run the options whose savings cannot be predicted, and return the leanest settings of all."""
        options = [option for option in OPTIONS if option.needs_a_trial]
        settings = precautions(self._model.estimate(), 0, options)
        worthwhile = (1 - _CLOSE_ENOUGH) * self._runner.peaks[self._start]
        profile = None if settings in self._runner.peaks else self._runner.try_to_measure(settings)
        if profile is not None and profile.peak > worthwhile:
            del self._runner.peaks[settings]
        elif profile is not None:
            if self._model.matches(logged := self._runner.log(settings)):
                self._model.learn(logged)
            if not self._model.matches(profile):
                # The constant by which the model is off has to hold for the settings that will be chosen.
                self._error = self._runner.peaks[settings] - self._peak(settings)
            self._learn(settings, profile)
        return self._by_block(self._model.leanest(self._filter(None)))

    def _learn(self, settings: Settings, profile: Profile) -> int:
        """Correct the model by a run, and return what it still misses, as where a graph hides the blocks."""
        if self._model.matches(profile):
            compiled = self._runner.is_compiled
            self._model.learn(
                profile._replace(calls=tuple(c._replace(is_compiled=compiled) for c in profile.calls))
            )
        return self._runner.peaks[settings] - self._peak(settings)

    def _solve(self, room: int, last_resorts: bool, *, explores: bool) -> Settings | None:
        def among(graphs: set[_Graph] | None) -> Settings | None:
            return self._by_block(
                self._model.solve(room, last_resorts=last_resorts, allows=self._filter(graphs))
            )

        if not self._runner.is_compiled:
            return among(None)
        compiled = {graph for settings in self._runner.peaks for graph in self._graphs_of(settings)}
        allowance = Counter(kind for kind, _ in compiled)
        settings = among(None if explores else compiled)
        # Drop the policy that is missed least until few enough are new. Two at a time leave room to correct.
        while settings is not None:
            new = [graph for graph in self._graphs_of(settings) if graph not in compiled]
            counts = Counter(kind for kind, _ in new)
            excess = [
                graph for graph in new if counts[graph[0]] > min(2, self._max_policies - allowance[graph[0]])
            ]
            if not excess:
                break
            others = [among(compiled | set(new) - {graph}) for graph in excess]
            settings = self._agreed(min(filter(None, others), key=self._seconds, default=None))
        return settings

    def _filter(self, graphs: set[_Graph] | None) -> Filter | None:
        def allows(block: int, setting: Setting) -> bool:
            if isinstance(setting, int) or block == LOSS:
                return True
            if not self._acts_between and setting != in_a_graph(setting):
                return False
            return graphs is None or (self._kinds[block], in_a_graph(setting)) in graphs

        return None if graphs is None and self._acts_between else allows

    def _graphs_of(self, settings: Settings) -> list[_Graph]:
        return list(dict.fromkeys(zip(self._kinds, map(in_a_graph, _policies(settings)), strict=True)))

    def _by_block(self, by_call: Settings | None) -> Settings | None:
        if by_call is None:
            return None
        chosen = {call.block: s for call, s in zip(self._model.profile.calls, by_call, strict=True)}
        return self._agreed((*map(chosen.get, range(len(self._kinds))), chosen[LOSS]))

    def _agreed(self, item: _Item) -> _Item:
        """Return the first rank's choice. Each rank has timed its own copies to the host."""
        return gather(item, self._runner.group)[0]

    def _peak(self, settings: Settings) -> int:
        return self._model.peak(self._model.for_each_call(settings)) or 0

    def _seconds(self, settings: Settings) -> float:
        return self._model.seconds(self._model.for_each_call(settings))

    def _plan(self, settings: Settings, budget: int, predicted: int) -> Plan:
        by_call = self._model.for_each_call(settings)
        costs = list(zip(self._model.profile.calls, self._model.costs(by_call) or (), strict=False))
        entries = []
        measured = []
        for index, (block, policy) in enumerate(zip(self._runner.blocks, _policies(settings), strict=True)):
            own = [(call, cost) for call, cost in costs if call.block == index]
            shapes = frozenset(call.input_shapes[0] for call, _ in own if call.input_shapes)
            entries.append(
                BlockPlan(
                    policy,
                    class_name(block),
                    parameter_count(block),
                    max((torch.Size(shape).numel() for shape in shapes), default=None),
                    max(0, sum(cost.kept for _, cost in own)),
                    sum(cost.nanoseconds for _, cost in own) / 1e9,
                )
            )
            measured.append(
                Measured(shapes, any(call.found_gradients for call, _ in own)) if shapes else None
            )
        return Plan(
            tuple(entries),
            budget,
            predicted,
            self._runner.peaks[settings],
            self._model,
            _measured=tuple(measured),
            chunk_bytes=settings[-1] if isinstance(settings[-1], int) else None,
        )

    def _refusal(self, budget: int, settings: Settings) -> BudgetError:
        smallest = self._runner.peaks[settings]
        by_call = self._model.for_each_call(settings)
        peaks = self._model.peaks(by_call) or [(0, 0)]
        index = max(range(len(peaks)), key=lambda index: max(peaks[index]))
        call = self._model.profile.calls[index]
        is_backward = peaks[index][1] > peaks[index][0]
        earlier = zip(self._model.profile.calls[:index], self._model.costs(by_call) or (), strict=False)
        kept = sum(cost.kept for other, cost in earlier if other.micro_batch == call.micro_batch)
        gradients = call.gradient_bytes if is_backward else 0
        place = (
            f"in {'or just after the backward' if is_backward else 'the forward'} pass of block {call.block}"
        )
        place = "after the last block, as in the loss" if call.block == LOSS else place
        error = plan_refusal(budget, smallest, place, kept, gradients, self._runner.facts)
        if self._acts_between:
            return error
        return BudgetError(
            f"{error} Compile the blocks one by one, so that their inputs can be dropped too.", smallest
        )


def _policies(settings: Settings) -> list[Policy | None]:
    return [setting if isinstance(setting, Policy) else None for setting in settings[:-1]]


def _is_a_last_resort(setting: Setting) -> bool:
    return isinstance(setting, Policy) and setting != RECOMPUTE_ALL

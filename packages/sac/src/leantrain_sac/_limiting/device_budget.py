"""Run the forward passes of one device: count what is there, choose settings, and decide what to profile."""

import time
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._budget.estimate import Estimate, ModelFacts
from .._budget.options import precautions
from .._budget.profile import LOSS, RECOMPUTE_ALL, Settings, Shapes
from .._memory.tracker import MemoryTracker
from .._policy import Policy
from .._policy.operators import shapes_of, tensors_in
from .._weak import weakly
from .accounting import Accounting
from .batch import Batch, growth
from .between_steps import Evaluations, OptimizerSteps
from .budget import BudgetSpec
from .forward_pass import ForwardPass, waiting_on
from .grouping import RowGrouper
from .profile_cache import Decision, Fallback, Request
from .report import MemoryReport
from .steps import Steps

_Output = TypeVar("_Output")
# A batch without a profile runs as plain PyTorch if the room is so many times its estimate. An eager block
# can do better, by keeping its results only for as long as they fit, so it takes less of a risk.
_AMPLE = 8
_AMPLE_WHEN_COMPILED = 2


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class DeviceBudget:
    """Holds all that a controller knows of one device."""

    def __init__(self, spec: BudgetSpec, facts: ModelFacts) -> None:
        self.device = facts.device
        self.accounting = Accounting(spec, facts)
        self.groups = RowGrouper(self.accounting)
        self.steps = Steps(self.accounting, self.groups)
        self.after_a_graph_is_freed = weakly(self.steps.after_a_graph_is_freed)
        self._evaluations = Evaluations(self.steps)
        self._optimizers = OptimizerSteps(self.steps)
        self._is_ready_to_train = False
        self._last_number = -1

    @property
    def current(self) -> ForwardPass | None:
        return self.steps.passes[-1] if self.steps.passes else None

    def stop(self) -> None:
        self._optimizers.interrupt()
        self._optimizers.remove()
        self.steps.stop_tracking()

    def report(self) -> MemoryReport:
        self.steps.settle()
        gauge = self.accounting.memory.gauge
        if gauge.is_exact:
            self.steps.drift.check_the_peak(gauge.read())
        return self.accounting.history.report(self.accounting.budget.size, str(self.device))

    def is_up_to_date(self, batch: Batch, *, trains: bool) -> bool:
        """End what is over before another pass, and tell whether the last search for tensors still holds."""
        steps = self.steps
        memory = self.accounting.memory
        self._optimizers.interrupt()
        # A loop that keeps each graph until the next one exists would otherwise be one endless step.
        steps.settle(now=trains and not all(map(ForwardPass.waits, steps.passes)))
        if memory.has_survivors:
            memory.count_survivors()
        memory.add_batch(batch.tensors)
        is_recent = time.monotonic() < memory.next_search and (self._is_ready_to_train or not trains)
        return bool(steps.passes) or (is_recent and memory.is_unchanged())

    def search(self, model: nn.Module, batch: Batch, *, trains: bool, on_suspicion: bool = False) -> None:
        """Count the tensors that outlast a step, and raise if those leave no room for any batch."""
        accounting = self.accounting
        memory = accounting.memory
        before = memory.level()
        self._is_ready_to_train = False
        levels = [each.level for each in self._of_other_models(waiting_on(self.device))]
        memory.search(model, min(levels, default=None))
        accounting.budget.forgive()
        accounting.budget.refresh()
        if memory.collect_if_short(accounting.budget.size):
            memory.search(model, min(levels, default=None))
        if trains:
            accounting.check_the_optimizers_step(batch.tensors)
        self.steps.drift.after_a_search(
            was_in_vain=on_suspicion and abs(memory.level() - before) < memory.gauge.noise
        )
        self._is_ready_to_train = trains

    def evaluate(
        self, forward: Callable[[], _Output], batch: Batch, model: Callable[[], nn.Module]
    ) -> _Output:
        accounting = self.accounting
        # A reference model's pass, as in DPO, is a part of its step. And a GPU can say no by itself.
        is_unchecked = accounting.memory.gauge.is_exact and not accounting.budget.is_strict
        if self.steps.passes or is_unchecked or self.device in MemoryTracker.running:
            return forward()
        peak = self._evaluations.predict(batch)
        if self.steps.drift.suspects_gathered_tensors(peak, accounting.memory.level()):
            self.search(model(), batch, trains=False, on_suspicion=True)
            peak = self._evaluations.predict(batch)
        return forward() if peak <= accounting.budget.size else self._evaluations.track(forward, batch)

    def begin(
        self, batch: Batch, modes: Hashable, model: Callable[[], nn.Module], *, is_a_retry: bool
    ) -> ForwardPass:
        accounting = self.accounting
        memory = accounting.memory
        steps = self.steps
        waiting = waiting_on(self.device)
        place = sum(map(ForwardPass.waits, steps.passes))
        precision = memory.placement, torch.is_autocast_enabled(self.device.type)
        family = modes, place, precision, memory.trained, *batch.flags
        request = Request(family, tuple(batch.shapes), memory.gradients_now())
        current = ForwardPass(request, () if batch.has_images_or_masks else batch.shape, self.device)
        is_tracked = self.device in MemoryTracker.running
        current.is_alone = not (steps.passes or is_tracked or self._of_other_models(waiting))
        if memory.gauge.is_exact:
            current.reading = memory.gauge.read()
            steps.drift.check_the_peak(current.reading)  # It has to go by the budget of the last step.
            accounting.budget.refresh()
        self._decide(current, waiting)
        if steps.drift.suspects_new_tensors(current):
            self.search(model(), batch, trains=True, on_suspicion=True)
            self._decide(current, waiting)
        if is_a_retry:
            current.is_a_retry = True
            current.decision = Decision(Fallback.LEANEST)
        for each in waiting:
            each.is_followed = True
        self._last_number = current.number
        steps.passes.append(current)
        steps.drift.before_a_pass(current)
        is_new = not self.groups.has_measured(request) and self._would_learn(current)
        steps.profile(current, is_wanted=accounting.is_profile_due or is_new)
        return current

    def without_groups(self, current: ForwardPass) -> None:
        """Profile a batch after all, if `begin` has expected it to run in groups."""
        if current.recorder is None and not current.grouped and self.groups.has_measured(current.request):
            self.steps.profile(current, is_wanted=self._would_learn(current))

    def end(self, current: ForwardPass, outputs: object) -> None:
        self.accounting.memory.add_batch(tensors_in(outputs))
        current.follow_the_graph(outputs, self.after_a_graph_is_freed)
        tracked_growth = None
        if current.recorder is not None:
            current.recorder.end_forward(outputs)
            tracked_growth = MemoryTracker.running[self.device].level() - current.level
        self.steps.drift.after_forward(current, tracked_growth)
        self.steps.in_forward = False
        current.has_ended = True

    def next_setting(
        self, current: ForwardPass, block: int, inputs: list[Tensor], *, is_compiled: bool
    ) -> Policy | None:
        """Return the policy for the next call. `inputs` may be left out unless the pass checks its calls."""
        if not current.settings:
            current.first_block = block if current.first_block is None else current.first_block
            self._at_the_first_block(current, inputs, is_compiled=is_compiled)
        index = len(current.settings)
        settings = current.decision.settings
        entry = current.decision.entry
        if isinstance(settings, tuple) and entry is not None:
            calls = entry.model.profile.calls
            is_expected = index < len(calls) and calls[index].block == block
            if is_expected and (
                not inputs
                or _is_within(shapes_of(inputs), calls[index].input_shapes, current.decision.growth)
            ):
                setting = settings[index]
            else:
                # The model takes another path than in the profile, so nothing is known of the rest.
                current.decision = current.decision._replace(settings=Fallback.ESTIMATE)
                current.precautions = RECOMPUTE_ALL, None
                self.accounting.is_profile_due = True
                setting = RECOMPUTE_ALL
        else:
            setting = current.precautions[index % (len(current.precautions) - 1)]
        current.settings.append(setting)
        return setting if isinstance(setting, Policy) else None

    def _at_the_first_block(self, current: ForwardPass, inputs: list[Tensor], *, is_compiled: bool) -> None:
        """Decide again, since only now is it known what the blocks get: a mask, say, or fewer tokens."""
        shapes = shapes_of(inputs)
        current.request = current.request._replace(block_inputs=shapes)
        if not current.shape and shapes:
            current.shape = tuple(shapes[0][:-1] if len(shapes[0]) == 3 else shapes[0])
        room = self.accounting.budget.room(current.base)
        entry = current.decision.entry
        if entry is not None and shapes != entry.request.block_inputs:
            earlier = current.decision
            current.decision = self.accounting.profiles.decide(current.request, room)
            is_news = current.decision is not earlier or current.request.shapes == entry.request.shapes
            if current.recorder is None and is_news and self._would_learn(current):
                # A tracker that starts this late has missed the embeddings, so the profile stands in for
                # them. They grow with the model's inputs, however many tokens the blocks skip.
                missed = entry.model.profile.before_the_blocks - entry.request.gradients
                shortfall = entry.shortfall_of(current.request._replace(block_inputs=None))
                size = max(1, int(missed * (1 - shortfall)))
                self.steps.profile(current, is_wanted=True, already_allocated=size)
        decision = current.decision
        if current.recorder is not None or not current.is_planned():
            size = inputs[0].numel() * inputs[0].itemsize if inputs else 0
            current.estimate = Estimate.of(
                self.accounting.facts, shapes[0] if shapes else (), size, current.request.gradients
            )
            if isinstance(decision.settings, Fallback):
                current.precautions = self._precautions(
                    current, current.estimate, room, is_compiled=is_compiled
                )
        current.checks_calls = current.recorder is not None or 2 * decision.peak > room
        chunk_bytes = (decision.settings if isinstance(decision.settings, tuple) else current.precautions)[
            LOSS
        ]
        current.chunk_bytes = chunk_bytes if isinstance(chunk_bytes, int) else None

    def _precautions(
        self, current: ForwardPass, estimate: Estimate, room: int, *, is_compiled: bool
    ) -> Settings:
        """Return settings for a batch of which no profile proves that any fit."""
        accounting = self.accounting
        fallback = current.decision.settings
        room -= accounting.memory.optimizer.state_to_come
        # Until a profile shows otherwise, the blocks may run collectives, and then ranks must choose alike.
        is_free = not accounting.profiles.must_match_ranks
        may_be_plain = is_free and estimate.hidden > 0 and (self.steps.has_profiled or not has_other_ranks())
        need = (_AMPLE_WHEN_COMPILED if is_compiled else _AMPLE) * estimate.plain_activations()
        if current.grouped:  # Other blocks of such a pass get no profile, and the groups take the room.
            return precautions(estimate, room / 2)
        if fallback is not Fallback.LEANEST and may_be_plain and need + estimate.beside_activations() <= room:
            return (None,) * (estimate.model.blocks + 1)
        if current.decision.likely_peaks is not None:
            estimate = estimate.with_peaks(*current.decision.likely_peaks)
        settings = precautions(estimate, 0 if fallback is Fallback.LEANEST else room)
        if fallback is Fallback.ESTIMATE and is_free and set(settings[:-1]) == {RECOMPUTE_ALL}:
            current.keeps_while_it_can = self.steps.may_keep_spares(current, room, estimate.loss)
        return settings

    def _of_other_models(self, waiting: list[ForwardPass]) -> list[ForwardPass]:
        """Return the passes that have begun since our last one. Older ones belong to no step any more."""
        return [each for each in waiting if each.number > self._last_number]

    def _decide(self, current: ForwardPass, waiting: list[ForwardPass]) -> None:
        memory = self.accounting.memory
        if current.reading is not None and memory.gauge.is_exact:
            current.level = current.reading.allocated
        elif (tracker := MemoryTracker.running.get(self.device)) is not None:
            current.level = tracker.level()
        else:
            current.level = memory.level(current.request.gradients)
            if waiting:
                others = [each.level for each in self._of_other_models(waiting)]
                current.level = min(others, default=current.level) + sum(
                    each.decision.held for each in waiting
                )
        current.decision = self.accounting.profiles.decide(
            current.request, self.accounting.budget.room(current.base)
        )

    def _would_learn(self, current: ForwardPass) -> bool:
        room = self.accounting.budget.room(current.base)
        return self.accounting.profiles.would_learn(current.request, current.decision, room)


def _is_within(shapes: Shapes, profiled: Shapes, allowed: float) -> bool:
    return shapes == profiled or growth(shapes, profiled) <= allowed * 1.0001

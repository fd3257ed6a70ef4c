"""Find a plan in groups of rows: predict their size from one row, run the step, and correct it."""

import math
from typing import NamedTuple

from .._blocks.block import attach, class_name
from .._budget.errors import plan_refusal
from .._budget.estimate import Estimate
from .._budget.groups import WORTH_A_CHANGE
from .._budget.options import chunk_for_a_room, chunk_within, precautions
from .._budget.profile import Settings
from .._errors import BudgetError
from .._policy import Policy
from .groups import HolderSearch, RowGroups, planned_groups
from .plan import BlockPlan, Plan, parameter_count
from .runner import Runner, gather

_MOST_TRIALS = 3
_AIM = 0.98  # A correction aims at this share of the budget.


class _Proposal(NamedTuple):
    added_passes: float
    predicted: int  # The largest group takes so many bytes.
    settings: Settings
    groups: tuple[RowGroups, ...]


class GroupPlanner:
    def __init__(self, runner: Runner, budget: int) -> None:
        self._runner = runner
        self._budget = budget
        self._peaks: dict[_Proposal, int] = {}
        # Blocks that no group covers take all that they can.
        self._leanest = precautions(Estimate.of(runner.facts, *runner.first_input), 0)
        for block in runner.blocks:
            attach(block, None)  # This ends the groups of a plan that is applied.
        with HolderSearch(runner.model, runner.blocks, runner.facts, budget) as self._search:
            runner.measure_in_groups(self._leanest, [])

    def after_a_refusal(self, error: Exception) -> Plan:
        """Return a plan in groups. Else raise that error, or a like one if groups come closer."""
        if (found := self._try_to_fit(math.inf)) is not None:
            return found
        smallest = self._peaks[leanest] if (leanest := self._propose(None)) else math.inf
        if leanest is not None and smallest < getattr(error, "smallest", math.inf):
            facts = self._runner.facts
            rows = [model.row for model in self._search.found.values()]
            kept = max((sum(call.input for call in row.calls) for row in rows), default=0)
            raise plan_refusal(
                self._budget,
                self._peaks[leanest],
                "in a step of one row at a time",
                kept,
                facts.gradients,
                facts,
            ) from None
        if isinstance(error, BudgetError) and leanest is None and self._search.why_not:
            reason = f"The batch cannot run in groups of rows, because {self._search.why_not}."
            raise BudgetError(f"{error} {reason}", error.smallest) from None
        raise error

    def if_faster(self, added_passes: float) -> Plan | None:
        """Return a plan in groups if that beats one that adds so many forward passes, and changes no mask."""
        if any(gather(self._search.is_random, self._runner.group)):
            return None
        return self._try_to_fit(added_passes - WORTH_A_CHANGE)

    def _try_to_fit(self, most_passes: float) -> Plan | None:
        kept = sum(model.rows * model.row.kept for model in self._search.found.values())
        room = self._budget - self._runner.facts.gradients - 2 * kept
        for _ in range(_MOST_TRIALS):
            proposal = self._propose(room)
            if proposal is None or proposal in self._peaks or proposal.added_passes > most_passes:
                break
            room = proposal.predicted + int(_AIM * self._budget) - self._measure(proposal)
        is_unsolved = min(self._peaks.values(), default=math.inf) > self._budget
        if is_unsolved and (leanest := self._propose(None)) and leanest.added_passes <= most_passes:
            self._measure(leanest)
        fitting = [proposal for proposal, peak in self._peaks.items() if peak <= self._budget]
        return self._plan(min(fitting, key=lambda each: each.added_passes)) if fitting else None

    def _propose(self, room: int | None) -> _Proposal | None:
        """Return the fastest groups for this room, or without one the leanest, which depend on no budget."""
        settings = list(self._leanest)
        entries = []
        passes = []
        peaks = []
        for holder, model in self._search.found.items():
            groups = model.leanest() if room is None else model.fastest(room)
            for index, policy in zip(holder.indices, groups.policies or (), strict=True):
                settings[index] = policy
            entries.append(RowGroups(holder.name, holder.indices[0], groups.rows, groups.sums_in_fp32))
            passes.append(model.added_passes(groups))
            peaks.append(model.peak(groups))
            least = model.rows * model.row.kept // 2
            facts = self._runner.facts
            settings[-1] = (
                chunk_within(least, facts) if room is None else chunk_for_a_room(self._budget, facts)
            )
        own = _Proposal(max(passes), max(peaks), tuple(settings), tuple(entries)) if entries else None
        # The rank that needs most decides for all.
        return max(filter(None, gather(own, self._runner.group)), key=lambda each: each[0], default=None)

    def _measure(self, proposal: _Proposal) -> int:
        if proposal not in self._peaks:
            groups = [planned_groups(entry, self._runner.blocks) for entry in proposal.groups]
            self._peaks[proposal] = self._runner.measure_in_groups(proposal.settings, groups).peak
        return self._peaks[proposal]

    def _plan(self, proposal: _Proposal) -> Plan:
        *policies, chunk_bytes = proposal.settings
        entries = [
            BlockPlan(
                policy if isinstance(policy, Policy) else None, class_name(block), parameter_count(block)
            )
            for block, policy in zip(self._runner.blocks, policies, strict=True)
        ]
        peak = self._peaks[proposal]
        return Plan(
            tuple(entries),
            self._budget,
            peak,
            peak,
            chunk_bytes=chunk_bytes if isinstance(chunk_bytes, int) else None,
            row_groups=proposal.groups,
        )

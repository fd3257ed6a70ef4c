"""Decide whether a holder runs a batch in groups of rows, and learn how large those may be."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from .._budget.estimate import Estimate, guess_the_peak
from .._budget.groups import WORTH_A_CHANGE, GroupModel
from .._budget.options import Offloading, RunsOfBlocks, Tiles, chunk_for_a_room, peak_with
from .._budget.profile import RECOMPUTE_ALL, Shapes
from .._grouping.holder import Holder
from .._grouping.ranks import most_of_all_ranks
from .._grouping.replay import Groups
from .._grouping.splitter import Splitter
from .._memory.peak import Interval
from .._memory.tracker import MemoryTracker
from .._policy import Policy
from .._tiling.registry import TILES
from .accounting import Accounting
from .batch import Batch, growth
from .forward_pass import ForwardPass, GroupedHolder
from .profile_cache import Decision, Fallback, Request

# A group takes this share of the room that it is predicted to have, and less until a step has been measured.
_SHARE = 0.9
_SHARE_AT_FIRST = 0.6
_COPIES_OF_THE_OUTPUTS = 3  # These are the outputs, their gradients, and one more for what reads them.
_ERROR = 0.05  # A prediction from one row is about so far off.
_LOOSEST_BOUND = 1.6  # A bound from a row's forward pass is at most so many times the peak.
_FEWEST_HIDDEN_STATES = 6  # No setting runs a batch in fewer copies of a block's input.
_BETWEEN_BLOCKS = (Offloading, RunsOfBlocks)  # The second adds one more forward pass.
_MOST_STEPS = 16  # So many are remembered of each family.


class _MeasuredStep(NamedTuple):
    shapes: Shapes
    gradients: int  # These existed when it began, and so also lay beside its loss.
    beside: int  # The whole batch held so much while its groups ran again, apart from gradients.
    excess: float  # A group took so many times its prediction.


class Choice(NamedTuple):
    splitter: Splitter
    groups: Groups
    number: int  # All ranks run so many groups.


class RowGrouper:
    """Holds what the steps on one device have shown of groups, by the family of their batches."""

    def __init__(self, accounting: Accounting) -> None:
        self._accounting = accounting
        self._steps: dict[Hashable, deque[_MeasuredStep]] = defaultdict(lambda: deque(maxlen=_MOST_STEPS))
        self._too_large: dict[Hashable, float] = {}  # From so many elements, a batch does not fit as a whole.

    def has_measured(self, request: Request) -> bool:
        """Tell whether a batch that was no smaller has been measured in groups."""
        steps = self._steps.get(request.family, ())
        return any(
            step.gradients >= request.gradients and growth(request.shapes, step.shapes) == 1 for step in steps
        )

    def agree(
        self,
        current: ForwardPass,
        holder: Holder,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Choice | None:
        """Settle with the other ranks whether this call of a holder runs in groups."""
        splitter = None
        groups = None
        count = 0  # A count of 1 says that this holder cannot run in groups, though one inside it might.
        if self._is_worth_a_look(current, Batch(args, kwargs, {}).tensors):
            splitter = Splitter(holder, forward, args, kwargs)
            groups = self._choose(current, splitter)
            current.why_not_grouped = holder.why_not() or current.why_not_grouped
            count = groups.count_for(splitter.rows) if groups else int(holder.refusal is not None)
        agreed = most_of_all_ranks(holder.module, count)
        if agreed == 0:
            current.ungrouped.update(holder.indices)
        if agreed < 2:
            return None
        splitter = splitter or Splitter(holder, forward, args, kwargs)
        if groups is None or agreed > count:
            groups = self._to_match(current, splitter, agreed)
        return Choice(splitter, groups, agreed)

    def run(
        self,
        current: ForwardPass,
        choice: Choice,
        whole: Callable[[], Any],
        limit_chunks: Callable[[int | None], None],
    ) -> Any:
        """Run a holder in groups. If it fails that way, forget them and return what `whole` does."""
        before = current.request, current.estimate

        def instead() -> Any:
            current.grouped.pop()
            current.request, current.estimate = before
            current.decision = Decision(Fallback.LEANEST)
            return whole()

        marked = self._note(current, choice.splitter, choice.groups)
        limit_chunks(current.chunk_bytes)
        return choice.splitter.run(choice.groups, choice.number, instead, marked)

    def _is_worth_a_look(self, current: ForwardPass, inputs: list[Tensor]) -> bool:
        """Tell from a holder's inputs alone whether groups could be of use."""
        main = max(inputs, key=Tensor.numel, default=None)
        if main is None or main.is_nested or main.ndim == 0:
            return False
        decision = current.decision
        room = self._room(current)
        if isinstance(decision.settings, tuple):
            is_worth = any(isinstance(each, Policy) and each.recompute_output for each in decision.settings)
        elif self._are_needed(current):
            is_worth = True
        else:
            # A profile of a smaller batch may tell that recomputing suffices.
            is_worth = (
                max(decision.likely_peaks)
                if decision.likely_peaks
                else guess_the_peak(self._accounting.facts, main)
            ) > room
        current.has_untried_groups |= not is_worth and len(main) > 1
        return is_worth

    def _choose(self, current: ForwardPass, splitter: Splitter) -> Groups | None:
        """Return groups if those are the fastest way to fit."""
        if (model := self._model_of(splitter)) is None:
            return None
        groups = model.fastest(self._room_for_a_group(current, model))
        passes = self._passes_without_groups(current, splitter, model)
        if passes is None and not self._are_leaner(current, splitter, model, groups):
            current.decision = current.decision._replace(settings=Fallback.LEANEST)
            return None
        if passes is None:
            return groups if splitter.split() else None
        if passes >= model.added_passes(groups) + WORTH_A_CHANGE:
            if (split := splitter.split()) is None:
                return None
            # Groups draw other dropout masks than the whole batch would, so those change only if they must.
            if not split.is_random:
                return groups
        current.has_untried_groups = True
        if passes > 1 and not current.is_planned():
            current.decision = current.decision._replace(settings=Fallback.LEANEST)
        return None

    def _to_match(self, current: ForwardPass, splitter: Splitter, count: int) -> Groups:
        """Return the settings for as many groups as another rank has."""
        if splitter.split() is None or (model := self._model_of(splitter)) is None:
            return Groups(splitter.rows, (RECOMPUTE_ALL,) * len(splitter.call.blocks))
        return model.fastest(
            self._room_for_a_group(current, model), most_rows=math.ceil(splitter.rows / count)
        )

    def _note(self, current: ForwardPass, splitter: Splitter, groups: Groups) -> Callable[[], Any]:
        """Record that a holder runs in groups. Return a context for each one's backward, which marks it."""
        model = self._model_of(splitter) if splitter.split() is not None else None
        grouped = GroupedHolder(groups, groups.count_for(splitter.rows))
        if model is not None:
            plain = model.peak(Groups(splitter.rows, (None,) * len(splitter.call.blocks)))
            is_leanest = groups.rows == 1 and groups.policies == model.leanest().policies
            grouped = grouped._replace(predicted=model.peak(groups), plain=plain, is_leanest=is_leanest)
            current.shape = current.shape or (splitter.rows, model.row.tokens)
            current.request = current.request._replace(block_inputs=((splitter.rows, *model.row.shape),))
            current.estimate = model.in_single_rows()
            held = current.decision.held + splitter.rows * model.row.kept
            peak = self._accounting.memory.gradients + self._beside(current, model) + grouped.predicted
            current.decision = current.decision._replace(
                settings=Fallback.ESTIMATE, entry=None, peak=peak, held=held
            )
        current.chunk_bytes = chunk_for_a_room(self._room(current), self._accounting.facts)
        index = len(current.grouped)
        current.grouped.append(grouped)
        replays = current.replays
        device = current.device

        @contextmanager
        def marked() -> Iterator[None]:
            tracker = MemoryTracker.running.get(device)
            begin = tracker.mark(refresh=False) if tracker else 0
            yield
            if tracker is not None:
                replays.append((index, range(begin, tracker.mark(refresh=False))))

        return marked

    def learn(self, current: ForwardPass, intervals: list[Interval]) -> None:
        """Take in a tracked step in which this pass ran in groups."""
        beside = 0
        excess = 1.0
        gradients = self._accounting.memory.gradients
        for index, span in current.replays:
            if span.stop < len(intervals):
                # After a group, all gradients exist, and nothing else of it does.
                level = intervals[span.stop].start
                beside = max(beside, level - current.base - gradients)
                taken = max(intervals[each].bound for each in span) - level
                excess = max(excess, taken / (current.grouped[index].predicted or math.inf))
        if current.replays:
            self._steps[current.request.family].appendleft(
                _MeasuredStep(current.request.shapes, current.request.gradients, beside, excess)
            )

    def went_over(self, current: ForwardPass, peak: int) -> None:
        """Note that a batch has not fitted as a whole, whatever its blocks did."""
        share = min(1, (1 - _ERROR) * self._room(current) / max(1, peak - current.base))
        family = current.request.family
        self._too_large[family] = min(share * _size_of(current), self._too_large.get(family, math.inf))

    def _room(self, current: ForwardPass) -> int:
        return self._accounting.budget.room(current.base) - self._accounting.memory.optimizer.state_to_come

    def _model_of(self, splitter: Splitter) -> GroupModel | None:
        row = splitter.memory_of_a_row()
        return row and GroupModel(row, splitter.rows, len(splitter.call.blocks), self._accounting.facts)

    def _are_needed(self, current: ForwardPass) -> bool:
        return current.is_a_retry or _size_of(current) >= self._too_large.get(
            current.request.family, math.inf
        )

    def _passes_without_groups(
        self, current: ForwardPass, splitter: Splitter, model: GroupModel
    ) -> float | None:
        """Predict the forward passes that the other options add, or return None if those do not suffice."""
        decision = current.decision
        if isinstance(decision.settings, tuple) and decision.entry is not None:
            return decision.entry.model.recomputed_share(decision.settings)
        if self._are_needed(current):
            return None
        room = self._room(current) - self._made_so_far(current)
        gradients = current.request.gradients
        bound = model.estimate(model.rows, gradients).peak()
        if room < bound <= _LOOSEST_BOUND * room:
            bound = model.estimate(model.rows, gradients, splitter.peak_of_a_row(RECOMPUTE_ALL)).peak()
        if bound <= room:
            return 1
        if model.rows * model.row.calls[0].input * _FEWEST_HIDDEN_STATES > room:
            return None
        whole = self._in_tiles(current, splitter, model, model.rows, gradients)
        for passes, options in enumerate((_BETWEEN_BLOCKS[:1], _BETWEEN_BLOCKS), 1):
            if (1 + _ERROR) * peak_with(whole, options) <= room:
                return passes
        return None

    def _are_leaner(
        self, current: ForwardPass, splitter: Splitter, model: GroupModel, groups: Groups
    ) -> bool:
        """Tell whether groups help at all. With them, all gradients exist beside the last group's results."""
        gradients = self._accounting.memory.gradients
        kept = 2 * model.rows * model.row.kept
        if self._are_needed(current) or gradients + kept + model.peak(groups) <= self._room(current):
            return True
        whole = self._in_tiles(current, splitter, model, model.rows, current.request.gradients)
        row = self._in_tiles(current, splitter, model, 1, gradients)
        return kept + peak_with(row, _BETWEEN_BLOCKS) < peak_with(whole, _BETWEEN_BLOCKS)

    def _in_tiles(
        self, current: ForwardPass, splitter: Splitter, model: GroupModel, rows: int, gradients: int
    ) -> Estimate:
        facts = self._accounting.facts
        row = model.estimate(1)
        has_room_for_a_trial = row.inputs + 2 * _FEWEST_HIDDEN_STATES * row.hidden <= self._room(current)
        if not Tiles(facts).pays(whole := model.estimate(rows, gradients)) or not has_room_for_a_trial:
            return whole
        tiled = model.estimate(rows, gradients, splitter.peak_of_a_row(Policy(tiles=TILES)))
        return tiled._replace(working=tiled.working + facts.block_weights)

    def _made_so_far(self, current: ForwardPass) -> int:
        tracker = MemoryTracker.running.get(current.device)
        return max(0, tracker.level() - current.level) if tracker else 0

    def _nearest(self, request: Request) -> tuple[_MeasuredStep | None, float]:
        pairs = [(step, growth(request.shapes, step.shapes)) for step in self._steps.get(request.family, ())]
        step, grown = min(pairs, key=lambda pair: (pair[1], pair[0].beside), default=(None, math.inf))
        return (step, grown) if grown < math.inf else (None, grown)

    def _beside(self, current: ForwardPass, model: GroupModel) -> int:
        step, grown = self._nearest(current.request)
        if step is not None:
            return int(grown * step.beside)
        facts = self._accounting.facts
        has_logits = facts.has_a_language_head and facts.usual_chunk_bytes is None
        logits = model.rows * model.row.tokens * facts.classes * facts.itemsize if has_logits else 0
        return self._made_so_far(current) + _COPIES_OF_THE_OUTPUTS * model.rows * model.row.kept + logits

    def _room_for_a_group(self, current: ForwardPass, model: GroupModel) -> float:
        step, _ = self._nearest(current.request)
        room = self._room(current) - self._accounting.memory.gradients - self._beside(current, model)
        share = _SHARE_AT_FIRST if step is None else _SHARE / step.excess
        return model.fixed + (room - model.fixed) * (_SHARE_AT_FIRST / 2 if current.is_a_retry else share)


def _size_of(current: ForwardPass) -> int:
    return sum(map(math.prod, current.request.shapes))

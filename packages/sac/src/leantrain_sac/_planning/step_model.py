"""Predict a step's memory and time under any policies, from its profile.

The profile ran with every block recomputed: the *floor*. The *effect* of another policy is what its
simulation holds beyond the floor's, so gradients, the loss and everything outside the blocks enter as they
were measured.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from .._eager.block_graph import FIRST_REPLAY, WAITING, BlockGraph, PolicyUsage
from .._offloading.courier import HostRoom, on_the_host
from .._policy.policy import Policy
from .._tiling.ops import TILED
from .frontier import efficient_policies, usage_under
from .solver import Move, fastest, least_peaks
from .timeline import Interval, MeasuredRun, Profile

FLOOR = Policy()
_RECORDING_NANOSECONDS = 50_000  # for each operation of an eager block that has a policy
_TILED_NAME = str(TILED)  # its backward always computes it again
_FUSION_GAIN = 4  # compiled, element-wise operations share their passes over memory
_COPYING_SHARE = 0.05  # of a hidden copy's time, by which it still slows the device

Assignment = tuple[Policy | None, ...]  # for each block
_Working = dict[Policy | None, dict[int, int]]  # what a call has shown; the latest policy comes last
_Phases = tuple[tuple[int, int], ...]  # calls, each with its phase


class _Effect(NamedTuple):
    extra: tuple[int, ...]  # bytes beyond the profile's, in each phase of a call
    nanoseconds: int
    working: dict[int, int]  # further bytes in the call's own intervals, by `_part`


class StepModel:
    def __init__(self, profile: Profile, blocks: int, *, compiled: bool, floor: Policy = FLOOR) -> None:
        """If the profile's `floor` has tiles or offloads, so does every option."""
        self.profile, self.blocks, self.compiled, self.floor = profile, blocks, compiled, floor
        self.most_saving = None if floor == FLOOR else replace(floor, default="must_save")
        self.bytes_per_nanosecond = math.inf  # to the host
        self._usage = functools.cache(usage_under)
        self._graphs = [_fused(call.graph) if compiled else call.graph for call in profile.calls]
        self._corrections: dict[tuple[BlockGraph, Policy | None], int] = {}
        self._working: list[_Working] = [{} for _ in profile.calls]
        self._like_calls: dict[tuple[BlockGraph, Policy | None], _Working] = {}
        self._growths = [call.growth for call in profile.calls]  # without any `extra`
        self._calls: dict[int, list[int]] = defaultdict(list)  # of each block, in the order of first calls
        for index, call in enumerate(profile.calls):
            self._calls[call.block].append(index)
        self._order = list(self._calls)
        self._together: list[tuple[int, ...]] = [() for _ in self._order]
        self._owned = self._assign_intervals()
        policies = functools.cache(efficient_policies)
        self._options: list[list[tuple[Assignment, Move]]] = []
        for position, block in enumerate(self._order):
            largest = max((self._graphs[call] for call in self._calls[block]), key=lambda g: sum(g.sizes))
            others = [replace(each, tiles=floor.tiles, offload=floor.offload) for each in policies(largest)]
            menu = dict.fromkeys((self.most_saving, floor, *others))
            self._options.append([((policy,), self._move(position, (policy,))) for policy in menu])

    def add_options_below_the_floor(self, host: HostRoom | None) -> None:
        """Offer runs of blocks, and offloading to as many of the first blocks as the host has room for."""
        longest, free = 2 * math.isqrt(len(self._order)) + 2, 0 if host is None else host.free
        self.bytes_per_nanosecond = math.inf if host is None else host.bytes_per_second / 1e9
        for start, options in enumerate(self._options):
            free -= sum(on_the_host(self._moved(call)) for call in self._calls[self._order[start]])
            offloads = host is not None and free >= 0 and not self.floor.offload
            runs: list[Assignment] = [(replace(self.floor, offload=True),)] if offloads else []
            for end in range(start + 1, min(start + longest, len(self._order))):
                before, after = (self._calls[block] for block in self._order[end - 1 : end + 1])
                if (
                    len(before) > 1
                    or after != [before[0] + 1]
                    or not self.profile.calls[after[0]].linked_bytes
                ):
                    break
                runs.append((*[replace(self.floor, recompute_output=True)] * (end - start), self.floor))
            options += [(run, self._move(start, run)) for run in runs]

    def calibrate(self, assignment: Assignment, run: MeasuredRun) -> None:
        """Learn what these policies really hold: a compiler fuses, and stores masks in fewer bytes."""
        if len(run.growths) != len(self.profile.calls):
            return
        self._learn_what_is_kept(assignment, run)
        self._learn_working_memory(assignment, run)
        for start, options in enumerate(self._options):
            options[:] = [(policies, self._move(start, policies)) for policies, _ in options]

    def _learn_what_is_kept(self, assignment: Assignment, run: MeasuredRun) -> None:
        misses = defaultdict(list)
        for index, effect in self._all_effects(assignment):
            call = self.profile.calls[index]
            expected = self._growths[index] + effect.extra[WAITING]
            misses[self._graphs[index], assignment[call.block]].append(run.growths[index] - expected)
        for key, sizes in misses.items():
            self._corrections[key] = self._corrections.get(key, 0) + statistics.median_high(sizes)
        if set(assignment) == {self.floor}:  # what is left belongs to a call's place, and not to its policy
            for index, effect in self._all_effects(assignment):
                self._growths[index] = run.growths[index] - effect.extra[WAITING]

    def _learn_working_memory(self, assignment: Assignment, run: MeasuredRun) -> None:
        policies = [assignment[call.block] for call in self.profile.calls]
        for graph, seen, policy in zip(self._graphs, self._working, policies, strict=True):
            self._like_calls[graph, policy] = seen
            seen.pop(policy, None)
            seen[policy] = {}
        timeline = zip(self.profile.intervals, self.timeline(assignment), strict=True)
        expected = _highest(interval._replace(peak=peak) for interval, peak in timeline)
        measured = _highest(run.intervals)
        # A backward whose start went unseen would count towards another call.
        for call, part in expected if expected.keys() <= measured.keys() else ():
            self._working[call][policies[call]][part] = measured[call, part] - expected[call, part]

    def least_peak(self) -> int:
        moves = [[move for _, move in options] for options in self._options]
        return max(self.profile.first_peak, int(least_peaks(moves)[0]))

    def solve(
        self, budget: int, allows: Callable[[int, Policy | None], bool] = lambda block, policy: True
    ) -> Assignment | None:
        options = [
            [(policies, move) for policies, move in menu if allows(block, policies[0])]
            for block, menu in zip(self._order, self._options, strict=True)
        ]
        chosen = fastest([[move for _, move in menu] for menu in options], budget)
        if chosen is None or budget < self.profile.first_peak:
            return None
        policies = [policy for start, index in chosen for policy in options[start][index][0]]
        by_block = dict(zip(self._order, policies, strict=True))
        return tuple(by_block.get(block) for block in range(self.blocks))

    def timeline(self, assignment: Assignment) -> list[int]:
        """Predict the peak of each of the profile's intervals."""
        effects = dict(self._all_effects(assignment))
        extras, total, peaks = dict.fromkeys(effects, 0), 0, []
        for call, phase, peak in self.profile.intervals:
            total += effects[call].extra[phase] - extras[call]
            extras[call] = effects[call].extra[phase]
            peaks.append(peak + total + effects[call].working.get(_part(phase), 0))
        return peaks

    def peak(self, assignment: Assignment) -> int:
        return max(self.profile.first_peak, *self.timeline(assignment))

    def costs(self, assignment: Assignment) -> list[tuple[int, float]]:
        """Return, for each block, the bytes that it keeps until backward, and the seconds that it adds."""
        kept, seconds = [0] * self.blocks, [0.0] * self.blocks
        owed = 0  # a run's last block is credited with all of the run's inputs, and hands that back
        for index, effect in reversed(list(self._all_effects(assignment))):
            call = self.profile.calls[index]
            floor = 0 if self.floor.offload else self._moved(index)
            total = floor + effect.extra[WAITING] + (owed if _is_in_a_run(assignment[call.block]) else 0)
            kept[call.block], owed = kept[call.block] + max(total, 0), min(total, 0)
            seconds[call.block] += effect.nanoseconds / 1e9
        return list(zip(kept, seconds, strict=True))

    def _moved(self, call: int) -> int:
        """Return the bytes that a call keeps on the floor."""
        return self.profile.calls[call].input_bytes + self._usage_of(call, FLOOR).held[WAITING]

    def _usage_of(self, call: int, policy: Policy | None) -> PolicyUsage:
        return self._usage(self._graphs[call], policy)

    def _all_effects(self, assignment: Assignment) -> Iterator[tuple[int, _Effect]]:
        return self._effects(0, tuple(assignment[block] for block in self._order))

    def _effects(self, start: int, policies: Assignment) -> Iterator[tuple[int, _Effect]]:
        dropped = 0  # the inputs inside a run all come back when its last block starts its backward
        previous = None
        for block, policy in zip(self._order[start:], policies, strict=False):
            for index in self._calls[block]:
                call, operations = self.profile.calls[index], self._graphs[index].operations
                floor = self._usage_of(index, FLOOR)
                usage = self._usage_of(index, policy)
                extra = [held - least for held, least in zip(usage.held, floor.held, strict=True)]
                if correction := self._corrections.get((self._graphs[index], policy)):
                    kept = usage.held[WAITING]  # backward frees the difference along with the rest
                    shares = [min(1, held / kept) if kept else 1 for held in usage.held[:-1]] + [0]
                    extra = [
                        size + int(correction * share) for size, share in zip(extra, shares, strict=True)
                    ]
                forward = sum(operation.nanoseconds for operation in operations)
                time = usage.nanoseconds + sum(op.nanoseconds for op in operations if op.op == _TILED_NAME)
                if policy is not None and not self.compiled:
                    time += _RECORDING_NANOSECONDS * len(operations)
                dropped = dropped + call.linked_bytes if _is_in_a_run(previous) else 0
                if _is_in_a_run(policy):
                    time += forward
                else:
                    extra[WAITING] -= dropped
                if policy is not None and policy.offload and not self.floor.offload:
                    # The block before has as much on its way, in forward and in backward.
                    moved = self._moved(index)
                    extra = [
                        size + (-moved if phase == WAITING else moved) for phase, size in enumerate(extra)
                    ]
                    copying = moved / self.bytes_per_nanosecond
                    time += 1 + int(2 * (max(0, copying - forward) + _COPYING_SHARE * copying))
                yield index, _Effect(tuple(extra), time, self._working_of(index, policy))
            previous = policy

    def _working_of(self, call: int, policy: Policy | None) -> dict[int, int]:
        """Return the working memory of a call under a policy.

        For a policy that this call has not run, a guess: from a like call, or from its last policy.
        """
        seen = self._working[call]
        if policy in seen or self.floor not in seen:
            return seen.get(policy, {})
        like = self._like_calls.get((self._graphs[call], policy))
        if like is None:
            return next(reversed(seen.values()))
        return {
            part: size + like[policy].get(part, 0) - like[self.floor].get(part, 0)
            for part, size in seen[self.floor].items()
        }

    def _move(self, start: int, policies: Assignment) -> Move:
        effects = dict(self._effects(start, policies))

        def extra(phases: _Phases) -> int:
            running, phase = max(phases, key=lambda item: (item[1] != WAITING, item[0]))
            working = effects[running].working.get(_part(phase), 0)
            return working + sum(effects[call].extra[phase] for call, phase in phases)

        owned = [item for position in range(len(policies)) for item in self._owned[start + position].items()]
        # A shared block counts with all calls that wait at once.
        together = self._together[start + len(policies) - 1]
        return Move(
            span=len(policies),
            need=max((peak + extra(phases) for phases, peak in owned), default=0),
            kept=sum(effects[call].extra[WAITING] for call in together),
            time=sum(effect.nanoseconds for effect in effects.values()),
        )

    def _assign_intervals(self) -> list[dict[_Phases, int]]:
        """Give each interval to the last block that is alive in it.

        The result has, for each block, the phases that its calls are in, and the highest peak in those
        phases.
        """
        position = {block: index for index, block in enumerate(self._order)}
        owned: list[dict[_Phases, int]] = [{} for _ in self._order]
        alive: dict[int, dict[int, int]] = defaultdict(dict)
        finished = None
        for call, phase, peak in self.profile.intervals:
            if finished is not None and finished[1] != call:
                alive[finished[0]].pop(finished[1], None)
            place = position[self.profile.calls[call].block]
            alive[place][call] = phase
            self._together[place] = max(self._together[place], tuple(alive[place]), key=len)
            last_phase = FIRST_REPLAY + 2 * len(self._graphs[call].stages) - 1
            finished = (place, call) if phase == last_phase else None
            owner = max(place for place, calls in alive.items() if calls)
            phases = tuple(alive[owner].items())
            owned[owner][phases] = max(peak, owned[owner].get(phases, peak))
        return owned


def _is_in_a_run(policy: Policy | None) -> bool:
    return policy is not None and policy.recompute_output


def _part(phase: int) -> int:
    """Return the part of a call that a phase lies in. A compiled backward is a single part."""
    return min(phase, FIRST_REPLAY)


def _highest(intervals: Iterable[Interval]) -> dict[tuple[int, int], int]:
    """Return the highest peak of each part of each call."""
    return {(call, _part(phase)): peak for call, phase, peak in sorted(intervals, key=lambda i: i.peak)}


def _fused(graph: BlockGraph) -> BlockGraph:
    operations = [
        operation._replace(nanoseconds=1 + operation.nanoseconds // _FUSION_GAIN)
        if operation.fusible
        else operation
        for operation in graph.operations
    ]
    return graph._replace(operations=tuple(operations))

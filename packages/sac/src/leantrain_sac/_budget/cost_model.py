"""Predict a step's memory and time under any settings, and find the fastest ones that fit.

A prediction starts from what a call was measured to take, and the options say what another setting changes.
So gradients, the loss and everything outside the blocks enter as they really were.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from .._blocks.block import in_a_graph
from .._eager.block_graph import BlockGraph
from .._policy import Policy
from .estimate import Estimate, ModelFacts
from .measurements import CallMeasurements, LoggedCall, Simulator
from .options import OPTIONS, Calls
from .profile import LOSS, RECOMPUTE_ALL, Cost, Profile, Setting, Settings, keeps_results, tiles_of
from .solver import Alternative, fastest, least_peaks

Filter = Callable[[int, Setting], bool]  # It gets the index of a block, and a setting on offer for it.
Objective = Callable[[Cost], int]
# An offer is the settings of some consecutive blocks, with those blocks' calls and costs in each micro-batch.
_Offer = tuple[Settings, list[tuple[Calls, list[Cost]]]]


class CostModel:
    """Holds what is known of one batch. Its settings have one entry for each call of the profile.

    A `scale` multiplies all memory that grows with the batch, for a larger one than was profiled.

    Args:
        by_block: all calls of a block must take one setting, as in a plan.
    """

    def __init__(self, profile: Profile, model: ModelFacts, *, by_block: bool = False) -> None:
        self.profile = profile
        self.model = model
        self._options = [option(model) for option in OPTIONS]
        self._simulators: dict[BlockGraph, Simulator] = {}
        kinds: dict[str, list[CallMeasurements]] = defaultdict(list)
        blocks: dict[Hashable, list[int]] = defaultdict(list)
        self._calls = [CallMeasurements(call, kinds[call.kind]) for call in profile.calls]
        for index, each in enumerate(self._calls):
            each.alike.append(each)
            blocks[each.call.block if by_block or each.call.block == LOSS else (index,)].append(index)
        loss = blocks.pop(LOSS)
        self._blocks = [*blocks.values(), loss]  # These are the indices of the calls that choose together.
        self._memory: dict[tuple[int, Setting], Cost | None] = {}
        self._offers: dict[bool, list[list[_Offer]]] = {}
        self.learn(profile)

    def matches(self, profile: Profile) -> bool:
        """Tell whether a profile has the same calls, and so may teach this model."""
        return [(c.block, c.input_shapes) for c in profile.calls] == [
            (c.block, c.input_shapes) for c in self.profile.calls
        ]

    def learn(self, profile: Profile) -> None:
        """Take in another run of the same batch. What it has measured replaces what was predicted."""
        self.profile = profile
        for each, call in zip(self._calls, profile.calls, strict=True):
            each.call = call._replace(untiled_bytes=max(call.untiled_bytes, each.call.untiled_bytes))
        for each, effect in zip(self._calls, self._effects(self._calls, profile.settings), strict=True):
            call = each.call
            setting = _inside(call.setting)
            each.memory.pop(setting, None)  # The latest one comes last.
            each.memory[setting] = Cost(*call.cost.minus(effect)[:3])
            if call.graph is not None and not isinstance(setting, int):
                if call.graph not in self._simulators:
                    self._simulators[call.graph] = Simulator(call.graph, is_compiled=call.is_compiled)
                each.logs[tiles_of(setting)] = LoggedCall(self._simulators[call.graph], call, setting)
        self._memory.clear()
        self._offers.clear()

    def estimate(self) -> Estimate:
        first = self.profile.calls[0]
        return Estimate.of(self.model, (*first.input_shapes, ())[0], first.hidden_bytes)

    def for_each_call(self, by_block: Settings) -> Settings:
        """Spread settings for each block, and last for the loss, over the calls."""
        return tuple(by_block[each.call.block] for each in self._calls)

    def uniformly(self, setting: Policy | None, chunk_bytes: int | None = None) -> Settings:
        return tuple(chunk_bytes if each.call.block == LOSS else setting for each in self._calls)

    def has_measured(self, settings: Settings) -> bool:
        return all(_inside(s) in each.memory for each, s in zip(self._calls, settings, strict=True))

    def costs(self, settings: Settings) -> list[Cost] | None:
        """Return the cost of each call, or None if nothing is known of one of these settings."""
        return self._costs(range(len(self._calls)), settings)

    def peaks(self, settings: Settings, scale: float = 1) -> list[tuple[int, int]] | None:
        """Predict the peak of each call's forward and of its backward."""
        if (costs := self.costs(settings)) is None:
            return None
        peaks = []
        for _, group in itertools.groupby(
            zip(self._calls, costs, strict=True), lambda pair: pair[0].call.micro_batch
        ):
            calls, own_costs = zip(*group, strict=True)
            peaks += self._walk(calls, own_costs, scale)
        return peaks

    def peak(self, settings: Settings, scale: float = 1) -> int | None:
        peaks = self.peaks(settings, scale)
        return None if peaks is None else max(map(max, peaks))

    def held(self, settings: Settings, scale: float = 1) -> int:
        """Predict the bytes that wait for backward at the end of the forward pass."""
        return int(
            scale * (self.profile.beside_the_blocks + sum(cost.kept for cost in self.costs(settings) or ()))
        )

    def recomputed_share(self, settings: Settings) -> float:
        """Return the GEMM FLOPs that these settings add, as a share of what recomputing every block adds."""
        shares = []
        for each, setting in zip(self._calls[:-1], settings, strict=False):
            if not isinstance(setting, Policy):
                shares.append(0.0)
            elif not keeps_results(setting):
                shares.append(1.0 + setting.recompute_output)
            else:
                log = each.log(setting.tiles)
                whole = 0 if log is None else log.simulator.usage(RECOMPUTE_ALL).flops
                shares.append(log.simulator.usage(setting).flops / whole if log and whole else 0.0)
        return sum(shares) / max(1, len(shares))

    def solve(
        self,
        room: float,
        *,
        scale: float = 1,
        reserve: int = 0,
        last_resorts: bool = False,
        allows: Filter | None = None,
    ) -> Settings | None:
        """Return the fastest settings whose peak is within `room`, or None.

        `reserve` more bytes must be free beside all that the blocks keep.
        """
        plain = self.uniformly(None)
        peak = self.peak(plain, scale) if allows is None else None
        if peak is not None and max(peak, self.held(plain, scale) + reserve) <= room:
            return plain
        offers = self._offers_for(last_resorts, allows)
        best = self._solve(offers, room, scale, reserve, lambda cost: cost.nanoseconds)
        # Times are noisy, and small operators on a fast device take longer than their work. So an answer may
        # never recompute more than whole blocks, chosen by hand, would.
        whole = [[offer for offer in each if offer[0] in ((None,), (RECOMPUTE_ALL,))] for each in offers]
        by_hand = self._solve(whole, room, scale, reserve, lambda cost: cost.flops)
        if best is None or by_hand is None or self._total(best).flops <= self._total(by_hand).flops:
            return best
        # One FLOP now weighs as much as all the time that there is to save.
        weight = 1 + self._total(self.uniformly(RECOMPUTE_ALL)).nanoseconds
        frugal = self._solve(
            offers, room, scale, reserve, lambda cost: weight * cost.flops + cost.nanoseconds
        )
        return min(frugal or by_hand, by_hand, key=lambda settings: self._total(settings).flops)

    def leanest(self, allows: Filter | None = None) -> Settings | None:
        """Return the settings with the least peak. They depend on no timing, and so never vary."""
        *blocks, loss = self._offers_for(True, allows)
        offers = []
        for indices, listed in zip(self._blocks, blocks, strict=False):
            untimed = self._calls[indices[0]].untimed_policies()
            repeatable = [each for each in listed if each[0][0] in untimed or not keeps_results(each[0][0])]
            offers.append(sorted(repeatable, key=lambda offer: (len(offer[0]), repr(offer[0][0]))))
        offers.append(loss)
        least = least_peaks(self._alternatives(offers, 1, 0, lambda cost: 0))[0]
        return self._solve(offers, least, 1, 0, lambda cost: cost.flops)

    def seconds(self, settings: Settings) -> float:
        return self._total(settings).nanoseconds / 1e9

    def _total(self, settings: Settings) -> Cost:
        return Cost(*map(sum, zip(*self._effects(self._calls, settings), strict=True)))

    def _solve(
        self, offers: list[list[_Offer]], room: float, scale: float, reserve: int, objective: Objective
    ) -> Settings | None:
        chosen = fastest(self._alternatives(offers, scale, reserve, objective), room)
        if chosen is None:
            return None
        by_block = [setting for start, index in chosen for setting in offers[start][index][0]]
        by_call = {index: s for indices, s in zip(self._blocks, by_block, strict=True) for index in indices}
        return tuple(by_call[index] for index in range(len(self._calls)))

    def _alternatives(
        self, offers: list[list[_Offer]], scale: float, reserve: int, objective: Objective
    ) -> list[list[Alternative]]:
        alternatives = [[self._alternative(offer, scale, objective) for offer in listed] for listed in offers]
        least = int(scale * self.profile.beside_the_blocks) + reserve
        alternatives[-1] = [each._replace(peak=max(each.peak, least)) for each in alternatives[-1]]
        return alternatives

    def _alternative(self, offer: _Offer, scale: float, objective: Objective) -> Alternative:
        settings, micro_batches = offer
        return Alternative(
            span=len(settings),
            peak=max(
                max(peaks) for calls, costs in micro_batches for peaks in self._walk(calls, costs, scale)
            ),
            kept=max(sum(int(scale * cost.kept) for cost in costs) for _, costs in micro_batches),
            time=sum(objective(cost) for _, costs in micro_batches for cost in costs),
        )

    def _walk(self, calls: Calls, costs: Sequence[Cost], scale: float) -> list[tuple[int, int]]:
        """Return the peaks of consecutive calls, each above what those before it keep."""
        peaks = []
        kept = 0
        for each, cost in zip(calls, costs, strict=True):
            forward = max(each.call.peak_before, cost.forward_peak)
            backward = cost.backward_peak
            if scale != 1:
                forward += int((scale - 1) * (forward - self.profile.gradients))
                backward += int((scale - 1) * (backward - each.call.gradient_bytes))
            peaks.append((kept + forward, kept + backward))
            kept += int(scale * cost.kept)
        return peaks

    def _offers_for(self, last_resorts: bool, allows: Filter | None) -> list[list[_Offer]]:
        if last_resorts not in self._offers:
            blocks = [[self._calls[index] for index in indices] for indices in self._blocks]
            self._offers[last_resorts] = []
            for start in range(len(blocks)):
                candidates: list[Settings] = []
                for option in self._options:
                    if last_resorts or not option.is_last_resort:
                        candidates += list(option.candidates(blocks, start, candidates))
                offers = (self._offer(start, settings) for settings in dict.fromkeys(candidates))
                self._offers[last_resorts].append([offer for offer in offers if offer is not None])
        if allows is None:
            return self._offers[last_resorts]
        blocks_at = [self._calls[indices[0]].call.block for indices in self._blocks]
        return [
            [offer for offer in listed if all(map(allows, blocks_at[start:], offer[0]))]
            for start, listed in enumerate(self._offers[last_resorts])
        ]

    def _offer(self, start: int, settings: Settings) -> _Offer | None:
        pairs = [
            (index, s)
            for indices, s in zip(self._blocks[start:], settings, strict=False)
            for index in indices
        ]
        pairs.sort(key=lambda pair: pair[0])
        micro_batches = []
        for _, group in itertools.groupby(pairs, lambda pair: self._calls[pair[0]].call.micro_batch):
            indices, chosen = zip(*group, strict=True)
            if (costs := self._costs(indices, chosen)) is None:
                return None
            micro_batches.append(([self._calls[index] for index in indices], costs))
        return settings, micro_batches  # type: ignore[return-value]

    def _costs(self, indices: Sequence[int], settings: Settings) -> list[Cost] | None:
        costs = []
        effects = self._effects([self._calls[index] for index in indices], settings)
        for index, setting, effect in zip(indices, settings, effects, strict=True):
            if (index, setting) not in self._memory:
                self._memory[index, setting] = self._predict(self._calls[index], _inside(setting))
            if (memory := self._memory[index, setting]) is None:
                return None
            costs.append(memory.plus(effect))
        return costs

    def _effects(self, calls: Calls, settings: Settings) -> list[Cost]:
        effects = [Cost()] * len(calls)
        for option in self._options:
            for index, effect in enumerate(option.effects(calls, settings)):
                if any(effect):
                    effects[index] = effects[index].plus(effect)
        return effects

    def _predict(self, call: CallMeasurements, wanted: Setting) -> Cost | None:
        """Predict a call's memory under a setting, from the nearest thing that has been measured."""
        if wanted in call.memory:
            return call.memory[wanted]
        latest_first = [*reversed(call.memory)]
        references = sorted(latest_first, key=lambda setting: tiles_of(setting) != tiles_of(wanted))
        if call.call.is_compiled or tiles_of(wanted) not in call.logs:
            # A compiler fuses, and stores masks in fewer bytes, so a like call tells more than a simulation.
            for other, reference in itertools.product(call.alike, references):
                if wanted in other.memory and reference in other.memory:
                    return call.memory[reference].plus(other.memory[wanted].minus(other.memory[reference]))
        for reference in references:
            changes = [option.memory_change(call, reference, wanted) for option in self._options]
            if None not in changes:
                return Cost(*map(sum, zip(call.memory[reference], *changes, strict=True)))
        return None


def _inside(setting: Setting) -> Setting:
    """Return a setting without what acts between blocks."""
    return in_a_graph(setting) if isinstance(setting, Policy) else setting

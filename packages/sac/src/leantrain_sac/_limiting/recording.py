"""Mark the calls of a watched pass, and make an observation from the stretches between the marks."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._blocks.block import Attachment
from .._compat import backward_keeps_the_graph
from .._eager.call_log import CallLog
from .._planning.frontier import usage_under
from .._policy.operators import last_nodes, tensors_in
from .._tiling.parts import expansion_of
from .._watching.watch import Stretch, Watch
from .._weak import weakly
from .forecast import FLOOR, LADDER, OFFLOADED, RECOMPUTE_ALL, TILED, Batch, Observation, ObservedCall, Shapes

# A compiled block shows only the buffers that it passes to torch's operators, and not what other rungs keep.
_UNSEEN_SHARE, _KEPT_FOR_WORKING = 0.5, 1.5
_UNTILED_MARGIN = 1.15


@dataclass
class _Call:
    block: int
    kind: Hashable  # calls of one kind keep the same
    inputs: Shapes
    rung: int
    forward: int  # the number of its stretch
    is_compiled: bool
    input_bytes: int
    expansion: float = 0
    end: int = 0
    log: CallLog | None = None


class Recording:
    """Labels stretches: those between two calls by ``2 * calls so far``, and a call's own by one more."""

    def __init__(self, watch: Watch, batch: Batch, residents: int) -> None:
        self.watch, self.batch, self.residents = watch, batch, residents
        self.calls: list[_Call] = []
        self.is_followed = self.has_collectives = self._is_retained = self._has_turned_back = False
        self._labels = {watch.mark(): 0}
        self._backwards: dict[int, int] = {}
        self._turn: int | None = None
        self._overhead, self._level = 0, watch.level()

    def begin_call(
        self, block: nn.Module, inputs: list[Tensor], shapes: Shapes, rung: int, *, is_compiled: bool
    ) -> Attachment | None:
        """Return an attachment with a log, if one is needed to tell what the other rungs would keep."""
        tensors = [*inputs, *block.parameters()]
        kind = type(block), block.training, *((t.shape, t.dtype, t.requires_grad) for t in tensors)
        size = inputs[0].nbytes if inputs and not inputs[0].is_nested else 0
        self.calls.append(call := _Call(id(block), kind, shapes, rung, self.watch.mark(), is_compiled, size))
        self._labels[call.forward] = 2 * len(self.calls) - 1
        self._collectives = self.watch.functional_collectives
        self.watch.sees_compiled_code |= is_compiled
        if rung != FLOOR or any(other.log and other.kind == kind for other in self.calls):
            return None

        def new_log() -> CallLog:
            call.log = CallLog(self.watch.device)
            return call.log

        return Attachment(RECOMPUTE_ALL, planned=True, new_log=new_log)

    def end_call(self, block: nn.Module, inputs: Any, outputs: Any) -> None:
        self.calls[-1].expansion = expansion_of(block) if self.calls[-1].rung >= TILED else 0
        self.watch.ledger.note(self.watch.ledger.storages(tensors_in(outputs)))
        self.calls[-1].end = self.watch.mark()
        self._labels[self.calls[-1].end] = 2 * len(self.calls)
        self.has_collectives |= self.watch.functional_collectives > self._collectives
        for node in last_nodes(inputs, outputs):
            node.register_prehook(functools.partial(self._begin_backward, len(self.calls) - 1))

    @property
    def had_backward(self) -> bool:
        return bool(self._backwards) or self._has_turned_back

    def end_pass(self, outputs: Any, growth: int) -> None:
        """Mark the end of the forward, in which the gauge has risen by `growth`."""
        self._turn = self.watch.mark()
        self._overhead = max(0, growth - (self.watch.level() - self._level))
        for node in last_nodes((), outputs):  # the blocks may be frozen
            node.register_prehook(weakly(self._turn_back))

    def _turn_back(self, _: Any) -> None:
        self._has_turned_back = True

    def last_own_stretch(self) -> int | None:
        """Return the number of the stretch in which its backward may give way to an earlier pass's."""
        return max(self._backwards.values(), default=None)

    def _begin_backward(self, index: int, _: Any) -> None:
        self._is_retained |= backward_keeps_the_graph()
        if index not in self._backwards and Watch.current is self.watch:
            self._backwards[index] = self.watch.mark()
            self._labels[self._backwards[index]] = 2 * index + 1

    def observation(self, basis: Observation | None, lowest: int) -> Observation | None:
        """Return what the pass showed, once the watch has stopped, unless it had no backward."""
        if not self.had_backward:
            return None
        stretches, label = self.watch.stretches, 0
        peaks = [0] * (2 * len(self.calls) + 1)
        for number in range(min(self._labels), len(stretches)):
            label = self._labels.get(number, label)
            peaks[label] = max(peaks[label], stretches[number].bound - self.residents)
        if self._is_retained:  # then backward frees nothing, and every call is kept at every peak
            peaks[-1] = max(peaks)
        if basis is not None and [c.block for c in basis.calls] != [c.block for c in self.calls]:
            basis = None
        calls, kept = [], 0
        for index, (call, keeps) in enumerate(zip(self.calls, self._kept(stretches, basis), strict=True)):
            unseen = int(_UNSEEN_SHARE * self._working(index, stretches)) if call.is_compiled else 0
            transient = max(s.bound for s in stretches[call.forward : call.end]) - stretches[call.end].start
            before, own = peaks[2 * index] - kept, peaks[2 * index + 1] - kept + unseen
            # Of the blocks that share a graph, only the first knows its parts.
            expansion = max(other.expansion for other in self.calls if other.kind == call.kind)
            untiled = int(_UNTILED_MARGIN * expansion * call.input_bytes) if call.rung >= TILED else 0
            calls.append(ObservedCall(call.block, call.inputs, keeps, before, own, transient, untiled))
            kept += keeps[call.rung]
        held = stretches[self._turn or self.calls[-1].end].start - self.residents - kept
        generation = basis.generation + 1 if basis is not None and basis.is_near(self.batch) else 0
        rungs = tuple(call.rung for call in self.calls)
        return Observation(
            self.batch, rungs, tuple(calls), peaks[-1] - kept, held, self._overhead, generation, 0, lowest
        )

    def _working(self, index: int, stretches: list[Stretch]) -> int:
        """Return the most that a call adds, in its forward or its backward."""
        own = [stretches[n] for n in (self.calls[index].forward, self._backwards.get(index)) if n is not None]
        return max(stretch.bound - stretch.start for stretch in own)

    def _kept(self, stretches: list[Stretch], basis: Observation | None) -> list[tuple[int, ...]]:
        """Return what each call keeps on each rung: as measured, as others of its kind do, or a bound."""
        growths = [stretches[call.end].start - stretches[call.forward].start for call in self.calls]
        known: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
        for call, growth in zip(self.calls, growths, strict=True):
            known[call.kind, call.rung].append(growth)
        graphs = {call.kind: call.log.graph({}) for call in self.calls if call.log is not None}
        simulated = {
            kind: [usage_under(g, policy).held[0] for policy in LADDER[: FLOOR + 1]]
            for kind, g in graphs.items()
        }

        def kept_on(rung: int, index: int) -> int:
            call, growth = self.calls[index], growths[index]
            if call.rung > FLOOR and rung != call.rung:
                # An input leaves the device one call late, and two are on their way at the peak.
                is_credited = index > 1 if call.rung == TILED else index > 0
                shift = (call.rung == OFFLOADED) - (rung == OFFLOADED)
                return growth + shift * call.input_bytes * is_credited
            if rung > FLOOR:
                return growth if rung == call.rung else kept_on(FLOOR, index)
            # By differences, since a growth also has parts that no rung changes, such as FSDP's buffers.
            differences = []
            if held := simulated.get(call.kind):
                differences.append(held[rung] - held[call.rung])
            if others := known.get((call.kind, rung)):
                differences.append(max(others) - min(known[call.kind, call.rung]))
            if differences:
                bound = growth + max(differences)
            elif basis is not None:
                bound = basis.calls[index].kept[rung]
            else:
                bound = growth + int(_KEPT_FOR_WORKING * self._working(index, stretches))
            return (
                max(bound, growth) if rung < call.rung else min(bound, growth) if rung > call.rung else growth
            )

        return [
            tuple(kept_on(rung, index) for rung in range(len(LADDER))) for index in range(len(self.calls))
        ]

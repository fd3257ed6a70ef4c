"""Describe each way to save memory. The cost model and the solver know none of them by name.

To add one, write a subclass of `Option`, and list it in `OPTIONS`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .._offloading import offloader
from .._offloading.copy_stream import copy_stream_for
from .._policy import Policy
from .._tiling.ops import TILED
from .._tiling.registry import TILES
from .estimate import Estimate, ModelFacts
from .measurements import CallMeasurements
from .profile import LOSS, RECOMPUTE_ALL, Cost, Setting, Settings, keeps_results, tiles_of

Blocks = Sequence[Sequence[CallMeasurements]]  # Each block has its calls. The loss comes last.
Calls = Sequence[CallMeasurements]


class Option:
    """One way to save memory. A field of a block's `Policy` switches it on, or the loss's setting."""

    # A last resort changes rounding, or occupies the host. It is offered only if the others do not suffice.
    is_last_resort = False
    # What some options save shows only once they have run.
    needs_a_trial = False

    def __init__(self, model: ModelFacts) -> None:
        self.model = model

    def candidates(self, blocks: Blocks, start: int, so_far: list[Settings]) -> Iterable[Settings]:
        """Offer settings for one or more blocks from `start` on. `so_far` has the earlier options' offers."""
        return ()

    def memory_change(self, call: CallMeasurements, measured: Setting, wanted: Setting) -> Cost | None:
        """Predict how a call's memory differs from a measured setting's. None means unknown."""
        return Cost()

    def effects(self, calls: Calls, settings: Settings) -> Iterable[Cost]:
        """Yield, for each of these consecutive calls, the time that it adds and what its neighbours free."""
        return ()

    def precaution(self, settings: Settings, estimate: Estimate, room: float) -> tuple[Settings, Estimate]:
        """Switch the option on for a batch without a profile, if the estimate says that it may be needed."""
        return settings, estimate


class KeptResults(Option):
    """A block keeps some of its operators' results for backward, and recomputes the others."""

    # Without a graph to cut, this is the one policy between keeping everything and keeping nothing.
    GEMMS_AND_ATTENTION = Policy([*Policy.save_gemms().must_save, *Policy.save_attention().must_save])
    _RECORDING_NANOSECONDS = 50_000  # An eager block with a policy pays this for each operator.
    _TIME_BESIDE_GEMMS = 0.25
    _PLAIN_FOR_WORKING = 1.5

    def candidates(self, blocks: Blocks, start: int, so_far: list[Settings]) -> Iterator[Settings]:
        call = blocks[start][0]
        yield (None,)
        if call.call.block != LOSS:
            yield (RECOMPUTE_ALL,)
            log = call.log_of_its_kind(0)
            policies = [self.GEMMS_AND_ATTENTION] if log is None else log.simulator.efficient_policies
            yield from ((policy,) for policy in policies)

    def memory_change(self, call: CallMeasurements, measured: Setting, wanted: Setting) -> Cost | None:
        if call.call.block == LOSS:
            return Cost()
        if tiles_of(measured) == tiles_of(wanted):
            return self._between(call, measured, wanted)
        # `Tiles` compares two blocks that keep nothing, so the way leads through those.
        down = self._between(call, measured, Policy(tiles=tiles_of(measured)))
        up = self._between(call, Policy(tiles=tiles_of(wanted)), wanted)
        return down and up and down.plus(up)

    def _between(self, call: CallMeasurements, measured: Setting, wanted: Setting) -> Cost | None:
        assert not isinstance(measured, int)
        assert not isinstance(wanted, int)
        if measured == wanted:
            return Cost()
        if (log := call.log(tiles_of(wanted))) is not None:
            change = log.memory(wanted).minus(log.memory(measured))
            return change._replace(forward_peak=max(0, change.kept))
        before = call.kept_by_its_kind(measured)
        after = call.kept_by_its_kind(wanted)
        if before and after:
            more = max(after) - min(before)
        elif wanted is None:
            # Backward has every result in hand at some time, so its working memory bounds what can be kept.
            more = int(self._PLAIN_FOR_WORKING * call.call.working_bytes)
        elif not keeps_results(measured):
            more = call.call.gemm_bytes or call.call.working_bytes
        else:
            return None
        if more >= 0:
            return Cost(more, more, more)
        # A replay brings back the temporaries of the forward pass.
        memory = call.memory.get(measured, Cost())
        return Cost(more, 0, max(0, min(call.call.working_bytes, memory.forward_peak - memory.kept)))

    def effects(self, calls: Calls, settings: Settings) -> Iterator[Cost]:
        for call, setting in zip(calls, settings, strict=True):
            if not isinstance(setting, Policy):
                yield Cost()
            elif (log := call.log(setting.tiles)) is None:
                is_whole = not keeps_results(setting)
                share = 1 if is_whole else self._TIME_BESIDE_GEMMS
                yield Cost(nanoseconds=int(share * call.call.nanoseconds), flops=is_whole * call.call.flops)
            else:
                usage = log.simulator.usage(setting)
                recorded = 0 if call.call.is_compiled else len(log.simulator.graph.operations)
                yield Cost(
                    nanoseconds=usage.nanoseconds + self._RECORDING_NANOSECONDS * recorded, flops=usage.flops
                )


class ShorterReplays(Option):
    """A block keeps a result whose replay would need more temporaries at once than it takes itself."""

    is_last_resort = True

    def candidates(self, blocks: Blocks, start: int, so_far: list[Settings]) -> Iterable[Settings]:
        return [(policy,) for policy in blocks[start][0].untimed_policies()]


class SmallerChunks(Option):
    """A head that `leantrain_head.chunk_head` has chunked takes fewer logits at a time than by default."""

    needs_a_trial = True
    _FACTOR = 4
    FEWEST_BYTES = 2**16
    _TIME_FOR_EACH_FACTOR = 0.02  # This is a share of the blocks' forward time.

    def candidates(self, blocks: Blocks, start: int, so_far: list[Settings]) -> Iterator[Settings]:
        call = blocks[start][0]
        size = min((each for each in call.memory if isinstance(each, int)), default=math.inf)
        while size < (self.model.usual_chunk_bytes or 0):
            yield (int(size),)
            size *= self._FACTOR

    def memory_change(self, call: CallMeasurements, measured: Setting, wanted: Setting) -> Cost | None:
        if call.call.block != LOSS or measured == wanted:
            return Cost()
        if not isinstance(measured, int) or (isinstance(wanted, int) and wanted < measured):
            return None
        more = (wanted if isinstance(wanted, int) else self.model.usual_chunk_bytes or 0) - measured
        return Cost(0, max(0, more), max(0, more))

    def effects(self, calls: Calls, settings: Settings) -> Iterator[Cost]:
        for call, setting in zip(calls, settings, strict=True):
            # Smaller chunks make narrower GEMMs, and fewer of their logits are kept for backward.
            usual = self.model.usual_chunk_bytes or 1
            factors = math.log(usual / setting, self._FACTOR) if isinstance(setting, int) else 0
            yield Cost(nanoseconds=int(max(0, factors) * self._TIME_FOR_EACH_FACTOR * call.call.nanoseconds))

    def precaution(self, settings: Settings, estimate: Estimate, room: float) -> tuple[Settings, Estimate]:
        # A chunk of this size is smaller than a block's working memory, so less would gain nothing.
        size = max(self.FEWEST_BYTES, 2 ** (2 * estimate.hidden).bit_length())
        is_chunked = self.model.usual_chunk_bytes is not None
        if not is_chunked or estimate.loss <= size or estimate.peak_in_the_loss() <= room:
            return settings, estimate
        return (*settings[:-1], size), estimate._replace(loss=size)


class Tiles(Option):
    """A block's MLP, norms, experts, eager attention and scans each run on a small part at a time."""

    is_last_resort = True
    needs_a_trial = True
    _FEWEST_TOKENS = 16 * TILES
    # Tiles need a second copy of a part's weights or gradients, which must be less than they save.
    _SAVED_INPUTS = 16
    _WORKING_SHARE = 0.5
    _ADDED_TIME = 0.1

    def candidates(self, blocks: Blocks, start: int, so_far: list[Settings]) -> Iterator[Settings]:
        call = blocks[start][0]
        if any(tiles_of(setting) for setting in call.memory):
            yield (Policy(tiles=TILES),)
            if (log := call.log_of_its_kind(TILES)) is not None:
                policies = Policy(default="must_save"), *log.simulator.efficient_policies
                yield from ((replace(policy, tiles=TILES),) for policy in policies)

    def memory_change(self, call: CallMeasurements, measured: Setting, wanted: Setting) -> Cost | None:
        if tiles_of(measured) == tiles_of(wanted):
            return Cost()
        return None if tiles_of(wanted) else Cost(0, call.call.untiled_bytes, call.call.untiled_bytes)

    def effects(self, calls: Calls, settings: Settings) -> Iterator[Cost]:
        for call, setting in zip(calls, settings, strict=True):
            if not tiles_of(setting):
                yield Cost()
            elif (log := call.log(TILES)) is None:
                yield Cost(nanoseconds=int(self._ADDED_TIME * call.call.nanoseconds))
            else:
                # The backward of a tiled part always runs its forward again, and hides its GEMMs from the
                # log.
                tiled = sum(op.nanoseconds for op in log.simulator.graph.operations if op.op == str(TILED))
                whole = call.log(0)
                hidden = (
                    whole.simulator.usage(RECOMPUTE_ALL).flops if whole else call.call.flops
                ) - log.simulator.flops
                yield Cost(nanoseconds=tiled, flops=max(0, hidden))

    def precaution(self, settings: Settings, estimate: Estimate, room: float) -> tuple[Settings, Estimate]:
        if not self.pays(estimate) or estimate.peak_in_the_blocks() <= room:
            return settings, estimate
        tiled = (replace(each, tiles=TILES) if isinstance(each, Policy) else each for each in settings)
        rest = max(estimate.working - estimate.scores_and_scans, min(estimate.working, estimate.linear))
        return tuple(tiled), estimate._replace(working=int(self._WORKING_SHARE * rest))

    def pays(self, estimate: Estimate) -> bool:
        saves_enough = (
            self._SAVED_INPUTS * estimate.hidden + estimate.scores_and_scans >= self.model.block_weights
        )
        return saves_enough and estimate.tokens >= self._FEWEST_TOKENS


class Offloading(Option):
    """The first blocks send their inputs to the host. Each copy runs, and ends, during the next block."""

    is_last_resort = True
    _VISIBLE_SHARE = 0.05  # A copy that runs beside the kernels still slows them by this share of its time.

    def candidates(self, blocks: Blocks, start: int, so_far: list[Settings]) -> Iterator[Settings]:
        if start > 0 or copy_stream_for(self.model.device) is None:
            return
        # What the first blocks keep weighs on all others, so those are the ones to offload.
        needs = (sum(offloader.on_the_host(self._moved(call)) for call in calls) for calls in blocks[:-2])
        free = offloader.free_host_bytes(self.model.device)
        for count, need in enumerate(itertools.accumulate(needs), 1):
            for policy in _keeping_nothing(so_far) if 0 < need <= free else ():
                yield (*[replace(policy, offload=True)] * count, policy)

    def effects(self, calls: Calls, settings: Settings) -> Iterator[Cost]:
        leaving = 0
        for call, setting in zip(calls, settings, strict=True):
            freed = 0 if call.call.block == LOSS else leaving
            leaving = self._moved(call) if isinstance(setting, Policy) and setting.offload else 0
            stream = copy_stream_for(self.model.device) if leaving else None
            copying = 0 if stream is None else 1e9 * stream.seconds_to_copy(leaving)
            visible = max(0, copying - call.call.nanoseconds) + self._VISIBLE_SHARE * copying
            yield Cost(kept=-freed, nanoseconds=math.ceil(2 * visible))

    def precaution(self, settings: Settings, estimate: Estimate, room: float) -> tuple[Settings, Estimate]:
        if estimate.peak() <= room or estimate.hidden < offloader.FEWEST_BYTES or self.model.blocks < 3:
            return settings, estimate
        if copy_stream_for(self.model.device) is None:
            return settings, estimate
        offloaded = (replace(each, offload=True) for each in settings[:-2] if isinstance(each, Policy))
        return (*offloaded, *settings[-2:]), estimate._replace(inputs=2 * estimate.hidden)

    def _moved(self, call: CallMeasurements) -> int:
        return call.call.input_bytes if call.call.input_bytes >= offloader.FEWEST_BYTES else 0


class RunsOfBlocks(Option):
    """Of some consecutive blocks, only the first keeps its input. Backward computes the others' again.

    A sharded model cannot do this, since it has freed the weights of a run's earlier blocks at that time.
    """

    is_last_resort = True
    _FEWEST_DROPPED = 3  # Fewer inputs are not worth a second forward pass.

    def candidates(self, blocks: Blocks, start: int, so_far: list[Settings]) -> Iterator[Settings]:
        if self.model.is_sharded:
            return
        # Runs of about twice the root of the blocks' number give the least peak, so none need be longer.
        for end in range(start + 1, min(start + 2 * math.isqrt(len(blocks)) + 2, len(blocks) - 1)):
            is_shared = any(
                len({c.call.micro_batch for c in calls}) < len(calls) for calls in blocks[end - 1 : end + 1]
            )
            if is_shared or not all(each.call.chained_bytes for each in blocks[end]):
                return
            for policy in _keeping_nothing(so_far):
                yield (*[replace(policy, recompute_output=True)] * (end - start), policy)

    def effects(self, calls: Calls, settings: Settings) -> Iterator[Cost]:
        returning = 0  # All inputs inside a run come back when the backward of its last block begins.
        follows = False
        for call, setting in zip(calls, settings, strict=True):
            dropped = call.call.chained_bytes if follows else 0
            effect = Cost(kept=-dropped, backward_peak=returning)
            follows = isinstance(setting, Policy) and setting.recompute_output
            if follows:
                log = call.log(0) or call.log(tiles_of(setting))
                forward = (
                    (log.simulator.nanoseconds, log.simulator.flops)
                    if log
                    else (call.call.nanoseconds, call.call.flops)
                )
                effect = effect.plus(Cost(0, 0, 0, *forward))
            returning = returning + dropped if follows else 0
            yield effect

    def precaution(self, settings: Settings, estimate: Estimate, room: float) -> tuple[Settings, Estimate]:
        # Each run is one block shorter than the one before, which gives all of them the same peak.
        blocks = self.model.blocks
        longest = math.ceil((math.sqrt(8 * blocks + 1) - 1) / 2)
        inputs = longest * estimate.hidden
        saves_enough = estimate.inputs - inputs >= self._FEWEST_DROPPED * estimate.hidden
        if estimate.peak() <= room or not saves_enough or self.model.is_sharded:
            return settings, estimate
        ends = {blocks, *itertools.accumulate(range(longest, 0, -1))}
        in_runs = (
            replace(each, recompute_output=True) if isinstance(each, Policy) and count not in ends else each
            for count, each in enumerate(settings, 1)
        )
        return tuple(in_runs), estimate._replace(inputs=inputs)


OPTIONS = (KeptResults, ShorterReplays, SmallerChunks, Tiles, Offloading, RunsOfBlocks)


def precautions(estimate: Estimate, room: float, options: Iterable[type[Option]] = OPTIONS) -> Settings:
    """Return settings for each block and the loss that should fit `room`. With 0 they are the leanest."""
    return _with_precautions(estimate, room, options)[0]


def chunk_for_a_room(room: int, model: ModelFacts) -> int | None:
    """Return the setting by which a chunked head leaves most of a room free, for want of a profile."""
    return chunk_within(room // 8, model)


def chunk_within(size: int, model: ModelFacts) -> int | None:
    """Return the setting by which a chunked head takes at most so much, in one of few sizes."""
    size = max(SmallerChunks.FEWEST_BYTES, size)
    return 2 ** size.bit_length() // 2 if size < (model.usual_chunk_bytes or 0) else None


def peak_with(estimate: Estimate, options: Iterable[type[Option]] = OPTIONS) -> int:
    return _with_precautions(estimate, 0, options)[1].peak()


def _with_precautions(
    estimate: Estimate, room: float, options: Iterable[type[Option]]
) -> tuple[Settings, Estimate]:
    settings: Settings = (*[RECOMPUTE_ALL] * estimate.model.blocks, None)
    for option in options:
        settings, estimate = option(estimate.model).precaution(settings, estimate, room)
    return settings, estimate


def _keeping_nothing(candidates: list[Settings]) -> list[Policy]:
    singles = [each[0] for each in candidates if len(each) == 1]
    return [policy for policy in singles if isinstance(policy, Policy) and not keeps_results(policy)]

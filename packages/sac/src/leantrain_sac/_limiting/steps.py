"""Gather passes into steps, start and stop the watch, and learn from what it saw."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._blocks.block import warn
from .._watching.watch import Watch
from .account import Account
from .forecast import Experience, Observation
from .lookout import Lookout
from .passes import Pass
from .recording import Recording


class Steps:
    """Holds the step that is under way, and what the earlier ones on this device have taught."""

    def __init__(self, account: Account, experience: Experience) -> None:
        self.account, self.experience, self.lookout = account, experience, Lookout(account)
        self.passes: list[Pass] = []
        self.in_forward = self.in_lockstep = False
        self._watch: Watch | None = None

    def add(self, current: Pass, *, watched: bool) -> None:
        if watched and Watch.current is None:
            watch = self._start_watching(current.level)
            if current.choice is None and current.is_alone:
                watch.stop_above(self.account.ceiling(), lambda: self.account.too_large(current.shape))
        if self._watch is not None:
            current.recording = Recording(self._watch, current.batch, current.residents)
        self.passes.append(current)

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        """Watch something that is no step and has no backward."""
        try:
            yield self._start_watching(self.account.residents.level())
        finally:
            self.stop_watching()

    def _start_watching(self, level: int) -> Watch:
        self._watch = self.account.residents.new_watch(level)
        self._watch.start(self._after_backward)
        return self._watch

    def stop_watching(self) -> None:
        if self._watch is not None and self._watch.can_stop():
            self._watch.stop()
            self._watch, self.account.residents.has_survivors = None, True
            self.lookout.after_a_watch()

    def _after_backward(self, succeeded: bool) -> None:
        if self._watch is not None and not self._watch.is_on_its_thread():
            warn("Forward and backward ran on different threads, where limit_memory cannot watch a step.")
            succeeded = False
        if not succeeded:
            self.stop_watching()  # such a step shows only a part of its memory
        self.settle()

    def after_a_graph_has_gone(self, _: object) -> None:
        """Stop watching a step that will have no backward."""
        is_ours = self._watch is not None and not self.in_forward and self._watch.is_on_its_thread()
        if is_ours and self.passes and not any(p.waits() or p.is_in_its_backward() for p in self.passes):
            self.stop_watching()

    def settle(self, *, now: bool = False) -> None:
        """End the step, `now` or if none of its passes waits any more."""
        passes = self.passes
        if self.in_forward or not passes:
            return
        if not now:
            # Passes before the first that had a backward may never get one, as a trial call's kept output.
            first = next((index for index, each in enumerate(passes) if each.had_backward), 0)
            if any(map(Pass.waits, passes[first:])):
                return
        watch, self.passes = self._watch, []
        self.stop_watching()
        recordings = [each.recording for each in passes if each.recording is not None]
        if watch is None or self._watch is not None or not recordings:
            for each in passes:
                self.account.count(each.shape, each.rungs, None)
            return
        self._judge(passes, watch, recordings[0])
        self._learn(passes)  # only now: a batch that does not fit must stay unknown, to be refused again

    def _judge(self, passes: list[Pass], watch: Watch, first_recording: Recording) -> None:
        account, stretches = self.account, watch.stretches
        is_whole = (
            passes[0].recording is not None and passes[0].is_alone
        ) or account.residents.gauge.is_exact
        if not is_whole:  # the earlier passes' bytes are a forecast, and the watch does not see them go
            stretches = stretches[: first_recording.last_own_stretch()]
        for each in passes:
            account.count(each.shape, each.rungs, max(stretch.peak for stretch in stretches))
        was_safest = is_whole and all(map(Pass.went_lowest, passes))
        shape = max(passes, key=lambda each: each.batch.elements).shape
        account.judge_training(stretches, watch.level() if is_whole else None, shape, was_safest=was_safest)
        if passes[0].recording is None:
            account.watch_next()

    def _learn(self, passes: list[Pass]) -> None:
        later: list[Observation] = []
        for each in reversed(passes):
            if (recording := each.recording) is None:
                continue
            if (
                observation := recording.observation(each.choice and each.choice.basis, each.lowest)
            ) is not None:
                self.experience.add(observation.followed_by(later) if recording.is_followed else observation)
                later.append(observation)
            if recording.has_collectives and not self.in_lockstep:
                self.in_lockstep = True
                warn(
                    "These blocks run collectives inside their forward, so all ranks must choose alike, and "
                    'limit_memory recomputes every block. With shard(mode="fsdp2") each rank adapts.'
                )

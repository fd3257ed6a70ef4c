"""Collect what the profiles of one batch have shown of each call, for the options to predict from."""

import functools
from dataclasses import replace

from .._eager.block_graph import FIRST_REPLAY, WAITING, BlockGraph, PolicyUsage
from .._policy import Policy
from .frontier import efficient_policies, usage_under
from .profile import Cost, ProfiledCall, Setting

# Compiled element-wise operations share their passes over memory, and take about this share of their time.
_FUSED_SHARE = 0.25


class Simulator:
    """Simulates one graph under any policy. Calls with equal graphs share one, and so its results."""

    def __init__(self, graph: BlockGraph, *, is_compiled: bool) -> None:
        operations = [
            op._replace(nanoseconds=1 + int(_FUSED_SHARE * op.nanoseconds))
            if is_compiled and op.fusible
            else op
            for op in graph.operations
        ]
        self.graph = graph._replace(operations=tuple(operations))
        self.nanoseconds = sum(operation.nanoseconds for operation in operations)
        self.flops = sum(operation.flops for operation in operations)
        self._usages: dict[Policy | None, PolicyUsage] = {}

    def usage(self, policy: Policy | None) -> PolicyUsage:
        usage = self._usages.get(policy)
        if usage is None:
            usage = self._usages[policy] = usage_under(self.graph, policy)
        return usage

    @functools.cached_property
    def efficient_policies(self) -> list[Policy]:
        return efficient_policies(self.graph)

    @functools.cached_property
    def untimed_policies(self) -> list[Policy]:
        """These come from cuts by FLOPs in place of measured times, and so are the same on every run."""
        operations = tuple(op._replace(nanoseconds=1 + op.flops // 1000) for op in self.graph.operations)
        # Only the FLOPs of GEMMs are counted, so no such cut would keep the result of attention alone.
        return [*efficient_policies(self.graph._replace(operations=operations)), Policy.save_attention()]


class LoggedCall:
    """Holds a call whose operators are known, with its memory in each phase of backward."""

    def __init__(self, simulator: Simulator, call: ProfiledCall, policy: Policy | None) -> None:
        self.simulator = simulator
        held = simulator.usage(policy).held
        # What is left of each peak without the policy's own tensors is gradients and temporaries.
        self._others = [
            (phase, peak - held[phase])
            for phase, peak in call.phase_peaks
            if FIRST_REPLAY <= phase < len(held)
        ]

    def memory(self, policy: Policy | None) -> Cost:
        """Return the call's memory under a policy, but for a constant."""
        held = self.simulator.usage(policy).held
        return Cost(
            held[WAITING], backward_peak=max([held[phase] + rest for phase, rest in self._others], default=0)
        )


class CallMeasurements:
    """Holds the latest profile of one call, and its memory under each setting that it has run with."""

    def __init__(self, call: ProfiledCall, alike: list["CallMeasurements"]) -> None:
        self.call = call
        self.alike = alike  # These are all calls of its kind, itself included.
        self.memory: dict[Setting, Cost] = {}
        self.logs: dict[int, LoggedCall] = {}  # A block has other operators for each number of tiles.

    def log(self, tiles: int) -> LoggedCall | None:
        """Return its own log, or else one of its kind."""
        return self.logs.get(tiles) or self.log_of_its_kind(tiles)

    def log_of_its_kind(self, tiles: int) -> LoggedCall | None:
        return next((other.logs[tiles] for other in self.alike if tiles in other.logs), None)

    def untimed_policies(self) -> list[Policy]:
        if self.call.is_compiled:
            return []
        logs = {tiles: log for other in reversed(self.alike) for tiles, log in other.logs.items()}
        return [
            replace(policy, tiles=tiles)
            for tiles, log in logs.items()
            for policy in log.simulator.untimed_policies
        ]

    def kept_by_its_kind(self, setting: Setting) -> list[int]:
        return [other.memory[setting].kept for other in self.alike if setting in other.memory]

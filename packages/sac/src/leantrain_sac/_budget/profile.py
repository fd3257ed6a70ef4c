"""Describe a measured step, as plain data that ranks can exchange.

A *call* is one run of a block. What follows the last call until backward returns to it counts as one more
call, the *loss*. A call's *setting* is its policy, or None for plain autograd. The loss's setting is the most
bytes that a chunked head may take, or None for the head's own default.
"""

from typing import NamedTuple

from .._eager.block_graph import BlockGraph
from .._policy import Policy

Setting = Policy | int | None
Settings = tuple[Setting, ...]
Shapes = tuple[tuple[int, ...], ...]

RECOMPUTE_ALL = Policy()
LOSS = -1  # This stands in the place of a block's index.


class Cost(NamedTuple):
    """Holds what a call costs under one setting, or the difference between two settings.

    The peaks leave out what earlier calls keep, so that each call's cost is independent of their settings.
    """

    kept: int = 0  # These bytes stay allocated from the call's forward until its backward.
    forward_peak: int = 0
    backward_peak: int = 0
    nanoseconds: int = 0  # This and the FLOPs are what the setting adds to plain autograd's.
    flops: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(int.__add__, self, other))

    def minus(self, other: "Cost") -> "Cost":
        return Cost(*map(int.__sub__, self, other))


class ProfiledCall(NamedTuple):
    block: int
    kind: str  # Calls of one kind run the same operators on the same shapes.
    micro_batch: int  # A new one begins with each forward pass that follows a backward.
    setting: Setting
    cost: Cost  # Only the memory is filled in.
    peak_before: int = 0  # This is the peak between the call before and this one.
    nanoseconds: int = 0  # This is the time of its forward.
    flops: int = 0  # This estimates its forward's from its weights, for want of a graph.
    input_shapes: Shapes = ()
    hidden_bytes: int = 0  # This is the size of its first input.
    input_bytes: int = 0  # These count only inputs that the step has computed, and so could free.
    chained_bytes: int = 0  # So many of them are the output of the call before.
    working_bytes: int = 0  # This is the most that its forward or its backward has added to what it found.
    gemm_bytes: int = 0  # These are the results of its GEMMs and attention, if it is compiled.
    untiled_bytes: int = 0  # It would need at most so much more without its tiles.
    gradient_bytes: int = 0  # These exist when its backward begins, and do not grow with the batch.
    found_gradients: bool = False
    is_compiled: bool = False
    # A call that ran eagerly under a policy also shows its operators, and the peak of each phase of backward.
    graph: BlockGraph | None = None
    phase_peaks: tuple[tuple[int, int], ...] = ()


class Profile(NamedTuple):
    """Holds the calls of a step in their order. Bytes count from what outlasts the step, gradients aside."""

    calls: tuple[ProfiledCall, ...]
    peak: int  # This one was measured, whereas the calls' peaks may include estimates.
    gradients: int  # These existed when the step began.
    before_the_blocks: int  # This much was allocated when the first call began.
    beside_the_blocks: int  # This much waits for backward, apart from what the calls keep.

    @property
    def settings(self) -> Settings:
        return tuple(call.setting for call in self.calls)


def keeps_results(setting: Setting) -> bool:
    """Tell whether a block keeps more under this setting than its input."""
    return not isinstance(setting, Policy) or bool(setting.must_save) or setting.default == "must_save"


def tiles_of(setting: Setting) -> int:
    return setting.tiles if isinstance(setting, Policy) else 0

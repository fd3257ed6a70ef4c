"""Hold the measurements of a step as plain data.

A *call* is one run of a block. An *interval* is a stretch of the step in which no call changes its phase.
"""

from typing import NamedTuple

from .._eager.block_graph import BlockGraph


class ProfiledCall(NamedTuple):
    block: int
    graph: BlockGraph
    input_elements: int
    input_bytes: int  # kept until backward
    linked_bytes: int  # of these, the output of the call before
    growth: int  # see _growths
    input_shape: tuple[int, ...] = ()
    found_gradients: bool = False


class Interval(NamedTuple):
    """Lasts from the moment at which a call enters a phase until the next such moment."""

    call: int
    phase: int
    peak: int


class Profile(NamedTuple):
    calls: list[ProfiledCall]
    first_peak: int  # before any block
    intervals: list[Interval]


class MeasuredRun(NamedTuple):
    """Holds the memory of a step as it really ran. A graph of the whole model hides its calls."""

    peak: int
    growths: list[int]  # of each call
    intervals: list[Interval]  # a call's whole backward is one, in the phase FIRST_REPLAY

"""The longest sequence on which an 8B Llama trains with LoRA on this GPU. Prints Markdown.

One such step takes minutes. So each setup runs two shallow models of full width, and its peak is extrapolated
along straight lines in the length and in the depth. Ours then runs at the length found, with few layers.
"""

import argparse
import contextlib

import torch

from leantrain_compile import find_blocks, uncompile_model
from leantrain_sac import Policy, apply_policy, remove_policy
from setups import LLAMA_8B, ON_GPU
from trials import (
    OURS,
    OUT_OF_MEMORY,
    SETUPS,
    Absence,
    Run,
    attempt,
    exit_on_faults,
    format_bytes,
    print_header,
    print_row,
)

LLAMA = LLAMA_8B if ON_GPU else LLAMA_8B._replace(width=32, inner=112, heads=4, classes=256)
DEPTHS = (2, 4)
LENGTHS = (4096, 16384, 32768, 65536) if ON_GPU else (512, 1024)
USABLE = 0.9  # of the device; the rest is for what the allocator reserves
LEANEST, TARGET = Policy(tiles=16, offload=True), 400_000  # tokens in 80 GB
Peaks = dict[int, int]  # by length


def peaks_of(setup: str, layers: int, lengths: tuple[int, ...]) -> Peaks:
    """Stops at the first length that does not fit. Ours stays where `limit_memory` ends up at the longest."""
    run, peaks = Run(setup, LLAMA._replace(layers=layers), max(lengths)), {}
    if setup == OURS:
        blocks = find_blocks(uncompile_model(run.trainee.model))
        apply_policy(remove_policy(blocks), LEANEST)
    with run.trainee.context(), contextlib.suppress(*OUT_OF_MEMORY):
        for length in lengths:
            run.step(run.batch(1, min(length, LENGTHS[-1])))  # a first step is not measured
            peaks[length] = run.peak_of_a_step(run.batch(1, length))
    return peaks


class Growth:
    """The peak at any depth and length, from the two greatest lengths that fitted at both depths."""

    def __init__(self, shallow: Peaks, deep: Peaks) -> None:
        self.lengths = sorted(deep)[-2:]
        self.by_depth = [[peaks[length] for length in self.lengths] for peaks in (shallow, deep)]

    def peak(self, layers: int, length: float) -> float:
        return along(DEPTHS, [along(self.lengths, peaks, length) for peaks in self.by_depth], layers)

    def longest(self, memory: float) -> int:
        peaks = [self.peak(LLAMA.layers, length) for length in self.lengths]
        return max(0, int(along(peaks, self.lengths, memory)))


def along(xs: list[float], ys: list[float], x: float) -> float:
    return ys[0] + (ys[1] - ys[0]) * (x - xs[0]) / (xs[1] - xs[0])


def growth_of(setup: str) -> Growth | Absence:
    measured = []
    for layers in DEPTHS:
        peaks = attempt(peaks_of, setup, layers, LENGTHS)
        if isinstance(peaks, Absence):
            return peaks
        if len(peaks) < 2:
            return Absence(f"does not fit {LENGTHS[1]:,} tokens with {layers} layers")
        measured.append(peaks)
    return Growth(*measured)


def confirm(growth: Growth, length: int) -> Peaks | Absence:
    peaks = attempt(peaks_of, OURS, DEPTHS[0], (length,)) or Absence("does not fit the length found", True)
    measured = peaks.reason if isinstance(peaks, Absence) else format_bytes(peaks[length])
    print_header(f"{OURS} with {DEPTHS[0]} layers", "extrapolated peak", "measured peak")
    print_row(f"{length:,} tokens", format_bytes(growth.peak(DEPTHS[0], length)), measured)
    return peaks


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    memory = USABLE * (torch.cuda.get_device_properties(0).total_memory if ON_GPU else 2**24)
    print(
        f"{LLAMA.layers} layers of width {LLAMA.width:,} with LoRA, in {format_bytes(memory)}. "
        f"**Extrapolated** from {DEPTHS[0]} and {DEPTHS[1]} layers: no whole model ran."
    )
    print_header("Setup", "tokens, extrapolated", "KiB a token", "measured up to")
    outcomes = {}
    for setup in (name for name in SETUPS if name not in ("torch by hand", "Liger")):
        outcomes[setup] = outcome = growth_of(setup)
        if isinstance(outcome, Absence):
            print_row(setup, outcome.reason, "", "")
        else:
            a_token = outcome.peak(LLAMA.layers, 1) - outcome.peak(LLAMA.layers, 0)
            print_row(
                setup, f"{outcome.longest(memory):,}", f"{a_token / 2**10:,.1f}", f"{outcome.lengths[1]:,}"
            )
    if isinstance(ours := outcomes[OURS], Growth) and (length := ours.longest(memory)) > 8:
        ours = confirm(ours, length)
        host = format_bytes(LLAMA.layers * length * LLAMA.width * 2)
        print(f"\nAll layers would offload {host} to the host. The target in 80 GB is {TARGET:,} tokens.")
    exit_on_faults([ours._replace(is_fault=True)] if isinstance(ours, Absence) else [])


if __name__ == "__main__":
    main()

"""Keep count of what a run has recomputed and of its peak, for `memory_report`."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from .._budget.profile import Setting, Settings, keeps_results, tiles_of
from .._policy import Policy
from .forward_pass import ForwardPass, GroupedHolder
from .profile_cache import Entry, Request
from .report import MemoryReport, ShapeRow

_MOST_ROWS = 10_000
_ESTIMATE_ERROR = 1.01  # An estimate replaces a measured peak only if it is this much higher.


class _Sample(NamedTuple):
    """Stands for the passes that ran one batch with the same settings, by the same profile."""

    shape: tuple[int, ...]
    request: Request
    settings: Settings
    entry: Entry | None
    was_profiled: bool
    grouped: tuple[GroupedHolder, ...]


class History:
    def __init__(self) -> None:
        self.peak = 0
        self.profiled_steps = 0
        self._contents: dict[str, int] = {}
        self._estimated: dict[str, int] = {}
        self._passes: Counter[_Sample] = Counter()
        self._bases: dict[_Sample, tuple[int, dict[str, int]]] = {}
        self._peaks: dict[_Sample, int] = {}

    def note_peak(self, contents: dict[str, int], *, is_measured: bool) -> None:
        peak = sum(contents.values())
        if is_measured and peak > self.peak:
            self.peak = peak
            self._contents = contents
        elif not is_measured and peak > sum(self._estimated.values()):
            self._estimated = contents

    def count(
        self, passes: list[ForwardPass], peak: int | None, lasting: Callable[[], dict[str, int]]
    ) -> None:
        for each in passes:
            entry = each.learned or each.decision.entry
            settings = (*each.settings, each.chunk_bytes)
            sample = _Sample(each.shape, each.request, settings, entry, peak is not None, tuple(each.grouped))
            if (each.settings or each.grouped) and (len(self._passes) < _MOST_ROWS or sample in self._passes):
                self._passes[sample] += 1
                if sample not in self._bases or each.base > self._bases[sample][0]:
                    self._bases[sample] = each.base, lasting()
                if peak is not None:
                    self._peaks[sample] = max(peak, self._peaks.get(sample, 0))

    def report(self, budget: int, device: str) -> MemoryReport:
        estimated = self._estimated
        plain_peak = 0.0
        recomputed = 0.0
        tokens = 0.0
        rows: dict[ShapeRow, ShapeRow] = {}
        for sample, passes in self._passes.items():
            base, lasting = self._bases[sample]
            ran, plain, share = _predicted(sample)
            plain_peak = max(plain_peak, base + plain)
            if not sample.was_profiled and base + ran > sum(estimated.values()):
                estimated = lasting | {
                    "activations, gradients and the loss": base + ran - sum(lasting.values())
                }
            weight = passes * math.prod((sample.request.block_inputs or ((),))[0])
            recomputed += weight * share
            tokens += weight
            key = _row_of(sample)
            row = rows.get(key, key)
            peak = max(filter(None, (row.peak, self._peaks.get(sample))), default=None)
            rows[key] = row._replace(passes=row.passes + passes, peak=peak)
        is_estimate = sum(estimated.values()) > _ESTIMATE_ERROR * self.peak
        contents = estimated if is_estimate else self._contents
        peak = sum(contents.values())
        return MemoryReport(
            budget,
            peak,
            contents,
            tuple(sorted(rows.values(), key=lambda row: (math.prod(row.shape), row[:4]))),
            self.profiled_steps,
            plain_peak=max(peak, int(plain_peak))
            if recomputed or plain_peak > _ESTIMATE_ERROR * peak
            else peak,
            recomputed_share=recomputed / tokens if tokens else 0.0,
            peak_is_estimated=is_estimate,
            device=device,
        )


def _predicted(sample: _Sample) -> tuple[int, int, float]:
    """Return a pass's likely peak above its base, the same under plain autograd, and its recomputed share."""
    blocks = sample.settings[:-1]
    inside = _inside_the_groups(sample)
    passes = len(inside) + sum(not keeps_results(setting) for setting in (*blocks, *inside))
    share = passes / (len(blocks) + len(inside))
    if sample.grouped:
        return 0, sum(each.plain for each in sample.grouped), share
    if sample.entry is None or len(sample.settings) != len(sample.entry.model.profile.calls):
        return 0, 0, share
    model = sample.entry.model
    scale = 1 - sample.entry.shortfall_of(sample.request)
    # Predictions are bounds. The profiled step has shown by how much they exceed the truth.
    slack = (model.peak(model.profile.settings) or 0) - model.profile.peak
    gradients = max(0, sample.request.gradients - sample.entry.request.gradients)
    peaks = [model.peak(settings, scale) for settings in (sample.settings, model.uniformly(None))]
    ran, plain = (0 if peak is None else peak + gradients - int(scale * slack) for peak in peaks)
    return ran, plain, model.recomputed_share(sample.settings)


def _inside_the_groups(sample: _Sample) -> list[Setting]:
    return [policy for each in sample.grouped for policy in each.groups.policies or ()]


def _row_of(sample: _Sample) -> ShapeRow:
    settings = [*sample.settings[:-1], *_inside_the_groups(sample)]
    policies = [setting for setting in settings if isinstance(setting, Policy)]
    in_part = sum(map(keeps_results, policies))
    tiled = sum(tiles_of(policy) > 0 for policy in policies)
    offloaded = sum(policy.offload for policy in policies)
    groups = max((each.number for each in sample.grouped), default=0)
    plain = len(settings) - len(policies)
    return ShapeRow(sample.shape, plain, in_part, len(policies) - in_part, 0, None, tiled, offloaded, groups)

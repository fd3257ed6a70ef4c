"""Decide, as a batch enters the backbone, which of its tokens can be skipped without changing any result."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from .._compat import is_in_backward, never_traced, unwrapped
from .._hooks import foreign_hook
from .._tokens import attention
from .._tokens.caches import (
    asks_for_a_cache,
    has_a_cache,
    makes_a_needless_cache,
    mark_the_missing_cache,
    refuse_a_missing_cache,
)
from .._tokens.kernels import choose_attention_kernels
from .._tokens.layout import Layout
from .._tokens.notes import expect_a_read_of, has_several_examples, notes, on_the_host, source_of_the_layout
from .._tokens.padding_check import watch_for_reads
from . import masks
from .batch import Batch
from .blocks import running
from .inventory import Inventories
from .limits import PAD_ON_THE_RIGHT, Limits
from .masks import deferring
from .report import PaddingReport
from .sharing import Sharing, keeps_outputs

_HAS_A_CACHE = "it has or asks for a cache, as by default outside model.train(). Pass use_cache=False"
_MAY_MEET = "its examples lie end to end, and these blocks may let one reach the next. Pad them instead"
_TOO_LITTLE = "too little of it is padding or shared to pay for gathering the rest"


@dataclasses.dataclass(eq=False)
class Unpad:
    """Holds the backbone's two hooks, and what the probe has found of the model."""

    positional: list[str]  # These are the names of the backbone's arguments.
    blocks: list[Any]
    stacks: list[nn.ModuleList]  # These lists hold the blocks.
    later_modules: list[nn.Module]  # These get the blocks' outputs, as the last norm does.
    inventories: Inventories = dataclasses.field(default_factory=Inventories)
    limits: Limits = dataclasses.field(default_factory=Limits)
    sharing: Sharing = dataclasses.field(default_factory=Sharing)
    report: PaddingReport = dataclasses.field(default_factory=PaddingReport)
    is_probing: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()
        vars(self).update(state)

    @never_traced
    def enter(self, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self.positional, args, strict=False)) | kwargs
        given = {name: each for name, each in given.items() if each is not None}
        changes: dict[str, Any] = {}
        _run_under(None)
        try:
            refuse_a_missing_cache(given)
            expect_a_read_of(given)
            is_for_scores = self.limits.pools and notes.has_come_through_the_model
            running.drops_a_cache = False
            if makes_a_needless_cache(backbone, given, is_for_scores=is_for_scores):
                given["use_cache"] = False
                changes["use_cache"] = False
                running.drops_a_cache = not (notes.labels or is_for_scores)
            batch = self._batch_for(backbone, given, is_for_scores=is_for_scores)
        finally:
            notes.clear()
        if batch is not None:
            _run_under(batch)
            if batch.has_whole_blocks:
                changes["attention_mask"] = batch.mask
                choose_attention_kernels(batch.layout.device)
        args = tuple([changes.pop(name, each) for name, each in zip(self.positional, args, strict=False)])
        return args, kwargs | changes

    @never_traced
    def exit(self, backbone: nn.Module, args: tuple[Any, ...], output: object) -> None:
        batch = running.batch
        _run_under(None)
        if running.drops_a_cache:
            mark_the_missing_cache(output)
        if batch is None:
            return
        batch.end(has_failed=output is None)
        layout = batch.unshared
        if not is_in_backward():
            self.report.computed -= batch.skipped
            if batch.prefixes is not None and batch.prefixes.reason is not None:
                self.report.unshared[batch.prefixes.reason] += 1
            if not batch.skipped and batch.layout.places is not None:
                self.report.padded[
                    _TOO_LITTLE if not batch.has_whole_blocks else "its blocks got a mask that is not served"
                ] += 1
        if batch.skipped and layout.places is not None and torch.is_grad_enabled():
            is_wrong = layout.sent(layout.is_wrong(has_exact_leads=self.limits.has_exact_leads))
            watch_for_reads(output, is_wrong, self._refuse_a_read, also_frozen=backbone.training)

    def in_groups(self) -> Callable[[range, int], AbstractContextManager[None]]:
        """Return what lets the backbone run some rows of the present batch, now or again in backward."""
        return functools.partial(self._on_some_rows, running.batch)

    @contextmanager
    def _on_some_rows(self, whole: Batch | None, rows: range, total: int) -> Iterator[None]:
        batch = whole if len(rows) == total else None
        if whole is not None and 0 < len(rows) < total == whole.layout.shape[0]:
            batch = whole.of_some_rows(rows)
            batch = batch if self._has_work_for(batch) else None
        before = running.batch
        try:
            _run_under(batch)
            yield
        finally:
            _run_under(before)
        if whole is not None and batch is not None and batch is not whole:
            batch.end()
            whole.skipped_by_groups += 0 if is_in_backward() else batch.skipped

    def _refuse_a_read(self) -> None:
        self.limits.was_read = True
        raise RuntimeError(
            "A loss has read the outputs at padding, which unpad_model skips, so these gradients are wrong. "
            f"{PAD_ON_THE_RIGHT}; or call repad_model. Later batches keep their padding."
        )

    def _batch_for(self, backbone: Any, given: dict[str, Any], *, is_for_scores: bool) -> Batch | None:
        """Return None if the batch is to run as it is. Warn if it had something to gain."""
        inputs = given.get("input_ids", given.get("inputs_embeds"))
        if inputs is None or inputs.ndim < 2 or inputs.shape[1] < 2 or not inputs.numel():
            return None
        if asks_for_a_cache(given) and not (torch.is_grad_enabled() or notes.labels):
            return None  # This is generation.
        shape = (inputs.shape[0], inputs.shape[1])
        mask = given.get("attention_mask")
        has_a_plain_mask = mask is None or getattr(mask, "shape", None) == shape
        layout = self._layout_of(given, shape, inputs.device) if has_a_plain_mask else None
        report = PaddingReport() if is_in_backward() else self.report
        report.batches += 1
        report.received += shape[0] * shape[1]
        report.computed += shape[0] * shape[1]
        report.real += shape[0] * shape[1] if layout is None else layout.tokens - layout.leads

        reason = None
        if has_a_cache(backbone, given):
            if layout is not None and layout.places is None and not (torch.is_grad_enabled() or notes.labels):
                report.unshared[_HAS_A_CACHE] += 1  # This may be the first step of decoding by hand.
                return None
            reason = _HAS_A_CACHE
        elif not has_a_plain_mask:
            reason = "its attention_mask is not one number for each token"
        elif layout is None or layout.tokens <= shape[0]:
            return None
        elif layout.is_packed and not self._are_all_whole():
            reason = _MAY_MEET
        elif not self.is_probing:
            reason = self.limits.why_padding_matters(backbone, given, layout, is_for_scores=is_for_scores)
            reason = reason or self.change_in_the_model() or self._hook_in_the_way()
        if reason is not None:
            report.padded[reason] += 1
            warnings.warn(f"unpad_model left a batch as it was, because {reason}.", stacklevel=2)
            return None

        assert layout is not None
        prefixes = None
        if self._may_share(given):
            prefixes = self.sharing.prefixes_of(backbone, given, layout, self.blocks, self.inventories)
        if isinstance(prefixes, str):
            report.unshared[prefixes] += 1
            prefixes = None
        has_whole_blocks = any(block._route.whole is not None for block in self.blocks)
        # Without a mask, transformers would read the positions from the device again.
        if mask is None and has_whole_blocks:
            mask = torch.ones(shape, dtype=torch.int64, device=inputs.device)
        batch = Batch(
            layout,
            mask,
            self.inventories,
            prefixes,
            has_whole_blocks=has_whole_blocks,
            keeps_outputs=keeps_outputs(backbone, given),
            is_probe=self.is_probing,
        )
        return batch if self._has_work_for(batch) else None

    def _has_work_for(self, batch: Batch) -> bool:
        """A whole block gains even without padding: it needs no mask, and a compiled one keeps its graph."""
        layout = batch.unshared
        return layout.tokens > layout.shape[0] and (
            layout.places is not None or batch.prefixes is not None or self._are_all_whole()
        )

    def _are_all_whole(self) -> bool:
        return all(block._route.whole is not None for block in self.blocks)

    def _may_share(self, given: dict[str, Any]) -> bool:
        return (
            self.sharing.is_wanted
            and self.sharing.is_causal
            and not self.is_probing
            and has_several_examples(given)
        )

    def _layout_of(
        self, given: dict[str, Any], shape: tuple[int, int], device: torch.device
    ) -> Layout | None:
        if (source := source_of_the_layout(given)) is not None:
            (source,) = on_the_host(source)
            if "attention_mask" in given:
                return Layout.of_mask(source.bool(), device)
            return Layout.of_positions(source, shape, device)
        if (bounds := given.get("cu_seq_lens_q")) is not None:
            bounds = on_the_host(bounds)[0] if self._may_share(given) else bounds
            return Layout.of_bounds(bounds, shape, device, given.get("max_length_q"))
        if "position_ids" in given:
            return None
        return Layout.of_positions(torch.arange(shape[1], device="cpu")[None], shape, device)

    def _hook_in_the_way(self) -> str | None:
        inside = [self.inventories[block].states for block in self.blocks]
        hook = foreign_hook(itertools.chain(map(vars, self.later_modules), *inside))
        return hook and f"the hook {hook} may read its shape or its padding. Remove the hook when you train"

    def change_in_the_model(self) -> str | None:
        """Say what has changed since the probe, so that padding may matter now."""
        if not {unwrapped(each) for stack in self.stacks for each in stack} <= set(self.blocks):
            return "the model has other blocks than before. Call unpad_model again"
        change = next(
            filter(None, (block._route.change_in(block, self.inventories) for block in self.blocks)), None
        )
        return change and f"{change}. Call unpad_model again"


def _run_under(batch: Batch | None) -> None:
    running.batch = batch
    deferring.batch = batch


def register() -> None:
    attention.register()
    masks.register()

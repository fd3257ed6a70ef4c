"""Decide, as a batch enters the backbone, whether its padding can be skipped without changing any result."""

import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import never_traced, unwrapped
from .._hooks import foreign_hook
from . import attention, masks
from .batch import Batch
from .blocks import running
from .inventory import Inventories
from .kernels import choose_attention_kernels
from .layout import Layout
from .masks import deferring
from .padding_check import watch_for_reads

_CACHES = ("cache", "past_key_values", "cache_params", "state")
_LABELS = ("labels", "shift_labels")
_HAS_A_CACHE = "it has or asks for a cache, as by default outside model.train(). Pass use_cache=False"
_MAY_MEET = "its examples lie end to end, and these blocks may let one reach the next. Pad them instead"
_PAD_ON_THE_RIGHT = "Pad on the right, and make the labels -100 where attention_mask is 0"


class _Notes(threading.local):
    """Passes the labels from the model to its backbone. DataParallel runs its replicas in threads."""

    def __init__(self) -> None:
        self.labels: dict[str, Tensor] = {}
        self.drops_a_cache = False  # This is true only without labels, when the caller may want the cache.
        self.copies: list[tuple[Tensor, Tensor]] = []  # Each tensor stands beside its copy on the host.


notes = _Notes()


class NoteLabels:
    """This pre-hook stands on the model, since its backbone sees no labels."""

    @never_traced
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        notes.labels = {name: kwargs[name] for name in _LABELS if isinstance(kwargs.get(name), Tensor)}
        notes.copies = []
        if notes.labels and (source := _source_of_the_layout(kwargs)) is not None:
            _on_the_host(source, *notes.labels.values())
            for labels, copy in notes.copies[-len(notes.labels) :]:
                vars(labels)["_leantrain_on_host"] = copy  # This spares chunk_head a read of its own.


def _makes_a_needless_cache(backbone: Any, given: dict[str, Any]) -> bool:
    """Tell whether a call for a loss would get a cache only because that is the model's default."""
    asks = any(name in given for name in ("use_cache", *_CACHES))
    if asks or not getattr(backbone.config.get_text_config(), "use_cache", False):
        return False
    if notes.labels or (backbone.training and torch.is_grad_enabled()):
        return True
    # With a cache, transformers would not keep the examples of one row apart.
    positions = given.get("position_ids")
    if "attention_mask" in given or not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    return bool((_on_the_host(positions)[0].diff() != 1).any())


class _NoCache:
    """Stands in an output for the cache that was not made, so that passing it on is no silent mistake."""


def _source_of_the_layout(given: dict[str, Any]) -> Tensor | None:
    source = given.get("attention_mask")
    if source is None and given.get("cu_seq_lens_q") is None:
        source = given.get("position_ids")
    return source if isinstance(source, Tensor) and source.ndim == 2 else None


def _on_the_host(*tensors: Tensor) -> list[Tensor]:
    """Copy tensors of integers in one transfer, since each transfer makes the host wait for the device."""
    copies = {id(tensor): copy for tensor, copy in notes.copies}
    if remote := [tensor for tensor in tensors if not tensor.is_cpu and id(tensor) not in copies]:
        joined = torch.cat([tensor.flatten().to(remote[0].device, torch.int64) for tensor in remote]).cpu()
        for tensor, piece in zip(remote, joined.split([tensor.numel() for tensor in remote]), strict=True):
            copies[id(tensor)] = piece.view(tensor.shape)
            notes.copies.append((tensor, copies[id(tensor)]))
    return [copies.get(id(tensor), tensor) for tensor in tensors]


@dataclasses.dataclass(eq=False)
class Unpad:
    """Holds the backbone's two hooks, and what the probe has found of the model."""

    positional: list[str]  # These are the names of the backbone's arguments.
    blocks: list[Any]
    stacks: list[nn.ModuleList]  # These lists hold the blocks.
    later_modules: list[nn.Module]  # These get the blocks' outputs, as the last norm does.
    inventories: Inventories = dataclasses.field(default_factory=Inventories)
    may_start_late: bool = True  # Padding on the left does not reach real tokens.
    has_exact_leads: bool = True
    may_have_holes: bool = True
    is_probing: bool = False
    has_skipped: bool = False  # This tells whether any batch has skipped padding.
    was_read: bool = False  # A loss has read the padding.

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()
        vars(self).update(state)

    @never_traced
    def enter(self, backbone: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self.positional, args, strict=False)) | kwargs
        given = {name: each for name, each in given.items() if each is not None}
        changes: dict[str, Any] = {}
        if any(isinstance(given.get(name), _NoCache) for name in _CACHES):
            raise ValueError(
                "unpad_model made no cache in the call that this is from. Pass use_cache=True there."
            )
        notes.drops_a_cache = _makes_a_needless_cache(backbone, given)
        if notes.drops_a_cache:
            given["use_cache"] = False
            changes["use_cache"] = False
            notes.drops_a_cache = not notes.labels
        try:
            batch = self._batch_for(backbone, given)
        finally:
            notes.labels = {}
            notes.copies = []
        if isinstance(batch, str):
            warnings.warn(f"unpad_model left a batch as it was, because {batch}.", stacklevel=2)
        running.batch = None
        deferring.batch = None
        if isinstance(batch, Batch):
            running.batch = batch
            changes["attention_mask"] = batch.mask
            if any(block._route.whole is not None for block in self.blocks):
                choose_attention_kernels(batch.layout.device)
                deferring.batch = batch
        args = tuple([changes.pop(name, each) for name, each in zip(self.positional, args, strict=False)])
        return args, kwargs | changes

    @never_traced
    def exit(self, backbone: nn.Module, args: tuple[Any, ...], output: object) -> None:
        batch = running.batch
        running.batch = None
        deferring.batch = None
        if notes.drops_a_cache and dataclasses.is_dataclass(output):
            for name in {field.name for field in dataclasses.fields(output)}.intersection(_CACHES):
                vars(output)[name] = _NoCache()
        if batch is not None:
            batch.end()
            self.has_skipped |= batch.has_skipped
            if batch.has_skipped and batch.layout.places is not None and torch.is_grad_enabled():
                watch_for_reads(output, batch.layout, self._refuse_a_read, also_frozen=backbone.training)

    def in_groups(self) -> Callable[[range, int], AbstractContextManager[None]]:
        """Return what lets the backbone run some rows of the present batch, now or again in backward."""
        return functools.partial(self._on_some_rows, running.batch)

    @contextmanager
    def _on_some_rows(self, whole: Batch | None, rows: range, total: int) -> Iterator[None]:
        batch = whole if len(rows) == total else None
        if whole is not None and 0 < len(rows) < total == whole.layout.shape[0]:
            batch = whole.of_some_rows(rows)
            is_whole = all(block._route.whole is not None for block in self.blocks)
            if batch.layout.tokens <= len(rows) or (batch.layout.places is None and not is_whole):
                batch = None
        before = running.batch, deferring.batch
        try:
            running.batch = batch
            deferring.batch = batch if any(block._route.whole is not None for block in self.blocks) else None
            yield
        finally:
            running.batch, deferring.batch = before
            if whole is not None and batch is not None:
                batch.end()
                whole.has_skipped |= batch.has_skipped

    def _refuse_a_read(self) -> None:
        self.was_read = True
        raise RuntimeError(
            "A loss has read the outputs at padding, which unpad_model skips, so these gradients are wrong. "
            f"{_PAD_ON_THE_RIGHT}; or call repad_model. Later batches keep their padding."
        )

    def _batch_for(self, backbone: Any, given: dict[str, Any]) -> Batch | str | None:
        """Return the batch, or the reason why it keeps its padding. With None it has nothing to gain."""
        config = backbone.config.get_text_config()
        inputs = given.get("input_ids", given.get("inputs_embeds"))
        if inputs is None or inputs.ndim < 2 or inputs.shape[1] < 2 or not inputs.numel():
            return None
        shape = (inputs.shape[0], inputs.shape[1])
        mask = given.get("attention_mask")
        trains = backbone.training and torch.is_grad_enabled()
        if given.get("use_cache", getattr(config, "use_cache", False)) or any(
            name in given for name in _CACHES
        ):
            generates = not (torch.is_grad_enabled() or notes.labels)
            return None if generates else _HAS_A_CACHE
        if mask is not None and getattr(mask, "shape", None) != shape:
            return "its attention_mask is not one number for each token"
        labels = {name: each for name, each in notes.labels.items() if each.shape == shape}
        layout = self._layout_of(given, labels, shape, inputs.device)
        if layout is None or layout.tokens <= shape[0]:
            return None
        if layout.places is None and not all(block._route.whole is not None for block in self.blocks):
            return _MAY_MEET if layout.is_packed else None
        if not self.is_probing:
            reason = self._why_padding_matters(layout, labels, trains)
            if reason := reason or self.change_in_the_model() or self._hook_in_the_way():
                return reason
        if mask is None:  # Else transformers would read the positions from the device once more.
            mask = torch.ones(shape, dtype=torch.int64, device=inputs.device)
        keeps_outputs = bool(
            given.get("output_hidden_states", getattr(config, "output_hidden_states", False))
        )
        return Batch(layout, mask, self.inventories, keeps_outputs=keeps_outputs, is_probe=self.is_probing)

    def _layout_of(
        self, given: dict[str, Any], labels: dict[str, Tensor], shape: tuple[int, int], device: torch.device
    ) -> Layout | None:
        source = _source_of_the_layout(given)
        if source is not None:
            source = _on_the_host(source, *labels.values())[0]
            if "attention_mask" in given:
                return Layout.of_mask(source.bool(), device, with_leads=self.has_exact_leads)
            return Layout.of_positions(source, shape, device)
        if "cu_seq_lens_q" in given:
            return Layout.of_bounds(given["cu_seq_lens_q"], shape, device, given.get("max_length_q"))
        if "position_ids" in given:
            return None
        return Layout.of_positions(torch.arange(shape[1], device="cpu")[None], shape, device)

    def _why_padding_matters(self, layout: Layout, labels: dict[str, Tensor], trains: bool) -> str | None:
        if layout.places is None:
            return None
        if self.was_read:
            return "a loss has read the padding of an earlier one"
        if (layout.starts_late and not self.may_start_late) or (layout.has_holes and not self.may_have_holes):
            return "in this model, padding reaches the tokens that follow it. Pad on the right"
        for name, each in zip(labels, _on_the_host(*labels.values()), strict=True):
            is_read = each >= 0
            if (
                name == "labels"
            ):  # Most models predict a label from the place before it, and some from its own.
                is_read[:, :-1] |= each[:, 1:] >= 0
            if (is_read & layout.is_skipped).any():
                return f"it has labels that are predicted from padding. {_PAD_ON_THE_RIGHT}"
        # Without labels, only backward can show what the loss reads.
        if not labels and not trains:
            return "outside training only labels show which outputs are read. Pass labels for its tokens"
        if not labels and (layout.has_holes or (layout.starts_late and not layout.leads)):
            return "a loss may predict a token from the padding before it. Pass labels, or pad on the right"
        return None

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


def register() -> None:
    attention.register()
    masks.register()

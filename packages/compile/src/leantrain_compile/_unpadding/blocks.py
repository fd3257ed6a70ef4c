"""Run a block, or the tokenwise parts of one, on the kept tokens."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._common.joining import Mixin, join, leave
from .._compat import after_this_backward, is_compiled, is_in_backward, map_tensors, never_traced, tree_leaves
from .._tokens.layout import Indices
from .batch import Batch, Recordings
from .inventory import TESTED, Inventories, code_of
from .masks import DeferredMask
from .signature import (
    SERVED_MASKS,
    Signature,
    Tokens,
    describe_call,
    has_a_served_mask,
    leaves_of,
    map_leaves,
)
from .trace import finding_for, mixing_in

# These tell flash attention where examples end. "sdpa" ignores them, and they would make Dynamo compile
# again.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# Gathering costs a part about as much as this share of its tokens does.
_LEAST_SKIPPED = 1 / 8
_KEPT = "_leantrain_kept"  # leantrain-sac reads this; see docs/architecture.md.
_Finish = Callable[[Any], Any]


class _Running(threading.local):
    batch: Batch | None = None  # This is set while the backbone runs.
    # This is set while a block runs its parts on the kept tokens, also again in backward.
    indices: Indices | None = None
    drops_a_cache = False  # The backbone makes no cache, although its caller may expect one.


running = _Running()


@dataclass
class Route:
    """Says what of a block the probe found to be tokenwise, and how that was called."""

    whole: Signature | None
    parts: dict[str, Signature]  # The keys are paths inside the block.
    others: list[tuple[str, type]]  # These are the modules outside the parts of a block that is not whole.
    uses_parts: bool = False  # A whole block does so only once a mask has come that we cannot serve.

    def traced_in(self, block: nn.Module) -> list[tuple[nn.Module, Signature]]:
        if self.whole is not None:
            return [(block, self.whole)]
        return [(block.get_submodule(path), call) for path, call in self.parts.items()]

    def is_random_in(self, block: nn.Module, inventories: Inventories) -> bool:
        return any(finding_for(inventories[each], call).is_random for each, call in self.traced_in(block))

    def change_in(self, block: nn.Module, inventories: Inventories) -> str | None:
        """Say what has changed in the block since, so that its padding may matter now."""
        inventory = inventories.current(block)
        if self.whole is not None:
            mixing = mixing_in(inventory, self.whole)
            return mixing and f"a {type(block).__name__} now {mixing.reason}"
        if modules_outside(block, self.parts) != self.others:
            return f"a {type(block).__name__} has other modules than before"
        for path, call in self.parts.items():
            part = block.get_submodule(path)
            if mixing := mixing_in(inventories.current(part), call):
                return f"{path} now {mixing.reason}"
            _join_a_part(part, call)  # An adapter may have taken its place.
        return None


def modules_outside(
    module: nn.Module, parts: dict[str, Signature], prefix: str = ""
) -> list[tuple[str, type]]:
    found = [(prefix, code_of(module)[0])]
    for name, child in module.named_children():
        if prefix + name not in parts:
            found += modules_outside(child, parts, f"{prefix}{name}.")
    return found


class Unpadded(Mixin):
    """This mixin stands around the calls of a block, which has a `_route`, or of a part."""

    _route: Route | None = None
    _takes_flat_tokens: bool | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def __init_subclass__(cls, **options: Any) -> None:
        """Stay outside every class that is put in front later, so that those see only the kept tokens."""
        super().__init_subclass__(**options)

        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = super(cls, self).__call__
            if type(self) is not cls:
                return call(*args, **kwargs)
            if self._takes_flat_tokens is not None:
                return _call_a_part(call, self._takes_flat_tokens, args, kwargs)
            if self._route is None or (torch.compiler.is_compiling() and running.batch is None):
                return call(*args, **kwargs)
            # The call itself stays in this frame, where a compiler of the whole model can still reach it.
            args, kwargs, finish = _before_a_block(self, args, kwargs)
            try:
                return _after_a_block(finish, call(*args, **kwargs))
            except BaseException:
                _set_indices(None)
                raise

        cls.__call__ = __call__  # type: ignore[method-assign]


def attach(block: nn.Module, route: Route) -> None:
    join(block, Unpadded)
    vars(block)["_route"] = route
    if route.whole is None:
        route.uses_parts = True
        for path, call in route.parts.items():
            _join_a_part(block.get_submodule(path), call)


def _fall_back_to_the_parts(block: Any, inventories: Inventories) -> None:
    """The block mixes tokens only in attention, and there the model's own mask hides the padding."""
    block._route.uses_parts = True
    for path, call in block._route.parts.items():
        with contextlib.suppress(AttributeError):  # An adapter may have moved it.
            if mixing_in(inventories.current(part := block.get_submodule(path)), call) is None:
                _join_a_part(part, call)


def detach(module: nn.Module) -> None:
    for name in ("_route", "_takes_flat_tokens", _KEPT, TESTED):
        vars(module).pop(name, None)
    leave(module, Unpadded)


def saves_work(part: nn.Module) -> bool:
    """Tell whether a part has products to save. A norm costs less than gathering its tokens."""
    return any(parameter.ndim > 1 for parameter in part.parameters())


def _join_a_part(part: nn.Module, call: Signature) -> None:
    if "_takes_flat_tokens" not in vars(part) and saves_work(part):
        join(part, Unpadded)
        first = next(each for each in leaves_of(call) if isinstance(each, Tokens))
        vars(part)["_takes_flat_tokens"] = first.is_flat


def _call_a_part(
    call: Callable[..., Any], is_flat: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Dynamo traces this as a piece of its block."""
    indices = running.indices
    if indices is None or kwargs:
        return call(*args, **kwargs)
    leading = (indices.sources.numel(),) if is_flat else indices.sources.shape
    if not all([isinstance(each, Tensor) and each.shape[: len(leading)] == leading for each in args]):
        return call(*args)

    def narrow(tensor: Tensor) -> Tensor:
        tokens = tensor.flatten(0, len(leading) - 1).index_select(0, indices.kept.to(tensor.device))
        return tokens if is_flat else tokens[None]

    def widen(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        # Padding gets a real token's values. With zeros, a later division could make NaN, which masks let
        # through.
        is_row = tensor.shape[0] == 1
        sources = indices.sources.to(tensor.device)
        tokens = (tensor.squeeze(0) if is_row else tensor).index_select(0, sources.flatten())
        return tokens.unflatten(0, sources.shape) if is_row else tokens

    results = call(*[narrow(each) for each in args])
    return tuple([widen(each) for each in results]) if isinstance(results, tuple) else widen(results)


@never_traced
def _before_a_block(block: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], _Finish]:
    """Return the arguments for a block's call, and what is to be done to its results."""
    # A checkpoint around the block calls it again in backward, when only the mask still knows the batch.
    masks = [each for each in (*args, *kwargs.values()) if isinstance(each, DeferredMask)]
    route = block._route
    others = {name: each for name, each in kwargs.items() if name not in _BOUNDS}
    if running.batch is not None and (prefixes := running.batch.prefixes) and not prefixes.is_settled:
        prefixes.settle([each for each in tree_leaves((args, others)) if isinstance(each, Tensor)])
    if route.whole is not None and masks:
        batch = masks[0].batch
        call = describe_call(args, others, batch.layout.shape)
        if has_a_served_mask(call) and mixing_in(batch.inventories[block], call) is None:
            return _before_a_whole_block(batch, call, args, others, is_compiled=is_compiled(block))
    parts_batch = running.batch
    if route.whole is not None and parts_batch is not None:
        if masks and masks[0].is_untouched and not has_a_served_mask(call):
            _fall_back_to_the_parts(block, parts_batch.inventories)
        else:
            parts_batch = None
            problem = "because of its mask or other arguments"
            warnings.warn(f"unpad_model left a {type(block).__name__} padded, {problem}.", stacklevel=2)
    if masks:
        args = tuple([_as_requested(each) for each in args])
        kwargs = {name: _as_requested(each) for name, each in kwargs.items()}
    if not route.uses_parts or (running.batch is None and is_in_backward()):
        return args, kwargs, _as_they_are
    return args, kwargs, _before_the_parts(block, parts_batch)


@never_traced
def _after_a_block(finish: _Finish, results: object) -> Any:
    """On `finish` itself, this decorator would make a cycle that keeps its tensors until a collection."""
    return finish(results)


def _as_requested(item: object) -> Any:
    return item.as_requested() if isinstance(item, DeferredMask) else item


def _as_they_are(results: object) -> Any:
    return results


def _before_a_whole_block(
    batch: Batch, call: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_compiled: bool
) -> tuple[Any, dict[str, Any], _Finish]:
    padded: dict[int, Tensor] = {}  # The keys are the identities of the flat rows.
    recordings = Recordings()

    def narrow(description: Signature, item: Any) -> Any:
        if description in SERVED_MASKS:
            return batch.examples(item.pattern, is_for_a_graph=is_compiled)
        if not isinstance(description, Tokens):
            return item
        row = batch.narrow(item, is_flat=description.is_flat)
        padded[id(row)] = item
        return row

    def widen(row: Tensor) -> Tensor:
        padded[id(row)] = batch.widen(row)
        return padded[id(row)]

    def finish(rows: object) -> Any:
        results = map_tensors(widen, rows)
        recordings.widen(batch, padded)
        return results

    batch.has_skipped = True
    args, items = map_leaves(narrow, call, (args, tuple(kwargs.items())))
    return args, dict(items), finish


def _before_the_parts(block: nn.Module, batch: Batch | None) -> _Finish:
    indices = None
    vars(block).pop(_KEPT, None)
    # Under a reentrant checkpoint around the block, no hook could tell its second pass of the indices.
    is_told = batch is not None and batch.has_gradients == torch.is_grad_enabled()
    if batch is not None and is_told and batch.layout.tokens <= (1 - _LEAST_SKIPPED) * batch.layout.slots:
        indices = batch.layout.indices
        batch.has_skipped = True
        vars(block)[_KEPT] = indices.kept
    recordings = Recordings()

    def resume(_: Tensor) -> None:
        """A checkpoint may now run the parts again, and other batches may have come between."""
        running.indices = indices
        after_this_backward(functools.partial(_set_indices, None))

    def watch(result: Tensor) -> Tensor:
        if result.requires_grad:
            result.register_hook(resume)
        return result

    def finish(results: object) -> Any:
        running.indices = None
        vars(block).pop(_KEPT, None)
        if batch is not None and indices is not None:
            recordings.widen(batch, {})
        map_tensors(watch, results)
        return results

    running.indices = indices
    return finish


@never_traced
def _set_indices(indices: Indices | None) -> None:
    running.indices = indices

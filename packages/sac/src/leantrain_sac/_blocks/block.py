"""Run a block under its policy.

The block's *attachment* holds the policy. Its *key* is a string for that policy, on which Dynamo guards.
"""

import dataclasses
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from .._common.joining import Mixin, is_mixin, join, leave
from .._compiled.annotation import Annotator
from .._compiled.block_hooks import CompiledBlockHooks, awaits_a_reader
from .._compiled.partition import choose_saved
from .._eager.call_log import CallLog
from .._eager.spares import SpareResults
from .._eager.tape import Tape
from .._offloading import offloader
from .._policy import Policy, PolicyWarning
from .._policy.module_paths import ModulePaths, traced_module_path
from .._policy.operators import shapes_of, tensors_in
from .._policy.verdicts import IndexedPolicy, RuleMatcher
from .._tiling import masks
from .._tiling.candidates import expect_tiles, leave_candidates, set_tiles
from .._tiling.registry import findings_in
from .._tiling.widths import PaddedValues

# Dynamo guards on strings, but not on what a function closes over. So each policy has a key.
_keys: dict[tuple[Policy, bool], str] = {}
_contexts: dict[str, Callable[[], Any]] = {}
_key_numbers = itertools.count()
# leantrain-head reads this attribute of a block; see docs/architecture.md.
_CHUNK_BYTES = "_leantrain_chunk_bytes"
STATE = ("_attachment", "_policy_key", "_planned_elements", "_measured", "_auditor", _CHUNK_BYTES)


def in_a_graph(policy: Policy | None) -> Policy | None:
    """Return a policy without what acts outside a block's graph."""
    return policy and dataclasses.replace(policy, recompute_output=False, offload=False)


class Attachment:
    """Holds a block's policy, with what it has already been warned of."""

    def __init__(
        self,
        policy: Policy,
        *,
        planned: bool = False,
        new_log: Callable[[], CallLog] | None = None,
        spares: SpareResults | None = None,
    ) -> None:
        self.policy = policy
        self.planned = planned
        self.indexed = IndexedPolicy(policy)
        self.new_log = new_log
        self.spares = spares
        self.eager_calls = 0
        # This holds until a call has shown whether any part can be tiled.
        self.owes_tiles = policy.tiles > 0 and not planned
        self.acts_outside = policy.recompute_output or policy.offload
        policy = in_a_graph(policy) or policy
        if (policy, planned) not in _keys:
            key = _keys[policy, planned] = f"{policy!r} {next(_key_numbers)}"
            _contexts[key] = _context_function(IndexedPolicy(policy), key, planned)
        self.key = _keys[policy, planned]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Attachment, planned=self.planned), (self.policy,)


class Measured(NamedTuple):
    """Holds what a block's calls were like when its plan was measured."""

    input_shapes: frozenset[tuple[int, ...]]
    found_gradients: bool


def class_name(module: nn.Module) -> str:
    """Return the name of a module's class, without what FSDP and the packages put in front of it."""
    own = (kind for kind in type(module).__mro__ if "torch.distributed.fsdp" not in kind.__module__)
    return next(kind.__name__ for kind in own if not (kind.__name__.startswith("FSDP") or is_mixin(kind)))


def has_gradients(block: nn.Module) -> bool:
    first = next((parameter for parameter in block.parameters() if parameter.requires_grad), None)
    return first is not None and first.is_leaf and first.grad is not None


def attachment_of(block: nn.Module) -> Attachment | None:
    return vars(block).get("_attachment")


def controller_of(module: nn.Module) -> Any:
    """Return what chooses a policy for each call, with its methods `run_block` and `release`, or None."""
    return vars(module).get("_budget_controller")


def follow(block: nn.Module, attachment: Attachment | None) -> None:
    """Switch a joined block to another attachment, at next to no cost."""
    state = block.__dict__
    if _tiles_of(state["_attachment"]) != _tiles_of(attachment):
        set_tiles(block, _tiles_of(attachment))
    state["_attachment"] = attachment
    state["_policy_key"] = attachment and attachment.key


def limit_chunks(blocks: list[nn.Module], chunk_bytes: int | None) -> None:
    """Tell a chunked head of the model around these blocks how much it may take, or with None lift that."""
    for block in blocks:
        if chunk_bytes is None:
            vars(block).pop(_CHUNK_BYTES, None)
        else:
            vars(block)[_CHUNK_BYTES] = chunk_bytes


def _tiles_of(attachment: Attachment | None) -> int:
    return 0 if attachment is None else attachment.policy.tiles


def attach(
    block: nn.Module,
    attachment: Attachment | None,
    planned_elements: int | None = None,
    measured: Measured | None = None,
    auditor: object = None,
) -> None:
    """Give a block an attachment, or take its policy off with None.

    `planned_elements` is the largest input for which a plan holds. With it the block stays joined, to warn.
    So does an `auditor`, whose method `run` stands around each call.
    """
    if controller_of(block) is not None:
        raise ValueError(
            "These blocks are under limit_memory, which chooses their policies. Call remove_policy first."
        )
    if (groups := vars(block).get("_row_groups")) is not None:
        groups.release()  # A plan's groups of rows end with its policies.
    before = type(block)
    (leave if attachment is None and planned_elements is None else join)(block, PolicyBlock)
    if tiles := _tiles_of(attachment):
        set_tiles(block, tiles)
    else:
        leave_candidates(block)
    if type(block) is not before or tiles != _tiles_of(attachment_of(block)):
        _compat.after_a_change_of_class()
    for name in STATE:
        vars(block).pop(name, None)
    if isinstance(block, PolicyBlock):
        _compat.allow_checkpoint_contexts()
        _set_state(block, attachment, planned_elements)
        vars(block).update(_measured=measured, _auditor=auditor)


@contextmanager
def attachments_preserved(blocks: list[nn.Module]) -> Iterator[None]:
    names = "_attachment", "_planned_elements", "_measured", "_auditor"
    before: list[list[Any]] = [[block, *map(vars(block).get, names)] for block in blocks]
    chunk_bytes = vars(blocks[0]).get(_CHUNK_BYTES)
    groups = {vars(block).get("_row_groups") for block in blocks} - {None}
    try:
        yield
    finally:
        for state in before:
            attach(*state)
        limit_chunks(blocks, chunk_bytes)
        for each in filter(None, groups):
            each.install()


def _set_state(block: nn.Module, attachment: Attachment | None, planned_elements: int | None) -> None:
    key = None if attachment is None else attachment.key
    if attachment is not None and attachment.acts_outside and not _compat.dynamo_follows_calls():
        key = "eager"
    vars(block).update(_attachment=attachment, _policy_key=key, _planned_elements=planned_elements)
    if _tiles_of(attachment):
        expect_tiles(block)


class PolicyBlock(Mixin):
    """This mixin runs a block's `forward` under its policy: on a tape, or as a region of a graph."""

    _attachment: Attachment | None
    _policy_key: str | None
    _planned_elements: int | None
    _measured: Measured | None = None
    _auditor: Any = None
    _row_groups: Any = None  # A plan may run the module around this block in groups of rows.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self._attachment is not None and self._attachment.acts_outside:
                return _run_outside_the_graph(self, super().__call__, args, kwargs)
            return super().__call__(*args, **kwargs)
        call = functools.partial(_surrounded, self, super().__call__)
        if (controller := self.__dict__.get("_budget_controller")) is not None:
            return controller.run_block(self, call, args, kwargs)
        if self._planned_elements is None or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        inputs = _before_call(self, (args, kwargs))
        if self._auditor is not None:
            return self._auditor.run(self, functools.partial(call, *args, **kwargs), inputs)
        outputs = call(*args, **kwargs)
        if _recorders:
            _after_call(self, inputs, outputs)
        return outputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward
        key = self._policy_key
        if key is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return _run_taped(self, forward, args, kwargs, None)
        if key == "eager":
            return _run_taped(self, forward, args, kwargs, f"{_IN_ONE_GRAPH}, from torch 2.5")

        def region() -> Any:
            _compat.region_began()
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            return _run_taped(self, forward, args, kwargs, _GRAPH_BREAK)

        _compat.begin_region()
        # Workaround (drop with torch 2.11): the caches' keys leave out `context_fn`. The compiler ignores
        # `preserve_rng_state`, but it is part of the graph, and so of those keys,
        # https://github.com/pytorch/pytorch/pull/169959.
        checkpoint = torch.utils.checkpoint.checkpoint  # Dynamo has imported this module.
        return checkpoint(region, use_reentrant=False, context_fn=_contexts[key], preserve_rng_state=key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _set_state(self, self._attachment, self._planned_elements)  # Keys belong to one process.


def _surrounded(block: PolicyBlock, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a block, with what its policy and its predecessor's do around the call."""
    attachment = block._attachment
    if masks.living and (not _tiles_of(attachment) or _compat.is_compiled(block)):
        args, kwargs = masks.with_whole_masks(args, kwargs)
    acts = attachment is not None and (attachment.acts_outside or awaits_a_reader())
    if acts and torch.is_grad_enabled() and _compat.is_compiled(block) and block._policy_key != "eager":
        assert attachment is not None
        with CompiledBlockHooks(block, attachment.policy, args, kwargs) as hooks:
            outputs = call(*args, **kwargs)
        if (reason := hooks.close(outputs)) and not attachment.planned:
            warn(f"A compiled {type(block).__name__} cannot follow recompute_output, because {reason}.")
    elif _tiles_of(attachment) and not _compat.is_compiled(block):
        if torch.is_grad_enabled():  # Adapters, or another attention, may have come since the policy.
            set_tiles(block, _tiles_of(attachment))
            expect_tiles(block)
        hidden = tensors_in((args, kwargs))[:1]
        with PaddedValues(block, max([1, *(each.size(-1) for each in hidden if each.ndim)])):
            outputs = call(*args, **kwargs)
    else:
        outputs = call(*args, **kwargs)
    if offloader.offloaders:
        offloader.after_a_block((args, kwargs), outputs)
    if attachment is not None and attachment.owes_tiles:
        _warn_if_nothing_is_tiled(block, attachment)
    return outputs


@_compat.never_compiled
def _run_outside_the_graph(
    block: PolicyBlock, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if torch.is_grad_enabled() and block._attachment is not None and not block._attachment.eager_calls:
        warn(f"A {type(block).__name__} follows its policy but is not compiled, because {_IN_ONE_GRAPH}.")
    return _surrounded(block, call, *args, **kwargs)


_IN_ONE_GRAPH = (
    "recompute_output and offload act between graphs. Compile each block, by compile_model or block.compile()"
)
_GRAPH_BREAK = "it has a graph break. TORCH_LOGS=graph_breaks shows where"


_BeforeCall = Callable[[nn.Module, list[Tensor]], object]
_AfterCall = Callable[[nn.Module, list[Tensor], object], object]
_recorders: list[tuple[_BeforeCall, _AfterCall]] = []


@contextmanager
def recorded_by(before: _BeforeCall, after: _AfterCall) -> Iterator[None]:
    """Call back around each planned block that Python calls. Hooks would change the blocks' graphs."""
    try:
        _recorders.append((before, after))
        yield
    finally:
        _recorders.clear()


@_compat.never_compiled
def _after_call(block: PolicyBlock, inputs: list[Tensor], outputs: object) -> None:
    for _, after in _recorders if block._planned_elements == sys.maxsize else ():
        after(block, inputs, outputs)


@_compat.never_compiled
def _before_call(block: PolicyBlock, arguments: object) -> list[Tensor]:
    """Warn of a call that its plan does not cover, and return its inputs."""
    inputs = tensors_in(arguments)
    for before, _ in _recorders if block._planned_elements == sys.maxsize else ():
        before(block, inputs)
    if excess := _beyond_the_plan(block, block._planned_elements or 0, (*shapes_of(inputs[:1]), (0,))[0]):
        warn(
            f"A {type(block).__name__} {excess}, so the step may exceed its memory budget. Plan on the "
            "largest batch, and on two if gradients accumulate; or use limit_memory."
        )
    return inputs


@_compat.never_compiled
def _warn_if_nothing_is_tiled(block: PolicyBlock, attachment: Attachment) -> None:
    attachment.owes_tiles = False
    findings = findings_in(block)
    # Of the blocks that share a graph, only the first has findings.
    if (findings or attachment.eager_calls) and all(isinstance(each, str) for each in findings.values()):
        reasons = "; ".join(f"{path} {reason}" for path, reason in findings.items())
        warn(
            f"No part of a {type(block).__name__} is tiled: {reasons or 'it calls none'}. A part is a "
            "submodule with weights that takes one tensor, and treats each token alone."
        )


def _beyond_the_plan(block: PolicyBlock, elements: int, shape: tuple[int, ...]) -> str | None:
    if (size := math.prod(shape)) > elements:
        return f"got an input {size / max(elements, 1):.2f} times as large as it was planned for"
    if block.training and getattr(block, "gradient_checkpointing", None) is True and block._measured:
        return "also checkpoints itself"
    if block._measured is None:
        return None
    shapes, found_gradients = block._measured
    if not any(len(shape) == len(other) and all(map(int.__le__, shape, other)) for other in shapes):
        return f"was planned for the shape {list(max(shapes))}, and got one that is longer on one side"
    if not found_gradients and has_gradients(block):
        return "was planned without gradients, and found those of an earlier pass"
    return None


@_compat.never_compiled
def _run_taped(block: PolicyBlock, forward: Any, args: Any, kwargs: Any, why_eager: str | None) -> Any:
    attachment = block._attachment
    name = type(block).__name__
    assert attachment is not None
    matcher = RuleMatcher(attachment.indexed)
    log = None if attachment.new_log is None else attachment.new_log()
    paths = ModulePaths(block) if attachment.indexed.reads_modules or log else None
    tape = Tape(matcher, str if paths is None else paths.current, log, attachment.spares)
    tape.take_inputs((args, kwargs))
    try:
        with _compat.modes_restored_on_error(), paths or nullcontext(), tape:
            outputs = forward(*args, **kwargs)
            tape.take_outputs(outputs)
    except BaseException:
        # Ctrl-C can arrive while a context is being entered or left, and then leave half of it behind.
        _compat.remove_global_hooks_of(paths)
        tape.leave_its_contexts()
        raise
    attachment.eager_calls += 1
    if attachment.eager_calls == 1 and log is None:
        if why_eager is not None:
            warn(f"A {name} follows its policy but is not compiled, because {why_eager}.")
        if any(_compat.is_compiled(part) for part in block.modules() if part is not block):
            warn(f"Compiled modules inside a {name} run eagerly under its policy. Compile the block instead.")
        if not attachment.planned:
            _warn_of_unmatched_rules(matcher, f"a {name}")
    return outputs


def _context_function(indexed: IndexedPolicy, key: str, planned: bool) -> Callable[[], Any]:
    def contexts() -> Any:
        if not _compat.is_in_graph_region():
            return nullcontext(), nullcontext()
        matcher = RuleMatcher(indexed)
        done = functools.partial(_warn_of_unmatched_rules, matcher, "a compiled block")
        module_path = functools.partial(traced_module_path, PolicyBlock)
        unused = _compat.TorchDispatchMode()
        if not _compat.is_tracing():  # This backend runs the graph as it is.
            return Tape(matcher, module_path), unused
        _compat.install_cut(choose_saved)
        return Annotator(matcher, key, module_path, (lambda: None) if planned else done), unused

    return contexts


def _warn_of_unmatched_rules(matcher: RuleMatcher, where: str) -> None:
    for rule in matcher.unmatched():
        warn(
            f"{rule} matched nothing in {where}. Rules see neither views nor composite ops such as "
            "aten.linear; policy_report lists the ops that a block runs."
        )


def warn(message: str) -> None:
    warnings.warn(message, PolicyWarning, stacklevel=2)

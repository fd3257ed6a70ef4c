"""Record the operators of one call on a *tape*, and give autograd references to their results.

Backward replays operators and never Python. So hooks, caches and counters act once, branches stay as they
were taken, and only what a gradient needs is computed again.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._compat import OpOverload, UnguardedDispatchMode, has_plain_storage, is_wrapper, marks_of, write_count
from .._offloading.offloader import offloader_for
from .._policy.operators import (
    NEVER_TENSORS,
    UNKNOWN,
    OpTraits,
    argument,
    draws_random_numbers,
    tensors_in,
    traits_of,
    why_never_repeated,
)
from .._policy.verdicts import RuleMatcher, Verdict
from .._weak import weakly
from .call_log import CallLog
from .replay import RandomState, RecordedOp, Value, View, copy_of, default_generator, materialise
from .saved import SavedTensor
from .spares import SpareResults

_Writes = Sequence[tuple[Tensor, Value]]  # Each tensor stands beside its value from before.
_NOT_DENSE = "it is not a dense tensor"
_BY_HEAD = 4  # Queries and keys have so many dimensions.
_NO_KWARGS: dict[str, Any] = {}
_call_numbers = itertools.count()
# Outputs of blocks with `recompute_output`, and their write counts, for as long as they exist.
_handed_on: "WeakKeyDictionary[UntypedStorage, tuple[Value, int]]" = WeakKeyDictionary()


class Tape(UnguardedDispatchMode):
    """Records the operators of one call of a block, and saves views for backward in place of tensors."""

    supports_higher_order_operators = True

    def __init__(
        self,
        matcher: RuleMatcher,
        module_path: Callable[[], str],
        log: CallLog | None = None,
        spares: SpareResults | None = None,
    ) -> None:
        super().__init__()
        self._matcher = matcher
        self._module_path = module_path
        self._log = log
        self._spares = spares
        self._contexts = ExitStack()
        self._call = next(_call_numbers)
        self._values: dict[ref[UntypedStorage], Value] = {}
        self._kept: list[tuple[ref[Value], Tensor]] = []
        self._packed: list[tuple[View, Any]] = []  # Few blocks ever need them as `SavedTensor`s.
        self._followed: list[SavedTensor] = []
        self._inputs: list[Value] = []
        self._state: list[Value] = []  # These are buffers and the like, after this call wrote to them.
        self._exposed: list[Value] = []  # These are buffers that it may have written to.

    def __enter__(self) -> "Tape":
        # Autograd holds on to its hooks, and must not hold the tape.
        hooks = torch.autograd.graph.saved_tensors_hooks(weakly(self._pack), _unpack)
        for context in (_compat.compilation_suspended(), hooks, _PointerWatch(self)):
            self._contexts.enter_context(context)
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self.leave_its_contexts()
        self._seal()

    def leave_its_contexts(self) -> None:
        self._contexts.close()

    def take_inputs(self, inputs: object) -> None:
        for tensor in filter(has_plain_storage, tensors_in(inputs)):
            value, writes = _handed_on.get(tensor.untyped_storage(), (None, 0))
            if value is not None and writes == write_count(tensor):
                self._values[ref(tensor.untyped_storage())] = value
            elif tensor.grad_fn is not None:
                self._inputs.append(self._value_of(tensor))

    def take_outputs(self, outputs: object) -> None:
        for tensor in filter(has_plain_storage, tensors_in(outputs)):
            value = self._value_of(tensor)
            if value.recorded is not None and self._matcher.indexed.policy.recompute_output:
                value.joins_blocks = True
                _handed_on[tensor.untyped_storage()] = value, write_count(tensor)
            elif not value.must_be_dropped:
                self._keep(value, tensor)  # This costs nothing, since what comes next holds it too.
                if self._log is not None:
                    self._log.returned(value)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # This runs for every operator, and on a GPU its time can be the step's. Rare work waits behind tests.
        kwargs = kwargs or _NO_KWARGS
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)  # Its results count as coming from outside, and are kept.
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # The subclass goes first, and we record what it does inside.
        traits = traits_of(op)
        if traits.is_view:
            return traits.call(*args, **kwargs)
        module = self._module_path()
        log = self._log
        verdict = self._matcher.verdict(traits.name, module, (op, module, args, kwargs))
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        known = [tensor.untyped_storage() for tensor in inputs if has_plain_storage(tensor)]
        obstacle = None
        if len(known) < len(inputs):
            obstacle = _NOT_DENSE
        elif traits.is_uninitialised or (traits.makes_buffer and _compat.is_in_autograd_function()):
            obstacle = "a kernel may write to it unseen"
        if not (traits.is_known or verdict.vouches):
            obstacle = UNKNOWN
            for tensor in inputs:
                self._expose(tensor)
        written = self._written(traits, args, kwargs) if traits.writes else ()
        recorded = None if obstacle or verdict.saves else self._record(traits, args, kwargs, written)
        for _, value in written:
            if value.storage is not None and value.readers:
                value.keep(copy_of(value.storage))

        result = traits.call(*args, **kwargs) if log is None else log.timed(traits.call, args, kwargs)

        outputs = [result] if type(result) is Tensor else tensors_in(result)
        obstacle = obstacle or why_never_repeated(traits, inputs, outputs)
        made = []
        for position, tensor in enumerate(outputs):
            if not has_plain_storage(tensor):
                obstacle = _NOT_DENSE
            elif (storage := tensor.untyped_storage()) not in known:
                known.append(storage)
                value = self._values[ref(storage)] = Value(storage)
                value.is_blank = traits.is_uninitialised
                made.append((position, value))
        if written:
            if any(value.nbytes != tensor.untyped_storage().nbytes() for tensor, value in written):
                obstacle = "it resizes a tensor"
            made += self._overwritten(written, len(outputs))
        if obstacle is not None:
            recorded = None
            verdict = Verdict(True, True, obstacle)
        if recorded is not None:
            for position, value in made:
                value.recorded = recorded
                value.must_be_dropped = verdict.binding
                value.is_fleeting = traits.is_own and args[-1]
                recorded.makes.append((position, ref(value)))
            if traits.is_own and args[-1] and args[0].ndim == _BY_HEAD:
                # Only this norm's backward reads the projection, and attention's larger one comes first.
                recorded.reads[0].is_fleeting = True
        for tensor, before in written:
            self._hand_over(before, tensor)
        if log is not None:
            log.ran(op, module, inputs, outputs, recorded, [value for _, value in made], verdict)
        return result

    def _written(self, traits: OpTraits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Writes:
        tensors = tensors_in([argument(traits, name, args, kwargs) for name in traits.writes])
        by_value = {self._value_of(tensor): tensor for tensor in tensors if has_plain_storage(tensor)}
        return [(tensor, value) for value, tensor in by_value.items()]

    def _record(
        self, traits: OpTraits, args: tuple[Any, ...], kwargs: dict[str, Any], written: _Writes
    ) -> RecordedOp:
        is_random = traits.is_seeded and draws_random_numbers(traits, args, kwargs)
        recorded = RecordedOp(traits, self._call, _random_state(traits, args, kwargs) if is_random else None)
        unread = []
        if written:
            recorded.writes = [value for _, value in written]
            overwrites = traits.overwrites or (written[0][1].is_blank and _permutes(traits, args))
            unread = [tensor for tensor, _ in written if overwrites and _fills_its_storage(tensor)]
        recorded.args = self._views(args, recorded.reads, unread)
        if kwargs:
            views = self._views(kwargs.values(), recorded.reads, unread)
            recorded.kwargs = dict(zip(kwargs, views, strict=True))
        return recorded

    def _views(self, items: Iterable[Any], reads: list[Value], unread: list[Tensor]) -> list[Any]:
        views = []
        for item in items:
            if type(item) in NEVER_TENSORS:
                pass
            elif isinstance(item, Tensor):
                if unread and item is unread[0]:
                    item = View(item, self._value_of(unread.pop()))
                else:
                    item = self._read(item)
                    reads.append(item.value)
            elif isinstance(item, (list, tuple)):
                item = self._views(item, reads, unread)
            views.append(item)
        return views

    def _overwritten(self, written: _Writes, first_position: int) -> list[tuple[int, Value]]:
        """Begin new values for the storages that an operator has written to, and return the block's own."""
        made = []
        for position, (tensor, before) in enumerate(written, first_position):
            storage = tensor.untyped_storage()
            value = self._values[ref(storage)] = Value(storage, before.external)
            if value.external:
                self._state.append(value)
            else:
                made.append((position, value))
        return made

    @property
    def _saved(self) -> list[SavedTensor]:
        self._followed += itertools.starmap(SavedTensor, self._packed)
        self._packed.clear()
        return self._followed

    def _hand_over(self, before: Value, tensor: Tensor) -> None:
        """Let what autograd has saved of a storage follow it to its new value."""
        for saved in self._saved if before.readers else ():
            if saved.latest is before:
                saved.follow(self._read(tensor).value)

    def _value_of(self, tensor: Tensor) -> Value:
        key = ref(storage := tensor.untyped_storage())
        value = self._values.get(key)
        if value is None:
            value = self._values[key] = Value(storage, True)
        return value

    def _read(self, tensor: Tensor) -> View:
        value = self._values.get(ref(tensor.untyped_storage())) or self._value_of(tensor)
        value.readers += 1
        if value.recorded is None and value.storage is None:
            self._keep(value, tensor)
        return View(tensor, value)

    def _keep(self, value: Value, tensor: Tensor) -> None:
        if value.storage is None:
            if value.joins_blocks:
                # An entry whose value holds its own key would never leave the table.
                _handed_on.pop(tensor.untyped_storage(), None)
            value.keep(tensor.untyped_storage())
            self._kept.append((ref(value), tensor))

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if _compat.is_ordinary(tensor) and has_plain_storage(tensor):
            view = self._read(tensor)
            self._packed.append((view, marks_of(tensor)))
            load: Callable[[], Tensor] = functools.partial(materialise, view, self._call)
            if self._spares is not None and view.value.recorded is not None:
                load = self._spares.add(tensor, view, load)
            return load if self._log is None else functools.partial(_load_and_log, load, view, self._log)
        if _compat.has_parts(tensor):
            return _compat.packed_by_parts(tensor, self._pack)
        whole = tensor if tensor.grad_fn is None else tensor.detach()
        return lambda: whole

    def _expose(self, tensor: Tensor) -> None:
        """Let a raw pointer or an unknown operator write to a tensor unseen. Weights are taken on trust."""
        if not has_plain_storage(tensor) or isinstance(_compat.base_of(tensor), torch.nn.Parameter):
            return
        before = self._value_of(tensor)
        storage = tensor.untyped_storage()
        if before.storage is not None and self._is_replayed_from(before):
            with _compat.without_modes():  # Otherwise this tape would record the copying.
                # The operators that are replayed from it need its present content.
                before.keep(copy_of(before.storage))
        elif before.external:
            self._exposed.append(before)
            return
        value = self._values[ref(storage)] = Value(storage, before.external)
        self._hand_over(before, tensor)
        if value.external:
            self._exposed.append(value)
        elif self._log is not None:
            self._log.exposed(value)

    def _is_replayed_from(self, value: Value) -> bool:
        return value.readers > sum(saved.latest is value for saved in self._saved)

    def _swapped(self, tensor: Tensor) -> None:
        for saved in self._saved:
            if saved.is_the_input(tensor) and has_plain_storage(tensor):
                saved.become(self._read(tensor))

    def _seal(self) -> None:
        """Let go of what backward cannot reach, and guard the rest against later writes."""
        if self._followed or self._exposed or self._state:
            self._state += filter(self._is_replayed_from, self._exposed)
            while self._saved:
                self._followed.pop().settle(self._state)
        self._packed = []
        self._exposed = []
        inputs = set(map(ref, self._inputs))
        state = set(map(ref, self._state))
        kept = self._kept
        self._kept = []
        self._inputs = []
        self._state = []
        self._values.clear()
        offloads = self._matcher.indexed.policy.offload
        for reference, tensor in kept:
            value = reference()
            if value is None or value.storage is not tensor.untyped_storage():
                continue
            if reference in state:
                value.keep(copy_of(value.storage))  # The next call would write to it again.
            elif (
                offloads
                and (not value.external or reference in inputs)
                and (offloader := offloader_for(tensor))
            ):
                value.offload(offloader, tensor)
            else:
                value.watch(tensor)


def _load_and_log(load: Callable[[], Tensor], view: View, log: CallLog) -> Tensor:
    with log.reading(view.value):
        return load()


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


class _PointerWatch(TorchFunctionMode):
    """Reports the calls through which Triton, ctypes and NumPy reach a tensor's memory, and swaps of it."""

    _SWAP = Tensor.data.__set__  # type: ignore[attr-defined]
    _METHODS = frozenset((Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, _SWAP))

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._expose = weakly(tape._expose)
        self._swapped = weakly(tape._swapped)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in self._METHODS:
            if function == self._SWAP:
                function(*args)
                return self._swapped(args[0])
            self._expose(args[0])
        return function(*args, **kwargs) if kwargs else function(*args)


def _permutes(traits: OpTraits, args: tuple[Any, ...]) -> bool:
    """Tell whether an operator copies as many rows as its target has, as where experts undo their sorting."""
    return traits.op is torch.ops.aten.index_copy_.default and args[0].shape == args[3].shape


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _random_state(traits: OpTraits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RandomState:
    generator = argument(traits, "generator", args, kwargs)
    if generator is None:
        devices = [kwargs.get("device"), *(tensor.device for tensor in tensors_in(args)), "cpu"]
        generator = default_generator(torch.device(next(filter(None, devices))))
    return RandomState.of(generator)

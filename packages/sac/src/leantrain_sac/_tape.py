"""A policy in eager mode: record the operators of one call, and give autograd references to their results.

Backward replays operators and never Python. So hooks, caches and counters act once, branches stay as they
were taken, and only what a gradient needs is computed again.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from . import _compat
from ._compat import OpOverload, TorchDispatchMode, has_plain_storage, is_wrapper, write_count
from ._log import CallLog
from ._operators import Traits, argument, draws_random_numbers, tensors_in, traits_of, why_never_repeated
from ._policy import Judge, Verdict
from ._replay import RandomState, Step, Value, View, copy_of, materialise
from ._rules import OpCall

_call_numbers = itertools.count()
# Outputs of blocks with `recompute_output`, and their write counts, for as long as they exist.
_handed_on: "weakref.WeakKeyDictionary[UntypedStorage, tuple[Value, int]]" = weakref.WeakKeyDictionary()


class Tape(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, judge: Judge, module_path: Callable[[], str], log: CallLog | None = None) -> None:
        super().__init__()
        self._judge, self._module_path, self._log = judge, module_path, log
        self._call = next(_call_numbers)
        self._values: weakref.WeakKeyDictionary[UntypedStorage, Value] = weakref.WeakKeyDictionary()
        self._kept: list[tuple[weakref.ref[Value], Tensor]] = []
        self._inputs: list[Value] = []
        self._state: list[Value] = []  # buffers and the like, after this call wrote to them
        self._bound_to_drop: weakref.WeakSet[Value] = weakref.WeakSet()
        self._contexts = ExitStack()

    def __enter__(self) -> "Tape":
        self._contexts.enter_context(_compat.compilation_suspended())
        self._contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(_weakly(self._pack), _unpack))
        self._contexts.enter_context(_PointerWatch(_weakly(self._expose)))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._contexts.close()
        self._seal()

    def take_inputs(self, inputs: Any) -> None:
        for tensor in filter(has_plain_storage, tensors_in(inputs)):
            value, writes = _handed_on.get(tensor.untyped_storage(), (None, 0))
            if value is not None and writes == write_count(tensor):
                self._values[tensor.untyped_storage()] = value
            elif tensor.grad_fn is not None:
                self._inputs.append(self._value_of(tensor))
        if self._log is not None:
            self._log.began(inputs)

    def take_outputs(self, outputs: Any) -> None:
        for tensor in filter(has_plain_storage, tensors_in(outputs)):
            value = self._value_of(tensor)
            if value.step is not None and self._judge.book.policy.recompute_output:
                value.joins_blocks = True
                _handed_on[tensor.untyped_storage()] = value, write_count(tensor)
            elif value not in self._bound_to_drop:
                self._keep(value, tensor)  # costs nothing: what comes next holds it too
                if self._log is not None:
                    self._log.returned(value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)  # its results count as coming from outside, and are kept
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and we record what it does inside
        traits = traits_of(op)
        if traits.is_view:
            return op(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        written = tensors_in([argument(traits, name, args, kwargs) for name in traits.writes])
        module = self._module_path()
        verdict = self._judge.verdict(traits.name, module, OpCall(op, module, args, kwargs))
        obstacle = _obstacle(traits, inputs)
        written = list({t.untyped_storage(): t for t in written if has_plain_storage(t)}.values())
        before = [self._value_of(tensor) for tensor in written]
        step = None
        if obstacle is None and not verdict.saves:
            step = self._record(op, traits, args, kwargs, written)
        for value in before:
            if value.storage is not None and value.readers:
                value.keep(copy_of(value.storage))

        result = op(*args, **kwargs) if self._log is None else self._log.timed(op, args, kwargs)

        outputs = tensors_in(result)
        obstacle = obstacle or _obstacle(traits, outputs) or why_never_repeated(traits, inputs, outputs)
        if any(
            value.nbytes != t.untyped_storage().nbytes() for value, t in zip(before, written, strict=True)
        ):
            obstacle = "it resizes a tensor"
        if obstacle is not None:
            step, verdict = None, Verdict(True, True, obstacle)
        made = self._register(inputs, outputs, written, before, step)
        if verdict.binding and not verdict.saves:
            self._bound_to_drop.update(made)
        if self._log is not None:
            self._log.ran(op, module, inputs, step, made, verdict)
        return result

    def _record(self, op: OpOverload, traits: Traits, args: Any, kwargs: Any, written: list[Tensor]) -> Step:
        random = _random_state(traits, args, kwargs) if draws_random_numbers(traits, args, kwargs) else None
        step = Step(op, self._call, random)
        step.writes = [self._value_of(tensor) for tensor in written]
        unread = [t for t in written if traits.overwrites and _fills_its_storage(t)]
        step.args = self._views(args, step, unread)
        step.kwargs = {name: self._views(item, step, unread) for name, item in kwargs.items()}
        return step

    def _views(self, item: Any, step: Step, unread: list[Tensor]) -> Any:
        if isinstance(item, list | tuple):
            return [self._views(part, step, unread) for part in item]
        if not isinstance(item, Tensor):
            return item
        if unread and item is unread[0]:
            return View.of(item, self._value_of(unread.pop()))
        step.reads.append(self._read(item))
        return View.of(item, step.reads[-1])

    def _register(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        written: list[Tensor],
        before: list[Value],
        step: Step | None,
    ) -> list[Value]:
        known = [tensor.untyped_storage() for tensor in inputs if has_plain_storage(tensor)]
        made = []
        for position, tensor in enumerate((*outputs, *written)):
            is_write = position >= len(outputs)
            if not has_plain_storage(tensor) or (not is_write and tensor.untyped_storage() in known):
                continue
            storage = tensor.untyped_storage()
            value = Value(storage, external=is_write and before[position - len(outputs)].external)
            self._values[storage] = value
            known.append(storage)
            if value.external:
                self._state.append(value)
                continue
            made.append(value)
            if step is not None:
                value.step = step
                step.makes.append((position, weakref.ref(value)))
        return made

    def _value_of(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        value = self._values.get(storage)
        if value is None:
            value = self._values[storage] = Value(storage, external=True)
        return value

    def _read(self, tensor: Tensor) -> Value:
        value = self._value_of(tensor)
        value.readers += 1
        if value.step is None:
            self._keep(value, tensor)
        return value

    def _keep(self, value: Value, tensor: Tensor) -> None:
        if value.storage is None:
            value.keep(tensor.untyped_storage())
            self._kept.append((weakref.ref(value), tensor))

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if is_wrapper(type(tensor)) and hasattr(tensor, "__tensor_flatten__"):
            return _compat.packed_by_parts(tensor, self._pack)
        if not has_plain_storage(tensor) or type(tensor) not in (Tensor, torch.nn.Parameter):
            whole = tensor if tensor.grad_fn is None else tensor.detach()
            return lambda: whole
        return functools.partial(_fetch, View.of(tensor, self._read(tensor)), self._call, self._log)

    def _expose(self, tensor: Tensor) -> None:
        """Code with a raw pointer may write unseen, so no step can make this content again."""
        if has_plain_storage(tensor) and not self._value_of(tensor).external:
            value = self._values[tensor.untyped_storage()] = Value(tensor.untyped_storage())
            if self._log is not None:
                self._log.exposed(value)

    def _seal(self) -> None:
        """Let go of what backward cannot reach, and guard the rest against later writes."""
        inputs, state = weakref.WeakSet(self._inputs), weakref.WeakSet(self._state)
        kept, self._kept, self._inputs, self._state = self._kept, [], [], []
        self._values.clear()
        offloads = self._judge.book.policy.offload
        for reference, tensor in kept:
            value = reference()
            if value is None or value.storage is not tensor.untyped_storage():
                continue
            if value in state:
                value.keep(copy_of(value.storage))  # the next call would write to it again
            elif offloads and tensor.is_cuda and (not value.external or value in inputs):
                value.offload()
            else:
                value.watch(tensor)
        if self._log is not None:
            self._log.ended(list(inputs))


def _fetch(view: View, call: int, log: CallLog | None) -> Tensor:
    with nullcontext() if log is None else log.reading(view.value):
        return materialise(view, call)


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _weakly(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Autograd holds on to its hooks, and must not hold the tape through them."""
    reference = weakref.WeakMethod(method)
    return lambda tensor: reference()(tensor)  # type: ignore[misc]


class _PointerWatch(TorchFunctionMode):
    """Triton, ctypes and NumPy reach a tensor's memory through these methods."""

    _METHODS = frozenset((Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__))

    def __init__(self, expose: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._expose = expose

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self._METHODS:
            self._expose(args[0])
        return function(*args, **(kwargs or {}))


def _obstacle(traits: Traits, tensors: Sequence[Tensor]) -> str | None:
    if traits.is_uninitialised or (
        _compat.is_in_autograd_function() and (traits.makes_buffer or not _compat.SUSPENDS_COMPILATION)
    ):
        return "a kernel may write to it unseen"
    return None if all(map(has_plain_storage, tensors)) else "it is not a dense tensor"


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _random_state(traits: Traits, args: Any, kwargs: Any) -> RandomState:
    generator = argument(traits, "generator", args, kwargs)
    if generator is None:
        devices = [kwargs.get("device"), *(tensor.device for tensor in tensors_in(args)), "cpu"]
        generator = _compat.default_generator(torch.device(next(filter(None, devices))))
    return RandomState(generator, generator.get_state())

"""Get a dropped tensor back in backward, by running recorded operations again.

*Values* refer to the *recorded ops* that make them, and those to the values they read. So a tensor lives
exactly as long as something that autograd still holds depends on it.
"""

import ctypes
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._common.device import is_accelerator, module_of, with_index
from .._compat import (
    after_this_backward,
    autocast_disabled,
    backward_keeps_the_graph,
    set_grad_enabled,
    write_count,
)
from .._offloading.offloader import ActivationOffloader, OffloadedStorage
from .._policy.operators import OpTraits, tensors_in

_IF_SHARDED = "If the block contains sharded modules, give the policy to those, or to parts of them."
_Layout = tuple[torch.dtype, torch.Size, tuple[int, ...], Any]
_op_numbers = itertools.count()


class Value:
    """Stands for the content of one storage between two writes. All views of that storage share it."""

    __slots__ = (
        *(
            "__weakref__",
            "_write_count",
            "alias",
            "device",
            "external",
            "is_blank",
            "is_fleeting",
            "joins_blocks",
        ),
        *("layout", "must_be_dropped", "nbytes", "offloaded", "readers", "recorded", "storage"),
    )

    def __init__(self, storage: UntypedStorage, external: bool = False) -> None:
        self.nbytes = storage.nbytes()
        self.device = storage.device
        self.external = external
        self.storage: UntypedStorage | None = None
        self.alias: Tensor | None = None  # This is a view of `storage` that autograd does not know.
        self.layout: _Layout | None = None  # This is the layout of `alias`.
        self.recorded: RecordedOp | None = None
        # This takes the place of `storage` while that is offloaded.
        self.offloaded: OffloadedStorage | None = None
        self._write_count: int | None = None
        self.readers = 0
        self.joins_blocks = False
        self.must_be_dropped = False
        # A fleeting value is so cheap that it is made again rather than held for a later reader.
        self.is_fleeting = False
        self.is_blank = False  # An operator such as `empty` has made it.

    def keep(self, storage: UntypedStorage, alias: Tensor | None = None) -> None:
        self.storage = storage
        self.alias = alias
        self.recorded = None
        self.layout = (
            None if alias is None else (alias.dtype, alias.shape, alias.stride(), alias.storage_offset())
        )

    def watch(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self.keep(tensor.untyped_storage(), tensor.detach())
            self._write_count = write_count(tensor)

    def is_unchanged(self) -> bool:
        return self.alias is None or self._write_count == write_count(self.alias)

    def offload(self, offloader: ActivationOffloader, tensor: Tensor) -> None:
        """Send the kept storage, which `tensor` views, to the host if that has room."""
        self.offloaded = offloader.send(tensor)
        if self.offloaded is None:
            self.watch(tensor)
        else:
            self.storage = None
            self.alias = None

    def load(self) -> UntypedStorage:
        if self.offloaded is not None:
            self.storage = self.offloaded.take()
            self.offloaded = None
        assert self.storage is not None
        if self.alias is not None and self._write_count is None:
            return self.storage  # A replay has made it, so nobody else has it.
        if not self.is_unchanged():
            assert self.alias is not None
            raise RuntimeError(
                f"A tensor of shape {list(self.alias.shape)} that backward needs was modified by an "
                "in-place operation after its block ran. Modify a clone, or wait until after backward."
            )
        if self.storage.nbytes() < self.nbytes:
            raise RuntimeError(f"The memory of a tensor that backward needs was freed. {_IF_SHARDED}")
        return self.storage


class View:
    """Stands for a tensor, as a value with a layout: a dtype, a size, a stride and an offset."""

    __slots__ = ("device", "layout", "live", "value")

    def __init__(self, tensor: Tensor, value: Value) -> None:
        # This buffer is read instead, for as long as it has that write count.
        self.live: tuple[Tensor, int] | None = None
        self.value = value
        self.device = tensor.device  # A fake tensor's storage is on another one.
        self.layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def on(self, storage: UntypedStorage) -> Tensor:
        value = self.value
        (dtype, size, stride, offset) = self.layout
        if value.alias is not None and storage is value.storage:
            if self.layout == value.layout:
                return value.alias
            if value.alias.dtype is dtype:
                return value.alias.as_strided(size, stride, offset)  # This is twice as fast as what follows.
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, offset, size, stride)


class _DeviceGenerator(NamedTuple):
    """Stands for an accelerator's default generator, which not every device's module shows."""

    device: torch.device

    def get_state(self) -> Tensor:
        state: Tensor = module_of(self.device.type).get_rng_state(self.device)
        return state

    def set_state(self, state: Tensor) -> None:
        module_of(self.device.type).set_rng_state(state, self.device)


def default_generator(device: torch.device) -> "torch.Generator | _DeviceGenerator":
    return _DeviceGenerator(with_index(device)) if is_accelerator(device) else torch.default_generator


class RandomState(NamedTuple):
    """Holds a generator's state as bytes. It is a record of the tape, and takes no tensor out of a budget."""

    generator: "torch.Generator | _DeviceGenerator"
    state: bytearray

    @classmethod
    def of(cls, generator: "torch.Generator | _DeviceGenerator") -> "RandomState":
        storage = generator.get_state().untyped_storage()
        return cls(generator, bytearray(ctypes.string_at(storage.data_ptr(), storage.nbytes())))

    def restore(self) -> None:
        self.generator.set_state(torch.frombuffer(self.state, dtype=torch.uint8))

    @contextmanager
    def restored(self) -> Iterator[None]:
        current = self.generator.get_state()
        self.restore()
        try:
            yield
        finally:
            self.generator.set_state(current)


class RecordedOp:
    """Holds an operation that can run again. Its arguments hold `View`s in place of tensors."""

    __slots__ = (
        "args",
        "call",
        "grad_enabled",
        "kwargs",
        "makes",
        "number",
        "random",
        "reads",
        "traits",
        "writes",
    )

    def __init__(self, traits: OpTraits, call: int, random: RandomState | None) -> None:
        self.traits = traits
        self.call = call
        self.random = random
        self.number = next(_op_numbers)
        self.grad_enabled = torch.is_grad_enabled()
        self.args: Any = ()
        self.kwargs: dict[str, Any] | None = None
        self.reads: list[Value] = []
        self.writes: Sequence[Value] = ()  # These are the values as they were before the writes.
        # A position counts through the results, and then through `writes`.
        self.makes: list[tuple[int, weakref.ref[Value]]] = []

    def run(self, elsewhere: dict[Value, UntypedStorage]) -> list[Tensor]:
        """Run on the values' own storages, except for those that are `elsewhere`."""
        args = _with_tensors(self.args, elsewhere)
        kwargs = self.kwargs or {}
        if kwargs:
            kwargs = dict(zip(kwargs, _with_tensors(kwargs.values(), elsewhere), strict=True))
        set_grad_enabled(self.grad_enabled)  # Some operators choose their kernel by it.
        if self.random is None:
            result = self.traits.call(*args, **kwargs)
        else:
            with self.random.restored():
                result = self.traits.call(*args, **kwargs)
        results = [result] if type(result) is Tensor else tensors_in(result)
        return results + [_as_bytes(elsewhere[value]) for value in self.writes] if self.writes else results


def _with_tensors(items: Iterable[Any], elsewhere: dict[Value, UntypedStorage]) -> list[Any]:
    rebuilt = []
    for item in items:
        if type(item) is View:
            item = item.on(elsewhere[item.value] if item.value in elsewhere else item.value.load())
        elif type(item) is list:
            item = _with_tensors(item, elsewhere)
        rebuilt.append(item)
    return rebuilt


class _Loan:
    """Holds what one call has replayed in a backward that keeps its graph, until the next call's turn.

    Autograd lets go of nothing in such a backward, so otherwise all blocks' results would pile up.
    """

    current: ClassVar[dict[int, "_Loan"]] = {}  # The keys are threads, since each device has its own.

    def __init__(self, call: int) -> None:
        self.call = call
        self.values: list[tuple[weakref.ref[Value], RecordedOp | None]] = []

    @classmethod
    def begin(cls, call: int) -> None:
        thread = threading.get_ident()
        if (loan := cls.current.get(thread)) is not None and (
            loan.call != call or not backward_keeps_the_graph()
        ):
            cls.end(thread)
        if thread not in cls.current and backward_keeps_the_graph():
            cls.current[thread] = cls(call)
            after_this_backward(lambda: cls.end(thread))

    @classmethod
    def end(cls, thread: int) -> None:
        for reference, recorded in cls.current.pop(thread, cls(0)).values:
            if (value := reference()) is not None:
                value.storage = None
                value.alias = None
                value.recorded = recorded


def materialise(view: View, call: int) -> Tensor:
    """Return the tensor that `view` stands for, in the backward pass of `call`."""
    if view.live is not None and write_count(view.live[0]) == view.live[1]:
        return view.on(view.live[0].untyped_storage())
    if view.value.storage is None and view.value.offloaded is None:
        _Loan.begin(call)
        with autocast_disabled(), torch.no_grad():
            _replay(view.value, call)
    return view.on(view.value.load())


def _replay(target: Value, call: int) -> None:
    """Run the operations that make `target`.

    Results of this call stay while they are needed. Of earlier blocks, only the outputs do.
    """
    pending_ops = _ops_towards(target)
    target.is_fleeting = False
    lets_go = pending_ops[-1].call != call or any([recorded.traits.is_own for recorded in pending_ops])
    pending = Counter(value for recorded in pending_ops for value in recorded.reads) if lets_go else None
    passing: dict[Value, UntypedStorage] = {}
    while pending_ops:
        _run(pending_ops.pop(), call, pending, passing)


def _run(
    recorded: RecordedOp, call: int, pending: Counter[Value] | None, passing: dict[Value, UntypedStorage]
) -> None:
    loan = _Loan.current.get(threading.get_ident()) if _Loan.current else None
    elsewhere = dict(passing) if recorded.writes else passing
    for value in recorded.writes:
        if value not in recorded.reads:
            storage = torch.empty(value.nbytes, dtype=torch.uint8, device=value.device).untyped_storage()
        else:
            storage = passing[value] if value in passing else value.load()
            is_ours = recorded.call == call or value in passing
            if value.readers > 1 or not is_ours or value.joins_blocks or loan is not None:
                storage = copy_of(storage)
        elsewhere[value] = storage
    results = recorded.run(elsewhere)
    for position, reference in recorded.makes:
        made = reference()
        if made is None or made.storage is not None or made.offloaded is not None:
            continue
        storage = results[position].untyped_storage()
        if storage.nbytes() != made.nbytes:
            raise RuntimeError(
                f"{recorded.traits.name} gave another shape when it ran again. Put it in must_save. "
                f"{_IF_SHARDED}"
            )
        if (recorded.call == call and not made.is_fleeting) or made.joins_blocks:
            if loan is not None and not made.joins_blocks:
                loan.values.append((reference, made.recorded))
            made.keep(storage, results[position])
        elif pending and made in pending:
            passing[made] = storage
    if pending is None:
        return
    for value in recorded.reads:
        pending[value] -= 1
        if not pending[value]:
            del pending[value]
            passing.pop(value, None)


def _ops_towards(target: Value) -> list[RecordedOp]:
    """Return the operations that `target` depends on, the last one first."""
    found = set()
    values = [target]
    while values:
        recorded = values.pop().recorded
        if recorded is not None and recorded not in found:
            found.add(recorded)
            values += recorded.reads
    return sorted(found, key=attrgetter("number"), reverse=True)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return _as_bytes(storage).clone().untyped_storage()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

"""Get a dropped tensor back in backward, by running recorded operations again.

*Values* refer to the *recorded ops* that make them, and those to the values they read. So a tensor lives
exactly as long as something that autograd still holds depends on it.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._compat import OpOverload, autocast_disabled, write_count
from .._policy.operators import tensors_in

_IF_SHARDED = "If the block contains sharded modules, give the policy to those, or to parts of them."
_op_numbers = itertools.count()


class Value:
    """Stands for the content of one storage between two writes. All views of that storage share it."""

    storage: UntypedStorage | None = None
    alias: Tensor | None = None  # of `storage`, outside autograd
    recorded: "RecordedOp | None" = None
    readers = 0
    joins_blocks = must_be_dropped = False
    _write_count: int | None = None

    def __init__(self, storage: UntypedStorage, *, external: bool = False) -> None:
        self.nbytes, self.device, self.external = storage.nbytes(), storage.device, external

    def keep(self, storage: UntypedStorage, alias: Tensor | None = None) -> None:
        self.storage, self.alias, self.recorded = storage, alias, None

    def watch(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self.alias, self._write_count = tensor.detach(), write_count(tensor)

    def offload(self) -> None:
        assert self.storage is not None
        host = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.storage = host.copy_(_as_bytes(self.storage), non_blocking=True).untyped_storage()

    def load(self) -> UntypedStorage:
        assert self.storage is not None
        if self.alias is not None and self._write_count not in (None, write_count(self.alias)):
            raise RuntimeError(
                f"A tensor of shape {list(self.alias.shape)} that backward needs was modified by an "
                "in-place operation after its block ran. Modify a clone, or wait until after backward."
            )
        if self.storage.nbytes() < self.nbytes:
            raise RuntimeError(f"The memory of a tensor that backward needs was freed. {_IF_SHARDED}")
        if self.storage.device != self.device:
            self.storage = _as_bytes(self.storage).to(self.device, non_blocking=True).untyped_storage()
        return self.storage


class View:
    """Stands for a tensor, as a value with a dtype, an offset, a size and a stride."""

    __slots__ = ("dtype", "offset", "size", "stride", "value")

    def __init__(self, tensor: Tensor, value: Value) -> None:
        self.value, self.dtype = value, tensor.dtype
        self.offset, self.size, self.stride = tensor.storage_offset(), tensor.shape, tensor.stride()

    def on(self, storage: UntypedStorage) -> Tensor:
        alias = self.value.alias
        if alias is not None and storage is self.value.storage and alias.dtype is self.dtype:
            return alias.as_strided(self.size, self.stride, self.offset)  # twice as fast as what follows
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.size, self.stride)


class RandomState(NamedTuple):
    generator: torch.Generator
    state: Tensor

    @contextmanager
    def restored(self) -> Iterator[None]:
        current = self.generator.get_state()
        self.generator.set_state(self.state)
        try:
            yield
        finally:
            self.generator.set_state(current)


class RecordedOp:
    """Holds an operation that can run again. Its arguments hold `View`s in place of tensors."""

    def __init__(self, op: OpOverload, call: int, random: RandomState | None) -> None:
        self.op, self.call, self.random = op, call, random
        self.number, self.grad_enabled = next(_op_numbers), torch.is_grad_enabled()
        self.args: Any = ()
        self.kwargs: dict[str, Any] = {}
        self.reads: list[Value] = []
        self.writes: list[Value] = []  # as they were before
        # A position counts through the results, and then through `writes`.
        self.makes: list[tuple[int, weakref.ref[Value]]] = []

    def run(self, storages: dict[Value, UntypedStorage]) -> list[Tensor]:
        args, kwargs = _with_tensors(self.args, storages), self.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, _with_tensors(kwargs.values(), storages), strict=True))
        torch.set_grad_enabled(self.grad_enabled)  # some operators choose their kernel by it
        if self.random is None:
            results = tensors_in(self.op(*args, **kwargs))
        else:
            with self.random.restored():
                results = tensors_in(self.op(*args, **kwargs))
        return results + [_as_bytes(storages[value]) for value in self.writes]


def _with_tensors(items: Iterable[Any], storages: dict[Value, UntypedStorage]) -> list[Any]:
    rebuilt = []
    for item in items:
        if type(item) is View:
            item = item.on(storages[item.value])
        elif type(item) is list:
            item = _with_tensors(item, storages)
        rebuilt.append(item)
    return rebuilt


def materialise(view: View, call: int) -> Tensor:
    """Return the tensor that `view` stands for, in the backward pass of `call`."""
    if view.value.storage is None:
        with autocast_disabled(), torch.no_grad():
            _replay(view.value, call)
    return view.on(view.value.load())


def _replay(target: Value, call: int) -> None:
    """Run the operations that make `target`.

    Results of this call stay while they are needed. Of earlier blocks, only the outputs do.
    """
    pending_ops = _ops_towards(target)
    pending = Counter(value for recorded in pending_ops for value in recorded.reads)
    passing: dict[Value, UntypedStorage] = {}
    while pending_ops:
        _run(pending_ops.pop(), call, pending, passing)


def _run(
    recorded: RecordedOp, call: int, pending: Counter[Value], passing: dict[Value, UntypedStorage]
) -> None:
    storages = {value: passing[value] if value in passing else value.load() for value in recorded.reads}
    for value in recorded.writes:
        if value not in storages:
            storages[value] = torch.empty(
                value.nbytes, dtype=torch.uint8, device=value.device
            ).untyped_storage()
        elif value.readers > 1 or not (recorded.call == call or value in passing) or value.joins_blocks:
            storages[value] = copy_of(storages[value])
    results = recorded.run(storages)
    for position, reference in recorded.makes:
        made = reference()
        if made is None or made.storage is not None:
            continue
        storage = results[position].untyped_storage()
        if storage.nbytes() != made.nbytes:
            raise RuntimeError(
                f"{recorded.op} gave another shape when it ran again. Put it in must_save. {_IF_SHARDED}"
            )
        if recorded.call == call or made.joins_blocks:
            made.keep(storage, results[position])
        elif made in pending:
            passing[made] = storage
    for value in recorded.reads:
        pending[value] -= 1
        if not pending[value]:
            del pending[value]
            passing.pop(value, None)


def _ops_towards(target: Value) -> list[RecordedOp]:
    """Return the operations that `target` depends on, the last one first."""
    found, values = set(), [target]
    while values:
        recorded = values.pop().recorded
        if recorded is not None and recorded not in found:
            found.add(recorded)
            values += recorded.reads
    return sorted(found, key=lambda recorded: -recorded.number)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return _as_bytes(storage).clone().untyped_storage()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

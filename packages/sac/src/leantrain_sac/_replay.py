"""The recorded graph of an eager call, and how backward gets a dropped tensor back from it.

Values refer to the steps that make them, and steps to the values they read. So a tensor lives exactly as
long as something that autograd still holds depends on it.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ._compat import OpOverload, autocast_disabled, write_count
from ._operators import tensors_in

_step_numbers = itertools.count()


class Value:
    """The content of one storage between two writes. All views of that storage share it."""

    def __init__(self, storage: UntypedStorage, *, external: bool = False) -> None:
        self.nbytes, self.device, self.external = storage.nbytes(), storage.device, external
        self.storage: UntypedStorage | None = None
        self.step: Step | None = None
        self.readers = 0
        self.joins_blocks = False
        self._watched: tuple[Tensor, int] | None = None

    def keep(self, storage: UntypedStorage) -> None:
        self.storage, self.step = storage, None

    def watch(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self._watched = tensor.detach(), write_count(tensor)

    def offload(self) -> None:
        assert self.storage is not None
        host = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.storage = host.copy_(_as_bytes(self.storage), non_blocking=True).untyped_storage()

    def load(self) -> UntypedStorage:
        assert self.storage is not None
        if self._watched is not None and write_count(self._watched[0]) != self._watched[1]:
            raise RuntimeError(
                f"A tensor of shape {list(self._watched[0].shape)} that backward needs was modified by an "
                "in-place operation after its block ran. Modify a clone, or wait until after backward."
            )
        if self.storage.device != self.device:
            self.storage = _as_bytes(self.storage).to(self.device, non_blocking=True).untyped_storage()
        return self.storage


class View(NamedTuple):
    value: Value
    dtype: torch.dtype
    offset: int
    size: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, value: Value) -> "View":
        return cls(value, tensor.dtype, int(tensor.storage_offset()), tensor.size(), tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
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


class Step:
    """An operation that can run again. Its arguments hold `View`s in place of tensors."""

    def __init__(self, op: OpOverload, call: int, random: RandomState | None) -> None:
        self.op, self.call, self.random = op, call, random
        self.number, self.grad_enabled = next(_step_numbers), torch.is_grad_enabled()
        self.args: Any = ()
        self.kwargs: dict[str, Any] = {}
        self.reads: list[Value] = []
        self.writes: list[Value] = []  # as they were before
        # A position counts through the results, and then through `writes`.
        self.makes: list[tuple[int, weakref.ref[Value]]] = []

    def run(self, storages: dict[Value, UntypedStorage]) -> list[UntypedStorage]:
        args = _with_tensors(self.args, storages)
        kwargs = {name: _with_tensors(item, storages) for name, item in self.kwargs.items()}
        random = nullcontext() if self.random is None else self.random.restored()
        with random, torch.set_grad_enabled(self.grad_enabled):
            results = tensors_in(self.op(*args, **kwargs))
        return [*(result.untyped_storage() for result in results), *(storages[v] for v in self.writes)]


def _with_tensors(item: Any, storages: dict[Value, UntypedStorage]) -> Any:
    if isinstance(item, View):
        return item.on(storages[item.value])
    return [_with_tensors(part, storages) for part in item] if isinstance(item, list | tuple) else item


def materialise(view: View, call: int) -> Tensor:
    """The tensor that `view` stands for, in the backward pass of `call`."""
    if view.value.storage is None:
        with autocast_disabled():
            _replay(view.value, call)
    return view.on(view.value.load())


def _replay(target: Value, call: int) -> None:
    """Results of this call stay while they are needed. Of earlier blocks, only the outputs do."""
    steps = _steps_towards(target)
    pending = Counter(value for step in steps for value in step.reads)
    passing: dict[Value, UntypedStorage] = {}
    while steps:
        _run(steps.pop(), call, pending, passing)


def _run(step: Step, call: int, pending: Counter[Value], passing: dict[Value, UntypedStorage]) -> None:
    storages = {value: passing[value] if value in passing else value.load() for value in step.reads}
    for value in step.writes:
        if value not in storages:
            storages[value] = torch.empty(
                value.nbytes, dtype=torch.uint8, device=value.device
            ).untyped_storage()
        elif value.readers > 1 or not (step.call == call or value in passing) or value.joins_blocks:
            storages[value] = copy_of(storages[value])
    results = step.run(storages)
    for position, reference in step.makes:
        made = reference()
        if made is None or made.storage is not None:
            continue
        if results[position].nbytes() != made.nbytes:
            raise RuntimeError(f"{step.op} gave another shape when it ran again. Put it in must_save.")
        if step.call == call or made.joins_blocks:
            made.keep(results[position])
        elif made in pending:
            passing[made] = results[position]
    for value in step.reads:
        pending[value] -= 1
        if not pending[value]:
            del pending[value]
            passing.pop(value, None)


def _steps_towards(target: Value) -> list[Step]:
    """The last step first."""
    found, values = set(), [target]
    while values:
        step = values.pop().step
        if step is not None and step not in found:
            found.add(step)
            values += step.reads
    return sorted(found, key=lambda step: -step.number)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return _as_bytes(storage).clone().untyped_storage()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

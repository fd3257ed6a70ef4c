"""Count the bytes of the storages on one device, without the profiler or the allocator's peak statistics."""

import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

from .._compat import has_plain_storage, parts_of


class Ledger:
    """Knows the storages that it has been shown, until each is freed."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.total = device, 0
        self._sizes: dict[weakref.ref[UntypedStorage], int] = {}

    def note(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            size, before = storage.nbytes(), self._sizes.get(weakref.ref(storage))
            if size != before:
                self._sizes[weakref.ref(storage, self._forget)] = size  # a known one keeps its first key
                self.total += size - (before or 0)

    def refresh(self) -> None:
        """Read all sizes again, since FSDP resizes storages without an operator."""
        self.note(self)

    def __iter__(self) -> Iterator[UntypedStorage]:
        return iter([storage for key in list(self._sizes) if (storage := key()) is not None])

    def bytes_of(self, tensors: Iterable[Tensor]) -> int:
        return sum(storage.nbytes() for storage in set(self.storages(tensors)))

    def storages(self, tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
        for tensor in tensors:
            if not has_plain_storage(tensor):
                yield from self.storages(parts_of(tensor))
            elif (storage := tensor.untyped_storage()).device == self.device:
                yield storage

    def _forget(self, key: "weakref.ref[UntypedStorage]") -> None:
        self.total -= self._sizes.pop(key, 0)

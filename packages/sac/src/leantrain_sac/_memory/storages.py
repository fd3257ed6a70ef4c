"""Count the bytes of the storages on one device, without the profiler or the allocator's statistics."""

import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

from .._compat import has_plain_storage, parts_of


class StorageCounter:
    """Sums the storages that it has been shown, and subtracts each one when it is freed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.total = 0
        self._sizes: dict[weakref.ref[UntypedStorage], int] = {}

    def add(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            size = storage.nbytes()
            before = self._sizes.get(weakref.ref(storage))
            if size != before:
                # A dict keeps its first key, so each storage has one callback however often it is added.
                self._sizes[weakref.ref(storage, self._forget)] = size
                self.total += size - (before or 0)

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        self.add(storages_on(self.device, tensors))

    def refresh(self) -> None:
        """Read all sizes again, since FSDP resizes storages without calling an operator."""
        known = [(key(), size) for key, size in self._sizes.copy().items()]
        self.add([storage for storage, size in known if storage is not None and storage.nbytes() != size])

    def __iter__(self) -> Iterator[UntypedStorage]:
        return iter([storage for key in list(self._sizes) if (storage := key()) is not None])

    def _forget(self, key: "weakref.ref[UntypedStorage]") -> None:
        self.total -= self._sizes.pop(key, 0)


def storages_on(device: torch.device, tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
    for tensor in tensors:
        if not has_plain_storage(tensor):
            yield from storages_on(device, parts_of(tensor))
        elif (storage := tensor.untyped_storage()).device == device:
            yield storage


def bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """Return the memory that these tensors take on a device. Views of one storage count once."""
    return sum(storage.nbytes() for storage in set(storages_on(device, tensors)))
